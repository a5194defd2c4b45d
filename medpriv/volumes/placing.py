"""Bringing named segments from their own grids onto the scan that they refer to."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from nibabel.affines import apply_affine

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats.named_segments import Piece, Segment
from medpriv.volumes.geometry import Array, Grid, on_first_fit, sample, shares_voxels

_NAME_IT = "Name the series that it was drawn on"


def why_elsewhere(segment: Segment, scan: Grid) -> str:
    """Say why a segment does not belong on any of a scan's sequences, if it does not."""
    grids = _candidates(segment, scan)
    if not grids:
        return "was drawn on another scan: its frame of reference is not the image's"
    is_this_series = all(own.images and segment.series == {own.series} for own in grids)
    images = _images_of(scan)
    if is_this_series and segment.pieces and all(_is_apart(p, images) for p in segment.pieces):
        return "was drawn on other images of the series, such as those of another cardiac phase"
    return ""


def place(segments: Sequence[Segment], scan: Grid, notes: list[str]) -> list[Array]:
    """Return the flat indices of each segment's voxels in the scan, and add to the notes."""
    grids = [scan, *scan.others]
    frames = {each.frame_of_reference for each in segments if not each.is_empty} - {""}
    if len(frames) > 1 and not any(own.frame_of_reference for own in grids):
        raise MedprivError(
            f"its segments lie in several frames of reference, and the image has none. {_NAME_IT}"
        )
    pieces = [_pieces_on(segment, scan, notes) for segment in segments]
    _require_one_phase(segments, pieces)
    return [_voxels(*each, scan, notes) for each in zip(segments, pieces, strict=True)]


def _candidates(segment: Segment, scan: Grid) -> list[Grid]:
    """Return the grids of the sequences on which a segment can have been drawn."""
    grids, frame = [scan, *scan.others], segment.frame_of_reference
    named = [own for own in grids if own.series in segment.series]
    return named or [own for own in grids if not frame or own.frame_of_reference in ("", frame)]


def _images_of(scan: Grid) -> frozenset[str]:
    return scan.images.union(*(own.images for own in scan.others))


def _is_apart(piece: Piece, images: frozenset[str]) -> bool:
    return bool(piece.images) and images.isdisjoint(uid for uid, _ in piece.images)


def _pieces_on(segment: Segment, scan: Grid, notes: list[str]) -> Sequence[Piece]:
    """Of a segment that was drawn on the scan's images and on others, keep the scan's."""
    images = _images_of(scan)
    own = [piece for piece in segment.pieces if not _is_apart(piece, images)]
    if not any(piece.images for piece in own):
        return segment.pieces
    if len(own) < len(segment.pieces):
        notes.append("its outlines on images that are not part of the scan were left out.")
    return own


def _require_one_phase(segments: Sequence[Segment], pieces: Sequence[Sequence[Piece]]) -> None:
    """Refuse a structure that is outlined in one plane on two images of a series."""
    marked: dict[tuple[str, frozenset[str]], list[Piece]] = defaultdict(list)
    for segment, own in zip(segments, pieces, strict=True):
        marked[segment.name, segment.series] += [p for p in own if p.images and len(p.points)]
    for (name, _), own in marked.items():
        if len(own) < 2:
            continue
        points = [apply_affine(p.affine, p.points[:: len(p.points) // 256 + 1]) for p in own]
        spread = np.concatenate([each - each.mean(0) for each in points])
        sizes, directions = np.linalg.eigh(spread.T @ spread)
        if sizes[1] < 0.01:  # Dots and lines lie in no one plane.
            continue
        heights = np.array([each.mean(0) for each in points]) @ directions[:, 0]
        order = np.argsort(heights)
        for at in np.flatnonzero(np.diff(heights[order]) < 0.05):
            one, other = own[order[at]], own[order[at + 1]]
            is_repeat = np.array_equal(one.points, other.points)
            if one.images.isdisjoint(other.images) and not is_repeat:
                raise MedprivError(
                    f"'{name}' is outlined on several volumes of a series, such as two cardiac "
                    "phases. Give the images of one phase as the scan"
                )


def _voxels(segment: Segment, pieces: Sequence[Piece], scan: Grid, notes: list[str]) -> Array:
    def on(grid: Grid) -> Array:
        solid = segment.solid(pieces, grid)
        inside = sample(solid.inside, solid.affine, grid)
        if not solid.inside.any():
            return inside.view(np.uint8)
        is_other = bool(grid.series and segment.series and grid.series not in segment.series)
        gaps = np.diff(np.flatnonzero(inside.any((0, 1))))
        if len(gaps) > 1 and (stride := np.gcd.reduce(gaps)) > 1:
            if is_other:
                raise MedprivError(
                    f"it was drawn on another series, with thicker slices. {_NAME_IT}"
                )
            notes.append(f"'{segment.name}' is outlined on only one slice in {stride}.")
        if is_other:
            notes.append("it was drawn on another series, and was placed by its coordinates.")
        if not shares_voxels(solid.affine, grid):
            notes.append("it has a grid of its own, and was resampled onto the image's.")
        return inside.view(np.uint8)

    voxels = np.flatnonzero(on_first_fit(on, _candidates(segment, scan), scan))
    if not len(voxels) and any(len(piece.points) for piece in pieces):
        notes.append(
            f"'{segment.name}' covers the centre of no voxel of the image, so it is empty."
        )
    return voxels
