"""The boxes of a scan in which an outline is redrawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from medpriv.models.cascade.separable import resampled
from medpriv.models.inference import tissue_box
from medpriv.models.settings import WindowSpec
from medpriv.volumes.geometry import Array
from medpriv.volumes.preparing import nearest_labels, one_hot
from medpriv.volumes.scans import IGNORED, Task

MOST_WINDOWS = 4
_LEAST_MARGIN = 1.3  # A window grows to this many times a finding that is larger than usual.


@dataclass(frozen=True)
class Finding:
    """One piece of the finder's outline, in voxels."""

    centre: Array
    extent: Array


def findings(maps: torch.Tensor, scores: torch.Tensor) -> list[Finding]:
    """Return the pieces of the finder's (classes, x, y, z) maps, the highest scoring first."""
    pieces, _ = ndimage.label(maps.amax(0).numpy() > 0.5)
    heat, found = scores.amax(0).clamp(min=1e-3).square().numpy(), []
    for number, box in enumerate(ndimage.find_objects(pieces), 1):
        inside = pieces[box] == number
        points, weights = np.argwhere(inside) + [part.start for part in box], heat[box][inside]
        first, last = np.quantile(points, [0.01, 0.99], axis=0)
        found.append((-weights.max(), Finding(np.average(points, 0, weights), last - first + 1)))
    return [finding for _, finding in sorted(found, key=lambda pair: pair[0])]


@dataclass(frozen=True)
class Window:
    """A box of a prepared scan, and the shape in which it is seen."""

    box: tuple[slice, ...]
    shape: tuple[int, ...]

    @classmethod
    def around(
        cls, finding: Finding, tissue: Sequence[slice], spacing: Sequence[float], spec: WindowSpec
    ) -> Self:
        """The box stays within the tissue."""
        box = list(tissue)
        for axis, (whole, size_mm) in enumerate(zip(tissue, spec.size_mm, strict=True)):
            if size_mm:
                wanted = max(size_mm / spacing[axis], _LEAST_MARGIN * finding.extent[axis])
                side = min(round(wanted), whole.stop - whole.start)
                start = round(finding.centre[axis] + 0.5 - side / 2)
                start = min(max(start, whole.start), whole.stop - side)
                box[axis] = slice(start, start + side)
        # Thick slices are never interpolated.
        depth = min(box[2].stop - box[2].start, spec.shape[2]) if spec.is_flat else spec.shape[2]
        return cls(tuple(box), (*spec.shape[:2], depth))

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.box)

    def holds(self, point: Array) -> bool:
        return all(part.start <= at < part.stop for part, at in zip(self.box, point, strict=True))

    def cut(self, volume: torch.Tensor) -> torch.Tensor:
        return resampled(volume[:, *self.box].float(), self.shape)

    def labels(self, mask: torch.Tensor, task: Task) -> torch.Tensor:
        inside = mask[self.box]
        labels = nearest_labels(resampled(one_hot(inside, task), self.shape), task)
        if task.ignore is not None:
            labels[resampled((inside == IGNORED)[None].float(), self.shape)[0] > 0.5] = IGNORED
        return labels


def windows_of(
    found: Sequence[Finding], image: torch.Tensor, spacing: Sequence[float], spec: WindowSpec
) -> list[Window]:
    """Return a window for the strongest finding, and for each next one that lies in none."""
    tissue, windows = tuple(tissue_box(image, (1, 1, 1))), list[Window]()
    for finding in found:
        is_new = not any(own.holds(finding.centre) for own in windows)
        if is_new and len(windows) < MOST_WINDOWS:
            windows.append(Window.around(finding, tissue, spacing, spec))
    return windows
