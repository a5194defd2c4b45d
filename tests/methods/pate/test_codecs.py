from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from medpriv import MedprivError
from medpriv.methods.pate.codecs.catalogue import fit_codec, load_codec, make_codec, save_codec
from medpriv.methods.pate.codecs.pca import PcaCodec, best_rank, predicted_error
from medpriv.methods.pate.codecs.settings import (
    AutoencoderSettings,
    LowPassSettings,
    PcaSettings,
    VoxelSettings,
)
from medpriv.methods.pate.codecs.shapes import Shapes

NOISE = 0.03
SMALL_PCA = PcaSettings(kind="pca", grid=(12, 12, 8))
AUTOENCODER = AutoencoderSettings(kind="autoencoder", grid=(24, 24, 16), steps=300)
MAKERS = {
    "voxel": lambda: make_codec(VoxelSettings(kind="voxel")),
    "lowpass": lambda: make_codec(LowPassSettings(kind="lowpass")),
    "pca": lambda: fit_codec(SMALL_PCA, NOISE, 1),
    "autoencoder": lambda: fit_codec(AUTOENCODER, NOISE, 1),
}
KINDS = [
    "voxel",
    "lowpass",
    *(pytest.param(k, marks=pytest.mark.slow) for k in ("pca", "autoencoder")),
]


@cache
def codec_of(kind):
    return MAKERS[kind]()


@pytest.fixture(params=KINDS, scope="module")
def codec(request):
    return codec_of(request.param)


def ball(centre, radius, shape=(64, 64, 40)):
    offsets = np.moveaxis(np.indices(shape), 0, -1) - centre
    return torch.tensor(np.linalg.norm(offsets, axis=-1) < radius).float()


def dice(maps, mask):
    return float(2 * ((maps > 0.5) * mask).sum() / ((maps > 0.5).sum() + mask.sum()))


@given(shape=st.tuples(st.integers(1, 3), *[st.integers(1, 40)] * 3))
def test_codes_of_any_volume_fit_the_unit_ball(codec, shape):
    probabilities = torch.rand(shape, generator=torch.Generator().manual_seed(0)).softmax(0)
    code = codec.encode(probabilities)
    assert code.shape == (codec.size(shape),)
    assert code.norm() <= 1 + 1e-4
    assert code.min() >= 0 or not codec.settings.nonnegative
    maps = codec.decode(code, shape, NOISE)
    assert maps.shape == shape
    assert 0 <= maps.min() <= maps.max() <= 1


def test_two_classes_and_two_lesions_survive_a_round_trip(codec):
    mask = torch.stack([ball((19, 19, 20), 8) + ball((45, 44, 20), 8), ball((20, 43, 20), 9)])
    maps = codec.decode(codec.encode(mask), mask.shape, NOISE)
    assert min(dice(*pair) for pair in zip(maps, mask, strict=True)) > 0.65


def test_compression_survives_noise_that_drowns_the_baseline(codec):
    mask = ball((30, 30, 20), 8)[None]
    code = codec.encode(mask)
    code = code + NOISE * torch.randn(code.shape, generator=torch.Generator().manual_seed(0))
    score = dice(codec.decode(code, mask.shape, NOISE), mask)
    assert score < 0.1 if codec.settings.kind == "voxel" else score > 0.72


def test_an_empty_mask_has_the_zero_code_and_stays_empty(codec):
    code = codec.encode(empty := torch.zeros(1, 20, 20, 10))
    assert not code.any()
    assert codec.decode(code, empty.shape, NOISE).max() <= 0.5


def test_a_saved_codec_keeps_its_hash_and_its_codes(codec, tmp_path):
    save_codec(codec, tmp_path / "codec")
    loaded, mask = load_codec(tmp_path / "codec"), ball((30, 30, 20), 8)[None]
    assert loaded.sha256() == codec.sha256()
    assert torch.equal(loaded.encode(mask), codec.encode(mask))


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data[:-4] + b"\1\2\3\4"])
def test_a_damaged_codec_is_refused(tmp_path, spoil):
    save_codec(
        fit_codec(AUTOENCODER.model_copy(update={"steps": 1}), NOISE, 1), path := tmp_path / "codec"
    )
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(MedprivError, match="codec"):
        load_codec(path)


@pytest.mark.parametrize("noise", [0.04, 0.08])
def test_pcas_predicted_error_and_best_rank_agree_with_simulation(noise):
    rng = torch.Generator().manual_seed(0)
    masks = Shapes(SMALL_PCA.grid).masks(1200, rng).flatten(1)
    rows = torch.nn.functional.normalize(masks[masks.any(1)], dim=1)
    full = PcaCodec.from_rows(SMALL_PCA.model_copy(update={"rank": 600}), rows, noise)
    basis, eigenvalues = full.weights["basis"], full.weights["eigenvalues"]
    rows = rows.repeat(4, 1)
    noisy = rows @ basis.T + noise * torch.randn(len(rows), 600, generator=rng)

    def error(estimates):
        return float((estimates - rows).square().sum(1).mean())

    best = best_rank(eigenvalues, noise)
    ranks = [best // 2, best * 3 // 4, best, best * 4 // 3, best * 2]
    simulated = [error(noisy[:, :rank] @ basis[:rank]) for rank in ranks]
    predicted = [rank * noise**2 + float(eigenvalues[rank:].sum()) for rank in ranks]
    assert simulated == pytest.approx(predicted, rel=0.02)
    assert ranks[np.argmin(simulated)] == best
    codec = PcaCodec.from_rows(SMALL_PCA, rows[: len(rows) // 4], noise)
    shrunk = error(codec.reconstruct(noisy[:, :best], noise))
    assert codec.rank == best
    assert shrunk == pytest.approx(predicted_error(eigenvalues, best, noise), rel=0.02)
    assert shrunk < min(simulated)
