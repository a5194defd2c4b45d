import pytest
import torch

from medpriv.methods.cascade.survey import Survey, answer
from medpriv.rounds.halves import NoisySum
from medpriv.volumes.store import PreparedScan
from tests.helpers import task_of


def scan(*sides, channels=1):
    """Cubes with these sides, which only the last sequence shows."""
    mask = torch.zeros(40, 16, 8, dtype=torch.uint8)
    for at, side in enumerate(sides):
        mask[12 * at : 12 * at + side, 4 : 4 + side, :side] = 1
    image = torch.randn(channels, *mask.shape, generator=torch.Generator().manual_seed(0))
    image[-1] += 3 * mask
    return PreparedScan(image, mask, (1, 1, 1))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("patients", "is_one_piece", "is_sometimes_absent"),
    [
        ([[(6,)], [(6,), (5,)]], True, False),
        ([[(8, 1)], [(1, 8)]], True, False),  # Flecks are no pieces.
        ([[(6, 5)], [(6,)]], False, False),
        ([[(6,), ()], [(6,)]], True, True),
    ],
)
def test_the_survey_tells_pieces_absence_and_the_sequence(
    channels, patients, is_one_piece, is_sometimes_absent
):
    task = task_of(channels=channels)
    each = [answer([scan(*sides, channels=channels) for sides in own], task) for own in patients]
    assert max(own.norm() for own in each) <= 1 + 1e-6  # So clipping bends no share.
    found = Survey.of(NoisySum(sum(each)[None], 0.001, len(each)))
    assert found == Survey(is_one_piece, is_sometimes_absent, [channels - 1])


def test_noise_alone_drops_few_sequences_and_never_all():
    noises = torch.randn(200, 1, 5, generator=torch.Generator().manual_seed(0))
    kept = [len(Survey.of(NoisySum(noise, 1.0, 4)).channels) for noise in noises]
    assert min(kept) >= 1 and sum(kept) > 0.7 * 3 * len(kept)
