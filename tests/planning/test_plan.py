import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from medpriv import MedprivError
from medpriv.features.backbone import load_backbone
from medpriv.planning.backbones import hollow_backbone
from medpriv.planning.method import forecast_of
from medpriv.planning.work import Needs, needs_of
from medpriv.rounds.halves import CoordinatorHalf
from medpriv.study import room
from medpriv.study.config_file import find_config, load_config
from medpriv.study.sizing import stated_sizes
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
    assert status == 0 and len(ratios) == len(re.findall(r"\d GB +[\d.]+ [MG]B", text)) == 13
    # 52 patients over a multiplier of 0.603, which two sites add or one aggregator.
    assert (ratios["probe", "site"], ratios["probe", "aggregator"]) == (61, 86)
    assert "Dice" not in text and "hopeless" not in text and not [*tmp_path.iterdir()]


def test_a_hopeless_study_is_warned_of(capsys):
    status, text = plan(capsys, *SITES, *SHAPE, *words(FULL_BATCHES), "--privacy.epsilon", 0.3)
    assert status == 0 and "hopeless" in text


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (SHAPE, "--sites"),
        (SITES, "--shape"),
        ([*SITES, "--shape", 240, 0, 155], "--shape"),
        ([*SITES, "--shape", 10**9, 10**9, 10**9], "--shape"),
        ([*SITES, *SHAPE, "--spacing", 1, 1, "nan"], "--spacing"),
        ([*SITES, *SHAPE, "--public", 0], "--public"),
        ([*SITES, *SHAPE, "--test", -1], "--test"),
        ([*SITES, *SHAPE, "--privacy.delta", 0.1], "delta"),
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
    sums, update = [], CoordinatorHalf.update
    monkeypatch.setattr(CoordinatorHalf, "update", lambda *a: sums.append(a[-1]) or update(*a))
    if overrides["method"] == "probe":
        overrides = overrides | {"model.backbone.name": str(backbone)}
    forecast = forecast_of(stated_sizes(load_config(config, overrides), (24, 24, 10)))
    assert train(config, tmp_path / "run", *words(overrides)) == 0

    noise = forecast.noise()
    for site in read_statement(tmp_path / "run")["sites"].values():
        assert noise.multiplier == pytest.approx(site["events"][0]["noise_multiplier"], rel=1e-4)
        assert not forecast.method.by_rounds or 0.5 < forecast.received() / site["bytes_sent"] < 2
    if overrides["method"] in ("probe", "pate"):
        assert 1 / noise.ratio == pytest.approx(sums[0].noise_on_mean)


def test_a_hollow_backbone_has_the_real_ones_sizes(backbone, offline, caplog):
    def sizes(each):
        return each.cells, each.width, each.network.num_parameters()

    assert sizes(hollow_backbone(str(backbone))) == sizes(load_backbone(str(backbone)))
    assert sizes(hollow_backbone("nobody/nothing")) == (16, 1536, 22_056_576)
    assert "nobody/nothing" in caplog.text


def test_time_and_disk_grow_with_the_patients_and_memory_does_not():
    def needs(patients):
        given = {"sites": {"A": patients}, "data.cases": "absent.csv", **FULL_BATCHES}
        study = stated_sizes(load_config(find_config(Path("lgg_federated")), given), (96, 96, 30))
        return needs_of(forecast_of(study), study.sites, coordinating=False)

    few, many = needs(100), needs(1000)
    assert 8 < many.seconds / few.seconds <= 10 and many.scratch == pytest.approx(10 * few.scratch)
    assert many.memory == few.memory and needs(100) == few


def test_a_dry_run_shows_the_forecast(config, tmp_path, capsys):
    assert train(config, tmp_path / "run", "--dry-run") == 0
    ratio = forecast_of(stated_sizes(load_config(config), (24, 24, 10))).noise().ratio
    text = capsys.readouterr().out
    assert f" {ratio:.2g}." in text and len(re.findall(r"\d [kMG]B", text)) >= 5


def test_a_full_disk_is_refused_before_any_charge(config, tmp_path, refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert f"{tmp_path / 'run'}: " in refused(train, config, tmp_path / "run")
    assert not [*tmp_path.rglob("run.json")]


def test_little_room_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2e9))
    places = tmp_path / "run", tmp_path / "scratch"
    assert not room.check_room(Needs(1, 1e9, 300, 300), *places)
    disk, memory = room.check_room(Needs(1, 3e9, 600, 600), *places)
    assert "1.2 kB" in disk and "3.0 GB" in memory
    with pytest.raises(MedprivError, match=r"5\.0 GB"):
        room.check_room(Needs(1, 5e9, 1, 1), *places)
