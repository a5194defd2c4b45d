"""From the closed contours of one slice to its pixels: those whose centre is inside or on them."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from medpriv.volumes.geometry import Array

# In pixels. Some tools draw through the centres of a region's outer pixels.
_NUDGES = np.array(list(product((-0.01, 0, 0.01), repeat=2)))
_MOST_CORNERS_TESTED = 64


def exclusive(contours: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Mark what lies in an odd number of contours, as CLOSEDPLANAR_XOR asks."""
    return np.asarray(_nudged(contours, shape).any(0))


def joined(contours: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Join contours that overlap or repeat. One inside another is a hole, one in that an island."""
    lows = np.array([contour.min(0) for contour in contours])
    highs = np.array([contour.max(0) for contour in contours])
    covered, within = zip(*(_pixels(contour, shape) for contour in contours), strict=True)
    depths = np.full(len(contours), -1)
    kept: dict[int, Array] = {}
    for at in sorted(
        range(len(contours)), key=lambda n: (-np.prod(highs[n] - lows[n]), -len(covered[n]))
    ):
        near = (depths >= 0) & (lows <= lows[at] + 0.02).all(1) & (highs >= highs[at] - 0.02).all(1)
        around = [
            other
            for other in np.flatnonzero(near).tolist()
            if np.isin(within[at], covered[other]).all()
            and _holds(contours[other], contours[at])
            and not _holds(contours[at], contours[other])
        ]
        depths[at] = depths[around].max(initial=-1) + 1
        if depths[at] % 2 == 0:
            kept[at] = covered[at]
        else:
            for other in kept.keys() & around:
                kept[other] = np.setdiff1d(kept[other], within[at], assume_unique=True)
    inside = np.zeros(shape, bool)
    inside.flat[np.concatenate(list(kept.values()))] = True
    return inside


def _pixels(contour: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the flat indices of the pixels inside or on a contour, and of those inside it."""
    start, stop = np.floor([contour.min(0), contour.max(0) + 2]).clip(0, shape).astype(int)
    fills = _nudged([contour - start], tuple(stop - start))
    covered, within = (
        (np.argwhere(f) + start) @ [shape[1], 1] for f in (fills.any(0), fills.all(0))
    )
    return covered, within


def _holds(outer: Array, inner: Array) -> bool:
    """Tell whether the corners of ``inner`` lie inside or on ``outer``."""
    start, end = outer, np.roll(outer, -1, 0)
    for corner in inner[:: len(inner) // _MOST_CORNERS_TESTED + 1]:
        rows, columns = (corner + _NUDGES).T[..., None]
        nudge, edge = np.nonzero((start[:, 0] <= rows) != (end[:, 0] <= rows))
        is_behind = _column(start[edge], end[edge], rows[nudge, 0]) <= columns[nudge, 0]
        if not (np.bincount(nudge[is_behind]) % 2).any():
            return False
    return True


def _nudged(contours: Sequence[Array], shape: tuple[int, ...]) -> Array:
    return np.array([_fill([each + nudge for each in contours], shape) for nudge in _NUDGES])


def _fill(contours: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Mark the pixels behind an odd number of edges, which leaves a keyhole empty."""
    start = np.concatenate(contours)
    end = np.concatenate([np.roll(contour, -1, 0) for contour in contours])
    first, beyond = np.ceil(np.sort([start[:, 0], end[:, 0]], 0)).clip(0, shape[0]).astype(int)
    counts = beyond - first
    edge = np.repeat(np.arange(len(start)), counts)
    row = first[edge] + np.arange(len(edge)) - (counts.cumsum() - counts)[edge]
    column = np.ceil(_column(start[edge], end[edge], row)).clip(0, shape[1]).astype(int)
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (row, column), True)
    return np.asarray(np.logical_xor.accumulate(crossings, 1)[:, :-1])


def _column(start: Array, end: Array, row: Array) -> Array:
    """Return where each edge crosses its row."""
    rows, columns = (end - start).T
    return np.asarray(start[:, 1] + (row - start[:, 0]) * columns / rows)
