"""A callback's release as a model for ``medpriv label`` and ``medpriv export``."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.networks.nets import BasicUNet, DynUNet, SegResNet, UNet
from torch.utils.data import DataLoader

from medpriv import MedprivError, Preprocessing, load_model
from tests.dpsgd.support import Module, privacy, trainer
from tests.helpers import medpriv


def unet(outputs=1, **options):
    return UNet(2, 1, outputs, (4, 8), (2,), **options)


def write_scan(name, seed):
    """It is stored left to right, and its tissue reaches every side, so that one window fits it."""
    values = np.random.default_rng(seed).uniform(300, 900, (16, 16, 3))
    values[2:5, 3:9] = 0
    nib.Nifti1Image(values.astype("f4"), np.diag([-1.0, 1, 1, 1])).to_filename(name)
    nib.Nifti1Image((values > 700).astype("u1"), np.diag([-1.0, 1, 1, 1])).to_filename(f"m{name}")
    return name


def release(network, classes=("lesion",), patch=(16, 16), scale=lambda image: image, **options):
    reader = Preprocessing(["flair"], classes, patch)
    cases = [reader.read(write_scan(f"{n}.nii", n), f"m{n}.nii") for n in range(4)]
    assert 0.2 < cases[0]["label"].float().mean() < 0.4
    items = [{"image": scale(c["image"][..., 0]), "label": c["label"][..., 0]} for c in cases]
    callback = privacy(4, seed=0, **options)
    trainer(callback, max_steps=1).fit(Module(network, learning_rate=0.01), DataLoader(items, 2))
    callback.write_release("release", preprocessing=reader)
    return reader


NETWORKS = {
    "unet": (lambda: unet(num_res_units=1, dropout=0.1), 1),
    "softmax of two": (lambda: unet(2), 1),
    "segresnet": (lambda: SegResNet(2, 8, 1, 3, blocks_down=(1, 1), blocks_up=(1,)), 2),
    "dynunet": (lambda: DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4] * 3, res_block=True), 1),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_release_labels_as_the_users_own_network_does(name):
    build, classes = NETWORKS[name]
    reader = release(network := build(), ["lesion", "core"][:classes])
    with torch.no_grad():
        logits = network.eval()(reader.read(write_scan("new.nii", 9))["image"].movedim(3, 0))
    own = logits.argmax(1) if logits.shape[1] > 1 else logits[:, 0] > 0
    expected = own.movedim(0, 2).flip(0).numpy()
    Path("scans").mkdir()
    Path("new.nii").rename("scans/new.nii")
    assert medpriv("label", "--model", "release/model", "--input", "scans", "--output", "out") == 0
    (mask,) = Path("out").glob("*.nii*")
    assert expected.any() and not expected.all()
    assert (nib.load(mask).get_fdata() != expected).mean() < 0.005


def test_it_is_exported_with_its_statement():
    release(unet())
    assert medpriv("export", "--model", "release/model", "--format", "bundle", "--output", "b") == 0
    assert json.loads(Path("b/privacy.json").read_text())["sites"]["local"]["epsilon"] == 8
    assert load_model("release/model").spec.task.classes == ("lesion",)


REFUSED = {
    "not scaled as": lambda: release(unet(), scale=lambda x: (x - x.mean()) / x.std()),
    "not scaled as medpriv": lambda: release(unet(), scale=lambda x: (x + 3) / 9),
    r"gives the network \[\(1, 16, 16\)\]": lambda: release(unet(), patch=(32, 32)),
    "No built-in network": lambda: release(unet(act="relu")),
    "No built-in network computes": lambda: release(unet(adn_ordering="AN")),
    "has 2 output": lambda: release(unet(2), classes=["a", "b"]),
    "holds 0": lambda: release(BasicUNet(2, 1, 1, (2,) * 6, norm=("group", {"num_groups": 1}))),
    "outside its UNet": lambda: release(torch.nn.Sequential(unet(), torch.nn.Conv2d(1, 1, 1))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_would_label_otherwise_is_refused(message):
    with pytest.raises(MedprivError, match=message):
        REFUSED[message]()
    assert not Path("release").exists()
