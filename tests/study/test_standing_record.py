"""With no option set, a patient's spending follows them from run to run."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.helpers import ROOT, independent_epsilon, medpriv, read_statement, spending, train
from tests.study.support import rows, save, scan_of, stated, study, write_config
from tests.volumes.dicom_support import write_series

pytestmark = pytest.mark.usefixtures("in_own_folder")


def test_runs_of_every_kind_in_new_folders_add_up():
    cases = rows("ann bob") + rows("open", "public")
    for number, method in enumerate(["dpsgd", "pate", "federated"], 1):
        assert study(method, cases, "--privacy.epsilon", number, method=method) == 0
    vote = ["--run", "pate", "--input", "open.nii.gz", "--output", "vote", "--epsilon", 4]
    assert medpriv("vote", *vote) == 0
    scoring = ["--config", write_config("scored", rows("ann bob", "validation"))]
    assert medpriv("validate", *scoring, "--model", "pate/release/model", "--output", "scores") == 0
    runs = [read_statement(Path(name)) for name in ("dpsgd", "pate", "federated", "vote", "scores")]
    assert [run["run_epsilon"] for run in runs] == [1, 2, 3, 4, 8]
    assert [run["epsilon"] for run in runs] == [1, 3, 6, 10, 18]
    assert runs[-1]["delta"] == pytest.approx(5e-5)
    for run in runs[-1]["validation"]["North"]["runs"]:
        assert 0.98 < independent_epsilon(run["events"], 1e-5) / run["epsilon"] <= 1


def test_new_patients_start_from_zero_and_one_old_patient_is_enough_to_count():
    assert study("a", rows("ann bob")) == study("b", rows("cat dan")) == 0
    assert study("c", rows("eve fay", site="South") + rows("ann", site="West")) == 0
    assert [stated(name) for name in "abc"] == [8, 8, 16]


def rescaled(values):
    return 3 * values + 50


def turned(values):
    return values[::-1].swapaxes(0, 1).copy()


@pytest.mark.parametrize("change", [np.copy, rescaled, turned])
def test_a_copied_scan_under_a_new_id_site_and_cohort_brings_its_spending(change):
    assert study("first", rows("ann bob")) == 0
    cases = rows("cat dan", site="South")
    cases[0]["image"] = save("copy.nii.gz", change(scan_of("ann")[0]))
    assert study("second", cases, "--data.cohort", "trial") == 0
    assert stated("second") == 16


@pytest.mark.parametrize(
    "where", [{}, {"site": "South"}, *({"split": s} for s in ("validation", "test", "public"))]
)
def test_one_scan_under_two_ids_is_refused(refused, where):
    cases = rows("ann bob cat") + rows("twin", **where)
    cases[-1]["image"] = save("twin.nii.gz", rescaled(scan_of("bob")[0]))
    message = refused(study, "run", cases)
    assert "bob" in message and "twin" in message


def from_dicom(people, patient_ids):
    cases = rows(people)
    for case, patient_id in zip(cases, patient_ids.split(), strict=True):
        values = scan_of(name := case["patient"])[0]
        case["image"] = str(write_series(name, values, np.eye(4), patient=patient_id)[0].absolute())
    return cases


def test_a_dicom_patient_id_makes_one_person_within_a_run_and_across_runs(refused):
    twice = from_dicom("ann bob cat dan", "70311 70522 70311 70833")
    message = refused(study, "run", twice)
    assert "ann" in message and "cat" in message
    assert study("run", twice, "--data.dicom_ids_are_unique", "false", "--dry-run") == 0
    assert study("first", twice[:2]) == study("second", twice[2:]) == 0
    assert stated("second") == 16


def test_cohorts_that_share_their_ids_stay_apart_once_they_are_named():
    assert study("a", rows("ann bob", ids="1 2"), "--data.cohort", "glioma") == 0
    assert study("b", rows("cat dan", ids="1 2"), "--data.cohort", "stroke") == 0
    assert study("c", rows("eve fay", ids="2 3"), "--data.cohort", "Glioma") == 0
    assert [stated(name) for name in "abc"] == [8, 8, 16]


def test_relative_ledgers_start_at_the_configs_folder(tmp_path, monkeypatch):
    config = write_config("study", rows("ann bob"))
    config.write_text(config.read_text() + yaml.safe_dump({"privacy": {"ledgers": "kept"}}))
    for folder in (tmp_path / "here", tmp_path / "there"):
        folder.mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("MEDPRIV_HOME", str(folder / "home"))  # Only the ledgers are shared.
        assert train(config, "run") == 0
    assert stated("run") == 16 and len(spending(tmp_path / "kept")["north"]) == 2


def test_ledgers_that_a_relative_path_used_to_mean_are_not_left_behind(refused):
    cases = rows("ann bob")
    assert study("first", cases, "--privacy.ledgers", "kept") == 0
    (config := Path("configs/study.yaml")).parent.mkdir()
    config.write_text(write_config("second", cases).read_text() + "privacy: {ledgers: kept}\n")
    assert "privacy.ledgers" in refused(train, config, "second")


def test_a_run_that_names_other_ledgers_still_counts():
    assert study("first", rows("ann bob"), "--privacy.ledgers", "theirs") == 0
    assert study("second", rows("ann bob")) == 0 and stated("second") == 16


def test_a_control_and_a_dry_run_leave_no_record(home):
    cases = rows("ann bob") + rows("open", "public")
    assert study("control", cases, "--control") == study("dry", cases, "--dry-run") == 0
    assert not list(home.iterdir())


def test_the_demo_states_epsilon_8_each_time_and_its_teachers_vote_on_its_test_scans(home):
    small = ["--data.phantoms", "{sites: 1, patients_per_site: 2, public: 1, test: 1, size: 24}"]
    small += ["--teachers.training.steps=1", "--codec.kind=lowpass", "--model.training.steps=1"]
    small += ["--painting.pretraining_steps=1", "--runtime.workers=1"]
    for name in ("first", "second"):
        assert train("demo", name, *small) == 0
        assert stated(name) == 8 and "Mean Dice" in Path(name, "release/report.html").read_text()
    scans = "first/private/phantoms/images/test"
    assert medpriv("vote", "--run=first", "--input", scans, "--output=more", "--epsilon=1") == 0
    assert stated("more") == 9 and not list(home.iterdir())


def test_a_home_that_cannot_be_written_is_refused_before_any_training(monkeypatch, refused):
    Path("file").touch()
    monkeypatch.setenv("MEDPRIV_HOME", str(Path("file/home").absolute()))
    assert "MEDPRIV_HOME" in refused(study, "run", rows("ann bob"))


@pytest.mark.parametrize(("run", "charged"), [("unfinished", 8), ("rounds", 0)])
def test_an_imported_run_of_the_first_release_counts_in_later_runs(monkeypatch, run, charged):
    """A coordinator's folder knows its public patient, and none of the sites' own."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format1", "old"))
    assert medpriv("ledger", "--import", run) == 0
    assert train("study.yaml", "new", "--codec.kind", "lowpass") == 0
    assert stated("new") == charged + 8


def test_an_imported_pooled_run_follows_its_own_patients_only(monkeypatch, refused):
    """The second release left one ledger, which listed nobody, and none for the sites."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/pooled_run", "old"))
    rows("ann bob open")  # The scans that its manifest lists.
    assert medpriv("ledger", "--import") == 0
    assert study("same", rows("ann cat", site="South")) == study("others", rows("dan eve")) == 0
    assert (stated("same"), stated("others")) == (16, 8)
    assert "open" in refused(study, "exposed", rows("open fay"))


@pytest.mark.parametrize("start", ["run", "copied.safetensors"])
def test_an_old_release_as_a_start_costs_its_own_patients_nothing_more(monkeypatch, start):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/pooled_run", "old"))
    rows("ann bob open")
    if start != "run":
        shutil.copy("run/release/model/weights.safetensors", start)
        assert medpriv("ledger", "--import") == 0
    options = ["--model.weights", start, "--privacy.epsilon", 1]
    assert study("same", rows("ann bob"), *options) == study("new", rows("cat dan"), *options) == 0
    assert stated("same") == stated("new") == 9
