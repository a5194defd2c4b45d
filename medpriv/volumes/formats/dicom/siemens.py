"""Siemens's own headers, and its mosaics, which hold a volume's slices side by side."""

import math
import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pydicom import Dataset

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom.opening import Plane, private_element
from medpriv.volumes.geometry import LPS_TO_RAS, Array

with warnings.catch_warnings(action="ignore"):  # It calls itself experimental.
    from nibabel.nicom import csareader

_TILES = ("SIEMENS MR HEADER", 0x0019, 0x0A)


def csa_values(header: Dataset, name: str) -> list[Any]:
    """Return an entry of the image's CSA header, which anonymisers delete or overwrite."""
    element = private_element(header, "SIEMENS CSA HEADER", 0x0029, 0x10)
    try:
        return list(csareader.read(element.value)["tags"][name]["items"]) if element else []
    except Exception:  # nibabel raises many kinds of error for what it cannot parse.
        return []


def planned_slices(header: Dataset) -> int:
    """Return the number of slices in the scanner's protocol, or 0."""
    element = private_element(header, "SIEMENS CSA HEADER", 0x0029, 0x20)
    is_slab = header.get("MRAcquisitionType") == "3D"
    name = rb"sKSpace\.lImagesPerSlab" if is_slab else rb"sSliceArray\.lSize"
    text = element.value if element and isinstance(element.value, bytes) else b""
    return int(found[1]) if (found := re.search(name + rb"\s*=\s*(\d+)", text)) else 0


def is_mosaic(header: Dataset) -> bool:
    return "MOSAIC" in (header.get("ImageType") or [])


@dataclass(frozen=True, eq=False)
class Tile(Plane):
    """One slice of a mosaic."""

    index: int
    #: The number of tiles along each side, and the sign of the slices' order along the normal.
    side: int
    direction: float
    is_order_assumed: bool

    @classmethod
    def all_in(cls, header: Dataset) -> list[Plane]:
        whole, stated = Plane(header, 0), csa_values(header, "SliceNormalVector")
        counts = csa_values(header, "NumberOfImagesInMosaic")
        count = int(counts[0] if counts else whole.private_number(*_TILES) or 0)
        normal = (LPS_TO_RAS @ whole.affine)[:3, 2]
        axis = np.abs(normal).argmax()
        # Siemens numbers slices along the nearest axis by default. Left and right are not guessed.
        if count < 1 or not (stated or axis):
            raise MedprivError(
                "it is a mosaic without Siemens's CSA header, so the number or order of its "
                "slices is unknown. Export it with its private tags, or as one file a slice"
            )
        side, along = math.ceil(math.sqrt(count)), normal @ stated if stated else normal[axis]
        if header.Rows % side or header.Columns % side or (stated and abs(along) < 0.99):
            raise MedprivError("it is a mosaic that does not fit its CSA header. Export it again")
        return [cls(header, 0, at, side, np.sign(along), not stated) for at in range(count)]

    @property
    def shape(self) -> tuple[int, int]:
        return self.header.Rows // self.side, self.header.Columns // self.side

    def cut(self, frames: Array) -> Array:
        (rows, columns), (down, across) = self.shape, divmod(self.index, self.side)
        return frames[0, down * rows :, across * columns :][:rows, :columns]

    @cached_property
    def affine(self) -> Array:
        """The header places the whole mosaic so that its centre is that of the first slice."""
        whole, affine = Plane(self.header, 0), np.eye(4)
        down, across = np.subtract(whole.shape, self.shape) / 2
        affine[:3, 3] = across, down, self.direction * self.index * self.thickness
        return np.asarray(whole.affine @ affine)
