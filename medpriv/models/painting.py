"""Painting artificial lesions into public scans, which gives labelled data at no privacy cost."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from medpriv.models.inference import channels_last
from medpriv.models.patches import Batch
from medpriv.volumes.geometry import Array
from medpriv.volumes.preparing import BACKGROUND
from medpriv.volumes.scans import Task
from medpriv.volumes.store import StoredScan

_ANY_CONTRAST = (-2.0, 2.5)
_PAINTED_SHARE = 0.6
_COPIED_CHANNEL_SHARE = 0.15  # Cohorts often fill in a missing sequence with another.
_SKULL_MM = 13


@dataclass(frozen=True)
class Painter:
    """Paints lesions of random shape and brightness into training patches."""

    #: The lowest and highest brightness, by label and channel. Typical tissue is 0.
    contrast: Array
    radius_mm: tuple[float, float]
    #: The voxel size in mm along each axis of a patch.
    spacing: tuple[float, ...]
    #: The labels to paint. Left empty, all are painted.
    labels: tuple[int, ...] = ()

    @classmethod
    def for_task(
        cls,
        task: Task,
        hints: Mapping[str, tuple[float, float]],
        radius_mm: tuple[float, float],
        spacing: tuple[float, ...],
    ) -> Self:
        ranges = [sorted(hints.get(channel, _ANY_CONTRAST)) for channel in task.channels]
        return cls(np.array([ranges] * (len(task.label_map) - 1)), radius_mm, spacing)

    def taught_by(self, labelled: Iterable[StoredScan]) -> Self:
        """Paint lesions as bright as the labelled ones. Medians resist a few wrong labels."""
        seen: list[list[Array]] = [[] for _ in self.contrast]
        for scan in labelled:
            image, mask = scan.image().numpy(), scan.mask().numpy()
            for label in np.unique(mask[mask > 0]):
                seen[label - 1].append(np.median(image[:, mask == label], axis=1))
        contrast = self.contrast.copy()
        for index, medians in enumerate(seen):
            if medians:
                typical = np.median(medians, axis=0)
                spread = np.maximum(0.6, 0.5 * np.abs(typical))
                # Labels include some healthy tissue, so lesions stand out more than measured.
                contrast[index] = np.stack([1.2 * typical - spread, 1.2 * typical + spread], -1)
        # A label that none of them has would otherwise be learned from the paint alone.
        labels = tuple(label for label, medians in enumerate(seen, 1) if medians)
        return replace(self, contrast=contrast, labels=labels)

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Add a lesion to most patches. Later labels are painted as cores inside the first."""
        image, label = batch["image"].clone(), batch["label"]
        inside = self._inside_head(image)
        depth = self._lesion_depth(inside, rng)
        painted = self.labels or range(1, len(self.contrast) + 1)
        contrast = self.contrast[[own - 1 for own in painted]]
        low, high = (bound[:, None] for bound in np.moveaxis(contrast, -1, 0))
        brightness = low + (high - low) * rng.random((len(low), *image.shape[:2]))
        clearest = int(np.abs(contrast[0].mean(1)).argmax())
        for patch, channel in np.argwhere(rng.random(image.shape[:2]) < _COPIED_CHANNEL_SHARE):
            image[patch, channel] = image[patch, clearest]
            brightness[:, patch, channel] = brightness[:, patch, clearest]
        texture = 1 + 0.35 * self._noise(len(image), image.shape[2:], 12, rng)
        layers = (depth * (len(brightness) + 0.5)).floor().clamp(max=len(brightness) - 1)
        for index, levels in enumerate(brightness):
            region = (layers == index) & (inside > _SKULL_MM)
            soft = (region + self._smooth(region.float(), 2.5)) / 2
            opacity = self._per_patch(rng.uniform(0, 0.8, (len(image), 1)))
            image = image * (1 - opacity * soft) + soft * texture * self._per_patch(levels)
            label = torch.where(region, painted[index], label)
        return {"image": channels_last(image), "label": label}

    def _inside_head(self, image: torch.Tensor) -> torch.Tensor:
        """Return each voxel's distance in mm from the air around the head."""
        solid = self._smooth((image.amax(1, keepdim=True) > BACKGROUND + 1).float(), 5) > 0.5
        depths = []
        for head in solid[:, 0].numpy():
            pieces, _ = ndimage.label(np.pad(~head, 1, constant_values=True))
            depth = ndimage.distance_transform_edt(pieces != pieces.flat[0], self.spacing)
            depths.append(depth[(slice(1, -1),) * head.ndim])
        return torch.from_numpy(np.stack(depths))[:, None].float()

    def _lesion_depth(self, inside: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        """Return a field that is 1 at a lesion's centre, and negative outside it."""
        count, shape = len(inside), inside.shape[2:]
        # Thin slabs and small patches have no deep voxels, so their deepest will do.
        deep = (inside.flatten(1) > min(2 * _SKULL_MM, 0.9 * float(inside.max()))).numpy()
        spots = (deep * rng.random(deep.shape, dtype=np.float32)).argmax(1)
        smallest, largest = sorted(self.radius_mm)
        radii = smallest * (largest / smallest) ** rng.random(count)
        squares = torch.zeros_like(inside)
        for axis, centres in enumerate(np.unravel_index(spots, shape)):
            lengths = radii * rng.lognormal(0, 0.2, count) / self.spacing[axis]
            offsets = (np.arange(shape[axis]) - centres[:, None]) / lengths[:, None]
            along = [count, 1, *(-1 if other == axis else 1 for other in range(len(shape)))]
            squares += torch.from_numpy(offsets**2).float().view(along)
        coarse, fine = (self._noise(count, shape, grain, rng) for grain in (20, 8))
        ragged = 0.25 * coarse + 0.12 * fine
        painted = self._per_patch((deep.any(1) & (rng.random(count) < _PAINTED_SHARE))[:, None])
        return (1 - squares.sqrt() + ragged).where(painted > 0, -1)

    def _noise(
        self, count: int, shape: tuple[int, ...], grain_mm: float, rng: np.random.Generator
    ) -> torch.Tensor:
        cells = [round(n * mm / grain_mm) + 1 for n, mm in zip(shape, self.spacing, strict=True)]
        coarse = torch.from_numpy(rng.standard_normal((count, 1, *cells), dtype=np.float32))
        mode = "bilinear" if len(shape) == 2 else "trilinear"
        return functional.interpolate(coarse, shape, mode=mode)

    def _smooth(self, field: torch.Tensor, reach_mm: float) -> torch.Tensor:
        widths = [1, 1, *(2 * round(reach_mm / mm) + 1 for mm in self.spacing)]
        return torch.from_numpy(ndimage.uniform_filter(field.numpy(), widths, mode="nearest"))

    def _per_patch(self, values: Array) -> torch.Tensor:
        """Make (patches, channels) values broadcast over voxels."""
        return torch.from_numpy(values).float().view(*values.shape, *[1] * len(self.spacing))
