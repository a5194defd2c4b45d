"""Private validation: each patient is scored alone, and only charged, noisy means come out."""

import math
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from monai.metrics import DiceMetric
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import BinaryAccuracy

from medpriv import BudgetError, MedprivError
from medpriv.cli.flare import _sentence_of
from tests.dpsgd.support import (
    Module,
    loader,
    nothing_was_charged,
    privacy,
    trainer,
    without_noise,
)
from tests.helpers import independent_epsilon, medpriv

IDS = ["ann", "ann", "ann", "bob", "cy"]
#: How many of a scan's four pixels are found. All four are lesion.
FOUND = [4, 4, 1, 2, 0]
RANGES = {"value": (0, 4), "mean": (0, 4), "accuracy": (0, 1), "dice": (0, 1), "listed": (0, 4)}
BY_PATIENT = dict.fromkeys(("value", "mean", "listed"), (3 + 2 + 0) / 3) | {
    "accuracy": (3 / 4 + 2 / 4 + 0) / 3,
    "dice": ((1 + 1 + 2 / 5) / 3 + 4 / 6 + 0) / 3,
}


class Scored(Module):
    """Logs in each of the usual ways."""

    def __init__(self):
        super().__init__(learning_rate=0.1)
        self.mean, self.dice = MeanMetric(), DiceMetric()
        self.several = MetricCollection({"accuracy": BinaryAccuracy()})
        self.outputs, self.means = [], []

    def validation_step(self, found, index):
        counts = found.flatten(1).sum(1)
        self.log("value", counts.mean(), sync_dist=True)
        self.log("unstated", counts.max())
        self.mean.update(counts)
        self.log("mean", self.mean)
        self.several.update(found, torch.ones_like(found))
        self.log_dict(self.several)
        self.dice(found, torch.ones_like(found))
        return counts

    def on_validation_batch_end(self, outputs, batch, index):
        self.outputs.append(outputs)

    def on_validation_epoch_end(self):
        self.log_dict({"dice": self.dice.aggregate(), "listed": torch.cat(self.outputs).mean()})
        print("raw", self.dice.aggregate())

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            logged = self.trainer.callback_metrics.items()
            self.means.append({k: float(v) for k, v in logged if not k.startswith("privacy")})


class Valued(Scored):
    """Logs the number that it is handed."""

    def validation_step(self, value):
        if not self.trainer.sanity_checking:
            self.log("value", value)

    def on_validation_epoch_end(self):
        pass


def scans(batch_size=2):
    found = (torch.arange(4) < torch.tensor(FOUND)[:, None]).float()
    return DataLoader(found.view(-1, 1, 2, 2), batch_size)


def validated(**options):
    defaults = {"validation_ids": IDS, "validation_metrics": RANGES, "ledger": "site.ledger"}
    return privacy(seed=0, **defaults | options)


def on_values(values, *callbacks, module=None, ckpt_path=None, own=None, **options):
    ids = [f"v{number}" for number in range(len(values))]
    own = {"validation_ids": ids, "validation_metrics": {"value": (0, 4)}} | (own or {})
    callback, module = validated(**own), module or Valued()
    fit = trainer(callback, *callbacks, **options)
    fit.fit(module, loader(), DataLoader(torch.tensor(values)), ckpt_path=ckpt_path)
    return callback, [means["value"] for means in module.means]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_every_way_of_logging_gives_the_mean_over_patients(batch_size, capsys):
    with without_noise():
        trainer(validated()).fit(module := Scored(), loader(), scans(batch_size))
    assert module.means == [pytest.approx(BY_PATIENT)] * 2
    assert (module.outputs, len(module.dice), module.mean.update_count) == ([], 0, 0)
    assert "raw" not in capsys.readouterr().out


def test_what_an_earlier_raw_validation_left_in_a_metric_reaches_no_score():
    module = Scored()
    module.dice(torch.ones(9, 1, 2, 2), torch.ones(9, 1, 2, 2))
    with without_noise():
        trainer(validated(), max_steps=1).fit(module, loader(), scans())
    assert module.means == [pytest.approx(BY_PATIENT)]


def test_scores_are_clamped_and_non_finite_ones_count_as_the_middle():
    with without_noise():
        _, means = on_values([1e30, -5.0, 1.0, math.nan, math.inf], max_steps=1)
    assert means == [pytest.approx((4 + 0 + 1 + 2 + 2) / 5)]


def test_the_noise_is_what_the_stated_epsilon_needs():
    class Many(Valued):
        def validation_step(self, value):
            self.log_dict({f"m{number}": 3.0 for number in range(400)})

    ranges = {f"m{number}": (1, 5) for number in range(400)}
    callback = validated(validation_ids=[*"ab"], validation_metrics=ranges, validation_epsilon=2)
    trainer(callback).fit(module := Many(), loader(), DataLoader(torch.ones(2)))
    stated = callback.statement()["validation"]["local"]
    (event,) = stated["events"]
    assert (event["count"], stated["epsilon"], stated["patients"]) == (2, 2, 2)
    assert 0.99 * 2 < independent_epsilon([event], 1e-5) <= 2
    noise = torch.tensor([[*means.values()] for means in module.means]) - 3
    assert noise.std() == pytest.approx(event["noise_multiplier"] * 2 * 400**0.5 / 2, rel=0.08)


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 7},
        {"max_steps": 8, "val_check_interval": 2},
        {"max_steps": 7, "val_check_interval": 0.5, "check_val_every_n_epoch": 2},
        {"max_steps": 9, "val_check_interval": 4, "check_val_every_n_epoch": None},
        {"max_steps": -1, "max_epochs": 3, "limit_train_batches": 2, "limit_val_batches": 0.1},
    ],
)
@pytest.mark.filterwarnings("error:The planned validations")
def test_the_plan_has_just_the_validations_that_lightning_runs(options):
    callback, means = on_values([1.0, 2.0], **options)
    stated = callback.statement()["validation"]["local"]
    assert stated["events"][0]["count"] == len(means) > 1 and "planned" not in stated


def test_the_best_weights_of_a_fit_that_stopped_early_cost_the_whole_plan():
    class Peaks(Valued):
        def validation_step(self, value):
            self.log("value", 4 - abs(self.current_epoch - 1))

    saver, module = ModelCheckpoint("saved", monitor="value", mode="max"), Peaks()
    stopper = EarlyStopping("value", mode="max", patience=2)
    options = {"max_steps": 30, "enable_checkpointing": True, "own": {"validation_epsilon": 9}}
    callback, means = on_values([0.0] * 20, saver, stopper, module=module, **options)
    callback.write_release("release", checkpoint=saver.best_model_path)
    best, released = torch.load(saver.best_model_path), load_file("release/weights.safetensors")
    assert (len(means), best["global_step"]) == (4, 6)
    assert torch.equal(released["network.weight"], best["state_dict"]["network.weight"])
    assert not torch.equal(released["network.weight"], module.network.weight)
    statement = callback.statement()
    for group, epsilon, count in (("sites", 8, 30), ("validation", 9, 10)):
        stated = statement[group]["local"]
        assert (stated["epsilon"], stated["planned"][0]["count"]) == (epsilon, count)
        assert independent_epsilon(stated["planned"], 1e-5) == pytest.approx(epsilon, rel=0.02)
    assert statement["epsilon"] == statement["run_epsilon"] == 9
    assert "<td>local, validation<td>20" in Path("release/report.html").read_text()

    best["state_dict"]["network.bias"] += 1
    torch.save(best, "changed.ckpt")
    with pytest.raises(MedprivError, match="did not save"):
        callback.write_release("other", checkpoint="changed.ckpt")


def test_a_later_fit_states_what_its_weights_cost_the_validation_patients():
    on_values([1.0], module=(module := Valued()), own={"epsilon": 1, "validation_epsilon": 8})
    later = privacy(epsilon=1, ledger="site.ledger")
    trainer(later, limit_val_batches=0).fit(module, loader())
    statement = later.statement()
    assert (statement["sites"]["local"]["epsilon"], statement["epsilon"]) == (2, 8)
    strangers = privacy(epsilon=1, patient_ids=range(50, 62))
    trainer(strangers, limit_val_batches=0).fit(module, loader())
    assert strangers.statement()["epsilon"] == 8 + 1


def test_a_simulation_tells_the_epsilon_of_a_release_whose_start_cost_others_more():
    own = {"validation_ids": IDS, "validation_metrics": RANGES, "validation_epsilon": 8}
    trainer(privacy(epsilon=1, **own)).fit(module := Scored(), loader(), scans())
    trainer(later := privacy(epsilon=1), limit_val_batches=0).fit(module, loader())
    later.write_release("release")
    assert "private with epsilon 8 " in _sentence_of(Path("release"))


def every_epoch():
    return ModelCheckpoint("saved", "{step}", save_top_k=-1)


def test_resuming_keeps_lost_validations_charged_and_earlier_checkpoints_releasable():
    def crash(fit, *_):
        if fit.global_step == 7:
            raise OSError

    options = {"max_steps": 9, "enable_checkpointing": True}
    with pytest.raises(OSError):
        on_values([1.0], every_epoch(), LambdaCallback(on_train_batch_start=crash), **options)
    callback, means = on_values([1.0], every_epoch(), ckpt_path="saved/step=3.ckpt", **options)
    stated = callback.statement()["validation"]["local"]
    assert (len(means), stated["epsilon"], stated["events"][0]["count"]) == (1, 8, 3)
    callback.write_release("release", checkpoint="saved/step=6.ckpt")


def test_a_validation_beyond_the_plan_is_skipped():
    def validate_more(fit, *_):
        fit.val_check_batch = 1

    with pytest.warns(UserWarning, match="validations are spent"):
        _, means = on_values([1.0], LambdaCallback(on_train_start=validate_more))
    assert len(means) == 2


def test_a_withdrawal_stops_the_fit_which_resumes_with_an_empty_record():
    def leave(fit, *_):
        if fit.global_step == 4:
            Path("study.yaml").write_text("{}")
            assert (
                medpriv("withdraw", "--config", "study.yaml", "--patient", "v0", "--by", "L") == 0
            )

    with without_noise():
        with pytest.raises(MedprivError, match="withdrawn"):
            on_values([4.0, 1.0], LambdaCallback(on_train_batch_start=leave), max_steps=9)
        (saved,) = Path("checkpoints").iterdir()
        with pytest.warns(UserWarning, match="withdrawn: v0"):
            callback, means = on_values([4.0, 1.0], ckpt_path=saved, max_steps=9)
    assert means == [(2 + 1) / 2] * 2 and callback.statement()["epsilon"] == 8


def test_validation_patients_keep_their_cost_and_their_cap():
    capped = {"lifetime_epsilon": 9, "epsilon": 1, "validation_epsilon": 8}
    on_values([1.0], own=capped, max_steps=1)
    with pytest.raises(BudgetError, match="v0 would pass the lifetime cap"):
        on_values([1.0], own=capped, max_steps=1)


def test_a_saved_callback_names_no_validation_patient():
    assert b"bob" not in pickle.dumps(validated())


HELD_OUT = torch.utils.data.TensorDataset(torch.ones(5))


class Peeks(Valued):
    def training_step(self, batch, index):
        return self.network.weight.sum() * HELD_OUT[0][0]

    def validation_step(self, batch):
        self.log("value", 1)


class KeepsItsBest(Scored):
    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        if self.dice.aggregate() > 0.5:
            torch.save(self.state_dict(), "best.pt")


def test_no_raw_score_chooses_weights_to_save():
    with pytest.raises(MedprivError, match="Let a ModelCheckpoint monitor"):
        trainer(validated()).fit(KeepsItsBest(), loader(), scans())
    assert nothing_was_charged() and not Path("best.pt").exists()


REFUSED = {
    "are in both": {"own": {"validation_ids": [*IDS[:4], "3"]}},
    "validation_ids has 2 entries but the validation dataset": {
        "own": {"validation_ids": [20, 21]}
    },
    r"names \['loss'\]": {"own": {"validation_metrics": {"loss": (0, 1)}}},
    "steer training by 'unstated'": {"callbacks": [EarlyStopping("unstated")]},
    "would not validate": {"trainer": {"limit_val_batches": 0}},
    "private timings": {"trainer": {"val_check_interval": "00:00:00:05"}},
    "lowest, highest": {"own": {"validation_metrics": {"dice": (1, 0)}}},
    "needs both": {"own": {"validation_metrics": None}},
    "reads from a TensorDataset": {
        "module": Peeks,
        "scans": DataLoader(HELD_OUT),
        "own": {"validation_metrics": {"value": (0, 1)}},
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_cost_nothing(message):
    case = REFUSED[message]
    with pytest.raises(MedprivError, match=message):
        callbacks = validated(**case.get("own", {})), *case.get("callbacks", ())
        fit = trainer(*callbacks, **case.get("trainer", {}))
        fit.fit(case.get("module", Scored)(), loader(), case.get("scans", scans()))
    assert nothing_was_charged()
