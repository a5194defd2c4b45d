import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from medpriv import MedprivError
from medpriv.coordinator import probe, vote
from medpriv.features.backbone import load_backbone
from medpriv.planning.backbones import hollow_backbone
from medpriv.planning.noise import noise_of
from medpriv.planning.references import REFERENCES
from medpriv.planning.traffic import traffic_of
from medpriv.planning.work import Needs
from medpriv.study import room
from medpriv.study.config_file import find_config, load_config
from medpriv.study.outlines import stated_outline
from tests.helpers import medpriv, read_statement, train

SITES = ["--sites", "{North: 30, South: 22}"]
SHAPE = ["--shape", 240, 240, 155]
# Full batches are accounted for by a formula, which is quick.
FULL_BATCHES = {"federated.sampling_rate": "1", "dpsgd.sampling_rate": "1"}


def words(overrides):
    return [f"--{key}={value}" for key, value in overrides.items()]


def plan(capsys, *more):
    status = medpriv("plan", "--config", "lgg_probe", "--data.cases", "absent.csv", *more)
    return status, "".join(capsys.readouterr())


def test_every_method_and_trust_is_forecast_without_scans(capsys, offline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, text = plan(capsys, *SITES, *SHAPE, *words(FULL_BATCHES))
    ratios = re.findall(r"^ +(\w+) +(\w+) +[\d.]+ +(\d+) ", text, re.M)
    ratios = {(method, trust): int(ratio) for method, trust, ratio in ratios}
    assert status == 0 and len(ratios) == len(re.findall(r"\d GB +[\d.]+ [MG]B", text)) == 10
    # 52 patients over a multiplier of 0.603, which two sites add or one aggregator.
    assert (ratios["probe", "site"], ratios["probe", "aggregator"]) == (61, 86)
    assert "lgg_probe: Dice" in text and "hopeless" not in text and not [*tmp_path.iterdir()]


def test_a_hopeless_study_is_warned_of(capsys):
    status, text = plan(capsys, *SITES, *SHAPE, *words(FULL_BATCHES), "--privacy.epsilon", 0.3)
    assert status == 0 and "this study looks hopeless" in text


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (SHAPE, "--sites"),
        (SITES, "--shape"),
        ([*SITES, "--shape", 240, 0, 155], "--shape"),
        ([*SITES, "--shape", 10**9, 10**9, 10**9], "--shape"),
        ([*SITES, *SHAPE, "--spacing", 1, 1, "nan"], "--spacing"),
        ([*SITES, *SHAPE, "--public", 0], "needs public scans"),
        ([*SITES, *SHAPE, "--test", -1], "--test"),
        ([*SITES, *SHAPE, "--privacy.delta", 0.1], "1/patients"),
        ([*SHAPE, "--sites", "{North: 0}"], "sites.North"),
    ],
)
def test_bad_sizes_are_refused(capsys, more, cause):
    status, text = plan(capsys, *more)
    assert status == 2 and cause in text


@pytest.mark.parametrize(
    "overrides",
    [
        {"method": "probe", "privacy.trust": "secure_sum", "privacy.colluders": "0"},
        {"method": "pate", "teachers.per_site": "1"},
        {"method": "federated", **FULL_BATCHES},
        {"method": "dpsgd", **FULL_BATCHES},
    ],
    ids=lambda overrides: overrides["method"],
)
def test_the_forecast_is_that_of_the_run(config, backbone, overrides, tmp_path, monkeypatch):
    merged, merge = [], vote.merge_answers
    for module in (vote, probe):
        monkeypatch.setattr(
            module, "merge_answers", lambda *given: merged.append(merge(*given)) or merged[-1]
        )
    if overrides["method"] == "probe":
        overrides = overrides | {"model.backbone.name": str(backbone)}
    study = stated_outline(load_config(config, overrides), (24, 24, 10))
    study = replace(study, backbone=hollow_backbone(str(backbone)))
    assert train(config, tmp_path / "run", *words(overrides)) == 0

    noise, traffic = noise_of(study), traffic_of(study)
    for site in read_statement(tmp_path / "run")["sites"].values():
        assert noise.multiplier == pytest.approx(site["events"][0]["noise_multiplier"], rel=1e-4)
        assert not traffic or 0.5 < traffic.from_site / site["bytes_sent"] < 2
    if merged:
        assert 1 / noise.ratio == pytest.approx(merged[0].noise)


def test_a_hollow_backbone_has_the_real_ones_sizes(backbone, offline, caplog):
    def sizes(each):
        return each.cells, each.width, each.network.num_parameters()

    assert sizes(hollow_backbone(str(backbone))) == sizes(load_backbone(str(backbone)))
    assert sizes(hollow_backbone("nobody/nothing")) == (16, 1536, 22_056_576)
    assert "nobody/nothing is not on this machine" in caplog.text


@pytest.mark.parametrize(
    "series",
    [
        pytest.param(
            s,
            marks=[pytest.mark.slow] * (s.method in ("dpsgd", "federated")),
            id=s.codec or s.config,
        )
        for s in REFERENCES
    ],
)
def test_the_references_ratios_follow_from_their_configs(series):
    cohorts = {"lgg": [10, 29, 9, 22], "cheng": [34, 34, 33, 33], "hippocampus": [110]}
    sites = dict(zip("ABCD", cohorts[series.config.partition("_")[0]], strict=False))
    given = {"sites": sites, "data.cases": "absent.csv"}
    given |= {"codec.kind": series.codec, "votes.scans": 10} if series.codec else {}
    for epsilon, ratio, _ in series.points:
        config = load_config(find_config(Path(series.config)), given | {"privacy.epsilon": epsilon})
        assert (config.method, bool(config.model.backbone)) == series[:2]
        assert noise_of(stated_outline(config, (96, 96, 30))).ratio == pytest.approx(ratio, 0.03)


def test_a_dry_run_shows_the_forecast(config, tmp_path, capsys):
    assert train(config, tmp_path / "run", "--dry-run") == 0
    ratio = noise_of(stated_outline(load_config(config), (24, 24, 10))).ratio
    text = capsys.readouterr().out
    assert f"Signal to noise: {ratio:.2g}." in text and "of memory" in text and "sends" in text


def test_a_full_disk_is_refused_before_any_charge(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert train(config, tmp_path / "run") == 2
    assert f"{tmp_path / 'run'}: the study needs about" in capsys.readouterr().err
    assert not [*tmp_path.rglob("*.ledger"), *tmp_path.rglob("run.json")]


def test_little_room_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(room, "memory_limit", lambda: 2e9)
    places = tmp_path / "run", tmp_path / "scratch"
    assert not room.check_room(Needs(1, 1e9, 300, 300), *places)
    disk, memory = room.check_room(Needs(1, 3e9, 600, 600), *places)
    assert "on this disk" in disk and "3.0 GB of memory" in memory
    with pytest.raises(MedprivError, match=r"5\.0 GB of memory"):
        room.check_room(Needs(1, 5e9, 1, 1), *places)
