"""Each quick layer computes what PyTorch's own does, and so do its gradients."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from medpriv.dpsgd.lightning.quick_layers import quicken

ODD = {"stride": 2, "padding": 2, "dilation": 2}
#: Each layer, and the shape of one item.
LAYERS = [
    (partial(nn.InstanceNorm2d, 3), (3, 5, 6)),
    (partial(nn.InstanceNorm2d, 3, 0.1, affine=True), (3, 5, 6)),
    (partial(nn.InstanceNorm2d, 3, track_running_stats=True), (3, 5, 6)),
    (partial(nn.InstanceNorm3d, 3, affine=True), (3, 4, 5, 6)),
    (partial(nn.InstanceNorm3d, 3, affine=True), (4, 5, 6)),  # Three items make one volume.
    (nn.PReLU, (3, 5, 6)),
    (nn.PReLU, (3, 4, 5, 6)),
    (partial(nn.PReLU, 3), (3, 5, 6)),
    (partial(nn.ConvTranspose2d, 3, 1, 3, output_padding=1, **ODD), (3, 5, 6)),
    (partial(nn.ConvTranspose2d, 3, 2, (2, 3), (2, 1), bias=False), (3, 5, 6)),
    (partial(nn.ConvTranspose2d, 4, 2, 2, groups=2), (4, 5, 6)),
    (partial(nn.Conv3d, 1, 1, 3, **ODD), (1, 5, 6, 7)),
    (partial(nn.Conv3d, 1, 1, (1, 2, 3), bias=False), (1, 5, 6, 7)),
    (partial(nn.Conv3d, 2, 3, 3, **ODD), (2, 5, 6, 7)),
    (partial(nn.Conv3d, 2, 4, 3, groups=2), (2, 5, 6, 7)),
    (partial(nn.Conv3d, 2, 3, 3, padding="same"), (2, 5, 6, 7)),
    (partial(nn.Conv3d, 1, 1, 3, padding=1, padding_mode="reflect"), (1, 5, 6, 7)),
    (partial(nn.ConvTranspose3d, 2, 3, 3, output_padding=1, **ODD), (2, 4, 5, 6)),
    (partial(nn.ConvTranspose3d, 1, 1, 2, 2), (1, 4, 5, 6)),
]


def derivatives(layer, inputs):
    """An in-place activation follows, and a gradient penalty needs second derivatives."""
    variables = [inputs := inputs.clone().requires_grad_(), *layer.parameters()]
    output = layer(inputs).relu_()
    loss = (output * torch.linspace(-1, 2, output.numel()).view(output.shape)).sin().sum()
    first = torch.autograd.grad(loss, variables, create_graph=True)
    return [output, *first, *torch.autograd.grad(first[0].square().sum(), variables)]


def pair(build):
    for weight in (plain := build()).parameters():
        nn.init.normal_(weight, std=0.3)
    quicken(quick := copy.deepcopy(plain))
    assert "forward" in vars(quick)
    return plain, quick


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("build", "shape"), LAYERS)
def test_outputs_and_gradients_are_pytorchs(build, shape, channels_last):
    for items in (1, 3) if shape != (4, 5, 6) else (3,):
        (plain, quick), inputs = pair(build), torch.randn(items, *shape)
        inputs[..., 0] = 0  # PReLU's kink.
        if channels_last:
            inputs = inputs.movedim(1, -1).contiguous().movedim(-1, 1)
        for own, expected in zip(*(derivatives(x, inputs) for x in (quick, plain)), strict=True):
            assert own.shape == expected.shape
            assert (own - expected).norm() <= 1e-4 * expected.norm() + 1e-5


def test_unusual_calls_go_to_pytorch():
    plain, quick = pair(partial(nn.ConvTranspose2d, 3, 1, 3, 2))
    inputs = torch.randn(2, 3, 4, 4)
    assert quick(inputs, output_size=(10, 10)).equal(plain(inputs, output_size=(10, 10)))
    with torch.autocast("cpu"):
        assert quick(inputs).equal(plain(inputs))
    assert quick.double()(inputs.double()).equal(plain.double()(inputs.double()))


@pytest.mark.parametrize(
    ("build", "shape"),
    [(partial(nn.Conv3d, 1, 1, 3), (2, 4, 5, 5, 5)), (partial(nn.InstanceNorm2d, 3), (2, 3, 1, 1))],
)
def test_an_input_that_pytorch_refuses_is_refused(build, shape):
    for layer in pair(build):
        with pytest.raises((RuntimeError, ValueError)):
            layer(torch.randn(shape))
