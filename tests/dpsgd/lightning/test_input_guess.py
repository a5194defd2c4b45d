"""Whether a step's input is guessed rightly, wrongly or not at all, the sum is the same."""

from unittest import mock

import pytest
import torch
from monai.networks.nets import UNet
from torch.nn import functional

from medpriv.dpsgd.lightning.input_guess import InputGuess
from medpriv.dpsgd.lightning.isolation import IsolatedObjective
from tests.dpsgd.support import Module, clipped_sum, records, reference_sum, relative_error

IDS = range(6)


def slices():
    return records(len(IDS), (2, 8, 8), (1, 8, 8))


def module_with(loss):
    return Module(UNet(2, 2, 1, (4, 8), (2,), num_res_units=1), loss)


def cleaning(module, batch):
    """This loss raises on NaN, which a wrong guess hands it."""
    found = module.network(batch["image"].nan_to_num()).sigmoid()
    return functional.binary_cross_entropy(found, (batch["label"] > 0).float())


def clamping(module, batch):
    return (module.network(batch["image"].clamp(max=9)) - batch["label"]).square().mean()


def cropping(module, batch):
    image = batch["image"]
    return module.network(image[..., :4] if image.max() > 9 else image).square().mean()


def skipping(module, batch):
    penalty = module.scale.square()
    return penalty if batch["image"].isnan().any() else penalty + clamping(module, batch)


def test_a_right_guess_saves_a_run_of_each_later_step():
    module, items, real = module_with(clamping), slices(), IsolatedObjective._with_stand_in
    with mock.patch.object(IsolatedObjective, "_with_stand_in", autospec=True) as runs:
        runs.side_effect = real
        total, batched = clipped_sum(module, items, IDS)
    assert batched and runs.call_count == len(IDS) + 1
    assert relative_error(total, reference_sum(module, items, IDS)) < 1e-5


@pytest.mark.parametrize("odd", [(0, 3), (3, 4)], ids=["never guessed", "guessed"])
@pytest.mark.parametrize(
    ("loss", "voxel"),
    [(clamping, 50), (cropping, 50), (cleaning, torch.nan), (skipping, torch.nan)],
)
def test_a_wrong_guess_changes_no_patients_gradient(loss, voxel, odd):
    """Earlier patients decide whether there is a guess, so it must decide nothing."""
    module, items = module_with(loss), slices()
    module.scale = torch.nn.Parameter(torch.tensor(0.3))
    for patient in odd:
        items[patient]["image"][0, 0, 0] = voxel
    total, batched = clipped_sum(module, items, IDS)
    assert batched and relative_error(total, reference_sum(module, items, IDS)) < 1e-5


class Reusing(torch.utils.data.Dataset):
    """Loads every patient's ready-made batch into the same memory."""

    def __init__(self, items):
        self.items, self.memory = items, {k: v[None].numpy().copy() for k, v in items[0].items()}

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        for key, array in self.memory.items():
            array[:] = self.items[index][key].numpy()
        return {key: torch.from_numpy(array) for key, array in self.memory.items()}


@pytest.mark.parametrize("fast", [True, False])
def test_a_dataset_that_reuses_its_memory_counts_each_patient_once(fast):
    module, items = module_with(clamping), slices()
    total, _ = clipped_sum(module, Reusing(items), IDS, {"batch_size": None}, fast=fast)
    assert relative_error(total, reference_sum(module, items, IDS)) < 1e-5


def test_a_guess_goes_by_place_and_shape_until_it_fails():
    guess, (first, second, *_) = InputGuess(), slices()
    assert guess.of([first]) is None
    guess.learn([first], first["image"].clone())
    assert guess.of([second]).equal(second["image"])
    assert guess.of([{"image": second["label"], "label": second["image"]}]) is None
    guess.learn([second], second["image"] + 1)
    guess.learn([first], first["image"])
    assert guess.of([first]) is None
