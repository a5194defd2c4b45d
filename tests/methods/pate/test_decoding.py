import pytest
import torch

from medpriv.methods.pate.codecs.blobs import blur
from medpriv.methods.pate.selection import affordable_scans, representative_scans
from medpriv.models.snapping import snap_to_scan, strongest_lesion
from medpriv.study.config_file import load_config
from tests.helpers import task_of
from tests.methods.pate.test_codecs import ball, dice

SPACING = (2.5, 2.5, 2.5)


@pytest.mark.parametrize("brightness", [[1.5], [0.0, -1.5]])
def test_snapping_finds_the_edges_of_bright_and_dark_lesions(brightness):
    truth = torch.zeros(64, 64, 40)
    truth[22:40, 25:37, 14:26] = 1
    noise = torch.randn(len(brightness), *truth.shape, generator=torch.Generator().manual_seed(0))
    image = torch.tensor(brightness).view(-1, 1, 1, 1) * truth + 0.3 * noise
    maps = blur(ball((29, 32, 20), 9)[None], 4)
    rough = dice((maps[0] > 0.5).byte(), truth)
    assert dice(torch.tensor(snap_to_scan(maps, image, SPACING, task_of())), truth) > max(
        0.85, rough + 0.1
    )


def test_snapping_keeps_lesions_and_classes_apart_and_invents_none():
    masks = torch.stack([ball((15, 15, 20), 7) + ball((48, 48, 20), 7), ball((15, 48, 20), 7)])
    image = (masks[0] - masks[1] + ball((48, 15, 20), 7))[None]
    labels = torch.tensor(snap_to_scan(blur(masks, 2), image, SPACING, task_of(2)))
    assert min(dice(labels == index + 1, mask) for index, mask in enumerate(masks)) > 0.9
    assert not snap_to_scan(masks * 0, image, SPACING, task_of(2)).any()


def test_the_strongest_lesion_wins_over_a_larger_one():
    small, large = ball((15, 15, 20), 4), ball((45, 45, 20), 12)
    assert torch.equal(strongest_lesion((0.9 * small + 0.6 * large)[None])[0] > 0.5, small > 0)


def test_fewer_scans_are_voted_on_as_noise_grows(config):
    """At epsilon 8, the noise on one scan's mean code is 0.603 over the number of teachers."""
    recipe = load_config(config).recipe()
    assert [affordable_scans(recipe, {"A": n}, 100) for n in (600, 20, 1)] == [100, 18, 3]
    assert affordable_scans(recipe, {"A": 1}, 2) == 2


def test_selection_covers_each_kind_of_scan_and_skips_an_outlier():
    levels = [0, 0.1, 0.2, 0.1, 3, 3.1, 3.2, 3.1, 6]
    picked = representative_scans((torch.full((1, 8, 8, 4), float(v)) for v in levels), 2)
    assert [round(levels[index]) for index in picked] == [0, 3]
