import json
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from medpriv.coordinator.maker import ModelMaker
from medpriv.privacy.ledger import Ledger
from tests.helpers import (
    ROOT,
    UNSAMPLED,
    read_rows,
    read_statement,
    spending,
    stop,
    train,
    write_rows,
)


def teachers(run):
    return {path: path.stat().st_mtime_ns for path in run.glob("private/sites/*/teachers/[!.]*")}


@pytest.fixture
def interrupted(config, tmp_path, monkeypatch):
    """A run that stopped after its votes were charged."""
    with monkeypatch.context() as patch:
        patch.setattr(ModelMaker, "train_student", stop)
        assert train(config, tmp_path / "run") == 130
    assert not (tmp_path / "run/release").exists()
    return tmp_path / "run"


@pytest.mark.slow
def test_a_killed_run_keeps_its_teachers_and_leaves_no_workers(config, tmp_path):
    slow = ["--teachers.training.steps", "30"]
    command = [sys.executable, ROOT / "train.py", "--config", config, "--output", tmp_path, *slow]
    process = psutil.Popen([*command, "--runtime.workers", "2"], stdout=subprocess.DEVNULL)
    while len(teachers(tmp_path)) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    workers = process.children()
    process.kill()
    process.wait()
    alive = psutil.wait_procs(workers, timeout=10)[1]
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    before = teachers(tmp_path)
    assert train(config, tmp_path, *slow) == 0
    assert before.items() <= teachers(tmp_path).items()
    assert len(teachers(tmp_path)) == 6
    assert [[run.events[0].count for run in runs] for runs in spending().values()] == [[2], [2]]


def test_the_student_may_change_on_resume_at_no_cost(config, interrupted):
    before = spending()
    shutil.rmtree(interrupted / "private/sites/sitea/teachers")
    assert train(config, interrupted, "--model.training.steps", 2) == 0
    assert spending() == before
    assert read_statement(interrupted)["epsilon"] == 8


def test_changed_settings_or_rows_are_refused(config, cohort, interrupted, tmp_path, refused):
    rows = read_rows(cohort)
    changes = {
        "privacy": ["--privacy.epsilon", 4],
        "codec": ["--codec.kind", "voxel"],
        "teachers": ["--teachers.per_site", 1],
        "control": ["--control"],
        "patient list": ["--data.cases", write_rows(tmp_path / "a.csv", rows[1:])],
        "public scans": ["--data.cases", write_rows(tmp_path / "b.csv", rows[:7] + rows[8:])],
    }
    for name, change in changes.items():
        assert name in refused(train, config, interrupted, *change)


def test_a_lost_or_replaced_ledger_is_refused(config, interrupted, home, refused):
    (path := home / "ledgers/sitea.ledger").unlink()
    assert str(path) in refused(train, config, interrupted)
    Ledger.open_or_create(path)
    assert str(path) in refused(train, config, interrupted)


def test_a_run_is_not_resumed_in_a_home_that_lacks_its_ledgers(
    config, interrupted, tmp_path, monkeypatch, refused
):
    monkeypatch.setenv("MEDPRIV_HOME", str(tmp_path / "another home"))
    assert "sitea.ledger" in refused(train, config, interrupted)


@pytest.mark.usefixtures("believed_votes")
@pytest.mark.parametrize("damaged", [False, True])
def test_the_students_checkpoint_is_used_unless_damaged(config, tmp_path, monkeypatch, damaged):
    with monkeypatch.context() as patch:
        patch.setattr("medpriv.study.run.rename_durably", lambda *_: None)
        train(config, tmp_path)
    (checkpoint,) = tmp_path.glob("private/checkpoints/*.ckpt")
    if damaged:
        checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    before = checkpoint.stat().st_mtime_ns
    assert train(config, tmp_path) == 0
    assert (checkpoint.stat().st_mtime_ns != before) == damaged


@pytest.mark.usefixtures("believed_votes")
@pytest.mark.parametrize("method", ["pate", "dpsgd", "federated"])
def test_a_non_private_checkpoint_cannot_become_a_private_release(
    config, tmp_path, monkeypatch, refused, method
):
    raw, private, options = tmp_path / "raw", tmp_path / "private", ["--method", method, *UNSAMPLED]
    assert train(config, raw, "--method", "nonprivate") == 0
    shutil.rmtree(raw / "release")
    monkeypatch.setenv("MEDPRIV_HOME", str(tmp_path / "home"))  # The record is no help here.
    (checkpoint,) = raw.glob("private/checkpoints/*")
    assert "method" in refused(train, config, raw, *options)
    state = json.loads((raw / "private/run.json").read_text())
    (raw / "private/run.json").unlink()
    assert "run.json" in refused(train, config, raw, *options)

    # Even in a private run of the same study and network, the checkpoint is not taken up.
    with pytest.MonkeyPatch.context() as patch:
        same_name = SimpleNamespace(token_hex=lambda _: state["study"])
        patch.setattr("medpriv.study.run_folder.secrets", same_name)
        patch.setattr(ModelMaker, "new_model", stop)
        assert train(config, private, *options) == 130
    marked = torch.load(checkpoint)
    for weight in marked["state_dict"].values():
        weight.fill_(1000)
    (private / "private/checkpoints").mkdir(exist_ok=True)
    torch.save(marked, private / "private/checkpoints" / checkpoint.name)
    assert train(config, private, *options) == 0
    released = load_file(private / "release/model/weights.safetensors")
    assert max(weight.abs().max() for weight in released.values()) < 100
    assert all(site["events"] for site in read_statement(private)["sites"].values())


@pytest.mark.usefixtures("believed_votes")
def test_copies_of_a_run_get_one_noise_draw_from_the_aggregator(config, tmp_path, monkeypatch):
    options = ["--privacy.trust", "aggregator", "--privacy.ledgers", tmp_path / "ledgers"]
    with monkeypatch.context() as patch:
        patch.setattr("medpriv.rounds.loop.noisy_sum", stop)
        assert train(config, tmp_path / "a", *options) == 130
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert [train(config, tmp_path / name, *options) for name in "ab"] == [0, 0]
    # A student's checkpoint is named by the noisy codes that it learned from.
    assert len({path.name for path in tmp_path.glob("*/private/checkpoints/*.ckpt")}) == 1
    assert (tmp_path / "ledgers/sitea.ledger").stat().st_mode & 0o077 == 0
