import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from medpriv.features.frames import Frame, as_in_scan, pictures
from medpriv.models.outlines import lesion_maps
from medpriv.models.settings import OutlineSpec
from medpriv.volumes.preparing import BACKGROUND
from tests.helpers import task_of

OUTLINE = OutlineSpec(level=0.4, least_score=3, rival_share=0.7)


def bump(shape, centre, width=2.0):
    offsets = np.moveaxis(np.indices(shape), 0, -1) - centre
    return torch.from_numpy(np.exp(-(offsets**2).sum(-1) / (2 * width**2))).float()[None]


@pytest.mark.parametrize(
    ("shape", "spacing", "head", "centre", "signs"),
    [
        ((90, 80, 30), (4, 4, 1), np.s_[50:80, 10:36], (70, 18, 12), (-1, -1)),
        ((61, 30, 30), (1, 1, 5), np.s_[:, :], (15, 20, 17), (0, 1)),
        ((40, 40, 30), (1, 2.5, 2), np.s_[:, :], (12, 27, 15), (1, 0)),
        ((120, 31, 30), (4, 4, 1), np.s_[5:45, :], (33, 11, 16), (-1, 1)),
    ],
)
def test_cutting_and_spreading_agree_on_where_a_voxel_is(shape, spacing, head, centre, signs):
    image = torch.full((1, *shape), BACKGROUND)
    image[0][head] = 0
    frame = Frame.of(image, spacing, 2.0)
    cut = frame.cut(bump(shape, centre))
    assert tuple(np.sign(np.subtract(cut.shape[2:], shape[:2]))) == signs
    assert cut.shape[2] * spacing[0] == pytest.approx(cut.shape[3] * spacing[1], abs=max(spacing))
    # As a backbone would, whose token is the brightness of its square.
    greys = pictures(cut[0] + BACKGROUND)
    tokens = as_in_scan(functional.adaptive_avg_pool2d(greys, 56)[..., None])
    spread = frame.spread(tokens.movedim(3, 0))
    assert spread.shape == image.shape
    assert ndimage.center_of_mass(spread[0].numpy()) == pytest.approx(centre, abs=0.25)


def test_a_scan_of_air_has_a_frame():
    image = torch.full((1, 20, 24, 1), BACKGROUND)
    frame = Frame.of(image, (1, 1, 1), 5.0)
    assert frame.cut(image).shape[1] == 1 and not frame.tissue(image, 4).any()
    assert frame.spread(torch.ones(1, 1, 4, 4)).shape == image.shape


def lesions(peaks, single=False):
    """Return how many lesions are drawn, and which of the peaks they cover."""
    places = [(8 + 16 * number, 8, 8) for number in range(len(peaks))]
    scores = sum(peak * bump((48, 16, 16), at) for peak, at in zip(peaks, places, strict=True))
    drawn = lesion_maps(scores, OUTLINE, task_of(len(scores)), single=single)[0].numpy() > 0.5
    return ndimage.label(drawn)[1], [drawn[at] for at in places]


def test_two_lesions_are_found_and_a_faint_third_is_not():
    assert lesions([8, 7, 2.9]) == (2, [True, True, False])
    assert lesions([7, 8], single=True) == (1, [False, True])


def test_nothing_is_drawn_below_the_floor():
    assert lesions([2.9, 2.5])[0] == lesions([-4.0])[0] == lesions([0.0])[0] == 0
    assert lesions([3.2, 2.9]) == (1, [True, False])


def test_each_class_gets_its_own_lesion():
    scores = torch.cat([8 * bump((32, 16, 16), (x, 8, 8)) for x in (8, 24)])
    drawn = lesion_maps(scores, OUTLINE, task_of(len(scores)), single=False) > 0.5
    assert drawn[:, [8, 24], 8, 8].tolist() == [[True, False], [False, True]]
