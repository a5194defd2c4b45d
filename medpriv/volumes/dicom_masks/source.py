"""What a DICOM mask takes from its series: the patient, the study, and where each slice lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.uid import MRImageStorage, generate_uid

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom import named_series
from medpriv.volumes.formats.dicom.opening import Plane, parsing
from medpriv.volumes.formats.dicom.stack import Stack
from medpriv.volumes.geometry import Grid

# The standard wants these even when they are empty, but anonymisers often delete them.
_ALWAYS_COPIED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime"),
    *("StudyID", "AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_COPIED_IF_PRESENT = (
    *("IssuerOfPatientID", "StudyDescription"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)


@dataclass(frozen=True)
class SourceSeries:
    """The series that a mask refers to, with a plane for each slice of its grid."""

    planes: Sequence[Plane]
    grid: Grid

    @classmethod
    def read(cls, path: Path, volume: int = 0) -> "SourceSeries":
        with parsing():
            stack = Stack.of(named_series(path).files)
        planes = stack.planes[volume]
        for keyword in ("SeriesInstanceUID", "SOPInstanceUID"):
            if not all(plane.header.get(keyword) for plane in planes):
                raise MedprivError(
                    f"an image has no {keyword}, so no DICOM object can refer to it. Use --format "
                    "nifti, or export the series with its UIDs"
                )
        return cls(planes, stack.grid)

    def uid(self, keyword: str) -> str:
        """Return one of the series' UIDs. For one that was deleted, always make the same."""
        header = self.planes[0].header
        seed = [header.SeriesInstanceUID, keyword]
        return str(header.get(keyword) or generate_uid(entropy_srcs=seed))

    def images(self) -> list[Dataset]:
        """Return a reference to each image, once however many frames it has."""
        planes = {plane.header.SOPInstanceUID: plane for plane in self.planes}
        return [reference(plane, to_frame=False) for plane in planes.values()]

    def patient_and_study(self) -> Dataset:
        header = self.planes[0].header
        keywords = [*_ALWAYS_COPIED, *filter(header.get, _COPIED_IF_PRESENT)]
        # As text, since the mask need not have the series' character set.
        values = {keyword: header.get(keyword) for keyword in keywords}
        values["PatientName"] = str(values["PatientName"] or "")
        values["ReferringPhysicianName"] = str(values["ReferringPhysicianName"] or "")
        uids = {name: self.uid(name) for name in ("StudyInstanceUID", "FrameOfReferenceUID")}
        return item(**values, **uids)


def reference(plane: Plane, *, to_frame: bool = True) -> Dataset:
    is_frame = to_frame and int(plane.header.get("NumberOfFrames") or 1) > 1
    return item(
        ReferencedSOPClassUID=plane.header.get("SOPClassUID") or MRImageStorage,
        ReferencedSOPInstanceUID=plane.header.SOPInstanceUID,
        **({"ReferencedFrameNumber": plane.frame + 1} if is_frame else {}),
    )


def item(**values: Any) -> Dataset:
    """Make a dataset. Values go unchecked, as an archive matches them exactly as it has them."""
    dataset = Dataset()
    for keyword, value in values.items():
        kind = dictionary_VR(keyword)
        dataset.add(DataElement(keyword, kind, value, validation_mode=config.IGNORE))
    return dataset
