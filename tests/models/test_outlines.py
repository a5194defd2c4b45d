import torch
from scipy import ndimage

from medpriv.models.outlines import lesion_maps
from medpriv.models.settings import OutlineSpec
from tests.features.test_frames import bump
from tests.helpers import task_of

OUTLINE = OutlineSpec(level=0.4, least_score=3, rival_share=0.7)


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
