"""The clip norm is shared by the weights that the optimizer holds, and by no others."""

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from monai.networks.nets import UNet
from torch import nn
from torch.utils.data import DataLoader

from medpriv import MedprivError
from tests.dpsgd.support import (
    Follower,
    Module,
    clipped_sum,
    followed,
    nothing_was_charged,
    privacy,
    records,
    reference_sum,
    relative_error,
    trainer,
    without_noise,
)

IDS = [0, 1, 1, 2]
SLICES = records(4, (1, 16, 16), (1, 16, 16))


class Partly(Module):
    def __init__(self, network, held):
        super().__init__(network)
        self.held = held

    def configure_optimizers(self):
        return torch.optim.SGD(list(self.parameters())[self.held], 0)

    def on_before_optimizer_step(self, optimizer):
        given = [p.grad.flatten() for p in self.parameters() if p.grad is not None]
        self.gradients.append(torch.cat(given))


def reference_for(module, held):
    module.requires_grad_(False)
    for parameter in list(module.parameters())[held]:
        parameter.requires_grad_()
    return reference_sum(module, SLICES, IDS, 0.01)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("held", [slice(-2, None), slice(0, 3), slice(1, None, 2)])
def test_other_weights_get_no_gradient_and_no_share(held, fast):
    module = Partly(UNet(2, 1, 1, (4, 8), (2,)), held)
    total, batched = clipped_sum(module, SLICES, IDS, max_grad_norm=0.01, fast=fast)
    assert batched == fast and all(p.requires_grad for p in module.parameters())
    assert relative_error(total, reference_for(module, held)) < 1e-4


def test_a_head_on_a_known_network_that_is_not_held():
    network = nn.Sequential(UNet(2, 1, 1, (4, 8), (2,)), nn.Linear(16, 16))
    total, _ = clipped_sum(
        module := Partly(network, slice(-2, None)), SLICES, IDS, max_grad_norm=0.01
    )
    assert relative_error(total, reference_for(module, module.held)) < 1e-4


def test_a_group_that_is_added_later_joins_from_then_on():
    class Thawing(BaseFinetuning):
        def freeze_before_training(self, module):
            pass

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.network[0], optimizer)

    module = Partly(nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 1, 1)), slice(2, None))
    callback = privacy(patient_ids=IDS, sampling_rate=1, max_grad_norm=0.01)
    with without_noise():
        trainer(callback, Thawing(), max_steps=2).fit(module, DataLoader(SLICES, batch_size=2))
    for gradient, held in zip(module.gradients, (module.held, slice(None)), strict=True):
        assert relative_error(3 * gradient, reference_for(module, held)) < 1e-4


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_held_weight_outside_the_modules_parameters_is_trained_and_clipped(kind):
    class Offset(Follower):
        def training_step(self, batch, index):
            return 3 * super().training_step(batch, index) - 4 * self.extra[0]

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight, *self.extra], 1.0)

    (module := Offset()).extra = [kind(torch.zeros(()))]
    assert followed(module, torch.eye(12)).tolist() == pytest.approx([0.6] * 12)
    assert module.extra[0].item() == pytest.approx(0.8)


def test_an_optimizer_of_other_weights_is_refused():
    module = Follower()
    module.configure_optimizers = lambda: torch.optim.SGD(Follower().parameters(), 1.0)
    with pytest.raises(MedprivError, match="optimizer holds"):
        followed(module, torch.eye(12))
    assert nothing_was_charged()
