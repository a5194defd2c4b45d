"""A method in one folder outside the package."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from medpriv import MedprivError
from medpriv.privacy.ledger import Ledger
from medpriv.rounds.method import find_method, register_methods
from tests.helpers import ROOT, independent_epsilon, medpriv, read_rows, read_statement, train
from tests.rounds.support import (
    TRUSTS,
    charged,
    configure,
    coordinate,
    forgotten_plugins,  # noqa: F401
    kill,
    site,
    spent,
    words,
)

EXAMPLE, MOST_ML, EPSILON = ROOT / "examples/mean_volume", 60, 5000
SETTINGS = {
    "plugins": f"[{json.dumps(str(EXAMPLE))}]",
    "method": "mean_volume",
    "mean_volume.most_ml": MOST_ML,
    "privacy.epsilon": EPSILON,
    "privacy.colluders": 0,
}
pytestmark = pytest.mark.usefixtures("forgotten_plugins")


def require_the_mean(run, cohort, trust):
    volumes = defaultdict(list)
    for row in (row for row in read_rows(cohort) if row["split"] == "train"):
        mask = nib.load(row["mask"])
        voxel = np.prod(mask.header.get_zooms()[:3]) / 1000
        volumes[row["patient"]].append(np.count_nonzero(mask.get_fdata()) * voxel)
    each = np.array([np.mean(own) for own in volumes.values()])
    assert each.min() < MOST_ML < each.max()
    found = json.loads((run / "release/mean_volume.json").read_text())
    statement = read_statement(run)
    (event,) = statement["sites"]["SiteA"]["events"]
    noises = 2 if trust == "site" else 1
    assert found["noise_sd"] == pytest.approx(MOST_ML * event["noise_multiplier"] * noises**0.5 / 6)
    assert found["noise_sd"] < 0.2 and event["count"] == 1
    assert found["mean_ml"]["lesion"] == pytest.approx(each.clip(max=MOST_ML).mean(), abs=1)
    assert (statement["epsilon"], statement["trust"]) == (EPSILON, trust) and statement["private"]


@pytest.mark.parametrize("trust", TRUSTS)
def test_on_one_machine_with_a_kill(config, cohort, tmp_path, home, trust):
    given = config, tmp_path, *words(SETTINGS), "--privacy.trust", trust
    kill(train, *given, charges=1)
    assert train(*given) == 0
    require_the_mean(tmp_path, cohort, trust)
    assert [charged(Ledger(path).runs()) for path in home.rglob("site?.ledger")] == [[1], [1]]


@pytest.mark.parametrize("trust", TRUSTS)
def test_by_files_with_a_kill_of_a_site_and_of_the_coordinator(apart, cohort, trust):
    apart(**SETTINGS, **{"privacy.trust": trust})
    for name in ("SiteA", "SiteB"):
        shutil.copytree(EXAMPLE, f"sites/{name}/mean_volume")
        configure(name, {"methods": None}, plugins=["mean_volume"])
    assert coordinate() == 0
    kill(site, "SiteA", charges=1)
    assert charged(spent("SiteA")) == [1] and not Path("answers/SiteA.medpriv").exists()
    assert site("SiteA") == site("SiteB") == 0
    kill(coordinate, "--answers", "answers")
    assert coordinate("--answers", "answers") == 0
    require_the_mean(Path("run"), cohort, trust)
    assert charged(spent("SiteA") + spent("SiteB")) == [1, 1]


def test_a_site_answers_only_the_plugins_in_its_own_config(apart):
    apart(**SETTINGS)
    configure("SiteA", {"methods": None}, plugins=[])
    configure("SiteB", {"methods": ["pate"]})
    assert coordinate() == 0 and site("SiteA") == site("SiteB") == 2
    assert not spent("SiteA") + spent("SiteB")


def test_it_is_accounted_for_planned_and_audited_like_any_other(config, tmp_path, repeatable_keys):
    given = ["--config", config, *words(SETTINGS | {"privacy.epsilon": 3})]
    assert medpriv("train", *given, "--output", tmp_path) == 0
    assert (
        2.95 < independent_epsilon(read_statement(tmp_path)["sites"]["SiteB"]["events"], 1e-5) <= 3
    )
    assert medpriv("audit", *given, "--canaries", 50) == 0


def test_folders_of_the_same_name_stay_apart_and_faulty_ones_are_named(tmp_path):
    def folder(place, text):
        (path := tmp_path / place / "toy").mkdir(parents=True)
        (path / "__init__.py").write_text(f"from medpriv.rounds.method import Method\n{text}")
        return path

    def method(name, parts=("request", "site", "coordinator")):
        return f"METHOD = Method(name={name!r}, parts=dict.fromkeys({parts}, int))"

    first, second = folder("a", method("one")), folder("b", method("two"))
    assert register_methods([first, second]) == ["one", "two"]
    assert find_method("two").load("site") is int
    for cause, folders in {
        "__init__.py": [tmp_path],
        "METHOD": [folder("c", "")],
        "coordinator": [folder("d", method("three", ("request", "site")))],
        "named probe": [folder("e", method("probe"))],
        "named one": [first, folder("f", method("one"))],
    }.items():
        with pytest.raises(MedprivError, match=cause):
            register_methods(folders)
