import re

import pytest

from tests.helpers import (
    files_below,
    independent_epsilon,
    read_rows,
    train,
    write_rows,
)


@pytest.fixture
def refused(refused, config, tmp_path):
    """Run a study that must be refused before it begins, and return its message."""

    def run(*overrides, config=config):
        message = refused(train, config, tmp_path / "run", *overrides)
        assert not (tmp_path / "run/private/run.json").exists()
        return message

    return run


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("--privacy.epsilom 4", "privacy.epsilom.*privacy.epsilon"),
        ("--codec.blurr 4", "codec.blurr.*codec.blur"),
        ("--privacy.epsilon -1", "privacy.epsilon: "),
        ("--privacy.epsilon", "privacy.epsilon: "),
        ("--privacy.delta 0.17", "1/6"),
        (f"--privacy.delta {1 / 6}", "1/6"),
        ("--privacy.lifetime_epsilon 7", "cap of epsilon 7"),
        ("--painting.contrast {t9:\t[0,1]}", "painting.contrast.*t9"),
        ("--data.cases nowhere.csv", "nowhere.csv: "),
        ("--data.channels [a]", "2 channel"),
        ("--model.network.patch [25,24]", "model.network: "),
        ("--data.spacing [0.001,1,1]", "data.spacing.0"),
        ("--data.classes [a,a]", "data.classes"),
        ("--seed 2024-13-01", "--seed: "),
        ("--method guess", "guess.*pate"),
        ("--method dpsgd --privacy.trust secure_sum", "secure_sum"),
        ("--method nonprivate --control", "control"),
        ("--runtime.accelerator mps", "runtime.accelerator"),
        ("stray", "'stray'"),
    ],
)
def test_bad_settings(refused, overrides, message):
    assert re.search(message, refused(*overrides.replace(" ", "|").replace("\t", " ").split("|")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metod: pate", "metod.*method"),
        ("privacy:\n  epsilon: 1\n  epsilon: 80", "bad.yaml: .*epsilon"),
        ("a: [", "bad.yaml: "),
        ("", "bad.yaml: "),
        ("method: pate", "--data.cases"),
    ],
)
def test_bad_config_files(refused, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    assert re.search(message, refused(config=tmp_path / "bad.yaml"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "gone.nii.gz"}, "gone.nii.gz: "),
        ({"split": "test"}, "phantom0000.*split"),
        ({"site": "SiteB"}, "phantom0000.*site"),
        ({"patient": "alias"}, "phantom0000.*alias"),
    ],
)
def test_bad_manifests(refused, cohort, tmp_path, change, message):
    rows = read_rows(cohort)
    manifest = write_rows(tmp_path / "bad.csv", [*rows, rows[0] | change])
    assert re.search(message, refused("--data.cases", manifest))


def test_pate_needs_public_scans(refused, cohort, tmp_path):
    rows = [row for row in read_rows(cohort) if row["split"] != "public"]
    assert "'public'" in refused("--data.cases", write_rows(tmp_path / "bad.csv", rows))


def test_a_dry_run_shows_the_cost_and_writes_nothing(config, tmp_path, home, capsys):
    assert train(config, tmp_path / "run", "--dry-run", "--privacy.ledgers", tmp_path / "l") == 0
    shown = capsys.readouterr().out
    rows = re.findall(r"(Site[AB]) +3 +([\d.]+) +8 +1e-05", shown)
    assert [site for site, _ in rows] == ["SiteA", "SiteB"]
    events = [{"sampling_rate": 1, "noise_multiplier": float(rows[0][1]), "count": 2}]
    assert independent_epsilon(events, 1e-5) == pytest.approx(8, abs=0.1)
    assert [*tmp_path.iterdir(), *home.iterdir()] == []


def test_a_finished_run_is_never_overwritten(config, finished, capsys):
    def snapshot():
        return {name: (finished / name).read_bytes() for name in files_below(finished)}

    before = snapshot()
    assert train(config, finished) == 2
    assert str(finished) in capsys.readouterr().err
    assert snapshot() == before
