"""One picture of a whole mask: three planes through it, and a strip of slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.pictures import greys, outlined, window

PLANE, SLICE, ACROSS = 320, 160, 6
_SLICES = 2 * ACROSS
#: For the plane across each RAS axis, the sides of the patient at its left and right.
_SIDES = ("AP", "RL", "RL")
_SAMPLE = 2**18
_CLOSEST = 0.4  # The strip shows at least this share of the scan's width.


@dataclass(frozen=True)
class _Volume:
    values: Array
    labels: Array
    spacing: Array
    limits: Array
    members: Sequence[Sequence[int]]

    def tile(self, axis: int, index: int, side: int, box: Sequence[slice]) -> Image.Image:
        """Draw a slice as radiologists view it, in the middle of a square."""
        place = tuple(index if own == axis else part for own, part in enumerate(box))
        values, labels = (own[place][::-1, ::-1].T for own in (self.values, self.labels))
        regions = [np.isin(labels, own) for own in self.members]
        spacing = np.delete(self.spacing, axis).tolist()
        drawn = outlined(greys(values, self.limits), regions, spacing, side - 2, 2)
        tile = Image.new("RGB", (side, side))
        ImageDraw.Draw(tile).rectangle((0, 0, side - 1, side - 1), outline="dimgrey")
        tile.paste(drawn, ((side - drawn.width) // 2, (side - drawn.height) // 2))
        _write(tile, (4, side // 2), _SIDES[axis][0], "lm")
        _write(tile, (side - 4, side // 2), _SIDES[axis][1], "rm")
        return tile


def sheet(
    channel: Array, labels: Array, grid: Grid, members: Sequence[Sequence[int]], caption: str
) -> Image.Image:
    """Outline each class, given as its labels in ``members``. A single slice gets one picture."""
    values, labels, spacing = grid.to_ras(channel), grid.to_ras(labels), np.array(grid.ras_spacing)
    step = max(1, round((values.size / _SAMPLE) ** (1 / 3)))
    volume = _Volume(values, labels, spacing, window(values[::step, ::step, ::step]), members)
    areas = [np.count_nonzero(labels, axis=tuple({0, 1, 2} - {axis})) for axis in range(3)]
    # Slices are shown as they were taken: across the thickest voxels, or else axially.
    main = min((2, 1, 0), key=lambda axis: (values.shape[axis] > 1, -round(spacing[axis], 1)))
    is_flat = values.shape[main] == 1
    planes, slices = ([main], []) if is_flat else ([2, 1, 0], _strip(areas[main]))
    rows = -(-len(slices) // ACROSS)
    side = 2 * PLANE if is_flat else PLANE
    picture = Image.new("RGB", (side * len(planes), side + SLICE * rows))
    for at, axis in enumerate(planes):
        index = int(np.median(np.flatnonzero(areas[axis] == areas[axis].max())))
        picture.paste(volume.tile(axis, index, side, [slice(None)] * 3), (side * at, 0))
    box = _around(areas, spacing, main)
    for at, index in enumerate(slices):
        tile = volume.tile(main, index, SLICE, box)
        _write(tile, (4, 3), f"{index + 1}/{values.shape[main]}", "la")
        picture.paste(tile, (SLICE * (at % ACROSS), PLANE + SLICE * (at // ACROSS)))
    _write(picture, (4, 3), " ".join(caption.split()), "la")
    return picture


def _strip(areas: Array) -> list[int]:
    """Reach well past the mask at both ends, where a part that it missed would show."""
    used = np.flatnonzero(areas) if areas.any() else np.arange(len(areas))
    margin = max((used[-1] - used[0] + 2) // 2, (_SLICES - used[-1] + used[0]) // 2)
    first, last = max(0, used[0] - margin), min(len(areas) - 1, used[-1] + margin)
    return sorted({round(index) for index in np.linspace(first, last, _SLICES)})


def _around(areas: Sequence[Array], spacing: Array, across: int) -> list[slice]:
    """Return a box of twice the mask's width, so that a small structure can be judged."""
    if not areas[0].any():
        return [slice(None)] * 3
    lengths = np.array([len(own) for own in areas])
    first, last = np.array([np.flatnonzero(own)[[0, -1]] for own in areas]).T
    wanted = np.maximum(2 * (last - first + 1), _CLOSEST * lengths) * spacing
    sizes = np.minimum(np.ceil(np.delete(wanted, across).max() / spacing), lengths).astype(int)
    starts = ((first + last + 1 - sizes) // 2).clip(0, lengths - sizes)
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(14)


def _write(picture: Image.Image, place: tuple[int, int], text: str, anchor: str) -> None:
    ImageDraw.Draw(picture).text(
        place, text, "white", _font(), anchor, stroke_width=1, stroke_fill="black"
    )
