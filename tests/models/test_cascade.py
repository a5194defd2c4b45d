"""A cascade's linear head, its windows, and the variations that its student learns from."""

import numpy as np
import pytest
import torch
from scipy import ndimage, special

from medpriv.features.backbone import load_backbone
from medpriv.models.cascade import linear, redrawing
from medpriv.models.cascade.windows import MOST_WINDOWS, Finding, Window, findings, windows_of
from medpriv.models.settings import WindowSpec
from medpriv.models.warping import vary_strongly
from medpriv.volumes.preparing import BACKGROUND, one_hot, to_labels
from medpriv.volumes.scans import IGNORED, Task
from tests.helpers import task_of

REGIONS = Task(
    channels=["a"], classes=["whole", "core"], labels=[[0], [1], [2]], regions=[[1, 2], [2]]
)
SHAPE = 8, 6, 4


def described(rng):
    return [rng.standard_normal(size, np.float32) for size in ((3, *SHAPE), (2, 4, 3, 2))]


def enlarged(description):
    fine, coarse = description
    zoomed = ndimage.zoom(coarse, (1, 2, 2, 2), order=1, mode="nearest", grid_mode=True)
    return np.concatenate([fine, zoomed]).astype(float)


def reference_loss(weights, features, labels, task):
    """In NumPy and double precision, on the annotated voxels alone."""
    known = labels != IGNORED
    odds, truth = weights @ features[:, known], np.array(task.class_masks(labels[known]))
    if task.uses_sigmoid:
        found = special.expit(odds)
        surprise = -np.log(np.where(truth, found, 1 - found)).sum()
    else:
        every = special.softmax(np.vstack([0 * odds[:1], odds]), 0)
        found, surprise = every[1:], -np.log(np.choose(labels[known], every)).sum()
    dice = (2 * (found * truth).sum(1) + 1) / (found.sum(1) + truth.sum(1) + 1)
    size = max(truth.sum(), linear._FEWEST_VOXELS)
    return 1 - dice.mean() + linear._CROSS_ENTROPY * surprise / size


@pytest.mark.parametrize("task", [task_of(1), task_of(2), REGIONS], ids=["one", "two", "regions"])
@pytest.mark.parametrize("is_empty", [False, True])
def test_the_gradient_is_the_slope_of_the_loss(task, is_empty):
    rng = np.random.default_rng(0)
    maps, weights = described(rng), rng.standard_normal((len(task.classes), 5)) / 2
    labels = rng.integers(1 if is_empty else len(task.label_map), size=SHAPE).astype(np.uint8)
    labels[:2] = IGNORED
    slopes = [
        np.subtract(*(reference_loss(weights + d, enlarged(maps), labels, task) for d in (h, -h)))
        for h in 1e-5 * np.eye(weights.size).reshape(-1, *weights.shape)
    ]
    given = torch.tensor(weights).float(), [*map(torch.tensor, maps)], torch.tensor(labels)
    with torch.no_grad():
        found = linear.gradient(*given, task)
    assert found.flatten().numpy() == pytest.approx(np.array(slopes) / 2e-5, abs=1e-5)


def test_sampled_features_are_those_that_the_head_weighs():
    maps, voxels = described(np.random.default_rng(0)), torch.arange(0, np.prod(SHAPE), 5)
    rows = linear.features_at([*map(torch.tensor, maps)], voxels)
    assert rows.numpy() == pytest.approx(enlarged(maps).reshape(5, -1)[:, voxels].T, abs=1e-5)


def scene(*centres, radius=5):
    """Return a block of tissue in air, and the labels of balls with a core."""
    image = torch.full((1, 64, 60, 24), BACKGROUND)
    image[:, 4:60, 2:58, 1:23] = 0
    places = np.moveaxis(np.indices(image.shape[1:]), 0, -1)
    distance = np.min([np.linalg.norm(places - centre, axis=-1) for centre in centres], 0)
    return image, torch.tensor((distance < radius) * 1 + (distance < radius / 2)).byte()


def spec_of(is_flat, size_mm=(16, 16, 14)):
    return WindowSpec(size_mm=size_mm, shape=(32, 40, 32), is_flat=is_flat)


@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize("task", [task_of(2), REGIONS], ids=["classes", "regions"])
def test_what_is_drawn_in_windows_goes_back_to_its_place(task, is_flat, monkeypatch):
    image, truth = scene((9, 12, 6), (40, 30, 15), (53, 51, 17))
    maps = (truth > 0)[None].float()
    windows = windows_of(findings(maps, maps), image, (1, 1, 1), spec_of(is_flat))
    views = [redrawing.View(own, *[own.cut(one_hot(truth, task))] * 4) for own in windows]
    monkeypatch.setattr(redrawing, "drawn", lambda view, *_: view.guide)
    rough, expected = torch.zeros_like(truth), truth.clone()
    rough[46, 36, 15] = 1  # In a window, where it is redrawn.
    rough[10, 50, 5] = expected[10, 50, 5] = 1
    assert len(windows) == 3
    assert to_labels(redrawing.redraw(rough, views, None, is_flat, task), task).equal(expected)
    assert all(own.shape[2] == (own.size[2] if is_flat else 32) for own in windows)


def test_a_window_has_its_size_in_millimetres_and_stays_in_the_tissue():
    image, _ = scene((0, 0, 0))

    def box(centre, extent=(2, 2, 2), **more):
        found = [Finding(np.array(centre), np.array(extent))]
        (window,) = windows_of(found, image, (1, 0.5, 2), spec_of(True, **more))
        return [(part.start, part.stop) for part in window.box]

    assert box((29.5, 29.5, 10)) == [(22, 38), (14, 46), (7, 14)]
    assert box((0, 59, 23)) == [(4, 20), (26, 58), (16, 23)]
    assert box((30, 30, 10), size_mm=(None, 900, None)) == [(4, 60), (2, 58), (1, 23)]
    start, stop = box((30, 30, 10), extent=(30, 2, 2))[0]
    assert start < 15 and stop > 45


def test_the_strongest_findings_get_windows_and_neighbours_share_one():
    image, _ = scene((0, 0, 0))
    scores, places = torch.zeros_like(image), [(x, y) for x in (12, 32, 52) for y in (10, 30, 50)]
    for strength, (x, y) in enumerate(places, 1):
        scores[0, x, y, 10] = scores[0, x + 2, y, 10] = strength
    found = findings(scores.clamp(max=1), scores)
    windows = windows_of(found, image, (1, 1, 1), spec_of(True))
    held = [[at for at in places if own.holds(np.array([*at, 10]))] for own in windows]
    assert len(found) == 18 and held == [[at] for at in places[::-1][:MOST_WINDOWS]]
    assert not windows_of(findings(0 * scores, scores), image, (1, 1, 1), spec_of(True))


def test_a_windows_labels_keep_what_was_not_annotated():
    mask = torch.tensor([0, 1, 2, IGNORED], dtype=torch.uint8).repeat_interleave(4)[:, None, None]
    window = Window((slice(0, 16), slice(0, 1), slice(0, 1)), (32, 1, 1))
    labels = window.labels(mask, task_of(2).model_copy(update={"ignore": 9}))
    assert labels.equal(mask.repeat_interleave(2, 0))


@pytest.mark.parametrize("shape", [(32, 48), (16, 24, 32)])
def test_strong_variations_move_labels_with_their_image(shape):
    labels = torch.zeros(6, 1, *shape)
    labels[:, :, 3:12, 5:20], labels[:, :, 12:14, 5:20] = 1, IGNORED
    batch = {"image": 4.0 * (labels > 0), "label": labels}
    varied, again = (vary_strongly(batch, np.random.default_rng(0)) for _ in range(2))
    assert varied["image"].equal(again["image"]) and batch["image"].equal(4.0 * (labels > 0))
    assert varied["label"].unique().tolist() == [0, 1, IGNORED]
    bright, marked = varied["image"] > 2, varied["label"] > 0
    assert (bright ^ marked).sum() < 0.2 * marked.sum() < (marked ^ (labels > 0)).sum()


def test_a_plain_vision_transformer_can_be_shown_a_window(tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 16}
    ViTModel(ViTConfig(**sizes, num_attention_heads=1)).save_pretrained(tmp_path)
    assert load_backbone(str(tmp_path)).tokens(torch.zeros(1, 128, 128)).shape == (1, 8, 8, 32)
