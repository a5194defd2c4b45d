"""What hooks and later patients can see of the patients before them."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from monai.metrics import MSEMetric
from torch.utils.data import DataLoader

from tests.dpsgd.support import EMPTY_LOTS, Module, loader, privacy, trainer, without_noise


@pytest.mark.parametrize("rate", [EMPTY_LOTS, 0.5])
def test_metrics_and_lists_that_a_step_fills_hold_only_zeros(rate):
    class Collecting(Module):
        def __init__(self):
            super().__init__()
            self.metric, self.outputs, self.seen = MSEMetric(), [], []

        def training_step(self, batch, index):
            self.metric(self.network(batch["image"]), batch["label"])
            self.outputs.append({"guess": self.network(batch["image"]).detach()})
            return super().training_step(batch, index)

        def on_train_epoch_end(self):
            guesses = torch.cat([output["guess"] for output in self.outputs])
            self.seen.append((float(self.metric.aggregate()), guesses.tolist()))
            self.metric.reset()
            self.outputs = []

    callback = privacy(seed=0, patient_ids=[index // 2 for index in range(12)], sampling_rate=rate)
    trainer(callback, limit_train_batches=2).fit(module := Collecting(), loader())
    assert module.seen == [(0, [[0], [0]])] * 3


@pytest.mark.parametrize("holder", ["list", "metric"])
def test_no_patient_sees_that_another_has_collected(holder):
    def loss(module, batch):
        collected = len(getattr(module, holder))
        if batch[0, 0]:
            module.list.append(batch)
            module.metric(batch, batch)
        return collected * module.network.bias.sum()

    module = Module(loss=loss)
    module.list, module.metric = [], MSEMetric()
    with without_noise():
        trainer(privacy(3, sampling_rate=1), max_steps=3).fit(module, DataLoader(torch.eye(3)))
    assert not torch.stack(module.gradients).any()
    assert len(getattr(module, holder)) == 3


def test_a_stand_in_holds_no_count_of_scans_and_no_image_size():
    class Collecting(Module):
        def training_step(self, batch, index):
            self.outputs["train"].append({"each": list(batch[:, :, 0, 0]), "all": batch})
            return self.network.bias.sum()

        def on_train_batch_start(self, batch, index):
            self.outputs = {"train": []}

    callback = privacy(seed=0, patient_ids=[0, 0, 0, 1], sampling_rate=EMPTY_LOTS)
    trainer(callback).fit(module := Collecting(), DataLoader(torch.ones(4, 2, 7, 9), batch_size=2))
    (entry,) = module.outputs["train"]
    assert (len(entry["each"]), entry["all"].shape) == (1, (1, 2, 1, 1))


def test_the_datasets_generator_does_not_tell_that_a_lot_was_empty():
    class Items(list):
        def __init__(self):
            super().__init__(loader().dataset)
            self.rng = np.random.default_rng()

    items, draws = Items(), []
    hook = LambdaCallback(on_train_batch_end=lambda *_: draws.append(items.rng.random()))
    trainer(privacy(seed=0, sampling_rate=EMPTY_LOTS), hook).fit(Module(), DataLoader(items))
    assert len(set(draws)) == 6
