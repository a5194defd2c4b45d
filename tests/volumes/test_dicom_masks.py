"""What medpriv writes as SEG and RTSTRUCT is read back by libraries that share no code with it."""

import json
import subprocess
from importlib import resources

import nibabel as nib
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon
from pydicom import uid
from scipy import ndimage

from medpriv import MedprivError
from medpriv.study.config import DataConfig
from medpriv.volumes.dicom_masks import rtstruct, seg
from medpriv.volumes.dicom_masks.contours import polygons
from medpriv.volumes.dicom_masks.drawing import Drawing
from medpriv.volumes.dicom_masks.source import SourceSeries
from medpriv.volumes.formats import read_named_segments
from medpriv.volumes.segments import voxels_by_name
from tests.volumes.dicom_support import AXIAL, OBLIQUE, item, save, write_series

HASH = "0123456789abcdef" * 4
CLASSES = ("Ödem", "core")
SAGITTAL = OBLIQUE[[2, 0, 1, 3]]
WRITERS = pytest.mark.parametrize("writer", [seg, rtstruct], ids=["seg", "rtstruct"])


def shapes(shape=(31, 31, 5)):
    """A ring round the second class, an island in that, a ragged piece, and a corner voxel."""
    x, y, z = np.indices(shape)
    radius = np.hypot(x - 11, y - 10) + z / 2
    labels = np.select([radius < 2.2, radius < 5.5, radius < 9], [1, 2, 1], 0).astype(np.uint8)
    ragged = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 1) > 0
    labels[ragged & (x > 21)] = 1
    labels[0, 0, 0], labels[..., 3] = 1, 0
    return labels


def write(writer, folder, labels):
    path = folder.with_name("mask.dcm")
    writer.write(path, Drawing(labels, CLASSES, HASH), SourceSeries.read(folder))
    return path


def references(dataset):
    return {each.value for each in dataset.iterall() if each.keyword == "ReferencedSOPInstanceUID"}


@pytest.mark.parametrize("affine", [AXIAL, OBLIQUE, SAGITTAL], ids=["axial", "oblique", "sagittal"])
def test_dcmqi_reads_a_seg_as_exactly_the_mask(affine, tmp_path):
    labels = shapes((31, 23, 5))  # Its frames do not end on a whole byte.
    write_series(tmp_path / "scan", labels, affine)
    path = write(seg, tmp_path / "scan", labels)
    options = ["--inputDICOM", path, "--outputDirectory", tmp_path, "--outputType", "nifti"]
    subprocess.run([resources.files("dcmqi") / "bin/segimage2itkimage", *options], check=True)
    for number in (1, 2):
        read = nib.load(tmp_path / f"{number}.nii.gz")
        assert np.array_equal(read.get_fdata() > 0, labels == number)
        assert np.allclose(read.affine, affine, atol=1e-3)
    described = json.loads((tmp_path / "meta.json").read_bytes())["segmentAttributes"]
    assert [each["SegmentLabel"] for (each,) in described] == list(CLASSES)


@WRITERS
@pytest.mark.parametrize(
    ("character_set", "text"),
    [("ISO_IR 100", "Müller"), ("ISO_IR 144", "Псевдоним"), (["", "ISO 2022 IR 87"], "匿名")],
)
def test_copied_text_reads_the_same(writer, character_set, text, tmp_path):
    method = [item(CodeValue="1", CodingSchemeDesignator="99LOCAL", CodeMeaning=text)]
    tags = {"PatientName": text, "DeidentificationMethodCodeSequence": method}
    labels = np.ones((3, 3, 2), np.uint8)
    write_series(tmp_path / "scan", labels, SpecificCharacterSet=character_set, **tags)
    dataset = pydicom.dcmread(write(writer, tmp_path / "scan", labels))
    assert dataset.PatientName == dataset.DeidentificationMethodCodeSequence[0].CodeMeaning == text


@pytest.mark.parametrize("affine", [AXIAL, OBLIQUE, SAGITTAL], ids=["axial", "oblique", "sagittal"])
def test_rt_utils_reads_an_rtstruct_with_its_holes_and_islands(affine, tmp_path):
    labels = shapes()
    # rt-utils mixes up rows and columns unless they are alike.
    write_series(tmp_path / "scan", labels, affine @ np.diag([1, 4 / 3, 1, 1]))
    path = write(rtstruct, tmp_path / "scan", labels)
    read = pytest.importorskip("rt_utils").RTStructBuilder.create_from(
        str(tmp_path / "scan"), str(path)
    )
    for number, name in enumerate(CLASSES, 1):
        drawn, true = read.get_roi_mask_by_name(name).swapaxes(0, 1), labels == number
        assert 2 * (drawn & true).sum() / (drawn.sum() + true.sum()) >= 0.97


def test_contours_enclose_the_right_pixels_of_an_oblong_oblique_series(tmp_path):
    labels = shapes((31, 23, 5))
    write_series(tmp_path / "scan", labels, OBLIQUE)
    dataset = pydicom.dcmread(write(rtstruct, tmp_path / "scan", labels))
    read, centres = np.zeros_like(labels), np.argwhere(labels[..., 0] >= 0)
    for region in dataset.ROIContourSequence:
        for contour in region.ContourSequence:
            ras = np.reshape(contour.ContourData, (-1, 3)) * [-1, -1, 1] - OBLIQUE[:3, 3]
            points = ras @ np.linalg.inv(OBLIQUE[:3, :3]).T
            x, y = centres[Polygon(points[:, :2]).contains_points(centres)].T
            read[x, y, round(points[0, 2])] += np.uint8(region.ReferencedROINumber)
    assert np.array_equal(read, labels)


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_polygons_enclose_exactly_any_pattern(share):
    mask = np.random.default_rng(0).random((30, 40)) < share
    centres = np.argwhere(mask >= 0)[:, ::-1]
    counts = sum(Polygon(points).contains_points(centres) for points in polygons(mask))
    assert np.array_equal(counts.reshape(mask.shape), mask)


@WRITERS
def test_it_refers_to_its_series_and_names_the_model(writer, tmp_path):
    files = write_series(tmp_path / "scan", shapes(), PatientName="山田^太郎")
    images = [pydicom.dcmread(file) for file in files]
    dataset = pydicom.dcmread(write(writer, tmp_path / "scan", shapes()))
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert dataset[keyword].value == images[0][keyword].value
    assert references(dataset) - {dataset.StudyInstanceUID} == {i.SOPInstanceUID for i in images}
    values = {(each.keyword, str(each.value)) for each in dataset.iterall() if each.VR != "SQ"}
    assert ("SeriesInstanceUID", images[0].SeriesInstanceUID) in values
    assert dataset.SeriesInstanceUID != images[0].SeriesInstanceUID
    assert ("SegmentAlgorithmType" if writer is seg else "ROIGenerationAlgorithm", "AUTOMATIC") in (
        values
    )
    assert dataset.DeviceSerialNumber == HASH and HASH[:12] in dataset.SeriesDescription


@WRITERS
def test_an_empty_mask_on_an_anonymised_series(writer, tmp_path, recwarn):
    gone = ("FrameOfReferenceUID", "StudyInstanceUID", "PatientSex", "PatientName", "PatientID")
    tags = dict.fromkeys((*gone, "AccessionNumber", "SliceThickness", "StudyID"))
    files = write_series(tmp_path / "scan", shapes(), StudyDate="19990101", **tags)
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"19990101", b"REMOVED "))
    path = write(writer, tmp_path / "scan", 0 * shapes())
    dataset = pydicom.dcmread(path)
    assert dataset.FrameOfReferenceUID.is_valid and dataset.StudyInstanceUID.is_valid
    assert not [each for each in recwarn if "REMOVED" in str(each.message)]
    if writer is seg:
        assert [each.SegmentLabel for each in dataset.SegmentSequence] == list(CLASSES)
        assert dataset.NumberOfFrames == 10 and not dataset.pixel_array.any()
    else:
        assert [each.ROIName for each in dataset.StructureSetROISequence] == list(CLASSES)
        assert not any("ContourSequence" in each for each in dataset.ROIContourSequence)


@WRITERS
def test_each_slice_refers_to_its_frame_of_an_enhanced_image(writer, tmp_path):
    labels = np.zeros((8, 6, 4), np.uint8)
    labels[2:5, 1:3, 0] = 1
    files = write_series(tmp_path / "slices", labels, OBLIQUE)
    slices = [pydicom.dcmread(file) for file in reversed(files)]
    image = slices[0]
    image.SOPClassUID, image.NumberOfFrames = uid.EnhancedMRImageStorage, 4
    image.PixelData = b"".join(each.PixelData for each in slices)
    image.PerFrameFunctionalGroupsSequence = [
        item(PlanePositionSequence=[item(ImagePositionPatient=each.ImagePositionPatient)])
        for each in slices
    ]
    del image.ImagePositionPatient
    dataset = pydicom.dcmread(write(writer, save(tmp_path / "scan/all.dcm", image).parent, labels))
    if writer is seg:
        (frame,) = np.flatnonzero(dataset.pixel_array.any((1, 2)))
        groups = dataset.PerFrameFunctionalGroupsSequence[frame]
        (source,) = groups.DerivationImageSequence[0].SourceImageSequence
    else:
        (source,) = dataset.ROIContourSequence[0].ContourSequence[0].ContourImageSequence
    assert source.ReferencedSOPInstanceUID == image.SOPInstanceUID
    assert source.ReferencedFrameNumber == 4


def test_a_series_without_uids_cannot_be_referred_to(tmp_path):
    write_series(tmp_path, shapes(), SeriesInstanceUID=None)
    with pytest.raises(MedprivError, match="no SeriesInstanceUID"):
        SourceSeries.read(tmp_path)


@pytest.mark.parametrize("writer", [seg, rtstruct])
def test_nested_regions_are_written_whole_and_read_back(writer, tmp_path, caplog):
    task = DataConfig(regions={"core": [1, 4], "whole": [1, 2, 4], "rim": [4]}).task(("any",))
    labels = np.zeros((12, 12, 3), np.uint8)
    for label in (1, 2, 3):
        labels[label : 12 - label, label : 12 - label, 1] = label
    write_series(tmp_path / "scan", labels.astype(np.int16))
    source = SourceSeries.read(tmp_path / "scan")
    writer.write(
        path := tmp_path / "mask.dcm", Drawing(labels, task.classes, "0" * 64, task.regions), source
    )
    voxels = voxels_by_name(read_named_segments(path), source.grid)[0]
    sizes = {name: len(own) for name, own in voxels.items()}
    assert sizes == {"core": 64, "whole": 100, "rim": 36}
    assert np.array_equal(task.read_mask(path, source.grid), labels) and not caplog.text
