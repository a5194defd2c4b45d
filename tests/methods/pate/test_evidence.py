import pytest
import torch
from torch.nn import functional

from medpriv.features.directions import kept_share
from medpriv.methods.pate.codecs.catalogue import make_codec
from medpriv.methods.pate.codecs.settings import LowPassSettings, VoxelSettings
from medpriv.methods.pate.evidence import label_fit, vote_fit, weigh

SHAPE = (2, 12, 12, 8)
LOWPASS = make_codec(LowPassSettings(kind="lowpass", grid=SHAPE[1:]))
VOXEL = make_codec(VoxelSettings(kind="voxel"))


def cube(corner):
    """The first class has a lesion, and the second has none."""
    masks = torch.zeros(SHAPE)
    masks[0, corner : corner + 4, 4:8, 2:6] = 1
    return masks


def noisy(code, noise, count):
    return code + noise * torch.randn(count, len(code), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("codec", [LOWPASS, VOXEL])
def test_a_label_decoded_from_noise_gets_no_credit_for_fitting_it(codec):
    codes = noisy(torch.zeros(codec.size(SHAPE)), 0.1, 20)
    fits = torch.stack([vote_fit(codec, code, SHAPE, 0.1) for code in codes]) / 0.1
    plain = [label_fit(codec, c, (codec.decode(c, SHAPE, 0) > 0.5).float()) / 0.1 for c in codes]
    assert torch.stack(plain).mean() > 3
    assert -0.7 < fits.mean() < 0.3 and fits.std() < 1.4


def test_a_clear_vote_fits_as_well_as_the_true_mask_and_a_wrong_mask_does_not():
    (code,) = noisy(LOWPASS.encode(cube(1)), 0.02, 1)
    expected = pytest.approx([0.5**0.5, 0], abs=0.07)  # Two classes share a length of 1.
    assert vote_fit(LOWPASS, code, SHAPE, 0.02).tolist() == expected
    assert label_fit(LOWPASS, code, cube(1)).tolist() == expected
    assert label_fit(LOWPASS, code, cube(8)).tolist() == pytest.approx([0, 0], abs=0.07)


def test_a_vote_too_faint_to_be_decoded_gets_no_credit():
    code = 0.4 * LOWPASS.encode(cube(1))
    assert not LOWPASS.decode(code, SHAPE, 0.07).any()
    assert vote_fit(LOWPASS, code, SHAPE, 0.07).max() <= 0


def test_teachers_that_mark_everything_show_nothing():
    (code,) = noisy(LOWPASS.encode(torch.full(SHAPE, 0.5)), 0.01, 1)
    assert vote_fit(LOWPASS, code, SHAPE, 0.01).tolist() == [0, 0]


def test_a_structure_that_fills_most_of_the_scan_still_counts():
    (masks := torch.zeros(SHAPE))[:, :9] = 1
    (code,) = noisy(LOWPASS.encode(masks), 0.01, 1)
    assert vote_fit(LOWPASS, code, SHAPE, 0.01).tolist() == pytest.approx([0.5**0.5] * 2, abs=0.05)


@pytest.mark.parametrize(
    ("votes", "starts", "noise", "firm", "labels", "teaches"),
    [
        ([0.1, 0.0, 0.1], [0.0, 0.1, 0.0], 0.1, False, "sss", False),
        ([5.0, 5.0, 5.0], [0.0, 0.0, 0.0], 2.0, False, "sss", False),
        ([0.8, 0.8, 0.8], [0.7, 0.8, 0.6], 0.001, True, "sss", False),
        ([0.8, 0.8, 0.8], [0.7, 0.8, 0.6], 0.001, False, "vvv", True),
        ([0.8] * 9, [0.8] * 8 + [0.0], 0.05, True, "s" * 8 + "v", False),
        ([0.8, 0.8, 0.4, 0.0], [0.1, 0.0, 0.7, 0.0], 0.05, True, "vvs-", True),
    ],
)
def test_each_scan_gets_the_votes_label_the_starts_or_none(
    votes, starts, noise, firm, labels, teaches
):
    verdict = weigh(
        torch.tensor(votes)[:, None], torch.tensor(starts)[:, None], noise, trained=firm
    )
    assert verdict.from_vote[:, 0].tolist() == [label == "v" for label in labels]
    assert verdict.from_start[:, 0].tolist() == [label == "s" for label in labels]
    assert verdict.teaches == teaches


def test_a_drowned_class_keeps_its_start_while_another_learns():
    verdict = weigh(torch.tensor([[0.6, 0.02]] * 3), torch.zeros(3, 2), 0.05, trained=True)
    assert verdict.from_vote.tolist() == (~verdict.from_start).tolist() == [[True, False]] * 3


@pytest.mark.parametrize(("has_prior", "most"), [(True, 0.015), (False, 0.04)])
def test_noise_seldom_passes_for_a_probes_signal_and_a_signal_does(has_prior, most):
    prior, signal = torch.eye(64)[:1] * has_prior, functional.normalize(torch.ones(1, 64))
    for mean, (low, high) in ((0 * signal, (0, most)), (signal, (0.98, 1))):
        kept = torch.cat([kept_share(row[None], prior, 0.1) for row in noisy(mean[0], 0.1, 500)])
        assert low <= (kept > 0).float().mean() <= high
