import pytest

from medpriv.privacy.ledger import Ledger
from medpriv.methods.pate.teachers import Teacher
from medpriv.study.config_file import STOCK, config_keys, load_config
from tests.helpers import ROOT, files_below, read_rows, read_statement, train, write_rows


@pytest.fixture
def refused(config, tmp_path, capsys, monkeypatch):
    """Run a study that must stop with status 2 before any training, and return its message."""

    def run(*overrides, config=config):
        with monkeypatch.context() as patch:
            patch.setattr(Teacher, "train", None)
            assert train(config, tmp_path / "run", *overrides) == 2
        assert not (tmp_path / "run/private/run.json").exists()
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("--privacy.epsilom 4", "unknown setting privacy.epsilom. Did you mean privacy.epsilon?"),
        ("--codec.blurr 4", "Did you mean codec.blur?"),
        ("--privacy.epsilon -1", "privacy.epsilon: Input should be greater than 0"),
        ("--privacy.epsilon", "privacy.epsilon: expected a number"),
        ("--privacy.delta 0.17", "1/patients (1/6)"),
        (f"--privacy.delta {1 / 6}", "1/patients (1/6)"),
        ("--privacy.lifetime_epsilon 7", "above its lifetime cap"),
        ("--painting.contrast {t9:\t[0,1]}", "t9, which is not a channel"),
        ("--data.cases nowhere.csv", "nowhere.csv: cannot read"),
        ("--data.channels [a]", "2 channel(s) where 1 are expected"),
        ("--model.network.patch [25,24]", "multiple of 2"),
        ("--data.spacing [0.001,1,1]", "data.spacing.0"),
        ("--data.classes [a,a]", "only once"),
        ("--seed 2024-13-01", "not valid YAML"),
        ("--method nonprivate --privacy.ledgers x", "no ledger can account"),
        ("stray", "'stray' is not a setting"),
    ],
)
def test_bad_settings(refused, overrides, message):
    assert message in refused(*overrides.replace(" ", "|").replace("\t", " ").split("|"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metod: pate", "Did you mean method?"),
        ("privacy:\n  epsilon: 1\n  epsilon: 80", "epsilon appears twice"),
        ("a: [", "not valid YAML"),
        ("", "YAML mapping"),
        ("method: pate", "--data.cases"),
    ],
)
def test_bad_config_files(refused, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    assert message in refused(config=tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "gone.nii.gz"}, "gone.nii.gz: the file is missing"),
        ({"split": "test"}, "phantom0000 is in two splits"),
        ({"site": "SiteB"}, "phantom0000 is in two sites"),
        ({"patient": "alias"}, "filed under phantom0000 and alias"),
    ],
)
def test_bad_manifests(refused, cohort, tmp_path, change, message):
    rows = read_rows(cohort)
    manifest = write_rows(tmp_path / "bad.csv", [*rows, rows[0] | change])
    assert message in refused("--data.cases", manifest)


def test_pate_needs_public_scans(refused, cohort, tmp_path):
    rows = [row for row in read_rows(cohort) if row["split"] != "public"]
    assert "split 'public'" in refused("--data.cases", write_rows(tmp_path / "bad.csv", rows))


def test_standing_ledgers_charge_every_try_up_to_their_cap(refused, config, tmp_path):
    standing = ["--privacy.ledgers", tmp_path / "ledgers", "--privacy.lifetime_epsilon", 20]
    for name in ("first", "second"):
        assert train(config, tmp_path / name, *standing) == 0
    assert read_statement(tmp_path / "second")["epsilon"] == 16
    assert "At most 4 is left" in refused(*standing)
    assert "At most 4 is left" in refused(*standing, "--dry-run")
    assert len(Ledger(tmp_path / "ledgers/sitea.ledger").runs()) == 2


def test_a_dry_run_shows_the_cost_and_writes_nothing(config, tmp_path, capsys):
    assert train(config, tmp_path / "run", "--dry-run", "--privacy.ledgers", tmp_path / "l") == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("Train 6 teachers", "Sensitivity", "mean code", "1e-05"))
    assert list(tmp_path.iterdir()) == []


def test_a_finished_run_is_never_overwritten(config, finished, capsys):
    def snapshot():
        return {name: (finished / name).read_bytes() for name in files_below(finished)}

    before = snapshot()
    assert train(config, finished) == 2
    assert "finished run" in capsys.readouterr().err
    assert snapshot() == before


def test_an_override_keeps_the_rest_of_its_groups_defaults(tmp_path):
    (tmp_path / "c.yaml").write_text("data: {cases: a.csv}\nprivacy: {delta: 1e-6}")
    overrides = {"teachers.training.steps": "5", "codec.blur": "2", "output": "007"}
    config = load_config(tmp_path / "c.yaml", overrides)
    assert (config.teachers.training.steps, config.teachers.training.batch_size) == (5, 8)
    assert (config.codec.blur, config.privacy.delta, config.output.name) == (2, 1e-6, "007")


@pytest.mark.parametrize("path", sorted(STOCK.glob("*.yaml")), ids=lambda path: path.stem)
def test_stock_configs_are_valid_and_have_their_own_output(path):
    assert load_config(path).output.name == path.stem


def test_every_setting_is_in_the_reference():
    reference = (ROOT / "docs/config.md").read_text()
    names = {key.rpartition(".")[2] for key in config_keys()}
    assert [name for name in names if f"{name}`" not in reference] == []
