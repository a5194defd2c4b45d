"""Where voxels lie, and moving arrays between grids."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from numpy.typing import NDArray

from medpriv.support.errors import MedprivError

Array = NDArray[Any]
MAX_VALUES = 2**29
#: DICOM and ITK count towards the left and the back. This matrix is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_RAS = orientations.axcodes2ornt("RAS")


@dataclass(frozen=True, eq=False)
class Grid:
    """A file's voxel grid. ``affine`` maps indices to RAS millimetres.

    ``header_fields`` holds the header's geometry, so that a mask lies exactly on its scan.
    """

    shape: tuple[int, ...]
    affine: Array
    header_fields: dict[str, Array] | None = None
    #: DICOM's UIDs, or empty. Positions can be compared only within one frame of reference.
    frame_of_reference: str = ""
    series: str = ""
    #: What the user should be told about how the scan was read.
    notes: tuple[str, ...] = ()
    #: The grids of the scan's other files. A mask may have been drawn on any of them.
    others: tuple["Grid", ...] = ()
    #: The SOPInstanceUIDs of a DICOM scan, which tell a series' phases apart.
    images: frozenset[str] = frozenset()

    @property
    def ras_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self._ras_axes())

    @property
    def ras_spacing(self) -> tuple[float, ...]:
        return tuple(float(size) for size in voxel_sizes(self.affine)[self._ras_axes()])

    def spacing_at(self, shape: Sequence[int]) -> tuple[float, ...]:
        """Return the voxel size in mm when the same extent is resampled to this RAS shape."""
        return tuple((np.multiply(self.ras_spacing, self.ras_shape) / tuple(shape)).tolist())

    def to_ras(self, data: Array) -> Array:
        """Permute and flip the first three axes to run right, anterior and superior."""
        return orientations.apply_orientation(data, orientations.io_orientation(self.affine))

    def from_ras(self, data: Array) -> Array:
        change = orientations.ornt_transform(_RAS, orientations.io_orientation(self.affine))
        return orientations.apply_orientation(data, change)

    def _ras_axes(self) -> Array:
        return np.argsort(orientations.io_orientation(self.affine)[:, 0])


def marked(mask: Array) -> Array:
    """Return a mask's values other than 0. Taken in the order of memory, that is much quicker."""
    flat = mask.ravel("K")
    return np.asarray(flat[flat != 0])


def renumbered(mask: Array, table: Array) -> Array:
    """Return ``table[mask]``, with little work where the table changes nothing in the mask."""
    held = np.append(marked(mask), 0)
    return mask.astype(table.dtype) if np.array_equal(table[held], held) else table[mask]


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the (x, y, z, channels) of the shape in a header."""
    full = (*map(int, shape), 1, 1, 1)
    if min(full) < 1 or math.prod(full) > MAX_VALUES:
        raise MedprivError(f"the header claims {full[:-3]} voxels; the limit is {MAX_VALUES:,}")
    if sum(length > 1 for length in full[3:]) > 1:
        raise MedprivError(f"its shape {full[:-3]} is neither 3D nor channel-last 4D")
    return (*full[:3], math.prod(full[3:]))


def require_invertible(affine: Array) -> None:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise MedprivError("its affine is not finite or not invertible")


def require_plausible(grid: Grid) -> None:
    require_invertible(grid.affine)
    if not 1 <= (extent := max(voxel_sizes(grid.affine) * grid.shape)) <= 5000:
        raise MedprivError(f"it would be {extent:g} mm across; check the header's units")


def finite(values: Array) -> Array:
    """Set NaN to zero, in place, and refuse infinity."""
    if not np.isfinite(values).all():
        if np.isinf(values).any():
            raise MedprivError("it holds infinite values")
        values[np.isnan(values)] = 0
    return values


def align(data: Array, source: Grid, target: Grid, *, pad: bool = False) -> Array:
    """Put ``data`` in the axis order of ``target``, which must hold the same voxels.

    With ``pad``, ``data`` may cover only a box inside ``target``; the rest becomes zero.
    """
    change = orientations.ornt_transform(
        orientations.io_orientation(source.affine), orientations.io_orientation(target.affine)
    )
    affine = source.affine @ orientations.inv_ornt_aff(change, source.shape)
    data = orientations.apply_orientation(data, change)
    shape = np.array(data.shape[:3])
    corners = np.array(list(product(*((0, max(length - 1, 1)) for length in shape))))
    offsets = apply_affine(np.linalg.inv(target.affine) @ affine, corners) - corners
    before = np.rint(offsets[0]).astype(int)
    after = np.array(target.shape) - shape - before
    if np.abs(offsets - before).max() > 0.05:
        raise MedprivError("its voxel size, tilt or position differs from the image's")
    margins = np.stack([before, after], axis=1)
    if (margins < 0).any() or (margins.any() and not pad):
        if tuple(shape) == target.shape:
            raise MedprivError("its position differs from the image's")
        raise MedprivError(f"its shape {source.shape} does not fit the image's {target.shape}")
    return np.pad(data, [*margins, *[(0, 0)] * (data.ndim - 3)]) if margins.any() else data


def sample(inside: Array, affine: Array, target: Grid) -> Array:
    """Mark the voxels of ``target`` whose centres lie in the mask that ``affine`` places."""
    change, found = np.linalg.inv(target.affine) @ affine, np.zeros(target.shape, bool)
    if not inside.any():
        return found
    rows = np.nonzero(inside.any(2))  # The ends of each row show how far the mask reaches.
    ends = inside.argmax(2), inside.shape[2] - 1 - inside[..., ::-1].argmax(2)
    centres = apply_affine(change, np.hstack([[*rows, end[rows]] for end in ends]).T)
    low, high, half = centres.min(0), centres.max(0), np.abs(change[:3, :3]).sum(1) / 2
    beyond = np.maximum(-low, high + 1 - target.shape) - 0.5
    if (beyond > 0.9 * np.maximum(half, 0.5)).any():
        raise MedprivError("it marks voxels outside the image")
    start, stop = np.floor([low - half, high + half + 1.01]).clip(0, target.shape).astype(int)
    box = Grid(tuple(stop - start), target.affine @ from_matvec(np.eye(3), start))
    # Nudged, so that a header's last digit does not decide for a centre on a voxel's border.
    own = Grid(inside.shape, affine @ from_matvec(np.eye(3), np.full(3, -0.002)))
    found[tuple(map(slice, start, stop))] = resample(inside.view(np.uint8), own, box, order=0)
    return found


def shares_voxels(affine: Array, target: Grid) -> bool:
    """Tell whether ``affine`` places its voxels on those of ``target``, in any order of axes."""
    change = np.linalg.inv(target.affine) @ affine
    is_whole = np.allclose(change, np.rint(change), atol=0.05)
    return is_whole and np.allclose(voxel_sizes(change), 1, atol=0.01)


def on_first_fit(place: Callable[[Grid], Array], grids: Sequence[Grid], target: Grid) -> Array:
    """Place a mask on the first of ``grids`` that it fits, and bring it onto ``target``."""
    faults = []
    for grid in grids:
        try:
            labels = place(grid)
        except MedprivError as error:
            faults.append(error)
        else:
            return labels if grid is target else resample(labels, grid, target, order=0)
    raise faults[0]


def resample(data: Array, source: Grid, target: Grid, *, order: int) -> Array:
    """Interpolate 3D ``data`` at the voxels of ``target``. Order 0 gives zero outside it."""
    from scipy import ndimage

    change = np.linalg.inv(source.affine) @ target.affine
    mode = "nearest" if order else "grid-constant"
    return np.asarray(ndimage.affine_transform(data, change, 0, target.shape, None, order, mode))
