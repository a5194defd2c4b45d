import json
import re
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import LightningDataModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from monai.data import DataLoader as MonaiLoader
from monai.data import MetaTensor
from torch.utils import data

from medpriv import MedprivError, replace_batch_norm
from medpriv.dpsgd.lightning import takeover
from medpriv.dpsgd.seeding import find_generators
from tests.dpsgd.support import (
    EMPTY_LOTS,
    Module,
    Validated,
    clipped_sum,
    loader,
    nothing_was_charged,
    privacy,
    records,
    releases,
    squared_error,
    trainer,
    without_noise,
)


def counting(patients):
    """A module whose gradient's entry i is 1 exactly when patient i is in the lot."""
    network = torch.nn.Linear(patients, 1, bias=False)
    return Module(network, lambda module, batch: module.network(batch).mean())


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_patients_are_poisson_sampled_however_many_items_they_have(workers):
    ids = [0] * 9 + [1, 2, 3]
    module, callback = counting(4), privacy(seed=1, patient_ids=torch.tensor(ids))
    items = data.DataLoader(torch.eye(4)[ids], batch_size=1, shuffle=True, num_workers=workers)
    with without_noise():
        trainer(callback, max_steps=-1, max_epochs=60).fit(module, items)
    lots = torch.stack(module.gradients)  # The expected lot is 1 patient.
    assert len(lots) == releases(callback) == 60 * 4
    assert set(lots.round(decimals=4).unique().tolist()) == {0, 1}
    assert lots.mean(0).tolist() == pytest.approx([0.25] * 4, abs=0.08)
    assert lots.sum(1).var() == pytest.approx(4 * 0.25 * 0.75, rel=0.25)
    assert (lots.sum(1) == 0).any()


@pytest.mark.parametrize(("schedule", "share"), [("constant", 0), ("pur", 0.03)])
@pytest.mark.usefixtures("repeatable_keys")
def test_unused_parameters_and_empty_lots_get_the_ledgers_noise(schedule, share):
    module = Module()
    module.unused = torch.nn.Parameter(torch.zeros(40_000))
    callback = privacy(schedule=schedule, sampling_rate=0.01, max_grad_norm=2.5)
    trainer(callback, max_steps=3).fit(module, loader())
    events = callback.statement()["sites"]["local"]["events"]
    charged = [e["noise_multiplier"] for e in events for _ in range(e["count"])]
    expected = [z * 2.5 / (1 - share) ** 0.5 / 0.12 for z in charged]
    assert [float(g[:40_000].std()) for g in module.gradients] == pytest.approx(expected, rel=0.02)


def test_the_released_norm_gets_the_rest_of_the_ledgers_noise(monkeypatch):
    scores = []
    monkeypatch.setattr(
        "medpriv.dpsgd.schedules.Pur.observe", lambda _, step, norm, z: scores.append(norm / z)
    )
    module = Module(loss=lambda module, batch: 0 * module.network.bias.sum())
    trainer(privacy(seed=0, schedule="pur", max_grad_norm=3), max_steps=300).fit(module, loader())
    assert torch.tensor(scores).std() == pytest.approx(0.03**-0.5, rel=0.1)


def test_seed_everything_does_not_repeat_the_noise():
    gradients = []
    for _ in range(2):
        seed_everything(0, verbose=False)
        trainer(privacy(sampling_rate=1), max_steps=1).fit(module := Module(), loader())
        gradients.append(module.gradients[0])
    assert not torch.allclose(*gradients)


def test_the_statement_is_json_and_says_if_the_noise_was_seeded():
    trainer(callback := privacy()).fit(Module(), loader())
    assert json.loads(json.dumps(callback.statement()))["private"]
    trainer(seeded := privacy(seed=0)).fit(Module(), loader())
    assert seeded.statement()["private"] is False


def test_a_subset_sampler_is_honoured():
    module, callback = counting(6), privacy(6, sampling_rate=1)
    with without_noise():
        sampler = data.SubsetRandomSampler([1, 4])
        trainer(callback, max_steps=1).fit(module, data.DataLoader(torch.eye(6), sampler=sampler))
    assert module.gradients[0].tolist() == [0, 0.5, 0, 0, 0.5, 0]
    assert callback.statement()["sites"]["local"]["patients"] == 2


def test_items_per_patient_draws_a_random_few():
    total, _ = clipped_sum(counting(6), torch.eye(6), [0] * 6, items_per_patient=2)
    assert sorted(total.tolist()) == [0, 0, 0, 0, 0.5, 0.5]


def test_a_data_module_and_its_hooks_work():
    class Data(LightningDataModule):
        def setup(self, stage):
            self.items = torch.eye(3)

        def train_dataloader(self):
            return data.DataLoader(self.items, batch_size=3)

        def on_before_batch_transfer(self, batch, index):
            return batch / 2

        def on_after_batch_transfer(self, batch, index):
            return -batch

    class Scheduled(Module):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 2
            return super().configure_optimizers()

    module = Scheduled(counting(3).network, counting(3).loss)
    with without_noise():
        trainer(privacy(3), max_steps=-1, max_epochs=2).fit(module, datamodule=Data())
    assert (module.gradients[1] * 3).tolist() == pytest.approx([-0.5] * 3)


def test_only_released_values_reach_loggers_and_validation_is_skipped():
    class Chatty(Validated):
        def on_train_epoch_end(self):
            self.log_dict({"epoch_loss": 1.0})

        def training_step(self, batch, index):
            self.logger.log_metrics({"direct": 1.0})
            return super().training_step(batch, index)

    logger = CSVLogger("logs", version=0)
    with pytest.warns(UserWarning, match="Validation is skipped"):
        (fit := trainer(privacy(), logger=logger, log_every_n_steps=1)).fit(
            Chatty(), loader(), loader()
        )
    columns = Path(logger.log_dir, "metrics.csv").read_text().splitlines()[0].split(",")
    assert set(columns) == {"epoch", "step", "privacy/budget_used", "privacy/noise_multiplier"}
    assert fit.callback_metrics["privacy/budget_used"] == pytest.approx(1)


def test_a_checkpoint_on_public_validation_holds_no_metadata():
    meta = {"filename_or_obj": "SECRET.nii"}
    items = [{k: MetaTensor(v, meta=dict(meta)) for k, v in item.items()} for item in records()]
    saver, batches = ModelCheckpoint("saved", monitor="val_loss"), MonaiLoader(items, batch_size=4)
    callbacks = (privacy(validation_is_public=True), saver)
    trainer(*callbacks, enable_checkpointing=True).fit(
        Validated(learning_rate=0.1), batches, batches
    )
    assert saver.best_model_score is not None
    assert b"SECRET" not in Path(saver.best_model_path).read_bytes()


def test_gradient_clip_val_applies_to_the_noisy_gradient():
    module = Module(learning_rate=1.0)
    before = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    trainer(privacy(), max_steps=1, gradient_clip_val=1e-3).fit(module, loader())
    step = before - torch.nn.utils.parameters_to_vector(module.parameters())
    assert torch.allclose(step, 1e-3 * module.gradients[0] / module.gradients[0].norm(), atol=1e-6)


class Plateau(Validated):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "train_loss"}


class SecondOrder(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class Manual(Module):
    automatic_optimization = property(lambda self: False)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(records())


def normed(layer):
    return Module(torch.nn.Sequential(torch.nn.Linear(3, 4), layer))


def writing_to_weights(module, batch):
    if torch.equal(batch["image"][0], records()[0]["image"]):
        return None  # As for an empty record.
    module.network.bias.data += 1
    return squared_error(module, batch)


REFUSED = {
    "replace_batch_norm": {"module": normed(torch.nn.BatchNorm1d(4))},
    "InstanceNorm1d": {"module": normed(torch.nn.InstanceNorm1d(4, track_running_stats=True))},
    "ReduceLROnPlateau": {"module": Plateau()},
    "by 'train_loss'": {"module": Plateau(), "privacy": {"validation_is_public": True}},
    "ModelCheckpoint": {
        "callbacks": [ModelCheckpoint(monitor="val_loss")],
        "trainer": {"enable_checkpointing": True},
    },
    "EarlyStopping": {"callbacks": [EarlyStopping("val_loss")]},
    "changed the module's parameters": {"module": Module(loss=writing_to_weights)},
    "LBFGS": {"module": SecondOrder()},
    "manual optimization": {"module": Manual()},
    "accumulate_grad_batches": {"trainer": {"accumulate_grad_batches": 2}},
    "loss scaler": {"trainer": {"precision": "16-true"}},
    "max_steps or max_epochs": {"trainer": {"max_steps": -1, "max_epochs": -1}},
    "max_time": {"trainer": {"max_time": "00:01:00:00"}},
    "profiler": {"trainer": {"profiler": "simple"}},
    "overfit_batches": {"trainer": {"overfit_batches": 1}},
    "WeightedRandomSampler": {"loader": loader(sampler=data.WeightedRandomSampler([1] * 12, 12))},
    "fixed index": {"loader": data.DataLoader(Stream())},
    "exactly one": {"loader": [loader(), loader()]},
    "needs patient_ids": {"privacy": {"patient_ids": None}},
    "differ only in case": {"privacy": {"patient_ids": list("ABCDEFabcdef")}},
    "has 5 entries": {"privacy": {"patient_ids": range(5)}},
    "patient_ids[0] is missing": {"privacy": {"patient_ids": [float("nan")] * 12}},
    "1/patients": {"privacy": {"delta": 0.1}},
    "epsilon Input should be greater": {"privacy": {"epsilon": 0}},
    "only one": {"callbacks": [privacy(schedule="pur")]},
}


@pytest.mark.parametrize("rate", [EMPTY_LOTS, 1])
@pytest.mark.parametrize("message", REFUSED)
def test_unsound_setups_are_refused_before_any_spending(message, rate):
    case = REFUSED[message]
    with pytest.raises(MedprivError, match=re.escape(message)):
        options = {"ledger": "site.ledger", "sampling_rate": rate} | case.get("privacy", {})
        callback = privacy(seed=0, **options)
        fit = trainer(callback, *case.get("callbacks", []), **case.get("trainer", {}))
        fit.fit(case.get("module", Module()), case.get("loader", loader()))
    assert nothing_was_charged()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_training_step_fails_before_any_spending(workers):
    callback = privacy(seed=0, ledger="site.ledger", sampling_rate=EMPTY_LOTS)
    with pytest.raises(KeyError, match="mask"):
        trainer(callback).fit(Module(loss=lambda _, b: b["mask"]), loader(num_workers=workers))
    assert nothing_was_charged()


def test_the_rehearsed_patient_is_not_in_the_release():
    module = counting(4)
    with without_noise():
        trainer(privacy(4, seed=0, sampling_rate=EMPTY_LOTS)).fit(
            module, data.DataLoader(torch.eye(4))
        )
    assert torch.stack(module.gradients).tolist() == [[0] * 4] * 6


@pytest.mark.parametrize("tool", ["lr_find", "scale_batch_size"])
def test_the_tuner_is_refused(tool):
    class Tunable(Module):
        batch_size = 2

        def train_dataloader(self):
            return loader(batch_size=self.batch_size)

    with pytest.raises(MedprivError, match="read raw losses"):
        getattr(Tuner(trainer(privacy())), tool)(Tunable())


def test_replace_batch_norm_makes_a_module_acceptable():
    layers = [torch.nn.BatchNorm1d(3), torch.nn.InstanceNorm1d(3, track_running_stats=True)]
    module = replace_batch_norm(Module(torch.nn.Sequential(*layers)))
    trainer(callback := privacy()).fit(module, data.DataLoader(records(12, (3, 5), (3, 5))))
    assert releases(callback) == 6
    assert list(module.state_dict()) == ["network.0.weight", "network.0.bias"]


def test_unexpected_lightning_internals_fail_loudly(monkeypatch):
    monkeypatch.setitem(takeover._TRAINER_METHODS, "strategy.training_step", ["other"])
    with pytest.raises(MedprivError, match="not as medpriv expects"):
        trainer(privacy()).fit(Module(), loader())


def test_the_module_is_ordinary_again_afterwards():
    trainer(privacy()).fit(module := Module(), loader())
    (plain := trainer(max_steps=1)).fit(module, loader())
    assert "train_loss" in plain.callback_metrics


def test_weight_averaging_may_follow_the_callback():
    trainer(callback := privacy(), WeightAveraging()).fit(Module(), loader())
    assert releases(callback) == 6


def test_a_module_that_holds_the_callback_cannot_reseed_its_noise():
    gradients = []
    for _ in range(2):
        module = Module()
        module.privacy = privacy(sampling_rate=1)
        trainer(module.privacy, max_steps=2).fit(module, loader())
        assert module.privacy._fit.run.randomness._generator not in find_generators(module)
        gradients.append(module.gradients[1])
    assert not torch.allclose(*gradients)


SHARED = np.random.default_rng(0)


def test_generators_are_found_in_closures_globals_and_partials():
    enclosed, bound = np.random.RandomState(0), torch.Generator()

    class Items:
        draw = partial(torch.rand, generator=bound)

        def __getitem__(self, index):
            return enclosed.rand() + SHARED.random()

    assert {*map(id, (enclosed, bound, SHARED))} <= {*map(id, find_generators(Items()))}


@pytest.mark.parametrize("base", [list, dict, deque, object])
@pytest.mark.parametrize("body", [{}, {"__slots__": ("rng", "unset")}])
def test_generators_are_found_in_attributes_of_any_class(base, body):
    holder = type("Holder", (base,), dict(body))()
    holder.rng = np.random.default_rng(0)
    assert holder.rng in find_generators(deque([holder]))
