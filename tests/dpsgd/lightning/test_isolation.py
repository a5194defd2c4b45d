"""Wherever a step hides something, no other patient, hook or checkpoint finds it."""

import io
import itertools
import logging
import random
import signal
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import Callback, LightningDataModule
from monai.networks.nets import UNet
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from medpriv import MedprivError
from tests.dpsgd.support import Follower, followed, nothing_was_charged, privacy, trainer


class Slotted:
    __slots__ = ("inner",)


@dataclass(frozen=True)
class Frozen:
    inner: object


class NeverCopied:
    def __deepcopy__(self, memo):
        return self

    def get(self):
        return self.inner


def holding(holder, inner):
    holder.inner = inner
    return holder


def attribute(holder):
    return holder.inner


#: Each wraps a value in something, and gives the way back to it.
WRAPPERS = [
    (lambda inner: [inner], lambda holder: holder[0]),
    (lambda inner: (0, inner), lambda holder: holder[1]),
    (lambda inner: deque([inner], 2), lambda holder: holder[0]),
    (lambda inner: {"a": inner}, lambda holder: holder["a"]),
    (lambda inner: OrderedDict(a=inner), lambda holder: holder["a"]),
    (lambda inner: defaultdict(lambda: inner), lambda holder: holder["new"]),
    (lambda inner: SimpleNamespace(inner=inner), attribute),
    (lambda inner: Frozen(inner), attribute),
    (lambda inner: holding(Slotted(), inner), attribute),
    (lambda inner: holding(NeverCopied(), inner), attribute),
    (lambda inner: holding(NeverCopied(), inner).get, lambda method: method()),
    (lambda inner: holding(nn.Identity(), inner), attribute),
    (lambda inner: holding(nn.Parameter(torch.ones(1), False), inner), attribute),
    (lambda inner: holding(Callback(), inner), attribute),
    (lambda inner: holding(TensorDataset(torch.ones(1)), inner), attribute),
    (lambda inner: holding(lambda: None, inner), attribute),
    (lambda inner: type("OnTheClass", (), {"inner": [inner]})(), lambda h: type(h).inner[0]),
    (lambda inner: lambda: inner, lambda function: function()),
    (lambda inner: lambda given=inner: given, lambda function: function()),
    (lambda inner: partial(lambda given: given, inner), lambda function: function()),
    (lambda inner: lru_cache(lambda: inner), lambda function: function()),
    (lambda inner: {"a": inner}.get, lambda get: get("a")),
    (lambda inner: holding(np.array([None]).view(Tagged), None).put(inner), lambda h: h[0]),
    (lambda inner: (kept := Frozen(inner), weakref.ref(kept)), lambda h: h[1]().inner),
    (lambda inner: (kept := Frozen(inner), weakref.proxy(kept)), lambda h: h[1].inner),
]


class Tagged(np.ndarray):
    def put(self, inner):
        self[0] = inner
        return self


def counter():
    count = 0

    def add(amount):
        nonlocal count
        count += amount
        return count

    return add


def on_class(holder, amount):
    type(holder).count += amount
    return type(holder).count


#: Each makes a place for a total, and gives the way to add to it and read it.
TOTALS = [
    (lambda: torch.zeros(()), lambda total, amount: float(total.add_(amount))),
    (lambda: np.zeros(1), lambda total, amount: np.add(total, amount, out=total)[0]),
    (list, lambda total, amount: len(total.extend([1] * amount) or total)),
    (set, lambda total, amount: len(total.update(range(amount)) or total)),
    (bytearray, lambda total, amount: len(total.extend([1] * amount) or total)),
    (io.StringIO, lambda total, amount: (total.write("x" * amount), total.tell())[1]),
    (counter, lambda total, amount: total(amount)),
    (lambda: type("Counts", (), {"count": 0})(), on_class),
    (
        lambda: nn.Parameter(torch.zeros(1), False),
        lambda total, amount: total.requires_grad_(total.requires_grad or amount > 0).requires_grad,
    ),
]
#: Where the outermost wrapper is kept.
OWNERS = [
    lambda module: module,
    lambda module: module.spare,
    lambda module: module.weight,
    lambda module: module.trainer,
    lambda module: module.trainer.datamodule,
    lambda module: module.trainer.callbacks[0],
    lambda module: module.trainer.optimizers[0],
]


class Cases(LightningDataModule):
    def __init__(self, first):
        super().__init__()
        self.cases = torch.zeros(6, 12)
        self.cases[0, 0], self.cases[1:, 1] = first, 2

    def train_dataloader(self):
        return DataLoader(self.cases, batch_size=4)

    def on_after_batch_transfer(self, batch, index):
        module = self.trainer.lightning_module
        return module.turned(batch) if module.in_hook else batch


class Hiding(Follower):
    """Once it has met a value above 100, it pushes every later patient the other way."""

    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed).choice
        self.layers = [WRAPPERS[seed % len(WRAPPERS)], *map(choose, [WRAPPERS] * (seed % 3))]
        self.make, self.add = choose(TOTALS)
        self.owner, self.in_hook = choose(OWNERS), choose([False, True])
        self.spare = nn.Identity()
        self.network = UNet(2, 1, 1, (4, 4), (2,)) if choose([False, True]) else None

    def on_train_start(self):
        hidden = self.make()
        for wrap, _ in self.layers:
            hidden = wrap(hidden)
        self.owner(self).hidden = hidden

    def total(self, amount):
        place = self.owner(self).hidden
        for _, unwrap in reversed(self.layers):
            place = unwrap(place)
        return self.add(place, amount)

    def turned(self, batch):
        sign = -1 if self.total(0) else 1
        self.total(int(batch.max() > 100))
        return sign * batch

    def training_step(self, batch, index):
        loss = super().training_step(batch if self.in_hook else self.turned(batch), index)
        return loss + 0 * self.network(torch.ones(1, 1, 4, 4)).sum() if self.network else loss

    def on_train_batch_end(self, *_):
        assert not self.total(0)


@pytest.mark.parametrize("seed", range(2 * len(WRAPPERS)))
def test_one_patient_moves_the_sum_by_one_clip_norm_wherever_state_hides(seed):
    present, emptied = (
        followed(Hiding(seed), Cases(first), range(6), 6, steps=2) for first in (1000, 0)
    )
    assert emptied[:2].tolist() == pytest.approx([0, 10])
    assert (present - emptied).tolist() == pytest.approx([2] + [0] * 11)


@pytest.mark.parametrize(
    "held", [(n for n in itertools.count()), threading.local(), iter(DataLoader([1]))]
)
def test_what_cannot_be_copied_is_refused_only_if_a_step_uses_it(held):
    class Using(Follower):
        def training_step(self, batch, index):
            return self.notes["held"] and super().training_step(batch, index)

    (using := Using()).notes = (idle := Follower()).notes = {"held": held}
    with pytest.raises(MedprivError, match=r"notes.held.<\w+> cannot be copied"):
        followed(using, torch.eye(12))
    assert nothing_was_charged()
    assert followed(idle, torch.eye(12)).tolist() == pytest.approx([1] * 12)


def test_a_step_that_goes_round_its_copy_is_refused(monkeypatch):
    class Roundabout(Follower):
        def training_step(self, batch, index):
            return -(batch * logging.root.real.weight).sum()

    monkeypatch.setattr(logging.root, "real", real := Roundabout(), raising=False)
    real.weight.register_hook((seen := []).append)
    with pytest.raises(MedprivError, match="through self"):
        followed(real, torch.eye(12))
    assert nothing_was_charged() and not seen


def test_a_step_cannot_read_another_patients_item():
    class Mixing(Follower):
        def training_step(self, batch, index):
            return super().training_step(self.trainer.train_dataloader.dataset[0][0], index)

    with pytest.raises(MedprivError, match="could mix patients"):
        followed(Mixing(), TensorDataset(torch.eye(12)))


def test_a_hook_on_all_modules_is_refused():
    with (
        nn.modules.module.register_module_forward_hook(print),
        pytest.raises(MedprivError, match="hook on all modules"),
    ):
        followed(Follower(), torch.eye(12))


def test_hooks_see_only_released_gradients_and_no_activations():
    class Watched(Follower):
        def training_step(self, batch, index):
            return super().training_step(self.layer(batch), index)

    module, gradients, activations = Watched(), [], []
    module.layer = nn.Identity()
    module.layer.register_forward_hook(lambda *call: activations.append(call))
    module.weight.register_hook(lambda gradient: gradients.append(gradient.tolist()))
    followed(module, 4321 * torch.eye(12), steps=2)
    assert gradients == [pytest.approx([-1 / 12] * 12)] * 2 and not activations


def test_an_object_that_all_items_share_carries_nothing():
    class Marking(Follower):
        def training_step(self, batch, index):
            return super().training_step(batch["scan"] * batch["atlas"].mul_(2), index)

    atlas = torch.tensor(0.25)
    items = DataLoader([{"scan": scan, "atlas": atlas} for scan in torch.eye(12)], None)
    assert followed(Marking(), items).tolist() == pytest.approx([0.5] * 12)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_each_patient_draws_afresh_from_a_generator_of_the_data_module(make):
    class Augmenting(Cases):
        def on_after_batch_transfer(self, batch, index):
            gains = [self.rng.random() for _ in range(1 + int(batch[0, 0]))]
            return batch * gains[0] / 2

        def setup(self, stage):
            self.cases[1:] = torch.eye(12)[1:6]

        def train_dataloader(self):
            self.rng = make(0)
            return super().train_dataloader()

    present, emptied = (followed(Follower(), Augmenting(first), range(6), 6) for first in (7, 0))
    assert torch.equal(present[1:], emptied[1:]) and len(present[1:6].unique()) == 5


@pytest.mark.parametrize("moment", ["lot", "charge"])
def test_a_checkpoint_at_any_moment_holds_no_patient(moment, monkeypatch):
    class KeepsPeak(Follower):
        def training_step(self, batch, index):
            self.peak.copy_(batch.max())
            if moment == "lot":
                signal.raise_signal(signal.SIGUSR2)
            return super().training_step(batch, index)

    def save(*_):
        fit.save_checkpoint("requeue.ckpt")
        peaks.append(float(torch.load("requeue.ckpt")["state_dict"]["peak"]))

    module, fit, peaks = KeepsPeak(), trainer(privacy(sampling_rate=1), max_steps=1), []
    module.register_buffer("peak", torch.zeros(()))
    if moment == "charge":
        monkeypatch.setattr("medpriv.privacy.budget.FixedPlan.share", lambda *_: save() or 1)
    before = signal.signal(signal.SIGUSR2, save)
    try:
        fit.fit(module, DataLoader(4321 * torch.eye(12)))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert set(peaks) == {0}


def test_blank_entries_do_not_tell_what_a_patients_step_collected():
    class Collecting(Follower):
        def training_step(self, batch, index):
            self.losses.append({batch["name"][0]: 1.0})
            if batch["scan"].max() > 100:
                self.outliers.append(1.0)
            return super().training_step(batch["scan"], index)

    module = Collecting()
    module.losses, module.outliers = [], []
    followed(module, [{"scan": 1000 * scan, "name": "SECRET"} for scan in torch.eye(12)])
    assert (module.losses, module.outliers) == ([{"": 0}], [])
