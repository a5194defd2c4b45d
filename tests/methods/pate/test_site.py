import math
import shutil
from dataclasses import replace

import pytest
import torch

from medpriv import MedprivError
from medpriv.methods.pate.codecs.lowpass import LowPassCodec
from medpriv.methods.pate.teachers import Teacher
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.store import prepare_case
from tests.methods.pate.support import CODEC, ask
from tests.rounds.support import TASK, Hospital


@pytest.fixture
def vote(cohort):
    images = [prepare_case(case, TASK).image for case in read_manifest(cohort).split("public")]

    def sums(hospital, codec=CODEC, epsilon=8.0, **teachers):
        request = ask(images, **teachers).model_copy(update={"epsilon": epsilon})
        return hospital.sums("pate", request, request.setup_of(codec, images, {}))

    return sums


@pytest.fixture
def hospital(cohort, tmp_path):
    return Hospital.of(tmp_path / "whole", cohort)


def teachers_at(hospital):
    return {path.read_bytes() for path in hospital.data.folder.glob("teachers/*")}


@pytest.mark.parametrize(("per_site", "sensitivity"), [(None, 1), (2, math.sqrt(2))])
def test_emptying_a_patient_changes_one_teacher_within_the_sensitivity(
    hospital, vote, tmp_path, per_site, sensitivity
):
    whole = vote(hospital, per_site=per_site)
    for patient in hospital.data.patients:
        other = hospital.with_patients(tmp_path / patient, **{patient: []})
        other.data.folder.mkdir()
        shutil.copy(hospital.data.folder / "deal.json", other.data.folder)
        moved = (vote(other, per_site=per_site) - whole).norm(dim=1)
        assert 0 < moved.max() <= sensitivity + 1e-5
        assert len(teachers_at(hospital) - teachers_at(other)) == 1


def test_the_site_clips_whatever_the_codec_returns(hospital, vote, monkeypatch):
    for epsilon, (value, length) in enumerate([(1e6, 3), (-5.0, 0), (math.nan, 0)], 1):
        code = torch.full((CODEC.size((1, 1, 1, 1)),), value)
        monkeypatch.setattr(LowPassCodec, "encode", lambda self, _, code=code: code)
        lengths = vote(hospital, epsilon=float(epsilon)).norm(dim=1)
        assert lengths.tolist() == pytest.approx([length] * 2, rel=1e-4)


def test_a_teacher_is_not_reused_once_its_scans_are_refiled(hospital, vote, monkeypatch):
    vote(hospital)
    (a, first), (b, second), _ = hospital.data.patients.items()
    trained, train = [], Teacher.train
    monkeypatch.setattr(Teacher, "train", lambda self: trained.append(self.cases) or train(self))
    vote(hospital.with_patients(hospital.data.folder, **{a: second, b: first}), epsilon=1.0)
    assert {*trained} == {tuple(first), tuple(second)}


def test_a_stored_vote_is_not_sent_for_other_patients(hospital, vote):
    """This ledger, like the first release's, does not list them."""
    vote(hospital)
    with pytest.raises(MedprivError, match="patient list"):
        vote(hospital.with_patients(hospital.data.folder, newcomer=[]))


def test_a_site_refuses_to_vote_in_another_code(hospital, vote):
    with pytest.raises(MedprivError, match="its codec"):
        vote(hospital, replace(CODEC, weights={"extra": torch.ones(1)}))
    assert hospital.runs == []
