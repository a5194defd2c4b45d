import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from medpriv import MedprivError, load_model, run_study
from tests.helpers import ROOT, medpriv, read_statement


def test_run_study_gives_the_folder_the_statement_and_a_model(config, cohort, tmp_path):
    release = run_study(str(config), str(tmp_path / "run"), {"privacy.epsilon": 4})
    assert release.folder == tmp_path / "run/release" and release.scores == {}
    assert release.statement == read_statement(tmp_path / "run")
    assert release.statement["epsilon"] == 4
    scan, folder = min((cohort.parent / "images/test").iterdir()), release.folder / "model"
    assert medpriv("label", "--model", folder, "--input", scan, "--output", tmp_path / "out") == 0
    written = nib.load(tmp_path / "out" / scan.name)
    for model in (release.model, load_model(folder)):
        mask = model.label(scan)
        assert np.array_equal(mask.dataobj, written.dataobj)
        assert np.allclose(mask.affine, nib.load(scan).affine)


def test_run_study_refuses_a_typo_before_it_writes(tmp_path):
    with pytest.raises(MedprivError, match="privacy.epsilom.*privacy.epsilon"):
        run_study("demo", tmp_path / "run", {"privacy.epsilom": 4})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_with_workers(config, tmp_path):
    (tmp_path / "script.py").write_text(
        "import resource\n"
        "from medpriv import run_study\n"
        "print('started')\n"
        f"release = run_study({str(config)!r}, 'run', {{'runtime.workers': 2}})\n"
        "had_workers = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime > 0\n"
        "print(release.statement['private'], had_workers)\n"
    )
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    shown = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=variables)
    assert shown.split() == [b"started", b"True", b"True"]
    assert read_statement(tmp_path / "run")["epsilon"] == 8
