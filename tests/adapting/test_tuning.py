"""Every kind of released model can be tuned, and only on the masks that it is given."""

from dataclasses import replace

import pytest
import torch

from medpriv import load_model
from medpriv.adapting import tuning
from medpriv.adapting.tuning import Tuner
from medpriv.features.backbone import Backbone
from medpriv.models.cascade import building
from medpriv.models.metrics import dice_by_patient
from medpriv.models.model import AveragedModel
from medpriv.models.networks.head import directions_of
from medpriv.support.progress import no_progress
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.scans import read_image
from medpriv.volumes.store import prepare_case
from tests.adapting.support import lessons_of
from tests.fixtures.write_released import seeded_noise
from tests.helpers import NOT_PRIVATE, on_backbone, own_home, train


@pytest.fixture(scope="module")
def probe(config, backbone, tmp_path_factory):
    run = tmp_path_factory.mktemp("probe") / "run"
    with own_home(run.with_name("home")), seeded_noise():
        assert train(config, run, *on_backbone(backbone), "--privacy.epsilon", 50) == 0
    return load_model(run / "release/model")


@pytest.fixture(scope="module")
def patients(cohort):
    return {case.patient: [case] for case in read_manifest(cohort).split("train")[:4]}


def tuned(model, patients, folder, count=3):
    return Tuner(model, patients, folder, no_progress).tuned([*patients][:count], "Tuning")


def dice(model, cohort):
    task, cases = model.spec.task, read_manifest(cohort).split("test")
    scans = ((case, *read_image(case.images)) for case in cases)
    masks = ((c.patient, model.segment(v, g), task.read_mask(c.mask, g)) for c, v, g in scans)
    return sum(dice_by_patient(masks, task).values()) / len(cases)


def test_a_probe_becomes_a_cascade_which_can_be_tuned_in_turn(
    probe, patients, cohort, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        lessons_of(patch, 30, 0.03)
        before, cascade = probe.digest(), tuned(probe, patients, tmp_path)
    assert dice(cascade, cohort) > 0.8 and cascade.layers.student and probe.digest() == before
    cascade.save(tmp_path / "model", NOT_PRIVATE)
    assert dice(load_model(tmp_path / "model"), cohort) == dice(cascade, cohort)
    for release in building.candidates(cascade)[1:]:
        before, again = release.digest(), tuned(release, patients, tmp_path, 2)
        assert again.layers.student and again.digest() != before == release.digest()
        assert torch.equal(again.head.weight, probe.head.weight)


def test_a_held_out_mask_changes_nothing(probe, patients, tmp_path):
    *_, (name, (case,)) = patients.items()
    task, (_, grid) = probe.spec.task, read_image(case.images)
    task.write_mask(other := tmp_path / "other.nii.gz", 1 - task.read_mask(case.mask, grid), grid)
    changed = patients | {name: [replace(case, mask=other)]}
    assert tuned(probe, patients, tmp_path).digest() == tuned(probe, changed, tmp_path).digest()


def test_without_windows_a_head_turns_towards_the_patients_votes(
    probe, patients, tmp_path, monkeypatch
):
    monkeypatch.setattr(Backbone, "shows_squares", lambda *_, **__: False)
    task, model = probe.spec.task, tuned(probe, patients, tmp_path)
    scans = [prepare_case(case, task) for (case,) in [*patients.values()][:3]]
    votes = sum(probe.features.vote([scan], task) for scan in scans)
    halfway = directions_of(probe.head, task) + votes / votes.norm()
    assert torch.allclose(directions_of(model.head, task), halfway / halfway.norm(), atol=1e-5)


def test_each_member_of_an_average_is_tuned(finished, patients, tmp_path):
    student = load_model(finished / "release/model")
    both = tuned(AveragedModel([student] * 2, [1, 3], ["a", "b"]), patients, tmp_path)
    alone = tuned(student, patients, tmp_path).digest()
    assert [(own.digest(), share) for own, share in both.networks()] == [
        (alone, 0.25),
        (alone, 0.75),
    ]
    assert alone != student.digest()


def test_few_patients_move_only_the_student_and_enough_refit_the_outline(
    probe, patients, tmp_path, monkeypatch
):
    release = tuned(probe, patients, tmp_path)
    name, start = "student.unet.output_block.conv.conv.bias", release.network.state_dict()

    def shift(unet, *_, **__):
        unet.output_block.conv.conv.bias.data += 2

    monkeypatch.setattr(tuning, "train_student", shift)
    few = tuned(release, patients, tmp_path).network.state_dict()
    assert [key for key in start if not torch.equal(few[key], start[key])] == [name]
    assert torch.allclose(few[name], start[name] + 1)
    monkeypatch.setattr(tuning, "_ENOUGH", 3)
    enough = tuned(release, patients, tmp_path).network.state_dict()
    assert torch.allclose(enough[name], start[name] + 2)
    assert not torch.equal(enough["outline"], start["outline"])
