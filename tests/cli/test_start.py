import json
import shutil
import subprocess
import sys

from tests.helpers import ROOT

SCRIPT = """
import contextlib, io, json, sys
from medpriv.cli import main

results = []
for line in sys.argv[1:]:
    with contextlib.redirect_stdout(shown := io.StringIO()), contextlib.redirect_stderr(shown):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
    results.append([status, shown.getvalue(), "torch" in sys.modules])
print(json.dumps(results))
"""
TYPO = "--config demo --privacy.epsilom 4"
HINT = "privacy.epsilon"
EXPECTED = {
    "--help": (0, "usage: medpriv"),
    "train --help": (0, "--dry-run"),
    "ledger site/site.ledger": (0, "Epsilon: 16 spent"),
    "ledger site": (0, "Epsilon: 16 spent"),
    "ledger site/site.yaml": (0, "Epsilon: 16 spent"),
    "evaluate --cases site/cases.csv --predictions site": (2, "cases.csv"),
    f"train {TYPO}": (2, HINT),
    "train --config typo.yaml": (2, "method"),
    f"coordinate {TYPO}": (2, HINT),
    f"audit {TYPO}": (2, HINT),
    f"flare simulate {TYPO}": (2, HINT),
    f"flare job {TYPO}": (2, HINT),
    "flare lock kit --config site/typo.yaml": (2, "wokers"),
    "site request.medpriv --config site/typo.yaml": (2, "wokers"),
}


def test_help_ledgers_and_typos_are_answered_without_torch(tmp_path):
    site = shutil.copytree(ROOT / "tests/fixtures/format1/site", tmp_path / "site")
    (site / "typo.yaml").write_text((site / "site.yaml").read_text().replace("workers", "wokers"))
    (tmp_path / "typo.yaml").write_text("metod: pate")
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}"
    output = subprocess.check_output([sys.executable, "-c", script, *EXPECTED], cwd=tmp_path)
    for line, (status, shown, has_torch) in zip(EXPECTED, json.loads(output), strict=True):
        assert (status, has_torch) == (EXPECTED[line][0], False), line
        assert EXPECTED[line][1] in shown, line


def test_monai_loads_without_its_optional_libraries_which_can_still_be_imported():
    script = """
import sys
from medpriv.support.startup import start_quickly
start_quickly()
import medpriv.labelling.labeller, medpriv.study.run, monai
slow = {"transformers", "sklearn", "matplotlib", "lightning", "dp_accounting"}
print(sorted(slow & {*sys.modules}))
print(monai.utils.optional_import("matplotlib")[1])
"""
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert shown.split() == ["[]", "True"]
