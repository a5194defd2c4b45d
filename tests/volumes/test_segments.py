import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest

from medpriv import MedprivError
from medpriv.site.guards import Protected
from medpriv.volumes.checks import survey_cases
from medpriv.volumes.formats import read_volume
from medpriv.volumes.manifest import Case, Manifest
from medpriv.volumes.scans import Task, read_image
from tests.volumes.dicom_support import AXIAL, OBLIQUE, write_rtstruct, write_seg, write_series

VALUES = np.random.default_rng(0).integers(0, 900, (11, 9, 6))
LABELS = np.zeros(VALUES.shape, np.uint8)
LABELS[1:8, 2:7, [1, 4]] = 1
LABELS[2:4, 3:6, 1] = 2
NAMES = ("Whole tumour", "CORE")
TASK = Task(channels=("flair",), classes=("whole_tumour", "core"))


@pytest.fixture
def series(tmp_path):
    return write_series(tmp_path / "scan", VALUES, OBLIQUE)


def read(mask, *images, task=TASK):
    return task.read_mask(mask, read_image(images)[1])


def box(x0, x1, y0, y1, z):
    return [(x0, y0, z), (x1, y0, z), (x1, y1, z), (x0, y1, z)]


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_without_its_empty_frames_is_matched_by_name(tmp_path, series, kind):
    swapped = np.array([0, 2, 1])[LABELS]
    seg = write_seg(tmp_path / "scan/seg.dcm", swapped, series, NAMES[::-1], kind)
    np.testing.assert_array_equal(read(seg, tmp_path / "scan"), LABELS)
    np.testing.assert_array_equal(read(tmp_path / "scan", series[0]), LABELS)
    values, grid = read_volume(seg)
    np.testing.assert_array_equal(values[..., 0], swapped[..., 1:5])
    np.testing.assert_allclose(grid.affine[:, 3], OBLIQUE @ [0, 0, 1, 1], atol=1e-4)
    with pytest.raises(MedprivError, match="a mask, not a scan"):
        read_image([seg])


def test_a_flipped_seg_with_nested_and_fractional_segments(tmp_path, series, caplog):
    flip = nib.affines.from_matvec(np.diag([1, -1, 1]), [0, 8, 0])
    flipped = write_series(tmp_path / "flipped", VALUES, OBLIQUE @ flip)
    chances = np.stack([LABELS > 0, LABELS == 2], 3)[:, ::-1] * 0.4 + 0.3
    seg = write_seg(tmp_path / "seg.dcm", chances, flipped, NAMES, "FRACTIONAL")
    np.testing.assert_array_equal(read(seg, series[0]), LABELS)
    assert "one half" in caplog.text and "overlap" in caplog.text


def test_unmatched_names_are_refused_or_left_out_aloud(tmp_path, series, caplog):
    seg = write_seg(tmp_path / "seg.dcm", LABELS, series, ("Body", "core"))
    with pytest.raises(MedprivError, match="seg.dcm: .*'whole_tumour'.*'Body'"):
        read(seg, series[0])
    core = Task(channels=("flair",), classes=("core",))
    np.testing.assert_array_equal(read(seg, series[0], task=core), LABELS == 2)
    assert "'Body'" in caplog.text
    cases = [Case("P1", "A", "train", (series[0],), seg)]
    assert "'Body'" in survey_cases(cases, task=TASK).faults[0]
    survey = survey_cases(cases, task=core)
    assert not survey.faults and "'Body'" in survey.warnings[0]


@pytest.mark.parametrize(
    ("patient", "change", "cause"),
    [
        ("P2", np.eye(4), "frame of reference"),
        ("P1", np.eye(4) + 7 * np.eye(4, k=3), "outside the image"),
    ],
)
def test_a_seg_of_another_scan_is_refused(tmp_path, series, patient, change, cause):
    other = write_series(tmp_path / "other", VALUES, OBLIQUE @ change, patient=patient)
    with pytest.raises(MedprivError, match=f"seg.dcm: .*{cause}"):
        read(write_seg(tmp_path / "seg.dcm", LABELS, other, NAMES), series[0])


def test_a_mask_drawn_on_a_later_sequence_is_resampled_with_it(tmp_path):
    thin = AXIAL @ nib.affines.from_matvec(np.diag([1, 1, 1 / 3]), [0, 0, -1 / 3])
    first = write_series(tmp_path / "t1", VALUES.repeat(3, 2), thin)
    second = write_series(tmp_path / "flair", VALUES)
    seg = write_seg(tmp_path / "seg.dcm", LABELS, second, NAMES)
    nib.save(nib.Nifti1Image(LABELS, AXIAL), tmp_path / "mask.nii")
    for mask in (seg, tmp_path / "mask.nii"):
        np.testing.assert_array_equal(read(mask, first[0], second[0]), LABELS.repeat(3, 2))
    np.testing.assert_array_equal(read(seg, first[0]), LABELS.repeat(3, 2))


def test_contours_with_holes_keyholes_and_islands(tmp_path, series):
    outer, hole = box(0.5, 7.5, 0.5, 6.5, 0), box(2.5, 4.5, 2.5, 3.5, 0)
    keyhole = [(x, y, 2) for x, y, _ in (*outer, outer[0], hole[0], *hole[::-1])]
    through_centres = box(9, 10, 1, 3, 2)
    regions = {"core": [outer, hole, keyhole, through_centres], "Isocentre": [[(1, 1, 1.4)]]}
    path = write_rtstruct(tmp_path / "rs.dcm", regions, series, OBLIQUE)
    expected = np.zeros_like(LABELS)
    expected[1:8, 1:7, [0, 2]] = expected[9:11, 1:4, 2] = 2
    expected[3:5, 3] = 0
    np.testing.assert_array_equal(read(path, series[0]), expected)
    turned = nib.Nifti1Image(VALUES.T.astype("i2"), OBLIQUE[:, [2, 1, 0, 3]])
    nib.save(turned, tmp_path / "turned.nii")
    np.testing.assert_array_equal(read(path, tmp_path / "turned.nii"), expected.T)


@pytest.mark.parametrize(
    ("polygon", "cause"),
    [(box(1, 4, 1, 4, 1.5), "slices"), (box(1, 4, 1, 4, 6), "outside"), ([(1, 1, 1)], "points")],
)
def test_contours_that_do_not_fit_are_refused(tmp_path, series, polygon, cause):
    path = write_rtstruct(tmp_path / "rs.dcm", {"core": [polygon]}, series, OBLIQUE)
    with pytest.raises(MedprivError, match=f"rs.dcm: .*{cause}"):
        read(path, series[0])


@pytest.mark.parametrize("undefined_length", [False, True])
def test_a_structure_set_that_was_cut_short_is_refused(tmp_path, series, undefined_length):
    polygons = [box(1, 4, 1, 4, z) for z in range(4)]
    path = write_rtstruct(tmp_path / "rs.dcm", {"core": polygons}, series, OBLIQUE)
    dataset = pydicom.dcmread(path)
    dataset["ROIContourSequence"].is_undefined_length = undefined_length
    dataset.save_as(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(MedprivError, match="truncated|damaged"):
        read(path, series[0])


@pytest.mark.parametrize("layout", ["shared", "layered", "before 4.11"])
def test_a_cropped_slicer_segmentation(tmp_path, series, layout):
    data, lps = LABELS[1:9, 2:, 1:], np.diag([-1, -1, 1, 1]) @ OBLIQUE
    header = {"space": "LPS", "space origin": (lps @ [1, 2, 1, 1])[:3]}
    header |= {"space directions": lps[:3, :3].T, "Segment0_Name": "core", "Segment1_Name": "X"}
    if layout == "shared":
        data = np.array([0, 7, 3], np.uint8)[data]
        header |= {"Segment0_LabelValue": 3, "Segment1_LabelValue": 7}
        header |= {"Segment0_Layer": 0, "Segment1_Layer": 0}
    else:
        data = np.stack([data == 2, data > 0]).astype(np.uint8)
        header["space directions"] = np.vstack([[np.nan] * 3, header["space directions"]])
    if layout == "layered":
        header |= {f"Segment{n}_LabelValue": 1 for n in (0, 1)}
        header |= {f"Segment{n}_Layer": n for n in (0, 1)}
    nrrd.write(str(path := tmp_path / "a.seg.nrrd"), data, header)
    path.write_bytes(path.read_bytes().replace(b"Name:=X", "Name:=Ödem".encode()))
    task = Task(channels=("flair",), classes=("ödem", "core"))
    np.testing.assert_array_equal(read(path, series[0], task=task), LABELS)


def test_a_private_structure_set_is_recognised_in_a_public_copy(tmp_path, series):
    regions = {"core": [box(1.5, 3.5, 2.5, 5.5, 1)]}
    path = write_rtstruct(tmp_path / "rs.dcm", regions, series, OBLIQUE)
    nib.save(nib.Nifti1Image(LABELS // 2, OBLIQUE), tmp_path / "copy.nii")
    manifest = Manifest(tmp_path, (Case("P1", "A", "train", (series[0],), path),))
    with pytest.raises(MedprivError, match="mask of a train row"):
        Protected(manifest, False).public_masks(tmp_path / "copy.nii", TASK)
