import itertools
import pkgutil
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from medpriv import BudgetError, MedprivError
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.tables import Cap
from tests.dpsgd.support import Module, loader, privacy, releases, trainer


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


@pytest.mark.filterwarnings("ignore:This is a new run")
def test_a_changed_plan_is_a_new_run_that_adds_up():
    crash_after(5)
    callback = privacy(epsilon=2)
    assert resume(callback, max_steps=10) == 10
    site = callback.statement()["sites"]["local"]
    assert (site["epsilon"], site["accounting"], releases(callback)) == (10, "sum", 5 + 6)
    assert site["runs"][1]["events"][0]["count"] == 6


@pytest.mark.parametrize("same_callback", [True, False])
def test_a_second_fit_adds_up(same_callback):
    trainer(first := privacy()).fit(module := Module(), loader())
    with pytest.warns(UserWarning, match="already cost epsilon 8"):
        trainer(second := first if same_callback else privacy()).fit(module, loader())
    assert (second.statement()["epsilon"], second.statement()["delta"]) == (16, 2e-5)


def test_bare_weights_are_counted_through_a_standing_ledger_up_to_its_cap():
    Ledger.open_or_create(Path("site.ledger"), Cap(epsilon=20))
    (fit := trainer(privacy(ledger="site.ledger"))).fit(Module(), loader())
    fit.save_checkpoint("bare.ckpt", weights_only=True)
    (module := Module()).load_state_dict(torch.load("bare.ckpt")["state_dict"])
    trainer(callback := privacy(ledger="site.ledger")).fit(module, loader())
    assert (callback.statement()["epsilon"], releases(callback)) == (16, 12)
    with pytest.raises(BudgetError, match="4 is left"):
        trainer(privacy(ledger="site.ledger")).fit(Module(), loader())


def test_a_moved_ledger_must_be_named():
    crash_after(5)
    shutil.move(next(Path("privacy").glob("*.ledger")), "moved.ledger")
    with pytest.raises(MedprivError, match="missing or older"):
        resume(privacy())
    assert resume(callback := privacy(ledger="moved.ledger")) == 11
    assert callback.statement()["epsilon"] == 8


@pytest.mark.filterwarnings("ignore:This is a new run", "ignore:No patient_ids")
def test_a_network_reused_in_a_new_module_keeps_its_cost():
    trainer(privacy(patient_ids=None)).fit(first := Module(), loader())
    trainer(callback := privacy()).fit(Module(first.network), loader())
    statement = callback.statement()
    assert (statement["epsilon"], statement["one_item_per_patient_assumed"]) == (16, True)


@pytest.mark.filterwarnings("ignore:This run")
def test_a_module_that_asks_for_its_length_early_still_resumes_its_ledger():
    class Early(Module):
        def setup(self, stage):
            assert self.trainer.estimated_stepping_batches == 12

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    length = {"max_steps": -1, "max_epochs": 4}
    trainer(privacy(), saver, enable_checkpointing=True, **length).fit(Early(), loader())
    trainer(callback := privacy(), **length).fit(Early(), loader(), ckpt_path="saved/step=9.ckpt")
    assert (releases(callback), len(list(Path("privacy").glob("*.ledger")))) == (12, 1)


def test_an_outdated_copy_of_the_ledger_is_refused():
    crash_after(5)
    shutil.copy(next(Path("privacy").glob("*.ledger")), "copy.ledger")
    resume(privacy())
    with pytest.raises(MedprivError, match="outdated copy"):
        resume(privacy(ledger="copy.ledger"))


def test_a_checkpoint_trained_without_privacy_is_refused():
    (plain := trainer()).fit(Module(), loader())
    plain.save_checkpoint("saved/step=4.ckpt")
    with pytest.raises(MedprivError, match="not private"):
        resume(privacy())


STOPS = {
    "in a lot": "medpriv.dpsgd.run.PrivateRun.lot_gradients",
    "during a charge": "medpriv.privacy.ledger.Account.charge",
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
