"""What reading SEG and RTSTRUCT share: what an outline was drawn on, and its slices' distance."""

from collections.abc import Iterable, Sequence

import numpy as np
from pydicom import Dataset

from medpriv.volumes.formats.named_segments import Piece
from medpriv.volumes.geometry import Array

_SAME_PLANE_MM = 0.05
_THINNEST_MM = 0.1


def items(datasets: Iterable[Dataset], *sequences: str) -> list[Dataset]:
    """Return the items at the end of a path of nested sequences, any of which may be absent."""
    for sequence in sequences:
        datasets = [item for dataset in datasets for item in dataset.get(sequence) or []]
    return list(datasets)


def images_in(references: Iterable[Dataset]) -> frozenset[tuple[str, str]]:
    return frozenset(
        (str(uid), str(each.get("ReferencedFrameNumber") or ""))
        for each in references
        if (uid := each.get("ReferencedSOPInstanceUID"))
    )


def series_images(listed: Iterable[Dataset], sequence: str) -> dict[str, set[str]]:
    """Return the UIDs of the images that a file lists for each series."""
    return {
        str(uid): {image for image, _ in images_in(items([each], sequence))}
        for each in listed
        if (uid := each.get("SeriesInstanceUID"))
    }


def series_of(pieces: Sequence[Piece], listed: dict[str, set[str]]) -> frozenset[str]:
    """Return the listed series that hold the pieces' images, or else all of them."""
    own = {uid for piece in pieces for uid, _ in piece.images}
    return frozenset([series for series, images in listed.items() if images & own] or listed)


def distinct(heights: Array) -> Array:
    """Return each plane's height in mm once, in rising order."""
    rising = np.sort(heights)
    return np.asarray(rising[np.diff(rising, prepend=-np.inf) > _SAME_PLANE_MM])


def slice_distance(heights: Array, stated: float = np.inf) -> float | None:
    """Return the distance of even slices that pass through all these heights, if any do.

    Empty slices may be left out, so several distances can fit. The answer is the smallest that is
    not below the stated one, or else the largest.
    """
    planes = distinct(heights)
    if len(planes) == 1:
        return stated
    gaps, found = np.diff(planes), None
    for parts in range(1, min(int(gaps.min() / _THINNEST_MM), 4096) + 2):
        places = np.rint(gaps * parts / gaps.min()).cumsum()
        step = float(np.ptp(planes) / places[-1])
        # Slices may overlap by half. Thinner ones than that would fit any heights at all.
        if parts > 1 and step < (0.95 if found else 0.45) * stated:
            break
        slack = 0.02 if parts > 1 and step < 0.95 * stated else 0.1
        if np.abs((planes[1:] - planes[0]) / step - places).max() <= slack:
            found = step
    return found
