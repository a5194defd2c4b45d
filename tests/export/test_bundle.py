"""A bundle against MONAI's specification, and MONAI's own check of its network."""

import json
import sys

import pytest
import torch
from monai.bundle import verify_net_in_out

from medpriv.export.runner import network_of
from medpriv.models.loading import load_model
from medpriv.models.model import AveragedModel
from tests.export.conftest import STATEMENT, untrained
from tests.helpers import medpriv

# The keys that the specification and its schema of 2024-07-25 demand, with their types.
TEXTS = "schema version monai_version pytorch_version numpy_version task description authors"
METADATA = dict.fromkeys([*TEXTS.split(), "copyright"], str) | {"required_packages_version": dict}
TENSOR = dict.fromkeys(["type", "format", "modality", "dtype"], str) | {"num_channels": int}
TENSOR |= {"spatial_shape": list, "value_range": list, "is_patch_data": bool, "channel_def": dict}
PAIR = [f"{name} (network {at})" for at in (0, 1) for name in ("background", "_1/0", "_core")]


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """Export and check a model, and return the names of its network's outputs and its labels."""

    def check(model):
        folder = tmp_path / "bundle"
        assert medpriv("export", "--model", model, "--format", "bundle", "--output", folder) == 0
        assert all((folder / name).stat().st_size for name in ("LICENSE", "models/model.pt"))
        metadata = json.loads((path := folder / "configs/metadata.json").read_text())
        assert {key: type(metadata[key]) for key in METADATA} == METADATA
        tensors = [
            own for side in metadata["network_data_format"].values() for own in side.values()
        ]
        assert [{key: type(own[key]) for key in TENSOR} for own in tensors] == [TENSOR] * 3
        monkeypatch.syspath_prepend(folder)
        verify_net_in_out("network_def", str(path), str(folder / "configs/inference.json"), "cpu")
        return [*tensors[1]["channel_def"].values()], tensors[2]["channel_def"]

    yield check
    for name in [name for name in sys.modules if name.split(".")[0] == "scripts"]:
        del sys.modules[name]


def test_a_unet(checked, unets):
    assert checked(unets["2d"]) == (["lesion"], {"0": "background", "4": "lesion"})


def test_an_average(checked, unets):
    assert checked(unets["3d"]) == (PAIR, {"0": "background", "4": "_1/0", "7": "_core"})
    model, windows = load_model(unets["3d"]), torch.linspace(-3, 3, 3072).view(1, 2, 16, 12, 8)
    assert torch.equal(network_of(model)(windows)[:, 3:], model.members[1].network(windows))


def test_an_average_of_unlike_networks(checked, tmp_path):
    pair = [untrained(patch, ["lesion"]) for patch in ([16, 16], [8, 8, 8])]
    AveragedModel(pair, [1, 1], ["flat", "deep"]).save(tmp_path / "model", STATEMENT)
    assert checked(tmp_path / "model")[0] == ["lesion (network 0)"]


def test_a_cascade(checked, cascades):
    assert checked(cascades["thin"])[0] == list(load_model(cascades["thin"]).spec.task.classes)
