"""Writing a mask as a binary DICOM Segmentation, with one segment for each class."""

from pathlib import Path

import highdicom
import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import ArrayLike
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import MRImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from medpriv import __version__
from medpriv.volumes.dicom_masks.drawing import MAKER, SERIES_NUMBER, Drawing, colour, save
from medpriv.volumes.dicom_masks.source import SourceSeries, item, reference
from medpriv.volumes.geometry import LPS_TO_RAS

# A class has only a name, so each gets the code that claims least.
_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")


def write(path: Path, drawing: Drawing, source: SourceSeries) -> None:
    stand_ins = _stand_ins(source)
    seg = highdicom.seg.Segmentation(
        source_images=stand_ins,
        pixel_array=np.stack([drawing.mask(n).T for n, _ in drawing.numbered_names()], -1),
        segmentation_type="BINARY",
        segment_descriptions=[_segment(drawing, *each) for each in drawing.numbered_names()],
        series_instance_uid=generate_uid(),
        series_number=SERIES_NUMBER,
        sop_instance_uid=generate_uid(),
        instance_number=1,
        manufacturer=MAKER,
        manufacturer_model_name=drawing.model_name,
        software_versions=__version__,
        device_serial_number=drawing.model_hash,
        series_description=drawing.description,
        content_label="AUTOMATIC",
        content_description=drawing.description,
        omit_empty_frames=False,  # Some readers cannot place the rest, or a mask without frames.
    )
    seg.ImageComments = drawing.provenance
    seg.update(source.patient_and_study())
    _refer_to_real_images(seg, stand_ins, source)
    save(path, seg)


def _segment(drawing: Drawing, number: int, name: str) -> highdicom.seg.SegmentDescription:
    algorithm = highdicom.AlgorithmIdentificationSequence(
        drawing.model_name,
        _ARTIFICIAL_INTELLIGENCE,
        __version__,
        parameters={"sha256": drawing.model_hash},
    )
    shown = highdicom.color.CIELabColor.from_rgb(*colour(number))
    return highdicom.seg.SegmentDescription(
        number, name, _TISSUE, _TISSUE, "AUTOMATIC", algorithm, display_color=shown
    )


def _stand_ins(source: SourceSeries) -> list[Dataset]:
    """Return a plain, valid image header for each plane.

    highdicom refuses many real ones: those that lack a tag or have an anonymiser's text for a date,
    and a series of several multi-frame files.
    """
    across, down, distance = voxel_sizes(source.grid.affine)
    orientation = (LPS_TO_RAS @ source.grid.affine)[:3, :2] / [across, down]
    is_lossy = source.planes[0].header.get("LossyImageCompression") == "01"
    blank = dict.fromkeys(source.patient_and_study().dir())
    uids = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    shared = blank | {keyword: generate_uid() for keyword in uids}
    return [
        item(
            **shared,
            SOPClassUID=MRImageStorage,
            SOPInstanceUID=generate_uid(),
            Modality="MR",
            Rows=plane.shape[0],
            Columns=plane.shape[1],
            ImagePositionPatient=_decimals((LPS_TO_RAS @ plane.affine)[:3, 3]),
            ImageOrientationPatient=_decimals(orientation.T),
            PixelSpacing=_decimals([down, across]),
            SliceThickness=_decimals(distance),
            SpacingBetweenSlices=_decimals(distance),
            LossyImageCompression="01" if is_lossy else "00",
        )
        for plane in source.planes
    ]


def _decimals(numbers: ArrayLike) -> list[str]:
    return [format_number_as_ds(float(number)) for number in np.ravel(numbers).round(9)]


def _refer_to_real_images(seg: Dataset, stand_ins: list[Dataset], source: SourceSeries) -> None:
    planes = {s.SOPInstanceUID: plane for s, plane in zip(stand_ins, source.planes, strict=True)}
    frames = seg.PerFrameFunctionalGroupsSequence
    images = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
    # Frames of several segments may share one item, so look all of them up before changing any.
    for image, plane in [(image, planes[image.ReferencedSOPInstanceUID]) for image in images]:
        image.update(reference(plane))
    seg.SourceImageSequence = source.images()
    seg.ReferencedSeriesSequence = [
        item(
            SeriesInstanceUID=source.uid("SeriesInstanceUID"),
            ReferencedInstanceSequence=source.images(),
        )
    ]
