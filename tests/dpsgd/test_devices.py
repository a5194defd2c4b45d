"""What can be shown of the GPU path without a GPU. Reading a value on ``meta`` is an error."""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from monai.networks.nets import UNet
from torch.overrides import TorchFunctionMode

from medpriv.dpsgd import passes
from medpriv.dpsgd.importance import Importance
from medpriv.dpsgd.lots import Patient
from medpriv.dpsgd.pure import PureObjective
from medpriv.models.losses import Loss
from medpriv.privacy.mechanism import Bound, MaskedShare
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import Share
from medpriv.volumes.scans import Task
from tests.dpsgd.support import Module, clipped_sum, records

READINGS = {"item", "tolist", "cpu", "numpy", "equal", "allclose", "__bool__", "__float__"}


class Readings(TorchFunctionMode):
    """Counts the calls that would wait for a GPU, and notes the types that ``meta`` was given."""

    def __init__(self):
        super().__init__()
        self.counts, self.types = Counter(), set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in READINGS:
            self.counts[function.__name__, arguments[0].device.type] += 1
        if function.__name__ == "cpu" and arguments[0].is_meta:
            return torch.zeros(arguments[0].shape, dtype=arguments[0].dtype)
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.types.add(result.dtype)
        return result

    def on(self, device):
        return {name: count for (name, where), count in self.counts.items() if where == device}


def unet(channels=(4, 8)):
    return UNet(2, 2, 1, channels, (2,) * (len(channels) - 1), num_res_units=1)


@pytest.mark.parametrize("batched", [True, False])
def test_a_lot_leaves_its_device_only_as_one_sum_and_needs_no_float64(batched, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_: nullcontext())  # It does not know meta.
    objective = PureObjective(unet().to("meta"), Loss(Task(channels=["a"], classes=["b"])))
    objective.network = objective.network if batched else None
    batch = {"image": torch.ones(1, 2, 8, 8), "label": torch.ones(1, 1, 8, 8)}
    lot, importance = (
        [Patient([batch], 0, index) for index in range(3)],
        Importance(1, Randomness()),
    )
    with Readings() as seen:
        blocks = (importance.weigh(block)[:, None] for block in objective.gradients(lot))
        Bound().total(blocks, (1, objective.layout.size))
    assert seen.on("meta") == {"cpu": 2}  # The sum, and what rounding dropped from it.
    assert torch.float64 not in seen.types


def test_a_secure_sum_leaves_its_device_once():
    noise = MaskedShare(Randomness(), Share("North", 1, {}, "round"))
    with Readings() as seen:
        noise.add([torch.ones(3, 1, 5, device="meta")] * 2, (1, 5), Bound(), 1.0)
    assert seen.on("meta") == {"cpu": 1}
    assert torch.float64 not in seen.types


def readings_of_a_fit(network, patients, **options):
    items = records(patients, (2, 8, 8), (1, 8, 8))
    seen = Readings()

    class Watched(Module):
        def on_train_batch_start(self, *_):
            seen.__enter__()

        def on_before_backward(self, loss):
            seen.__exit__(None, None, None)

    clipped_sum(Watched(network), items, range(patients), **options)
    return seen.on("cpu")


def test_the_callback_reads_no_more_for_more_patients_in_a_pass():
    assert readings_of_a_fit(unet(), 2) == readings_of_a_fit(unet(), 9)


def test_the_general_path_reads_no_more_for_more_layers():
    shallow, deep = (readings_of_a_fit(n, 2, fast=False) for n in (unet(), unet((4, 4, 4))))
    assert shallow == deep


def test_passes_grow_with_a_gpus_memory(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(total_memory=2**gpu.index)
    )
    size = passes.pass_size.__wrapped__
    cpu, small, large = (size(torch.device(name)) for name in ("cpu", "cuda:33", "cuda:36"))
    assert cpu.voxels < small.voxels < large.voxels
    assert cpu.weights < small.weights < large.weights
