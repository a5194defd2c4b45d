"""A 4D cine, given to a model of one channel."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest

from medpriv import MedprivError
from tests.labelling.support import column, label, save, scan, voxels
from tests.volumes.dicom_support import write_series


def cine(sides):
    """Return frames in which a bright box changes its size, and the boxes' masks."""
    masks = [scan(f"frames/{side}.nii", side) for side in sides]
    return np.stack([voxels(f"frames/{side}.nii") for side in sides], 3), np.stack(masks, 3)


def written(stem, count):
    return np.stack([voxels(f"out/{stem}_frame{n:02}.nii.gz") for n in range(1, count + 1)], 3)


@pytest.mark.parametrize("sides", [(5, 3), (5, 4, 2, 3, 6)])
def test_each_frame_gets_a_mask_and_a_volume(model, sides):
    values, masks = cine(sides)
    save("in/heart.nii.gz", values)
    assert label("in", "--overlays") == 0
    np.testing.assert_array_equal(written("heart", len(sides)), masks)
    assert list(map(float, column("spot_ml"))) == [4 * side**2 / 1000 for side in sides]
    assert label("in") == 0 and model.examined == len(sides)
    with pytest.warns(UserWarning, match="frames"):
        np.testing.assert_array_equal(model.label("in/heart.nii.gz").dataobj, masks)


def test_sequences_are_not_taken_for_frames(model):
    values, _ = cine((4, 4))
    save("in/head.nii.gz", values * [1, 0.6])
    save("in/channels_first.nii.gz", np.moveaxis(values, 3, 0))
    assert label("in") == 2 and not list(Path("out").glob("*.nii.gz"))
    with pytest.raises(MedprivError, match="2 channel"):
        model.label(nib.load("in/head.nii.gz"))


def test_each_phase_of_a_dicom_cine_refers_to_its_own_images(model):
    values, masks = cine((5, 3))
    files = {}
    for folder, tag in (("cine", "TriggerTime"), ("echoes", "EchoTime")):
        for n in range(2):
            tags = {"SeriesInstanceUID": "1.2.3", tag: 10 + 300 * n}
            files[folder, n] = write_series(folder, values[..., n], name=f"{n}_{{}}", **tags)
    assert label("echoes") == 2
    assert label("cine") == 0
    np.testing.assert_array_equal(written("cine", 2), masks)
    assert label("cine", "--format", "seg") == 0
    seg = pydicom.dcmread("out/cine_frame02.seg.dcm")
    images = seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    own = {pydicom.dcmread(file).SOPInstanceUID for file in files["cine", 1]}
    assert {image.ReferencedSOPInstanceUID for image in images} == own
    assert seg.pixel_array.sum() == masks[..., 1].sum()
