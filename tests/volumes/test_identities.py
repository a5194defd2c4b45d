"""Telling who is who from what the files hold."""

import nibabel as nib
import numpy as np
import pytest

from medpriv.support.identities import Identities
from medpriv.volumes.checks import survey_cases
from medpriv.volumes.geometry import Grid
from medpriv.volumes.identities import are_published, telling_marks
from medpriv.volumes.manifest import Case
from tests.volumes.dicom_support import item, write_series


def scan(seed):
    return np.random.default_rng(seed).integers(1, 999, (12, 10, 6)).astype(np.float32)


@pytest.fixture
def case(tmp_path):
    """Write a patient's scan as NIfTI, or as DICOM if it has a PatientID."""

    def write(patient, *channels, dicom=None, site="North", split="train", affine=None, **tags):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}"
        if dicom:
            write_series(path, *channels, patient=dicom, **tags)
        else:
            image = nib.Nifti1Image(np.stack(channels, -1), np.eye(4) if affine is None else affine)
            nib.save(image, path := path.with_suffix(".nii"))
        return Case(patient=patient, site=site, split=split, images=(path,), mask=None)

    return write


def survey(*cases, **identities):
    return survey_cases(cases, identities=Identities(**identities))


def shared_marks(first, second, **identities):
    """As between two runs."""
    people = (
        survey(first).people[first.patient],
        survey(second, **identities).people[second.patient],
    )
    return len({*people[0].marks} & {*people[1].marks})


COPIES = {
    "the same voxels": (scan(0), None),
    "rescaled": (3 * scan(0) + 7, None),
    "stored the other way round": (scan(0)[::-1], np.diag([-1.0, 1, 1, 1])),
    "mirrored": (scan(0)[::-1], None),
    "turned": (scan(0).transpose(2, 0, 1)[:, ::-1], None),
}


@pytest.mark.parametrize("split", ["train", "public"])
@pytest.mark.parametrize(("values", "affine"), COPIES.values(), ids=COPIES)
def test_a_copy_under_another_id_is_refused_and_is_known_later(case, values, affine, split):
    first, other = case("A", scan(0)), case("C", scan(1))
    copy = case("B", values, affine=affine, split=split)
    (fault,) = survey(first, other, copy).faults
    assert "A and B" in fault
    assert shared_marks(first, copy, cohort="other") and not shared_marks(first, other)


def test_one_patient_may_have_a_scan_twice_and_blank_channels_are_nobodys(case):
    blanks = [case(name, scan(ord(name)), 0 * scan(0)) for name in "BC"]
    assert not survey(*(case("A", scan(0), scan(1)) for _ in range(2)), *blanks).faults


def test_an_atlas_that_every_patient_has_is_nobodys(case):
    cohorts = [[case(f"{c}{n}", scan(3 * c + n), scan(9)) for n in range(3)] for c in range(2)]
    first, second = (survey(*cases) for cases in cohorts)
    assert not first.faults and not second.faults
    marks = [mark for each in (first, second) for p in each.people.values() for mark in p.marks]
    assert len(marks) == len(set(marks))
    assert survey(*cohorts[0], case("X", scan(7), scan(8))).faults
    assert survey(*(case(name, scan(0), scan(9)) for name in "ABC")).faults


OTHER_ID = {"OtherPatientIDsSequence": [item(PatientID="k47", TypeOfPatientID="TEXT")]}


@pytest.mark.parametrize("tags", [{"dicom": "K47"}, {"dicom": "M08", **OTHER_ID}])
def test_one_dicom_id_is_one_person_unless_the_config_says_otherwise(case, tags):
    first, other = case("A", scan(0), dicom="K47"), case("C", scan(2), dicom="Z99")
    second = case("B", scan(1), **tags)
    (fault,) = survey(first, second, other).faults
    assert "A and B" in fault and shared_marks(first, second) == 1
    assert not survey(first, second, other, dicom_ids_are_unique=False).faults
    assert not shared_marks(first, second, dicom_ids_are_unique=False)
    assert not shared_marks(first, second, cohort="other")


def test_an_anonymisers_constant_is_nobodys(case):
    north = [case(name, scan(n), dicom="STUDY-7") for n, name in enumerate("ABC")]
    south = [case(n, scan(ord(n)), dicom="Anonymous", site="South") for n in "XY"]
    found = survey(*north, *south, case("Z", scan(5), dicom="K47", site="South"))
    marks = [mark for person in found.people.values() for mark in person.marks]
    assert not found.faults and len(marks) == len(set(marks))


def test_cohorts_keep_equal_ids_apart(case):
    first, second = case("1", scan(0)), case("1", scan(1))
    assert (shared_marks(first, second), shared_marks(first, second, cohort="other")) == (1, 0)


def test_ones_own_scans_are_not_taken_for_a_public_cohorts(case):
    assert not are_published(survey(case("A", scan(0))).findings)


def test_a_mask_is_known_when_cropped_or_relabelled_unless_it_is_tiny():
    def marks(labels):
        return telling_marks(labels, Grid(labels.shape, np.eye(4)))

    mask = np.pad(scan(0) > 500, 2).astype(np.uint8)
    assert marks(mask) == marks(3 * mask[1:, :-1]) != marks(np.pad(scan(1) > 500, 2))
    assert not marks(np.ones((2, 2, 2)))
