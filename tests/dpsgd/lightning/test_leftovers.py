"""What hooks and later patients can see of the patients before them."""

from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from monai.metrics import Cumulative, CumulativeAverage, MSEMetric
from monai.networks.nets import UNet
from torch.utils.data import DataLoader, get_worker_info
from torchmetrics import SumMetric

from medpriv import MedprivError
from tests.dpsgd.support import (
    EMPTY_LOTS,
    Module,
    clipped_sum,
    loader,
    privacy,
    records,
    relative_error,
    trainer,
    without_noise,
)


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


@pytest.mark.filterwarnings("ignore:This is a new run")
@pytest.mark.parametrize("holder", ["list", "metric"])
def test_no_patient_sees_that_another_has_collected_in_any_fit(holder):
    def loss(module, batch):
        collected = len(getattr(module, holder))
        if batch[0, 0]:
            module.list.append(batch)
            module.metric(batch, batch)
        return collected * module.network.bias.sum()

    module, heir = Module(loss=loss), Module(loss=loss)
    module.list, module.metric = heir.list, heir.metric = [], MSEMetric()
    with without_noise():
        for fitted in (module, module, heir):
            trainer(privacy(3, sampling_rate=1), max_steps=3).fit(fitted, DataLoader(torch.eye(3)))
    assert not torch.stack(module.gradients + heir.gradients).any()
    assert len(getattr(module, holder)) == 9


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
    assert (len(entry["each"]), entry["all"].shape) == (1, (1, 1, 1, 1))


#: Each gives what a batch holds for a number of lesions, and what the step collects from it.
LESIONS = {
    "an axis": (lambda n: torch.ones(n, 4), lambda boxes: boxes),
    "a later axis": (lambda n: torch.ones(4, n), lambda boxes: boxes.sum(1)),
    "a function of it": (lambda n: torch.ones(n, 2), lambda boxes: boxes.flatten(1)),
    "two that go together": (
        lambda n: {"boxes": torch.ones(n, 4), "kinds": torch.ones(n, 1)},
        lambda lesions: torch.cat([lesions["boxes"], lesions["kinds"]], 2),
    ),
    "a list": (lambda n: [torch.ones(4)] * n, lambda boxes: torch.stack(boxes, 1)),
    "a branch": (lambda n: torch.ones(n), lambda sizes: [1.0] if sizes.shape[1] > 2 else []),
}


@pytest.mark.parametrize("name", LESIONS)
def test_stand_ins_keep_the_networks_channels_and_no_count_of_the_first_patients(name):
    hold, collect = LESIONS[name]

    def loss(module, batch):
        logits, found = module.network(batch["image"]), collect(batch["lesions"])
        module.outputs.append((logits, batch["image"], batch["label"], found))
        if torch.is_tensor(found):
            module.metric.append(found[0])
        return torch.nn.functional.cross_entropy(logits, batch["label"])

    def left_by(first):
        module = Module(UNet(2, 2, 3, (4, 4), (2,)), loss)
        module.outputs, module.metric = [], Cumulative()
        scan = {"image": torch.ones(2, 8, 8), "label": torch.ones(8, 8).long()}
        items = [scan | {"lesions": hold(count)} for count in (first, 5, 5)]
        trainer(privacy(3), max_steps=1).fit(module, DataLoader(items))
        return module.outputs, module.metric.get_buffer()

    left = [left_by(first) for first in (1, 2, 3, 4, 8, 20)]
    assert len(set(map(repr, left))) == 1
    logits, image, label, _ = left[0][0][0]
    assert [logits.shape, image.shape, label.shape] == [(1, 3, 1, 1), (1, 2, 1, 1), (1, 1, 1)]


def test_the_datasets_generator_does_not_tell_that_a_lot_was_empty():
    class Items(list):
        def __init__(self):
            super().__init__(loader().dataset)
            self.rng = np.random.default_rng()

    items, draws = Items(), []
    hook = LambdaCallback(on_train_batch_end=lambda *_: draws.append(items.rng.random()))
    trainer(privacy(seed=0, sampling_rate=EMPTY_LOTS), hook).fit(Module(), DataLoader(items))
    assert len(set(draws)) == 6


def test_a_step_still_sees_what_hooks_and_validation_put_there():
    class Counted(MSEMetric):
        appended = 0

        def append(self, *rows):
            self.appended += 1
            super().append(*rows)

    class Reading(Module):
        def on_train_batch_start(self, batch, index):
            self.terms.append(0)

        def training_step(self, batch, index):
            weight = len(self.terms) + self.metric.aggregate().item() + self.metric.appended
            self.terms.append(1)
            self.metric(batch, batch)
            return weight * self.network.bias.sum()

    module = Reading()
    module.terms, module.metric = [], Counted()
    module.metric(torch.zeros(1, 3), torch.full((1, 3), 2.0))
    callback = privacy(3, sampling_rate=1, max_grad_norm=100)
    with without_noise():
        trainer(callback, max_steps=3).fit(module, DataLoader(torch.eye(3)))
    assert [float(gradient[-1]) for gradient in module.gradients] == pytest.approx([5, 6, 7])


def test_a_running_average_keeps_nothing():
    def loss(module, batch):
        module.average.append(batch["image"].sum())
        return module.network.bias.sum()

    module = Module(loss=loss)
    module.average = CumulativeAverage()
    trainer(privacy()).fit(module, loader())
    assert vars(module.average) == vars(CumulativeAverage()) and module.average.aggregate() == 0


def test_stand_ins_of_logits_and_labels_fit_each_other():
    def loss(module, batch):
        module.outputs.append((torch.ones(2, 3, 32, 32), torch.ones(2, 32, 32).long()))
        return module.network.bias.sum()

    module = Module(loss=loss)
    module.outputs = []
    trainer(privacy()).fit(module, loader())
    logits, labels = map(torch.cat, zip(*module.outputs, strict=True))
    assert torch.nn.functional.cross_entropy(logits, labels) == pytest.approx(np.log(3))


def test_the_rehearsal_does_not_seed_the_workers():
    class Seeds(list):
        def __getitem__(self, index):
            return torch.tensor([get_worker_info().seed % 1000 / 1000])

    def gradient(draws):
        def loss(module, batch):
            torch.rand(draws)
            return module.network(batch).sum()

        torch.manual_seed(0)
        module = Module(torch.nn.Linear(1, 1, bias=False), loss)
        with without_noise():
            fit = trainer(privacy(2, sampling_rate=1), max_steps=1)
            fit.fit(module, DataLoader(Seeds([0, 0]), num_workers=1))
        return float(module.gradients[0])

    assert gradient(1) == gradient(50)


def tallies():
    """Places to keep a running total, each with a way to add to it and read it."""

    def in_metric(metric, value):
        metric.update(value)
        return metric.compute()

    def in_item(holder, value):
        holder["total"] += value
        return holder["total"]

    def in_attribute(owner, value):
        owner.total = getattr(owner, "total", 0) + value
        return owner.total

    def in_buffer(owner, value):
        if not hasattr(owner, "total"):
            owner.register_buffer("total", torch.zeros(()))
        return owner.total.add_(value).item()

    def in_order(holder, value):
        for _ in range(int(value)):
            first = next(iter(holder))
            holder[first] = holder.pop(first)
        return next(iter(holder))

    def in_hooks(layer, value):
        layer.register_forward_hook(lambda _, inputs, output: output + value)
        return layer(0.0)

    layer = torch.nn.Identity()
    layer.register_buffer("total", torch.zeros(()))
    return {
        "metric in a dict": ({"train": SumMetric()}, lambda h, v: in_metric(h["train"], v)),
        "layer in a list": ([torch.nn.Identity()], lambda h, v: in_buffer(h[0], v)),
        "order of a dict": (dict.fromkeys(range(9)), in_order),
        "order of an ordered dict": (OrderedDict.fromkeys(range(9)), in_order),
        "hooks of a layer": (torch.nn.Identity(), in_hooks),
        "buffer of a scripted layer": (torch.jit.script(layer), in_buffer),
        "counter": (Counter(total=0), in_item),
        "ordered dict": (OrderedDict(total=0), in_item),
        "attribute of a stock layer": (torch.nn.Sequential(), in_attribute),
        "buffer of a stock layer": (torch.nn.Sequential(), in_buffer),
    }


@pytest.mark.parametrize("place", tallies())
def test_a_running_total_holds_one_patient_at_a_time_and_ends_empty(place):
    holder, add = tallies()[place]
    module = Module(loss=lambda own, batch: add(own.holder, 1.0) * own.network.bias.sum())
    module.holder = holder
    with without_noise():
        callback = privacy(3, sampling_rate=1, max_grad_norm=100)
        trainer(callback, max_steps=2).fit(module, DataLoader(torch.eye(3)))
    assert [float(gradient[-1]) for gradient in module.gradients] == pytest.approx([1, 1])
    assert add(holder, 0.0) == 0


def test_a_counter_that_no_step_touches_keeps_its_counts():
    module = Module()
    module.sizes = Counter(small=1)
    trainer(privacy()).fit(module, loader())
    assert module.sizes == {"small": 1}


def test_stand_ins_keep_their_types_and_load_from_a_checkpoint(tmp_path):
    def loss(module, batch):
        for items, value in zip(module.lists, (1.5, 2, (True, 2, "a")), strict=True):
            getattr(module, items).append(value)
        module.named.append(Named(1.5))
        return module.network.bias.sum()

    Named, module = namedtuple("Named", "loss"), Module(loss=loss)
    module.lists = ("floats", "integers", "tuples")
    module.floats, module.integers, module.tuples, module.named = [], [], [], []
    trainer(privacy(), max_steps=1).fit(module, loader())
    torch.save([getattr(module, items) for items in module.lists], tmp_path / "saved")
    assert repr(torch.load(tmp_path / "saved")) == "[[0.0], [0.0], [(False, 0, '')]]"
    assert module.named[0].loss == 0


@pytest.mark.filterwarnings("ignore:This is a new run")
def test_each_fit_learns_the_form_of_its_stand_ins():
    def loss(module, batch):
        module.outputs.append({module.key: 1.0})
        return module.network.bias.sum()

    module = Module(loss=loss)
    module.outputs = []
    for module.key in ("error", "dice"):
        trainer(privacy(), max_steps=1).fit(module, loader())
    assert module.outputs == [{"error": 0}, {"dice": 0}]


@pytest.mark.parametrize(
    ("layer", "change", "message"),
    [
        (torch.nn.PReLU(), lambda own: own.spare[0].weight.data.add_(1), "on_train_batch_end"),
        (torch.nn.PReLU(), lambda own: own.network.bias.register_hook(abs), "their hooks"),
        (
            torch.jit.script(torch.nn.PReLU()),
            lambda own: own.spare[0].weight.data.add_(1),
            "changed",
        ),
        (torch.nn.LazyLinear(1), lambda own: own.spare, "lazy layer"),
    ],
)
def test_changes_to_parameters_are_refused_wherever_they_are_held(layer, change, message):
    module = Module(loss=lambda own, batch: (change(own), own.network.bias.sum())[1])
    module.spare = [layer]
    with pytest.raises(MedprivError, match=message):
        trainer(privacy()).fit(module, loader())


def hook_the_first_layer(network):
    network.model[0].register_forward_hook(lambda _, inputs, output: -output)


def change_the_first_norm(network):
    network.model[0].adn.N.eps = 10.0


def sum_with_a_step_that_changes_the_network(change, patients, **options):
    def loss(module, batch):
        if batch["label"].any():
            change(module.network)
        return module.network(batch["image"]).square().mean()

    torch.manual_seed(0)
    module = Module(UNet(2, 1, 1, (4, 4), (2,)), loss)
    items = records(4, image=(1, 8, 8))
    for item in items[:-1]:
        item["label"].zero_()
    return clipped_sum(module, [items[p] for p in patients], patients, **options)


@pytest.mark.parametrize("change", [hook_the_first_layer, change_the_first_norm])
def test_a_step_that_changes_the_network_leaves_the_rest_of_its_pass_alone(change):
    whole, batched = sum_with_a_step_that_changes_the_network(change, [0, 1, 2, 3])
    parts = (sum_with_a_step_that_changes_the_network(change, p)[0] for p in ([0, 1, 2], [3]))
    assert batched
    assert relative_error(whole, sum(parts)) < 1e-4


def test_a_hook_that_a_step_adds_runs_on_the_batched_path_too():
    fast, general = (
        sum_with_a_step_that_changes_the_network(hook_the_first_layer, [0, 3], fast=fast)[0]
        for fast in (True, False)
    )
    assert relative_error(fast, general) < 1e-4
