"""A model whose masks can be worked out by hand, and scans for it."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

from medpriv.models.model import Model, ModelSpec
from medpriv.models.review import Review
from medpriv.models.settings import NetworkSpec
from medpriv.privacy.provenance import Provenance
from medpriv.volumes.scans import Task
from tests.helpers import medpriv, read_csv

REFUSAL, SIGN = "It is too wide.", "The mask is large."


class Threshold(Model):
    """Marks what is bright. A larger mask is more doubtful, and a wide scan is refused."""

    def __init__(self, classes=("spot",)):
        task = Task(channels=("flair",), classes=classes)
        super().__init__(ModelSpec(task=task, network=NetworkSpec()), torch.nn.Identity())
        self.examined = 0

    def examine(self, image, spacing, *, anyway=False):
        self.examined += 1
        refusal, found = REFUSAL if image.shape[1] > 40 else None, (image > 3).float()
        review = Review(float(found.mean()), (SIGN,) * bool(found.mean() > 0.04), refusal)
        return None if refusal and not anyway else found, review


@pytest.fixture
def model(monkeypatch, in_own_folder):
    own = Threshold()
    monkeypatch.setattr("medpriv.cli.label.load_model", lambda _: own)
    monkeypatch.setattr("medpriv.models.loading.provenance_of", lambda _: Provenance(private=False))
    return own


def save(path, values, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(values, np.eye(4) if affine is None else affine).to_filename(path)


def scan(path, side=4, width=24, affine=None):
    """Write a scan with a bright box at the high end of its first axis. Return the box's mask."""
    mask, values = np.zeros((width, 24, 8), "u1"), np.zeros((width, 24, 8), "f4")
    mask[-3 - side : -3, 4 : 4 + side, 2:6] = values[3:-3, 3:-3] = 1
    noise = np.random.default_rng(0).random(mask.shape, "f4")
    save(path, 100 * values + 400 * mask.astype("f4") + 10 * noise, affine)
    return mask


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def label(*words):
    return medpriv("label", "--model", "model", "--output", "out", "--input", *words)


def table():
    return read_csv(Path("out/labelling.csv"))


def column(name):
    return [row[name] for row in table()]
