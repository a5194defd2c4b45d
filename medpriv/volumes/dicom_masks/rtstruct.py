"""Writing a mask as a DICOM RT Structure Set, with one region of interest for each class."""

from datetime import datetime
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid

from medpriv import __version__
from medpriv.volumes.dicom_masks.contours import polygons
from medpriv.volumes.dicom_masks.drawing import MAKER, SERIES_NUMBER, Drawing, colour, save
from medpriv.volumes.dicom_masks.source import SourceSeries, item, reference
from medpriv.volumes.formats.dicom.opening import Plane
from medpriv.volumes.geometry import LPS_TO_RAS, Array

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Retired, but it is what planning systems look for.


def write(path: Path, drawing: Drawing, source: SourceSeries) -> None:
    now, names = datetime.now(), drawing.numbered_names()
    date, time = f"{now:%Y%m%d}", f"{now:%H%M%S}"
    dataset = item(
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=generate_uid(),
        InstanceCreationDate=date,
        InstanceCreationTime=time,
        InstanceNumber=1,
        Modality="RTSTRUCT",
        SeriesInstanceUID=generate_uid(),
        SeriesNumber=SERIES_NUMBER,
        SeriesDescription=drawing.description,
        OperatorsName="",
        Manufacturer=MAKER,
        ManufacturerModelName=drawing.model_name,
        DeviceSerialNumber=drawing.model_hash,
        SoftwareVersions=__version__,
        StructureSetLabel="AUTOMATIC",
        StructureSetName=drawing.model_name,
        StructureSetDescription=drawing.provenance,
        StructureSetDate=date,
        StructureSetTime=time,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_referenced_frame(source)],
        StructureSetROISequence=[_region(drawing, source, *each) for each in names],
        ROIContourSequence=[_contours(drawing, source, number) for number, _ in names],
        RTROIObservationsSequence=[_observation(number) for number, _ in names],
    )
    dataset.update(source.patient_and_study())
    dataset.file_meta = FileMetaDataset()
    # The explicit encoding has no room for a contour of more than 64 kB.
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    save(path, dataset, prefer_latin=True)  # Older planning systems do not know UTF-8.


def _referenced_frame(source: SourceSeries) -> Dataset:
    series = item(
        SeriesInstanceUID=source.uid("SeriesInstanceUID"), ContourImageSequence=source.images()
    )
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=source.uid("StudyInstanceUID"),
        RTReferencedSeriesSequence=[series],
    )
    return item(
        FrameOfReferenceUID=source.uid("FrameOfReferenceUID"), RTReferencedStudySequence=[study]
    )


def _region(drawing: Drawing, source: SourceSeries, number: int, name: str) -> Dataset:
    return item(
        ROINumber=number,
        ROIName=name,
        ReferencedFrameOfReferenceUID=source.uid("FrameOfReferenceUID"),
        ROIGenerationAlgorithm="AUTOMATIC",
        ROIGenerationDescription=drawing.model_name,
    )


def _contours(drawing: Drawing, source: SourceSeries, number: int) -> Dataset:
    contours = [
        item(
            ContourImageSequence=[reference(plane)],
            ContourGeometricType="CLOSED_PLANAR",
            NumberOfContourPoints=len(points),
            ContourData=[f"{value:.5f}" for value in _millimetres(points, plane).ravel()],
        )
        for plane, mask in zip(source.planes, drawing.mask(number).T, strict=True)
        for points in polygons(mask)
    ]
    region = item(ReferencedROINumber=number, ROIDisplayColor=colour(number))
    if contours:  # The standard lets the sequence be absent, but not empty.
        region.ContourSequence = contours
    return region


def _millimetres(points: Array, plane: Plane) -> Array:
    return np.asarray(apply_affine(LPS_TO_RAS @ plane.affine, np.pad(points, [(0, 0), (0, 1)])))


def _observation(number: int) -> Dataset:
    return item(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType="",
        ROIInterpreter="",
    )
