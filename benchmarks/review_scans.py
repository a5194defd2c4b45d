"""Scans that were spoilt, or that another hospital might have made, for review.py."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from medpriv.volumes.formats import read_volume
from medpriv.volumes.geometry import Array
from medpriv.volumes.manifest import Case
from medpriv.volumes.preparing import normalise
from medpriv.volumes.scans import read_image


@dataclass(frozen=True)
class Scan:
    """Raw (x, y, z, channels) values with their true mask."""

    values: Array
    mask: Array
    spacing: tuple[float, ...]

    @classmethod
    def read(cls, case: Case) -> Self:
        values, grid = read_image(case.images)
        mask = grid.to_ras(read_volume(case.mask)[0][..., 0])
        return cls(np.float32(grid.to_ras(values)), mask, grid.spacing_at(mask.shape))

    def image(self, channels: int | None = None) -> torch.Tensor:
        """Prepare it. A model with other channels gets the middle one for each."""
        own = [normalise(channel) for channel in np.moveaxis(self.values, 3, 0)]
        own = own if channels in (None, len(own)) else [own[len(own) // 2]] * channels
        return torch.from_numpy(np.float32(own))

    def part(self, axis: int, start: int, stop: int | None) -> Self:
        box = (slice(None),) * axis + (slice(max(start, 0), stop),)
        return replace(self, values=self.values[box], mask=self.mask[box])

    @property
    def centre(self) -> list[int]:
        return [round(at) for at in ndimage.center_of_mass(self.mask > 0)]


def noise(scan: Scan, rng: np.random.Generator) -> Scan:
    return replace(scan, values=rng.rayleigh(size=scan.values.shape))


def swapped(scan: Scan, rng: np.random.Generator) -> Scan:
    order = [(1, 0, 2), (0, 2, 1), (1, 2, 0), (2, 0, 1)][rng.integers(4)]
    return replace(scan, values=scan.values[..., order])


def motion(scan: Scan, rng: np.random.Generator) -> Scan:
    """For a third of the lines of k-space, the patient lies some 6 mm away."""
    axis = int(rng.integers(2))
    lines = np.fft.fft2(scan.values, axes=(0, 1))
    along = np.meshgrid(*map(np.fft.fftfreq, lines.shape[:2], scan.spacing), indexing="ij")
    shape = [1, 1]
    shape[axis] = lines.shape[axis]
    moved = (rng.random(shape) < 1 / 3) & (np.abs(along[axis]) > 0)
    phase = moved * sum(own * rng.normal(0, 6, shape) for own in along)
    lines *= np.exp(2j * np.pi * phase)[..., None, None]
    return replace(scan, values=np.abs(np.fft.ifft2(lines, axes=(0, 1))))


def cut_off(scan: Scan, rng: np.random.Generator) -> Scan:
    """End the scan in the middle of the structure, and keep its larger part."""
    axis = int(rng.integers(2 + (scan.mask.shape[2] > 1)))
    at = scan.centre[axis]
    return scan.part(axis, *((0, at + 1) if 2 * at > scan.mask.shape[axis] else (at, None)))


def other_scanner(scan: Scan, rng: np.random.Generator) -> Scan:
    """Another contrast, a smooth shading of 30% and more noise."""
    values = (scan.values - scan.values.min()) / np.ptp(scan.values)
    values = values ** rng.choice([0.75, 1.3])
    values *= np.linspace(0.85, 1.15, len(values))[:, None, None, None]
    real, imaginary = rng.normal(
        0, 0.03 * values[values > values.mean()].mean(), (2, *values.shape)
    )
    return replace(scan, values=np.hypot(values + real, imaginary))


def other_resolution(scan: Scan, rng: np.random.Generator) -> Scan:
    zoom = np.array([*[rng.choice([0.6, 1.5])] * 2, 1])
    values = ndimage.zoom(scan.values, [*zoom, 1], order=1)
    return Scan(values, ndimage.zoom(scan.mask, zoom, order=0), tuple(scan.spacing / zoom))


def stripped(scan: Scan, rng: np.random.Generator) -> Scan:
    """Take the outer 14 mm off the head in each slice."""
    brightest = scan.values.max(3)
    brain = np.zeros(brightest.shape, bool)
    for z in range(brain.shape[2]):
        head = ndimage.binary_closing(brightest[..., z] > brightest.mean() / 2, iterations=3)
        depths = ndimage.distance_transform_edt(ndimage.binary_fill_holes(head), scan.spacing[:2])
        brain[..., z] = depths > 14
    return replace(scan, values=scan.values * (brain | (scan.mask > 0))[..., None])


def slab(scan: Scan, rng: np.random.Generator) -> Scan:
    return scan.part(2, scan.centre[2] - 1, scan.centre[2] + 2)
