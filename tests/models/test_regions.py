"""Overlapping regions, and voxels that were not annotated."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.losses import DiceCELoss, DiceLoss, FocalLoss

from medpriv.models.augmentation import augment
from medpriv.models.losses import Loss
from medpriv.models.metrics import overlaps_by_patient
from medpriv.models.settings import AugmentSpec, LossName
from medpriv.study.config import DataConfig
from medpriv.volumes.geometry import Grid
from medpriv.volumes.preparing import one_hot, prepare_mask, to_labels
from medpriv.volumes.scans import IGNORED, to_classes
from tests.helpers import task_of

REGIONS = {"whole": [1, 2, 4], "core": [1, 4], "enhancing": [4]}
BRATS = DataConfig(regions=REGIONS, ignore=9).task(("flair",))
_SETS = st.lists(st.lists(st.integers(1, 6), min_size=1, unique=True), min_size=1, max_size=4)


@given(_SETS)
def test_any_regions_survive_reading_and_writing(sets):
    task = DataConfig(regions={f"r{n}": own for n, own in enumerate(sets)}).task(("any",))
    numbers = np.array(sorted({0}.union(*sets))).reshape(-1, 1, 1)
    labels = to_classes(None, numbers, task.label_map)
    masks = one_hot(torch.from_numpy(labels), task)
    written = task.to_numbers(to_labels(0.2 + 0.6 * masks, task).numpy())
    for own, mask in zip(sets, masks, strict=True):
        assert np.array_equal(mask, np.isin(numbers, own))
        assert np.array_equal(mask, np.isin(written, own))


def test_contradicting_probabilities_still_give_nested_regions():
    probabilities = torch.tensor(
        [[0.9, 0.1, 0.9, 0.45], [0.1, 0.6, 0.4, 0.9], [0.2, 0.7, 0.9, 0.1]]
    )
    labels = to_labels(probabilities[..., None, None], BRATS).numpy()
    assert BRATS.to_numbers(labels).ravel().tolist() == [2, 0, 4, 1]


def test_regions_and_the_ignored_label_come_from_a_dataset_json(tmp_path):
    labels = {"background": 0, "whole": [1, 2, 4], "core": [1, 4], "enhancing": 4, "ignore": 9}
    (path := tmp_path / "dataset.json").write_text(
        json.dumps({"labels": labels, "channel_names": {"0": "flair"}})
    )
    assert DataConfig(regions=str(path)).task(("flair",)) == BRATS


@pytest.mark.parametrize("classes", [1, 3])
def test_the_default_loss_is_monais(classes):
    logits = torch.randn(2, task_of(classes).outputs, 5, 6, generator=torch.manual_seed(0))
    labels, one = torch.randint(classes + 1, (2, 1, 5, 6)).float(), classes == 1
    common = {"batch": True, "smooth_nr": 1.0, "smooth_dr": 1.0}
    reference = DiceCELoss(one, not one, one, not one, **common)
    assert Loss(task_of(classes))(logits, labels) == pytest.approx(reference(logits, labels))


def test_regions_are_scored_each_on_its_own():
    logits = torch.randn(2, 3, 5, 6, generator=torch.manual_seed(0))
    labels = torch.randint(4, (2, 1, 5, 6))
    truth = torch.cat([labels >= depth for depth in (1, 2, 3)], 1).float()
    dice = DiceLoss(sigmoid=True, batch=True, smooth_nr=1, smooth_dr=1)(logits, truth)
    expected = dice + FocalLoss(gamma=2)(logits, truth)
    assert Loss(BRATS, "dice_focal")(logits, labels) == pytest.approx(expected)


@pytest.mark.parametrize("name", LossName.__args__)
@pytest.mark.parametrize("task", [BRATS, DataConfig(classes=list("abc"), ignore=9).task(("t",))])
def test_every_loss_leaves_out_what_was_not_annotated(name, task):
    logits = torch.randn(2, task.outputs, 5, 6, generator=torch.manual_seed(0)).requires_grad_()
    labels = torch.randint(4, (2, 1, 5, 6)).float()
    labels[..., 4:] = IGNORED
    (loss := Loss(task, name)(logits, labels)).backward()
    assert loss.item() == pytest.approx(Loss(task, name)(logits[..., :4], labels[..., :4]).item())
    assert logits.grad[..., :4].all() and not logits.grad[..., 4:].any()


def test_ignored_voxels_survive_resampling_and_are_not_scored():
    numbers = np.repeat([0, 2, 4, 9], 4).reshape(-1, 1, 1)
    true = to_classes(None, numbers, BRATS.label_map, BRATS.ignore)
    coarse = BRATS.model_copy(update={"spacing": (4, None, None)})
    assert prepare_mask(true, Grid(true.shape, np.eye(4)), coarse).ravel().tolist() == [
        0,
        1,
        3,
        IGNORED,
    ]
    predicted = np.repeat([0, 3, 3, 3], 4).reshape(true.shape)
    (scores,) = overlaps_by_patient([("p", predicted, true)], BRATS).values()
    assert [score.dice for score in scores] == pytest.approx([1, 2 / 3, 2 / 3])


@pytest.mark.parametrize("shape", [(24, 24), (16, 16, 16)])
def test_augmentation_moves_image_and_mask_together_by_its_own_generator(shape):
    mask = torch.zeros(1, *shape, dtype=torch.uint8)
    mask[(0, *[slice(4, 12)] * len(shape))] = 2
    spec, image = AugmentSpec(rotate=30, scale=0.2, shift=0.1, chance=1), 2.0 * mask - 3
    first, other, again = (augment(image, mask, spec, np.random.default_rng(s)) for s in (0, 1, 0))
    assert torch.equal(first[0], again[0]) and not torch.equal(first[1], other[1])
    assert type(first[0]) is torch.Tensor and first[1].unique().tolist() == [0, 2]
    assert ((first[0] > -1) != (first[1] > 0)).sum() < 0.1 * (mask > 0).sum()
