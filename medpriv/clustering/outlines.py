"""How far one outline lies from another, in voxels, and how to move an outline."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from medpriv.volumes.geometry import Array

_AXES = 3
#: The moves that mean the same in every case: a margin along each axis, and a shift along each.
MOVES = 2 * _AXES
_MOST_PATCHES, _PATCH_SIZE, _NORMAL_BLUR = 128, 6, 1.5
#: A mask is compared with this many others on each side of a ring, so pairs grow as masks do.
_PARTNERS = 3


class Gaps(NamedTuple):
    """One case's pairs of masks, and how the first of each pair differs from the second."""

    first: Array
    second: Array
    #: The mean squared distance between the outlines, summed over classes.
    squares: Array
    #: The mean product of the signed distance with each move, by pair, class and move.
    along: Array
    #: The mean product of each two moves, by class.
    gram: Array
    overlap: Array


class _Outline:
    """A region's edge, and where every voxel lies relative to it."""

    def __init__(self, region: Array) -> None:
        edge = region & ~ndimage.binary_erosion(region, border_value=1)
        self.points = np.argwhere(edge)
        distance, nearest = ndimage.distance_transform_edt(~edge, return_indices=True)
        self.depth = 0.5 + np.where(region, distance, -distance)
        #: The index of each voxel's nearest point.
        self.foot = (edge.cumsum().reshape(edge.shape) - 1)[tuple(nearest)]
        blurred = ndimage.gaussian_filter(region.astype(np.float32), _NORMAL_BLUR, mode="nearest")
        normals = np.zeros((len(self.points), _AXES))
        for axis, size in enumerate(region.shape[:_AXES]):
            if size > 1:
                normals[:, axis] = -np.gradient(blurred, axis=axis)[edge]
        normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-6)
        #: How far each move takes each point outwards.
        self.moves = np.hstack([normals**2, normals])


def box_around(masks: list[Array], margin: int) -> tuple[slice, ...]:
    marked = np.zeros(masks[0].shape, bool)
    for mask in masks:
        np.logical_or(marked, mask, out=marked)
    boxes = ndimage.find_objects(marked.view(np.uint8)) or [(slice(0, 1),) * marked.ndim]
    return tuple(slice(max(0, side.start - margin), side.stop + margin) for side in boxes[0])


def measure_gaps(masks: Array, classes: int, rng: np.random.Generator) -> Gaps:
    """Compare the stacked masks of one case. Empty ones have no outline, and join no pair."""
    ring = rng.permutation(np.flatnonzero([mask.any() for mask in masks]))
    steps = range(1, min(_PARTNERS + 1, len(ring)))
    pairs = {(min(p), max(p)) for n in steps for p in zip(ring, np.roll(ring, n), strict=True)}
    first, second = np.array(sorted(pairs), int).reshape(-1, 2).T
    overlap = np.array([np.logical_and(masks[a], masks[b]).any() for a, b in sorted(pairs)], bool)
    squares, along = np.zeros(len(pairs)), np.zeros((len(pairs), classes - 1, MOVES))
    gram = np.zeros((classes - 1, MOVES, MOVES))
    for index in range(classes - 1 if pairs else 0):
        regions = masks == index + 1
        votes = regions.sum(0, dtype=np.int32)
        usual = votes >= max(1, (votes.max() + 1) // 2)
        if usual.all() or not usual.any():
            continue
        outline, disputed = _Outline(usual), (votes > 0) & (votes < len(ring))
        patch, area, reach = _patches(outline, disputed, rng)
        moves = outline.moves[outline.foot[disputed]] * (reach * area[patch])[:, None]
        drawn = regions[:, disputed]
        totals = np.array([own @ moves for own in drawn])
        along[:, index] = totals[first] - totals[second]
        gram[index] = outline.moves.T @ outline.moves / len(outline.moves)
        for pair, (a, b) in enumerate(zip(first, second, strict=True)):
            squares[pair] += (
                area @ np.bincount(patch, reach * (drawn[a] ^ drawn[b]), len(area)) ** 2
            )
    return Gaps(first, second, squares, along, gram, overlap)


def _patches(
    outline: _Outline, disputed: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Cut the outline into patches, and the space above and below each into layers.

    Return each disputed voxel's patch, each patch's share of the outline, and each disputed voxel's
    share of its layer. A whole layer moves its patch by one voxel, however the outline curves.
    """
    points = outline.points
    count = min(_MOST_PATCHES, len(points) // _PATCH_SIZE + 1)
    of_point = KDTree(rng.choice(points, count, replace=False)).query(points)[1]
    patch = of_point[outline.foot]
    layer = np.floor(outline.depth).astype(int)
    cell = (layer - layer.min()) * count + patch
    reach = 1 / np.bincount(cell.ravel())[cell[disputed]]
    return patch[disputed], np.bincount(of_point, minlength=count) / len(points), reach


def moved(mask: Array, moves: Array) -> Array:
    """Move each class's outline by its row of ``moves``."""
    box = box_around([mask], int(np.abs(moves).sum(1).max()) + 2)
    depths = np.zeros((len(moves) + 1, *mask[box].shape), np.float32)
    for label, own in enumerate(moves, 1):
        if (region := mask[box] == label).all():
            depths[label] = 1
        elif region.any():
            outline = _Outline(region)
            depths[label] = outline.depth + (outline.moves @ own)[outline.foot]
    result = np.zeros_like(mask)
    result[box] = depths.argmax(0)
    return result
