import hashlib
import json

import numpy as np
import pytest
import torch
from monai.networks.nets import UNet
from safetensors.torch import load_file

from medpriv import MedprivError
from medpriv.models.inference import largest_component
from medpriv.models.metrics import dice_by_patient
from medpriv.models.model import Model, ModelSpec
from medpriv.models.network import build_network, count_weights
from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.models.training import train_network
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from medpriv.volumes.scans import Task, read_image
from medpriv.volumes.store import store_case
from tests.helpers import NOT_PRIVATE, task_of

TASK = Task(channels=("t1", "flair"), classes=("oedema", "core"))


@pytest.mark.parametrize("norm", ["instance", "group", "none"])
def test_the_model_folder_loads_into_plain_monai(tmp_path, norm):
    spec = ModelSpec(task=TASK, network=NetworkSpec(patch=(8, 8), channels=(4, 8), norm=norm))
    model = Model(spec, build_network(spec.network, TASK, seed=3))
    model.save(tmp_path, NOT_PRIVATE)
    plain = UNet(**json.loads((tmp_path / "model.json").read_text())["monai_unet"])
    plain.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    assert count_weights(spec.network, TASK) == sum(p.numel() for p in plain.parameters())
    images = torch.randn(2, 2, 8, 8)
    assert torch.equal(plain(images), model.network(images))


@pytest.mark.slow
@pytest.mark.parametrize("patch", [(40, 40), (16, 16, 12)])
def test_slices_and_patches_learn_two_classes(tmp_path, patch):
    cohort = PhantomSpec(sites=1, patients_per_site=4, public=0, test=1, size=32, classes=2)
    manifest = read_manifest(write_phantoms(cohort, tmp_path))
    network = NetworkSpec(patch=patch, channels=(8, 16), residual_units=0, norm="group")
    model = Model(ModelSpec(task=TASK, network=network), build_network(network, TASK))
    scans = [store_case(case, TASK, tmp_path) for case in manifest.split("train")]
    training = TrainingSpec(steps=250, batch_size=4, learning_rate=0.02)
    train_network(model.network, scans, training, patch=patch, task=model.spec.task, seed=0)
    case = manifest.split("test")[0]
    values, grid = read_image(case.images)
    triple = ("p", model.segment(values, grid), model.spec.task.read_mask(case.mask, grid))
    assert dice_by_patient([triple], task_of(2))["p"] > 0.6


def test_only_a_known_kind_of_network_is_accepted_and_the_default_changes_no_digest():
    assert NetworkSpec(kind="unet").digest() == hashlib.sha256(b"{}").hexdigest()
    with pytest.raises(ValueError, match="should be .*'unet'"):
        NetworkSpec(kind="os")


def test_a_public_mask_is_never_stored_for_training(cohort, tmp_path):
    scan = store_case(read_manifest(cohort).split("public")[0], TASK, tmp_path)
    with pytest.raises(FileNotFoundError):
        scan.mask()


def test_dice_pools_a_patients_scans_and_weighs_classes_equally():
    a, b, c, d = np.random.default_rng(0).integers(3, size=(4, 5, 5, 5))
    guess, truth = np.stack([a, c]), np.stack([b, d])
    expected = np.mean(
        [
            2 * ((guess == k) & (truth == k)).sum() / ((guess == k).sum() + (truth == k).sum())
            for k in (1, 2)
        ]
    )
    scans = [("p", a, b), ("empty", a * 0, a * 0), ("p", c, d), ("missed", a * 0, b)]
    assert dice_by_patient(scans, task_of(2)) == pytest.approx(
        {"p": expected, "empty": 1, "missed": 0}
    )


def test_the_largest_component_may_hold_several_classes():
    labels = np.array([[[1, 1, 0, 1, 2, 2]]])
    assert largest_component(labels).tolist() == [[[0, 0, 0, 1, 2, 2]]]


def test_a_model_is_not_saved_as_private_without_its_figures(tmp_path):
    spec = ModelSpec(task=TASK, network=NetworkSpec(patch=(8, 8), channels=(4, 8)))
    with pytest.raises(MedprivError):
        Model(spec, build_network(spec.network, TASK)).save(
            tmp_path, NOT_PRIVATE | {"private": True}
        )
    assert not list(tmp_path.iterdir())
