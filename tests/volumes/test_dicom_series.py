"""Series of several volumes, with copies or missing ends, as mosaics, and in 12-bit JPEG."""

import gzip
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate, generate_frames

from medpriv import MedprivError
from medpriv.volumes.scans import read_image
from tests.volumes.dicom_support import AXIAL, item, save, write_series
from tests.volumes.test_dicom import assert_reads_as, change

VOLUMES = np.random.default_rng(0).integers(0, 900, (7, 6, 5, 3))
B_VALUES = (0, 400, 800)


def write_volumes(folder, tags, values=VOLUMES):
    """``tags`` is given a volume's number. Names and instance numbers mislead about the order."""
    written = []
    for volume in range(values.shape[3]):
        own = {"name": f"{(volume + 1) % 3}{volume}_{{}}", "SeriesInstanceUID": "1.2.3"}
        written.append(write_series(folder, values[..., volume], **own | tags(volume)))
    return written


def add_private(files, creator, group, offset, kind, value, *, implicit=False):
    for file in files:
        dataset = pydicom.dcmread(file)
        dataset.private_block(group, creator, create=True).add_new(offset, kind, value)
        if implicit:
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        dataset.save_as(file)


TIMED = {
    "own_heart_rates": lambda n: {"TriggerTime": lambda z: n * (300 + 4 * z)},
    "close_triggers": lambda n: {"TriggerTime": 30 * n},
    "trigger_before_clock": lambda n: {"TriggerTime": 300 * n, "AcquisitionTime": f"10000{3 - n}"},
    "perfusion": lambda n: {"AcquisitionTime": lambda z: f"100{n}0{z}.25"},
    "gated_perfusion": lambda n: {"AcquisitionTime": f"10000{n}", "TriggerTime": 120 - 2.5 * n},
    "past_midnight": lambda n: {"AcquisitionTime": ("235958", "000001", "000004")[n]},
    "date_and_time": lambda n: {"AcquisitionDateTime": f"2024013110000{n}.5+0100"},
    "acquisitions": lambda n: {"AcquisitionNumber": n + 1},
    "directions": lambda n: {"DiffusionBValue": 800 * bool(n), "InstanceNumber": 10 + n},
}


@pytest.mark.parametrize("kind", TIMED)
def test_volumes_are_put_in_order(tmp_path, kind):
    values = VOLUMES * [[1], [1], [1], [1], [0]]  # Equal slices of two volumes are no copies.
    files = write_volumes(tmp_path, TIMED[kind], values)
    assert_reads_as(tmp_path, values)
    files[1][0].unlink()
    with pytest.raises(MedprivError, match="a slice is missing"):
        read_image([tmp_path])


@pytest.mark.parametrize(
    ("tag", "value"),
    [
        (("SIEMENS MR HEADER", 0x0019, 0x0C, "IS"), lambda b: b),
        (("GEMS_PARM_01", 0x0043, 0x39, "IS"), lambda b: [b + 10**9 * (b == 400), 8, 0, 0]),
        (("Philips Imaging DD 001", 0x2001, 0x03, "FL"), float),
    ],
)
def test_a_vendors_b_value_comes_before_the_time(tmp_path, tag, value):
    written = write_volumes(tmp_path, lambda n: {"AcquisitionTime": f"10000{3 - n}"})
    for files, b in zip(written, B_VALUES, strict=True):
        add_private(files, *tag, value(b), implicit=b == 800)
    assert_reads_as(tmp_path, VOLUMES)


def test_an_enhanced_cine(tmp_path):
    written = write_volumes(tmp_path / "classic", TIMED["own_heart_rates"])
    images = [pydicom.dcmread(file) for files in reversed(written) for file in files]
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=each.ImagePositionPatient)],
            CardiacSynchronizationSequence=[item(NominalCardiacTriggerDelayTime=each.TriggerTime)],
        )
        for each in images
    ]
    whole = images[0]
    whole.PixelData = b"".join(each.PixelData for each in images)
    whole.NumberOfFrames, whole.PerFrameFunctionalGroupsSequence = len(frames), frames
    del whole.TriggerTime
    assert_reads_as(save(tmp_path / "enhanced.dcm", whole), VOLUMES)
    whole.InConcatenationTotalNumber = 2
    with pytest.raises(MedprivError, match="1 of its 2 files"):
        read_image([save(tmp_path / "enhanced.dcm", whole)])


def test_magnitude_and_phase_are_no_time_points(tmp_path):
    def tags(n):
        return {"ImageType": ["ORIGINAL", "PRIMARY", "MP"[n]], "AcquisitionNumber": n}

    write_volumes(tmp_path, tags, VOLUMES[..., :2])
    with pytest.raises(MedprivError, match="magnitude and phase"):
        read_image([tmp_path])


def test_copies_count_once_whatever_their_uids(tmp_path):
    write_volumes(tmp_path / "twice/a", lambda _: {}, VOLUMES[..., [0, 0]])[1][2].unlink()
    assert_reads_as(tmp_path / "twice", VOLUMES[..., 0])
    shutil.copytree(tmp_path / "twice/a", tmp_path / "twice/b")
    assert_reads_as(tmp_path / "twice", VOLUMES[..., 0])
    write_volumes(tmp_path / "cine", lambda n: {"TriggerTime": n % 3}, np.tile(VOLUMES, 2))
    assert_reads_as(tmp_path / "cine", VOLUMES)


@pytest.mark.parametrize("end", [0, -1])
@pytest.mark.parametrize(("volumes", "stated"), [(1, 5), (3, 5), (3, 15), (1, None)])
def test_a_missing_end_is_refused_where_the_headers_count(tmp_path, end, volumes, stated):
    values = VOLUMES[..., :volumes]
    tags = {"ImagesInAcquisition": stated}
    written = write_volumes(tmp_path, lambda n: tags | {"TriggerTime": n}, values)
    if not stated:
        add_private(written[0], "Philips Imaging DD 001", 0x2001, 0x18, "SL", 5)
    assert len(assert_reads_as(tmp_path, values).notes) == (volumes > 1)
    for files in written:
        files[end].unlink()
    with pytest.raises(MedprivError, match=f"of the {stated or 5} images"):
        read_image([tmp_path])


@pytest.mark.parametrize(
    "tags",
    [
        {"ImagesInAcquisition": 10},
        {"ImagesInAcquisition": 7, "ImageType": ["DERIVED", "PRIMARY"]},
        {"InstanceNumber": lambda z: z + 2},
    ],
)
def test_a_count_that_may_be_another_series_only_warns(tmp_path, tags):
    write_series(tmp_path, VOLUMES[..., 0], **tags)
    assert "may be missing" in assert_reads_as(tmp_path, VOLUMES[..., 0]).notes[0]


def test_a_cine_without_its_last_phase_warns(tmp_path):
    write_volumes(tmp_path, lambda n: {"TriggerTime": n, "CardiacNumberOfImages": 4})
    assert "3 of the 4" in assert_reads_as(tmp_path, VOLUMES).notes[1]


@pytest.mark.filterwarnings("ignore:The DICOM readers")
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_mosaics_read_as_nibabel_reads_them(tmp_path, is_mirrored):
    from nibabel.nicom.dicomwrappers import wrapper_from_file

    expected = []
    for name, b in (("b", 0), ("a", 1000)):
        sample = Path(nib.__file__).parent / f"nicom/tests/data/siemens_dwi_{b}.dcm.gz"
        dataset = pydicom.dcmread(gzip.open(sample))  # noqa: SIM115
        dataset.Rows = dataset.Columns = 56
        dataset.PixelData = np.random.default_rng(b).integers(0, 900, 56**2, "<u2").tobytes()
        if is_mirrored:  # The slices then run against the normal of rows and columns.
            dataset.ImageOrientationPatient[0] = -1
        del dataset[0x0019, 0x100C]  # The b-value is also in the CSA header.
        dataset.AcquisitionTime = "100000" if b else "100001"
        dataset.save_as(tmp_path / name)
        expected.append(wrapper_from_file(tmp_path / name))
    values, grid = read_image([tmp_path])
    pixels = np.stack([own.get_data().swapaxes(0, 1) for own in expected], 3)
    affine = np.diag([-1, -1, 1, 1]) @ expected[0].affine[:, [1, 0, 2, 3]]
    own, answer = (
        nib.as_closest_canonical(nib.Nifti1Image(*pair))
        for pair in ((values, grid.affine), (pixels.astype("f4"), affine))
    )
    np.testing.assert_array_equal(own.get_fdata(), answer.get_fdata())
    np.testing.assert_allclose(own.affine, answer.affine, atol=0.01)


def test_a_mosaic_with_only_its_number_of_slices(tmp_path):
    tiles = [*np.moveaxis(VOLUMES[..., 0], 2, 0), *np.zeros((4, 7, 6))]
    mosaic = np.hstack([np.vstack(tiles[at : at + 3]) for at in (0, 3, 6)])[..., None]
    around = AXIAL @ nib.affines.from_matvec(np.eye(3), [-7, -6, 0])
    files = write_series(tmp_path, mosaic, around, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"])
    add_private(files, "SIEMENS MR HEADER", 0x0019, 0x0A, "US", 5)
    assert "foot to head" in assert_reads_as(tmp_path, VOLUMES[..., 0]).notes[0]
    change(files[0], ImageOrientationPatient=[0, 1, 0, 0, 0, -1])
    with pytest.raises(MedprivError, match="order of its slices"):
        read_image([tmp_path])


def test_12_bit_jpeg_reads_as_itk_reads_it(tmp_path, capfd):
    sample = pydicom.dcmread(get_testdata_file("JPGExtended.dcm", download=False))
    expected = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(sample.filename)).T
    (file,) = write_series(tmp_path, expected, BitsStored=12, HighBit=11, PixelRepresentation=0)
    dataset = pydicom.dcmread(file)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    dataset["PixelData"] = sample["PixelData"]
    dataset.save_as(file)
    capfd.readouterr()
    assert_reads_as(file, expected)
    assert not capfd.readouterr().err
    stream = next(generate_frames(sample.PixelData, number_of_frames=1))
    dataset.PixelData = encapsulate([stream[:2000]])
    dataset.save_as(file)
    with pytest.raises(MedprivError, match="truncated"):
        read_image([file])
