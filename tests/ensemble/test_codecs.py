import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from medpriv.ensemble.codecs import LowPassCodec, VoxelCodec

CODECS = [LowPassCodec(kind="lowpass"), VoxelCodec(kind="voxel")]


def ball(centre, radius, shape=(64, 64, 40)):
    offsets = np.moveaxis(np.indices(shape), 0, -1) - centre
    return torch.tensor(np.linalg.norm(offsets, axis=-1) < radius).float()


def dice(a, b):
    return float(2 * (a * b).sum() / (a.sum() + b.sum()))


@pytest.mark.parametrize("codec", CODECS)
@given(shape=st.tuples(st.integers(1, 3), *[st.integers(1, 40)] * 3))
def test_codes_of_any_volume_fit_the_unit_ball(codec, shape):
    probabilities = torch.rand(shape, generator=torch.Generator().manual_seed(0)).softmax(0)
    code = codec.encode(probabilities)
    assert code.shape == (codec.size(shape),)
    assert code.norm() <= 1 + 1e-4
    assert code.min() >= 0
    assert codec.decode(code, shape, 0.0).shape == shape


@pytest.mark.parametrize("codec", CODECS)
def test_two_classes_and_two_lesions_survive_a_round_trip(codec):
    mask = torch.stack([ball((15, 15, 20), 8) + ball((48, 45, 20), 8), ball((15, 45, 20), 10)])
    decoded = codec.decode(codec.encode(mask), mask.shape, 0.0)
    assert min(dice(*pair) for pair in zip(decoded, mask, strict=True)) > 0.85


def test_low_pass_survives_noise_that_drowns_the_baseline():
    mask, scores = ball((30, 30, 20), 8)[None], []
    for codec in CODECS:
        code = codec.encode(mask)
        code = code + 0.05 * torch.randn(code.shape, generator=torch.Generator().manual_seed(0))
        scores.append(dice(codec.decode(code, mask.shape, 0.05).round(), mask))
    assert scores[0] > 0.8 > 0.1 > scores[1]


@pytest.mark.parametrize("codec", CODECS)
def test_an_empty_mask_stays_empty(codec):
    empty = torch.zeros(1, 20, 20, 10)
    assert not codec.decode(codec.encode(empty), empty.shape, 0.0).any()
