"""Noticing a missing first or last image, which leaves no gap, from what the headers count."""

from collections.abc import Iterator, Sequence

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.dicom.opening import Plane
from medpriv.volumes.formats.dicom.siemens import Tile, planned_slices

_ADVICE = "Export the whole series again, or convert it to NIfTI if it was cut on purpose"


def checked_counts(volumes: Sequence[Sequence[Plane]], localisers: int) -> Iterator[str]:
    """Refuse a series that surely lacks slices. Yield a note for one that may lack images."""
    first, slices = volumes[0][0], len(volumes[0])
    header = first.header
    if not isinstance(first, Tile):  # A mosaic holds all its slices.
        yield from _checked_slices(volumes, localisers)
    keywords = ("CardiacNumberOfImages", "NumberOfTemporalPositions")
    # Many scanners make a series of each time point.
    if 1 < len(volumes) < (stated := max(_count(header.get(key)) for key in keywords)):
        yield f"it holds {len(volumes)} of the {stated} time points that its headers count."
    numbers = {_count(plane.header.get("InstanceNumber")) for own in volumes for plane in own}
    if slices > 1 and not localisers and numbers == set(range(2, 2 + slices * len(volumes))):
        yield "its images are numbered from 2, so the first may be missing."


def _checked_slices(volumes: Sequence[Sequence[Plane]], localisers: int) -> Iterator[str]:
    first, slices = volumes[0][0], len(volumes[0])
    header, images = first.header, slices * len(volumes)
    files = {id(plane.header) for own in volumes for plane in own}
    if (parts := _count(header.get("InConcatenationTotalNumber"))) > len(files):
        raise MedprivError(f"{parts - len(files)} of its {parts} files are missing. {_ADVICE}")
    places = [int(p.value("FrameContentSequence", "InStackPositionNumber", 1)) for p in volumes[0]]
    sure = (
        header.get("ImagesInAcquisition"),
        first.private_number("Philips Imaging DD 001", 0x2001, 0x18),
        max(places) if min(places) > 1 else 0,
    )
    # These describe the protocol, whose outermost slices a scanner may discard.
    planned = (first.private_number("GEMS_RELA_01", 0x0021, 0x4F), planned_slices(header))
    is_derived = "DERIVED" in (header.get("ImageType") or [])  # It keeps its source's counts.
    for at, stated in enumerate(map(_count, (*sure, *planned))):
        # A count may be of slices or of images, and may cover other series of one acquisition.
        is_multiple = stated % slices == 0
        if stated <= (images if is_multiple else slices) or stated == images + localisers:
            continue
        fact = f"it holds {images if stated > images else slices} of the {stated} images"
        if at < len(sure) and not (is_derived or is_multiple):
            raise MedprivError(f"{fact} that its headers count, so a slice is missing. {_ADVICE}")
        yield f"{fact} that its headers count, so some may be missing."
        return


def _count(value: object) -> int:
    """A tag may be absent, or hold an anonymiser's text."""
    return int(value) if isinstance(value, int | float) else 0
