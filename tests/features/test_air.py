from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from medpriv.features.air import body_squares
from medpriv.features.backbone import load_backbone
from medpriv.features.tokens import Features, Reader
from medpriv.volumes.preparing import BACKGROUND
from tests.features.test_backbone import SIZES, VIT, write

KINDS = [("ViT", VIT), ("DeiT", VIT), ("Dinov2", SIZES), ("Dinov2WithRegisters", SIZES)]
BODY = torch.zeros(7, 7, dtype=torch.bool)
BODY[1:5, 2:6] = True


def head_with_a_dark_middle():
    picture = torch.zeros(1, 224, 224)
    picture[:, 40:150, 70:190] = 0.3 + torch.rand(110, 120, generator=torch.manual_seed(0)) / 2
    picture[:, 64:128, 96:160] = 0
    return picture


def by_hand(network, picture, shown):
    """Run the network's own layers on the chosen squares."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    layers = [own for own in network.modules() if type(own).__name__.endswith("Layer")]
    with torch.no_grad():
        embedded = network.embeddings((picture[:, None] - mean) / deviation)
        rows = torch.cat([embedded[:, :-49], embedded[:, -49:][:, shown.flatten()]], 1)
        for layer in layers:
            rows = layer(rows)
    return functional.layer_norm(rows[0, -int(shown.sum()) :], [8])


def test_dark_parts_within_the_body_are_kept():
    assert body_squares(head_with_a_dark_middle(), 32)[0].equal(BODY)


@pytest.mark.parametrize(("kind", "settings"), KINDS)
@pytest.mark.parametrize("skips_air", [False, True])
def test_tokens_are_the_plain_layers_on_the_squares_shown(tmp_path, kind, settings, skips_air):
    backbone = load_backbone(write(tmp_path, kind, settings | {"initializer_range": 0.3}))
    picture, shown = head_with_a_dark_middle(), BODY | (not skips_air)
    first = torch.arange(49).view(7, 7) == 0  # It is always shown, and its token then dropped.
    wanted = by_hand(backbone.network, picture, shown | first)[int(skips_air) :]
    for own, tolerance in [(backbone, 2e-3), (replace(backbone, in_bfloat16=True), 0.1)]:
        tokens = own.tokens(picture, skips_air)[0]
        assert torch.allclose(tokens[shown][:, -8:].float(), wanted, atol=tolerance)
        assert not tokens[~shown].any()


def test_air_scores_as_ordinary_in_each_channel_alone(tmp_path):
    backbone = load_backbone(write(tmp_path, "ViT", VIT))
    whitening = {"whitening.mean": torch.ones(64), "whitening.matrix": torch.eye(64)}
    features = Features(Reader(backbone, [0, 1], 5.0, skips_air=True), whitening)
    slices = torch.full((2, 1, 224, 224), BACKGROUND)
    slices[1, :, 70:90, 70:90] = 0
    tokens = features.tokens(slices)[0]
    assert not tokens[..., :32].any()
    assert tokens[..., 32:].ne(0).any(-1).nonzero().tolist() == [[2, 2]]
