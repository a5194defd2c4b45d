"""Whatever its format, grid and order of segments, a mask gives the regions that were drawn."""

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from pydantic import ValidationError

from medpriv import MedprivError
from medpriv.labelling.evaluation import evaluate
from medpriv.study.config import DataConfig
from medpriv.support.progress import no_progress
from medpriv.volumes.checks import survey_cases
from medpriv.volumes.manifest import Case
from medpriv.volumes.scans import read_image
from tests.volumes.dicom_support import (
    AXIAL,
    OBLIQUE,
    item,
    write_rtstruct,
    write_seg,
    write_series,
)

SHAPE = (12, 12, 6)
VALUES = np.random.default_rng(0).integers(0, 900, SHAPE)
LESION = DataConfig().task(("any",))
# The core lies within the whole. The field may overlap either.
REGIONS = DataConfig(regions={"whole": [1, 2, 4, 5], "core": [2, 5], "field": [3, 4, 5]})


def read(mask, scan, task=LESION):
    return task.read_mask(mask, read_image([scan])[1])


def filled(low, high, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[tuple(map(slice, low, high))] = True
    return mask


def around(low, high):
    """Return a box's contours, along the edges of its voxels."""
    (x0, y0), (x1, y1) = np.subtract([low[:2], high[:2]], 0.5)
    return [[(x0, y0, z), (x1, y0, z), (x1, y1, z), (x0, y1, z)] for z in range(low[2], high[2])]


def scaled(affine, sizes):
    """Return the grid of the same extent whose voxels are ``sizes`` times as large."""
    return affine @ from_matvec(np.eye(3) * sizes, (np.array(sizes) - 1) / 2)


def enlarged(mask, factors):
    return np.kron(mask, np.ones(factors, mask.dtype))


def write_slicer(path, masks, affine):
    header = {"space": "RAS", "space origin": affine[:3, 3]}
    header["space directions"] = np.vstack([[np.nan] * 3, affine[:3, :3].T])
    for at, name in enumerate(masks):
        header |= {f"Segment{at}_Name": name, f"Segment{at}_Layer": at}
    nrrd.write(str(path), np.array(list(masks.values()), np.uint8), header)
    return path


def draw(rng, shape):
    """Return each region's solid boxes and its holes, as (low, high) corners."""

    def box(low, high):
        ends = [
            np.sort(rng.choice(np.arange(a, b + 1), 2, False))
            for a, b in zip(low, high, strict=True)
        ]
        return np.transpose(ends)

    outer = np.array([[*rng.integers(0, 2, 2), 0], np.subtract(shape, [*rng.integers(0, 2, 2), 0])])
    hole = box(outer[0] + [1, 1, 0], outer[1] - [1, 1, 0])
    # Two bars that cross, so that neither lies within the other, and one of them once more.
    bars = [box((1, 1, 0), np.subtract(shape, [1, 1, 0])) for _ in range(2)]
    bars[0][:, 0], bars[1][:, 1] = (0, shape[0]), (0, shape[1])
    core = box(*outer) if rng.random() < 0.7 else outer
    drawn = {"whole": ([outer], []), "core": ([core], []), "field": ([*bars, bars[0]], [])}
    for names in (["whole", "core"], ["field"]):
        if rng.random() < 0.3:
            drawn |= dict.fromkeys(names, ([outer], [hole]))
    return drawn


@pytest.mark.parametrize("seed", range(12))
def test_every_format_gives_the_regions_that_were_drawn(seed, tmp_path):
    rng, task, shape = np.random.default_rng(seed), REGIONS.task(("any",)), (7, 6, 3)
    # The scan and the mask each split the drawing's voxels in their own way.
    in_scan, in_mask = rng.integers(1, 4, (2, 3))
    drawn, coarse = draw(rng, shape), scaled([AXIAL, OBLIQUE][seed % 2], [1, 1, 1.5])
    scan_affine, affine = scaled(coarse, 1 / in_scan), scaled(coarse, 1 / in_mask)
    masks, contours = {}, {}
    for name in rng.permutation(list(drawn)).tolist():
        solids, holes = drawn[name]
        masks[name] = np.any([filled(*each, shape) for each in solids], 0)
        for hole in holes:
            masks[name] &= ~filled(*hole, shape)
        own = [contour for each in (*solids, *holes) for contour in around(*each * in_mask)]
        contours[name] = [own[at] for at in rng.permutation(len(own))]
    expected = [enlarged(masks[name], in_scan) for name in task.classes]
    numbers = np.array([0, 1, 0, 2, 3, 4, 0, 5], np.uint8)[np.tensordot([1, 2, 4], expected, 1)]
    nib.save(nib.Nifti1Image(numbers, scan_affine), tmp_path / "mask.nii")
    masks = {name: enlarged(mask, in_mask) for name, mask in masks.items()}
    scan = write_series(tmp_path / "scan", rng.integers(0, 900, numbers.shape), scan_affine)
    source = write_series(tmp_path / "source", masks["whole"], affine)
    grid = read_image(scan[:1])[1]
    for path in (
        tmp_path / "mask.nii",
        write_slicer(tmp_path / "mask.seg.nrrd", masks, affine),
        write_seg(tmp_path / "seg.dcm", np.stack(list(masks.values()), 3), source, list(masks)),
        write_rtstruct(tmp_path / "rs.dcm", contours, source, affine),
    ):
        found = task.class_masks(task.read_mask(path, grid))
        np.testing.assert_array_equal(found, expected, path.name)


@pytest.fixture
def series(tmp_path):
    return write_series(tmp_path / "scan", VALUES)


def edit(path, change):
    dataset = pydicom.dcmread(path)
    change(dataset)
    dataset.save_as(path)
    return path


@pytest.mark.parametrize("names", [("core", "whole"), ("whole", "core")])
def test_a_core_that_fills_its_tumour(tmp_path, series, names):
    task, mask = REGIONS.task(("any",)), filled((2, 2, 1), (7, 8, 4))
    seg = write_seg(tmp_path / "seg.dcm", np.stack([mask, mask], 3), series, names)
    np.testing.assert_array_equal(task.to_numbers(read(seg, series[0], task)), 2 * mask)


@pytest.mark.parametrize("sizes", [(1, 1, 3), (0.5, 0.5, 1), (2, 3, 1)])
def test_a_seg_that_refers_to_the_series_but_has_its_own_grid(tmp_path, series, sizes):
    low, high = np.array([[2, 3, 3], [8, 9, 6]])
    own = filled(*(np.array([low, high, SHAPE]) / sizes).astype(int))
    seg = write_seg(
        tmp_path / "seg.dcm", own, write_series(tmp_path / "own", own, scaled(AXIAL, sizes))
    )

    def refer(dataset):
        uid = pydicom.dcmread(series[0]).SeriesInstanceUID
        dataset.ReferencedSeriesSequence = [item(SeriesInstanceUID=uid)]
        for frame in dataset.PerFrameFunctionalGroupsSequence:
            del frame.DerivationImageSequence

    np.testing.assert_array_equal(read(edit(seg, refer), series[0]), filled(low, high))


def test_outlines_on_a_tilted_series_agree_with_each_voxels_centre(tmp_path, series):
    tilted = AXIAL @ from_matvec(np.eye(3), [4, 2.5, 1.5])
    tilted[:3, :3] = euler2mat(0.3, 0.1, 0.15) @ AXIAL[:3, :3] * 0.7
    mask = filled((0, 0, 0), (6, 7, 3), (6, 7, 3))
    source = write_series(tmp_path / "source", mask, tilted)
    places = apply_affine(np.linalg.inv(tilted) @ AXIAL, np.moveaxis(np.indices(SHAPE), 0, 3))
    depth = np.minimum(places + 0.5, np.subtract(mask.shape, places) - 0.5).min(3)
    contours = {"lesion": around((0, 0, 0), mask.shape)}
    for path in (
        write_seg(tmp_path / "seg.dcm", mask, source),
        write_rtstruct(tmp_path / "rs.dcm", contours, source, tilted),
    ):
        found = read(path, series[0])
        assert found[depth > 0.25].all() and not found[depth < -0.25].any() and found.sum() > 30


def test_outlines_on_uneven_slices_are_refused(tmp_path, series):
    mask = np.ones((12, 12, 3), bool)
    places = [[-19, -21, z] for z in (-15, -12, -7.7)]
    source = write_series(tmp_path / "source", mask, ImagePositionPatient=places.__getitem__)
    contours = [[(x, y, z) for x, y, _ in around((1, 1, 0), (5, 5, 1))[0]] for z in (0.3, 1.3, 2.8)]
    for path in (
        write_seg(tmp_path / "seg.dcm", mask, source),
        write_rtstruct(tmp_path / "rs.dcm", {"lesion": contours}, source),
    ):
        with pytest.raises(MedprivError, match="slices"):
            read(path, series[0])


@pytest.mark.parametrize("kind", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
def test_contours_that_overlap_repeat_and_nest(tmp_path, series, kind):
    boxes = [((1, 1, 0), (7, 7, 2)), ((4, 4, 0), (10, 10, 1)), ((1, 1, 1), (7, 7, 2))]
    boxes += [((n, n, 2), (12 - n, 12 - n, 3)) for n in (4, 1, 2)]
    contours = [contour for each in boxes for contour in around(*each)]
    path = write_rtstruct(tmp_path / "rs.dcm", {"lesion": contours}, series)

    def set_kind(dataset):
        for contour in dataset.ROIContourSequence[0].ContourSequence:
            contour.ContourGeometricType = kind

    counts = sum(filled(*each).astype(int) for each in boxes)
    expected = counts % 2
    if kind == "CLOSED_PLANAR":
        expected[..., :2] = counts[..., :2] > 0
    np.testing.assert_array_equal(read(edit(path, set_kind), series[0]), expected)


@pytest.mark.filterwarnings("ignore:.*64 kByte")
def test_a_contour_over_64_kb(tmp_path, series):
    (corners,) = around((2, 3, 1), (9, 8, 2))
    points = np.concatenate(np.linspace(corners, np.roll(corners, -1, 0), 700, axis=1))
    path = write_rtstruct(tmp_path / "rs.dcm", {"lesion": [points]}, series)
    assert b"\x06\x30\x50\x00UN" in path.read_bytes()
    np.testing.assert_array_equal(read(path, series[0]), filled((2, 3, 1), (9, 8, 2)))


def test_each_region_goes_on_the_scan_of_its_own_frame_of_reference(tmp_path, series):
    other = write_series(tmp_path / "other", VALUES, patient="P2")
    boxes = {"lesion": ((1, 1, 1), (4, 4, 3)), "Lesion": ((5, 5, 2), (9, 9, 4))}
    theirs = pydicom.dcmread(write_rtstruct(tmp_path / "theirs.dcm", {}, other))
    path = write_rtstruct(tmp_path / "rs.dcm", {n: around(*b) for n, b in boxes.items()}, series)

    def two_frames(dataset):
        frames = dataset.ReferencedFrameOfReferenceSequence
        frames.insert(0, theirs.ReferencedFrameOfReferenceSequence[0])
        for region, frame in zip(dataset.StructureSetROISequence, frames, strict=True):
            region.ReferencedFrameOfReferenceUID = frame.FrameOfReferenceUID

    edit(path, two_frames)
    for scan, box in zip((other, series), boxes.values(), strict=True):
        np.testing.assert_array_equal(read(path, scan[0]), filled(*box))
    nib.save(nib.Nifti1Image(VALUES.astype("i2"), AXIAL), tmp_path / "copy.nii")
    with pytest.raises(MedprivError, match="frames of reference"):
        read(path, tmp_path / "copy.nii")
    edit(path, lambda dataset: dataset.StructureSetROISequence.pop())
    with pytest.raises(MedprivError, match="frame of reference"):
        read(path, series[0])


@pytest.mark.parametrize("kind", ["seg", "rtstruct"])
def test_each_cardiac_phase_gets_its_own_outline(tmp_path, kind):
    boxes, uid = [((1, 1, 1), (9, 9, 5)), ((3, 3, 2), (11, 6, 4))], pydicom.uid.generate_uid()
    phases = [
        write_series(
            tmp_path / f"cine/{n}", VALUES, SeriesInstanceUID=uid, TemporalPositionIdentifier=n
        )
        for n in (1, 2, 3)
    ]
    path, files = tmp_path / "both.dcm", []
    for box, phase in zip(boxes, phases, strict=False):
        if kind == "seg":
            files.append(pydicom.dcmread(write_seg(path, filled(*box), phase)))
            continue
        files.append(pydicom.dcmread(write_rtstruct(path, {"lesion": around(*box)}, phase)))
        for z, contour in enumerate(files[-1].ROIContourSequence[0].ContourSequence, box[0][2]):
            image = pydicom.dcmread(phase[z]).SOPInstanceUID
            contour.ContourImageSequence = [item(ReferencedSOPInstanceUID=image)]
    both, later = files
    if kind == "seg":
        frames = np.concatenate([both.pixel_array, later.pixel_array])
        both.PerFrameFunctionalGroupsSequence.extend(later.PerFrameFunctionalGroupsSequence)
        both.NumberOfFrames, both.PixelData = len(frames), pydicom.pixels.pack_bits(frames)
    else:
        both.ROIContourSequence.extend(later.ROIContourSequence)
    both.save_as(path)
    for box, phase in zip(boxes, phases, strict=False):
        np.testing.assert_array_equal(read(path, phase[0]), filled(*box))
    for scan in (phases[2][0], tmp_path / "cine"):
        with pytest.raises(MedprivError, match="both.dcm: .*phase"):
            read(path, scan)


def test_a_class_lists_the_names_of_its_segments(tmp_path, series):
    masks = filled((1, 1, 1), (4, 4, 3)), filled((6, 6, 1), (9, 9, 3))
    classes = {"tumour": ["GTV", "GTVp"], "node": [1, "GTVn"], "background": "Body"}
    task = DataConfig(classes=classes).task(("any",))
    for name in ("GTV", "gtv_p", "tumour"):
        segments = {"GTVn": masks[1], "Body": VALUES >= 0, name: masks[0]}
        path = write_slicer(tmp_path / f"{name}.seg.nrrd", segments, AXIAL)
        np.testing.assert_array_equal(
            task.to_numbers(read(path, series[0], task)), 2 * masks[0] + masks[1]
        )
    survey = survey_cases([Case("P1", "A", "train", (series[0],), path)], task=task)
    assert survey.findings[0].classes == ["tumour", "node"]
    assert not [warning for warning in survey.warnings if "Body" in warning]
    task = DataConfig(regions={"whole": ["oedema", "necrosis"], "core": "necrosis"}).task(("any",))
    path = write_slicer(path, {"necrosis": masks[0], "oedema": masks[1]}, AXIAL)
    found = task.class_masks(read(path, series[0], task))
    np.testing.assert_array_equal(found, [masks[0] | masks[1], masks[0]])


@pytest.mark.parametrize(
    "data",
    [
        {"classes": {"a": "GTV", "b": "gtv"}},
        {"classes": {"a": [-1]}},
        {"classes": {"a": 70000}},
        {"regions": {"a": [1, 2], "b": "GTV"}},
    ],
)
def test_names_and_numbers_that_cannot_work(data):
    with pytest.raises(ValidationError):
        DataConfig(**data)


def test_scores_without_a_model_match_segments_by_name(tmp_path, series):
    masks = np.stack([filled((1, 1, 1), (5, 5, 3)), filled((3, 3, 1), (9, 9, 3))], 3)
    write_seg(tmp_path / "drawn/scan.seg.dcm", masks, series, ("caudate", "putamen"))
    truth = write_seg(tmp_path / "mask.dcm", masks[..., ::-1], series, ("Putamen", "Caudate"))
    cases = [Case("P1", "A", "test", (tmp_path / "scan",), truth)]
    scores = evaluate(cases, tmp_path / "drawn", None, no_progress)
    assert {score.label: score.dice for score in scores} == {"caudate": 1, "putamen": 1}
    assert [score.volumes[0][0] for score in scores] == pytest.approx([32 * 0.009, 72 * 0.009])
