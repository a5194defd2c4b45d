"""Every kind of network, loss, augmentation, precision and number of devices, in a study."""

import json
from itertools import product

import pytest
import torch
from monai.networks import nets
from safetensors.torch import load_file

from medpriv import load_model
from medpriv.privacy.ledger import Ledger
from tests.helpers import (
    UNSAMPLED,
    independent_epsilon,
    masks_below,
    medpriv,
    read_statement,
    train,
)

KINDS = {"unet": nets.UNet, "segresnet": nets.SegResNet, "dynunet": nets.DynUNet}
METHODS = ("pate", "dpsgd", "federated", "nonprivate")
AUGMENT = "{rotate: 20, scale: 0.1, shift: 0.1, gamma: 0.3, noise: 0.1, blur: 1, bias_field: 0.2}"


def weights_of(run):
    return load_file(run / "release/model/weights.safetensors")


def combinations():
    """The quick half has every kind under every method, in two or three dimensions by turns."""
    for (row, kind), (column, method), axes in product(
        enumerate(KINDS), enumerate(METHODS), (2, 3)
    ):
        yield pytest.param(
            kind, axes, method, marks=[pytest.mark.slow] * ((row + column + axes) % 2)
        )


@pytest.mark.parametrize(("kind", "axes", "method"), list(combinations()))
def test_each_network_trains_labels_and_loads_in_plain_monai(
    kind, axes, method, config, cohort, tmp_path
):
    network = json.dumps({"kind": kind, "patch": [16, 16, 8][:axes], "channels": [2, 4, 8]})
    options = ["--model.network", network, "--teachers.network", network, "--method", method]
    options += ["--model.training.steps=2", "--teachers.training.steps=1", "--teachers.per_site=1"]
    assert train(config, tmp_path / "run", *options, *UNSAMPLED) == 0
    folder, scans = tmp_path / "run/release/model", cohort.parent / "images/test"
    assert medpriv("label", "--model", folder, "--input", scans, "--output", tmp_path / "out") == 0
    assert len(masks_below(tmp_path / "out")) == 2

    described = json.loads((folder / "model.json").read_text())
    plain = KINDS[kind](**described[f"monai_{kind}"])
    plain.load_state_dict(weights_of(tmp_path / "run"))
    images = torch.randn(2, 2, *[16, 16, 8][:axes])
    assert torch.equal(plain(images), load_model(folder).network.cpu()(images))


@pytest.mark.usefixtures("believed_votes")
@pytest.mark.parametrize("method", METHODS)
def test_training_choices_work_and_frozen_layers_stay(method, config, finished, tmp_path):
    options = ["--method", method, "--model.weights", finished, "--runtime.precision", "bf16"]
    options += ["--model.keep_better", "false"]
    options += ["--model.training.augment", AUGMENT, "--model.training.loss", "dice_focal"]
    options += ["--model.training.freeze", "[model.0]", "--model.training.smooth_kernels", "true"]
    assert train(config, tmp_path, *options, *UNSAMPLED) == 0
    before, after = weights_of(finished), weights_of(tmp_path)
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert {name for name in before if name.startswith("model.0.")} <= kept
    assert not any(name.endswith("conv.weight") and name[6] != "0" for name in kept)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpsgd", "nonprivate"])
def test_two_devices_share_pooled_training_and_pay_once(method, config, finished, tmp_path, home):
    options = ["--method", method, "--runtime.devices", 2, "--runtime.accelerator", "cpu"]
    options += ["--model.keep_better", "false"]
    assert train(config, tmp_path, *options, *UNSAMPLED, "--model.weights", finished) == 0
    before, after = weights_of(finished), weights_of(tmp_path)
    assert not any(torch.equal(before[n], after[n]) for n in before if n.endswith("conv.weight"))
    if method == "dpsgd":
        own = read_statement(tmp_path)["sites"]["pooled"]["runs"][-1]
        assert sum(event["count"] for event in own["events"]) == 4
        assert 7.8 < independent_epsilon(own["events"], 1e-5) <= 8
        assert len(Ledger(home / "ledgers/study.pooled.ledger").runs()) == 1
        assert read_statement(tmp_path)["epsilon"] == 16


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--method dpsgd --runtime.precision 16", "runtime.precision"),
        ("--method federated --runtime.devices 2", "runtime.devices"),
        ("--model.network.kind segresnet --model.network.channels [4,12]", "model.network"),
        ("--model.network.kind dynunet", "model.network"),
        ("--model.training.freeze [encoder]", "model.0"),
        ("--teachers.training.freeze ['*']", "training.freeze"),
        ("--model.backbone.name x --model.training.augment.rotate 5", "augment"),
        ("--model.pretraining.steps 5", "public_masks_are_usable"),
    ],
)
def test_what_cannot_work_is_refused_before_any_spending(options, cause, config, tmp_path, refused):
    assert cause in refused(train, config, tmp_path, *options.split())
