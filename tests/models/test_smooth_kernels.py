import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from medpriv.models.loading import load_model
from medpriv.models.smooth_kernels import smooth_kernels
from tests.helpers import UNSAMPLED, read_statement, train


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.Conv3d])
def test_a_kernel_becomes_its_least_squares_plane(kind):
    torch.manual_seed(0)
    layer = kind(2, 3, 3)
    kernels = layer.weight.detach().numpy().reshape(6, -1).T.copy()
    places = np.array([(1, *index) for index in np.ndindex(layer.kernel_size)])
    smooth_kernels(layer)
    expected = places @ np.linalg.lstsq(places, kernels)[0]
    np.testing.assert_allclose(layer.weight.detach().reshape(6, -1).T, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "mode"), [(nn.ConvTranspose2d, "bilinear"), (nn.ConvTranspose3d, "trilinear")]
)
@torch.no_grad()
def test_upsampling_becomes_linear_interpolation(kind, mode):
    torch.manual_seed(0)
    layer = kind(1, 1, 3, stride=2, padding=1, bias=False)
    image = torch.randn(1, 1, *[4] * len(layer.kernel_size))
    smooth_kernels(layer)
    expected = functional.interpolate(image, 7, mode=mode, align_corners=True)
    gain = layer.weight.flatten()[layer.weight.numel() // 2]
    assert gain and torch.allclose(layer(image), gain * expected, atol=1e-6)


@pytest.mark.parametrize("smooth", [True, False])
@pytest.mark.parametrize("method", ["dpsgd", "federated", "nonprivate"])
def test_a_study_releases_smooth_kernels_only_when_asked(config, tmp_path, method, smooth):
    options = ["--method", method, "--model.training.smooth_kernels", smooth, *UNSAMPLED]
    assert train(config, tmp_path, *options, "--model.training.steps", 2) == 0
    network = load_model(tmp_path / "release/model").network
    released = nn.utils.parameters_to_vector(network.parameters()).detach()
    smooth_kernels(network)
    again = nn.utils.parameters_to_vector(network.parameters())
    assert torch.allclose(released, again, atol=1e-6) == smooth
    assert method == "nonprivate" or read_statement(tmp_path)["epsilon"] == 8
