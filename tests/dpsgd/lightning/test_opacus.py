"""What a user who comes from Opacus meets."""

import pytest
import torch

from medpriv import DifferentialPrivacy, MedprivError
from tests.dpsgd.support import Follower, Module, loader, nothing_was_charged, privacy, trainer
from tests.helpers import independent_epsilon

opacus = pytest.importorskip("opacus")


def test_a_noise_multiplier_is_used_as_given_and_its_epsilon_is_stated():
    options = {"epsilon": None, "schedule": None, "noise_multiplier": 1.3, "max_grad_norm": 2}
    callback, module = privacy(seed=0, **options), Follower(5000)
    trainer(callback, max_steps=4).fit(module, torch.utils.data.DataLoader(torch.zeros(12, 1), 3))
    statement = callback.statement()
    events = statement["sites"]["local"]["events"]
    assert events == [{"sampling_rate": 0.25, "noise_multiplier": 1.3, "count": 4}]
    assert module.weight.detach().std() == pytest.approx(1.3 * 2 * 4**0.5 / 3, rel=0.04)
    least = independent_epsilon(events, 1e-5)
    assert least <= statement["epsilon"] == statement["run_epsilon"] < 1.02 * least


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either epsilon or"),
        ({"epsilon": 8, "noise_multiplier": 1}, "either epsilon or"),
        ({"noise_multiplier": 1, "schedule": "pur"}, "chooses the noise"),
        ({"noise_multiplier": 0}, "noise_multiplier"),
    ],
)
def test_noise_and_epsilon_exclude_each_other(options, message):
    with pytest.raises(MedprivError, match=message):
        DifferentialPrivacy(delta=1e-5, patient_ids=range(3), **options)


class WrapsItself(Module):
    """As in Opacus's own example for Lightning."""

    def configure_optimizers(self):
        given = {"module": self, "optimizer": super().configure_optimizers()}
        noise = {"noise_multiplier": 1, "max_grad_norm": 1}
        return opacus.PrivacyEngine().make_private(data_loader=loader(), **given, **noise)[1]


class WrapsItsOptimizer(Module):
    def configure_optimizers(self):
        noise = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 4}
        return opacus.optimizers.DPOptimizer(super().configure_optimizers(), **noise)


WRAPPED = {
    "GradSampleModule": lambda: (Module(opacus.GradSampleModule(torch.nn.Linear(3, 1))), loader()),
    "WrapsItself": lambda: (WrapsItself(), loader()),
    "DPOptimizer": lambda: (WrapsItsOptimizer(), loader()),
    "DPDataLoader": lambda: (Module(), opacus.data_loader.DPDataLoader.from_data_loader(loader())),
}


@pytest.mark.filterwarnings("ignore:Secure RNG")
@pytest.mark.parametrize("name", WRAPPED)
def test_what_opacus_has_wrapped_is_named(name):
    with pytest.raises(MedprivError, match=f"Opacus has wrapped or hooked this {name}"):
        trainer(privacy(ledger="site.ledger")).fit(*WRAPPED[name]())
    assert nothing_was_charged()


def test_an_unwrapped_network_trains():
    network = opacus.GradSampleModule(torch.nn.Linear(3, 1)).to_standard_module()
    trainer(callback := privacy(), max_steps=1).fit(Module(network), loader())
    assert callback.statement()["epsilon"] == 8
