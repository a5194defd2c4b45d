"""Small pictures of a slice with outlines."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from medpriv.volumes.geometry import Array, Grid

#: Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#CC79A7", "#F0E442", "#D55E00", "#0072B2")
_SIDE = 320


def axial_slice(volume: Array, grid: Grid, index: int) -> Array:
    """Return a slice as radiologists view it: anterior at the top, right on the left."""
    return grid.to_ras(volume)[::-1, ::-1, index].swapaxes(0, 1)


def fullest_slice(labels: Array, grid: Grid) -> int:
    areas = np.count_nonzero(grid.to_ras(labels), axis=(0, 1))
    return int(areas.argmax()) if areas.any() else len(areas) // 2


def outline(background: Array, regions: Sequence[Array], grid: Grid) -> Image.Image:
    """Draw each region's edge in its own colour, on an axial slice in true proportion."""
    return outlined(greys(background, window(background)), regions, grid.ras_spacing[:2], _SIDE, 3)


def window(values: Array) -> Array:
    return np.asarray(np.percentile(values, (0.5, 99.8)))


def greys(values: Array, limits: Array) -> Array:
    low, high = limits
    return np.asarray((255 * (values - low) / max(high - low, 1e-9)).clip(0, 255), np.uint8)


def outlined(
    grey: Array, regions: Sequence[Array], spacing: Sequence[float], side: int, thickness: int
) -> Image.Image:
    """``spacing`` is a pixel's width and height. The picture's longer side has ``side`` pixels."""
    extent = np.multiply(grey.shape[::-1], spacing)
    width, height = (max(1, round(length)) for length in extent * side / extent.max())
    pixels = np.array(Image.fromarray(grey).resize((width, height)).convert("RGB"))
    for index, region in enumerate(regions):
        if region.any():
            mask = Image.fromarray(region).resize((width, height), Image.Resampling.NEAREST)
            inside = np.array(mask)
            edge = inside & ~ndimage.binary_erosion(inside, iterations=thickness)
            pixels[edge] = ImageColor.getrgb(COLOURS[index % len(COLOURS)])
    return Image.fromarray(pixels)


def clearest_channel(values: Array, labels: Array, channels: Sequence[int]) -> int:
    """Return the one of these channels in which what is labelled is brightest."""
    if len(channels) == 1 or not (marked := labels > 0).any():
        return channels[0]

    def contrast(channel: int) -> float:
        own = values[..., channel]
        return float((own[marked].mean() - own.mean()) / (own.std() + 1e-9))

    return max(channels, key=contrast)


def encoded(picture: Image.Image, kind: str, **options: int) -> bytes:
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def overlay(values: Array, labels: Array, grid: Grid) -> bytes:
    """Return a PNG of the slice with the most labels, in the channel where they show best."""
    index = fullest_slice(labels, grid)
    image, marks = axial_slice(values, grid, index), axial_slice(labels, grid, index)
    channel = clearest_channel(image, marks, range(image.shape[2]))
    regions = [marks == label for label in range(1, int(marks.max()) + 1)]
    return encoded(outline(image[..., channel], regions, grid), "PNG")
