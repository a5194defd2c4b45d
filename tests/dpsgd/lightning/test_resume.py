import itertools
import pickle
import pkgutil
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from medpriv import BudgetError, MedprivError
from tests.dpsgd.support import Module, Validated, loader, privacy, releases, trainer
from tests.helpers import ROOT


def crash_after(steps, **options):
    """Checkpoint every 4 steps of 12, and crash."""

    def crash(trainer, *_):
        if trainer.global_step == steps:
            raise OSError("crash")

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    callbacks = (privacy(**options), saver, LambdaCallback(on_train_batch_start=crash))
    with pytest.raises(OSError, match="crash"):
        trainer(*callbacks, max_steps=12, enable_checkpointing=True).fit(Module(), loader())


def resume(callback, **options):
    fit = trainer(callback, **{"max_steps": 12} | options)
    fit.fit(Module(), loader(), ckpt_path="saved/step=4.ckpt")
    return fit.global_step


@pytest.mark.parametrize("schedule", ["pur", "geometric"])
def test_lost_steps_stay_charged_and_the_run_stops_even_with_min_epochs(schedule):
    crash_after(7, schedule=schedule)
    assert resume(callback := privacy(schedule=schedule), min_epochs=50, min_steps=12) == 4 + 5
    assert (releases(callback), callback.statement()["epsilon"]) == (12, 8)
    with pytest.warns(UserWarning, match="budget is spent"):
        assert resume(callback := privacy(schedule=schedule)) == 4
    assert releases(callback) == 12


def test_a_changed_plan_is_a_new_run_that_adds_up():
    crash_after(5)
    callback = privacy(epsilon=2)
    assert resume(callback, max_steps=10) == 10
    site = callback.statement()["sites"]["local"]
    assert (site["epsilon"], site["accounting"], releases(callback)) == (10, "sum", 5 + 6)
    assert site["runs"][1]["events"][0]["count"] == 6


def test_a_moved_ledger_must_be_named(home):
    crash_after(5)
    shutil.move(home / "ledgers/local.ledger", "moved.ledger")
    with pytest.raises(MedprivError, match="missing or older"):
        resume(privacy())
    assert resume(callback := privacy(ledger="moved.ledger")) == 11
    assert (callback.statement()["epsilon"], releases(callback)) == (8, 12)


def test_a_run_goes_on_after_its_home_has_moved(home, monkeypatch):
    crash_after(5)
    monkeypatch.setenv("MEDPRIV_HOME", shutil.move(home, "moved"))
    assert resume(callback := privacy()) == 11
    assert (callback.statement()["epsilon"], releases(callback)) == (8, 12)


@pytest.mark.filterwarnings("ignore:This run")
def test_a_module_that_asks_for_its_length_early_still_resumes_its_ledger():
    class Early(Module):
        def setup(self, stage):
            assert self.trainer.estimated_stepping_batches == 12

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    length = {"max_steps": -1, "max_epochs": 4}
    trainer(privacy(), saver, enable_checkpointing=True, **length).fit(Early(), loader())
    trainer(callback := privacy(), **length).fit(Early(), loader(), ckpt_path="saved/step=9.ckpt")
    assert (releases(callback), callback.statement()["epsilon"]) == (12, 8)


def test_an_outdated_copy_of_the_ledger_is_refused(home):
    crash_after(5)
    shutil.copy(home / "ledgers/local.ledger", "copy.ledger")
    resume(privacy())
    with pytest.raises(MedprivError, match="outdated copy"):
        resume(privacy(ledger="copy.ledger"))


def test_a_ledger_that_was_restored_with_its_checkpoint_is_refused():
    crash_after(5, ledger="site.ledger")
    shutil.copy("site.ledger", "backup")
    resume(privacy())
    shutil.copy("backup", "site.ledger")
    with pytest.raises(MedprivError, match="older copy"):
        resume(privacy())


@pytest.fixture(params=["format1", "format2"])
def earlier_release(request):
    """A module has had a fit at epsilon 8, and half of one at epsilon 2 in another ledger."""
    shutil.copytree(ROOT / "tests/fixtures/record" / request.param, ".", dirs_exist_ok=True)


def figures(callback):
    return callback.statement()["epsilon"], releases(callback)


def test_an_earlier_releases_fit_goes_on_with_all_that_its_weights_cost(earlier_release, home):
    (fit := trainer(callback := privacy(epsilon=2))).fit(
        Module(), loader(), ckpt_path="second.ckpt"
    )
    assert (fit.global_step, figures(callback)) == (6, (10, 12))
    fit.save_checkpoint("new.ckpt")
    trainer(callback := privacy(epsilon=1)).fit(Module(), loader())
    assert figures(callback) == (11, 18)
    (home / "register.sqlite").unlink()
    trainer(callback := privacy(epsilon=2)).fit(Module(), loader(), ckpt_path="new.ckpt")
    assert figures(callback) == (11, 18)


@pytest.mark.parametrize("is_validated_first", [False, True])
def test_an_earlier_releases_checkpoint_starts_a_new_run(earlier_release, is_validated_first):
    module, callback = Validated(), privacy(epsilon=1, cohort="others")
    if is_validated_first:
        trainer(privacy()).validate(module, loader(), ckpt_path="second.ckpt", verbose=False)
    trainer(callback).fit(module, loader(), ckpt_path=None if is_validated_first else "second.ckpt")
    assert callback.statement()["epsilon"] == 11


def test_an_earlier_releases_cap_and_named_patients_are_kept():
    shutil.copytree(ROOT / "tests/fixtures/record/format2", ".", dirs_exist_ok=True)
    ids = list("ABCDEFGHIJKL")
    trainer(callback := privacy(patient_ids=ids)).fit(Module(), loader(), ckpt_path="capped.ckpt")
    assert figures(callback) == (8, 6)
    with pytest.raises(BudgetError, match="lifetime cap"):
        trainer(privacy(epsilon=5, patient_ids=ids)).fit(Module(), loader())
    with pytest.raises(MedprivError, match="pickled"):
        trainer(pickle.loads(pickle.dumps(privacy(patient_ids=ids)))).fit(Module(), loader())


def test_a_checkpoint_trained_without_privacy_is_refused():
    (plain := trainer()).fit(Module(), loader())
    plain.save_checkpoint("saved/step=4.ckpt")
    with pytest.raises(MedprivError, match="not private"):
        resume(privacy())


STOPS = {
    "in a lot": "medpriv.dpsgd.run.PrivateRun.lot_gradients",
    "during a charge": "medpriv.privacy.account.Account.charge",
    "before an update": "tests.dpsgd.support.Module.on_before_optimizer_step",
}


@pytest.mark.parametrize("step", [4, 6])
@pytest.mark.parametrize("moment", STOPS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_loses_no_step(number, moment, step, monkeypatch, caplog):
    original, calls = pkgutil.resolve_name(STOPS[moment]), itertools.count(1)

    def signalling(*arguments, **options):
        if next(calls) == step:
            signal.raise_signal(number)
        return original(*arguments, **options)

    monkeypatch.setattr(STOPS[moment], signalling)
    with pytest.raises(SystemExit):
        trainer(stopped := privacy(), max_steps=12).fit(Module(), loader())
    (saved,) = Path("checkpoints").iterdir()
    assert torch.load(saved)["global_step"] == releases(stopped) >= step - 1
    assert f"Stopped after step {releases(stopped)}" in caplog.text
    (fit := trainer(callback := privacy(), max_steps=12)).fit(Module(), loader(), ckpt_path=saved)
    assert (fit.global_step, releases(callback), callback.statement()["epsilon"]) == (12, 12, 8)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_resumed_run_says_how_many_steps_were_lost(caplog):
    crash_after(7)
    assert resume(privacy()) == 9
    assert "3 step(s) were charged" in caplog.text and "after step 9 instead of 12" in caplog.text
