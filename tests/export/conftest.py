import json
import random
import shutil
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage

from medpriv.models.model import AveragedModel, Model, ModelSpec
from medpriv.models.network import build_network
from medpriv.volumes.scans import Task
from tests.helpers import ROOT, on_backbone, own_home, read_rows, train
from tests.models.cascades import CLASSES, FLAT, REGIONS, THIN, cascade

FORMAT1 = ROOT / "tests/fixtures/format1/release"
STATEMENT = json.loads((FORMAT1 / "privacy.json").read_text())


@pytest.fixture(scope="package")
def scan(cohort, tmp_path_factory):
    """A phantom whose axes run inferior, left and anterior, at a spacing that no model has."""
    source = nib.as_closest_canonical(nib.load(read_rows(cohort)[0]["image"]))
    zoom = np.array([1.75, 1.5, 1.625, 1])
    values = ndimage.zoom(source.get_fdata(dtype=np.float32), zoom, order=1)
    ras = nib.Nifti1Image(values, source.affine / zoom)
    path = tmp_path_factory.mktemp("scans") / "scan.nii.gz"
    nib.save(ras.as_reoriented([[1, -1], [2, 1], [0, -1]]), path)
    assert nib.aff2axcodes(nib.load(path).affine) == ("I", "L", "A")
    return path


def untrained(patch, classes, seed=0, **options):
    """Its masks are intricate, so a slip in any step changes them more than a trained model's."""
    labels = [[0], [4], [7]][: len(classes) + 1]
    task = Task(channels=["t1", "flair"], classes=classes, spacing=(6, 4, 7), labels=labels)
    spec = ModelSpec(task=task, network={"patch": patch, "channels": [4, 8]}, **options)
    network = build_network(spec.network, task, seed)
    with torch.no_grad():
        logits = network(torch.randn(8, 2, *patch, generator=torch.Generator().manual_seed(0)))
        *_, bias = (p for name, p in network.named_parameters() if name.endswith("conv.bias"))
        bias -= logits.transpose(0, 1).flatten(1).mean(1)
    return Model(spec, network)


@pytest.fixture(scope="package")
def unets(tmp_path_factory):
    """Model folders by name. ``style`` lies where a release keeps its styles."""
    root = tmp_path_factory.mktemp("releases")
    shutil.copy(FORMAT1 / "privacy.json", root)
    folders = {"2d": root / "model", "style": root / "styles/style1/model", "3d": root / "average"}
    untrained([16, 16], ["lesion"]).save(folders["2d"], STATEMENT)
    untrained([16, 16], ["lesion"], 1, snap=True).save(folders["style"], STATEMENT)
    pair = [untrained([16, 12, 8], ["$1/0", "@core"], n, largest_component=True) for n in (0, 1)]
    AveragedModel(pair, [3, 1], ["north", "south"]).save(folders["3d"], STATEMENT)
    return folders


@pytest.fixture(scope="package")
def cascades(tmp_path_factory):
    root = tmp_path_factory.mktemp("cascades")
    shutil.copy(FORMAT1 / "privacy.json", root)
    models = {
        "outline": cascade(THIN, CLASSES, is_corrected=False),
        "thin": cascade(THIN, REGIONS, seed=1),
        "flat": AveragedModel([cascade(FLAT, CLASSES, seed=n) for n in (0, 1)], [3, 2], "ab"),
    }
    for name, model in models.items():
        model.save(root / name, STATEMENT)
    return {name: root / name for name in models}


@pytest.fixture(scope="package")
def head(config, backbone, tmp_path_factory):
    output = tmp_path_factory.mktemp("probe") / "run"
    with own_home(output.with_name("home")), pytest.MonkeyPatch.context() as patch:
        # The same noise, and so the same masks, each time.
        keys = SimpleNamespace(randbits=random.Random(0).getrandbits)
        patch.setattr("medpriv.privacy.randomness.secrets", keys)
        assert train(config, output, *on_backbone(backbone), "--privacy.epsilon", 50) == 0
    return output / "release/model"
