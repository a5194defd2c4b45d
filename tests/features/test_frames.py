import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from medpriv.features.frames import Frame, as_in_scan, pictures
from medpriv.volumes.preparing import BACKGROUND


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
