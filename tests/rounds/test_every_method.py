"""Every method of rounds under every trust, in memory and by files."""

import json
import os
from pathlib import Path

import pytest

from medpriv.methods.cascade.coordinator import Cascade
from medpriv.methods.cascade.request import SHARES
from medpriv.rounds.method import methods
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.fixtures.write_released import seeded_noise
from tests.helpers import files_below, independent_epsilon, read_statement, train
from tests.rounds.support import TRUSTS, charged, finish_by_files, spent, words

SITES = ["SiteA", "SiteB"]
BRIEF = {
    "seed": 1,
    "privacy.colluders": 0,
    "model.training.steps": 2,
    "teachers.training.steps": 2,
    "federated.allocation": "constant",
    "federated.sampling_rate": 0.75,
}


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    sizes = {"sites": 2, "patients_per_site": 2, "public": 1, "test": 0, "size": 16}
    return {
        split: write_phantoms(PhantomSpec(**sizes, validation=more), tmp_path_factory.mktemp(split))
        for split, more in (("train", 0), ("validation", 4))
    }


def contents(run):
    """A report and a model's notes name their own study. Of weights, the values are compared."""
    files = {name: (run / "release" / name).read_bytes() for name in files_below(run / "release")}
    for name, content in files.items():
        if name.endswith(".safetensors"):
            files[name] = content[8 + int.from_bytes(content[:8], "little") :]
        elif name.endswith("model.json"):
            files[name] = json.loads(content) | {"made_by": None}
    return files | {"report.html": None, "privacy.json": None}


@pytest.mark.parametrize("trust", TRUSTS)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "cascade"))
        for name, own in methods().items()
        if own.by_rounds
    ],
)
def test_both_ways_give_the_same_release(
    name, trust, config, cohorts, backbone, finished, apart, tmp_path, monkeypatch, capsys
):
    method, here = methods()[name], tmp_path / "here"
    settings = BRIEF | {"method": name, "privacy.trust": trust, "data.cases": cohorts[method.split]}
    if method.needs_backbone:
        settings["model.backbone.name"] = str(backbone)
    if name == "cascade":  # Unless it believes these few patients, its later stages are idle.
        monkeypatch.setattr(Cascade, "_is_taught", lambda _, state: "taught" in state)
        monkeypatch.setattr(Cascade, "_choice", lambda *_: -1)
        for stage, (share, rounds) in SHARES.items():
            monkeypatch.setitem(SHARES, stage, (share, min(rounds, 2)))
    if method.split == "validation":
        settings["validation.models"] = json.dumps([str(finished / "release/model")])
    if reason := method.refused_trusts.get(trust):
        assert train(config, here, *words(settings)) == 2 and reason in capsys.readouterr().err
        return
    with seeded_noise():
        assert train(config, here, *words(settings)) == 0
    monkeypatch.setenv("MEDPRIV_HOME", f"{os.environ['MEDPRIV_HOME']}/other")
    apart(**settings)
    with seeded_noise():
        exchanges = finish_by_files(*SITES)

    assert contents(here) == contents(Path("run")) and len(contents(here)) > 2
    for run in (here, Path("run")):
        stated = read_statement(run)
        assert (stated["method"], stated["trust"], stated["epsilon"]) == (name, trust, 8)
        assert stated["private"] and stated["one_machine"] == (run == here)
        own = stated["sites" if method.split == "train" else "validation"]
        assert [(site, own[site]["patients"]) for site in own] == [("SiteA", 2), ("SiteB", 2)]
        for site in SITES:
            assert charged(spent(site)) == [sum(event["count"] for event in own[site]["events"])]
            assert own[site].get("rounds", 1) == exchanges
    assert 7.8 < independent_epsilon(own["SiteA"]["events"], 1e-5) <= 8
