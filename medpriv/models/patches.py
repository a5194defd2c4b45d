"""Drawing training slices or patches from stored scans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from medpriv.models.augmentation import augment
from medpriv.models.inference import channels_last
from medpriv.models.settings import AugmentSpec, TrainingSpec
from medpriv.volumes.preparing import BACKGROUND
from medpriv.volumes.store import StoredScan

Batch = dict[str, torch.Tensor]
Augment = Callable[[Batch, np.random.Generator], Batch]
_NO_AUGMENTATION = AugmentSpec()


@dataclass(frozen=True)
class PatchSampler:
    """Cuts random patches from scans, and varies them."""

    patch: tuple[int, ...]
    spec: TrainingSpec

    def batch(self, scans: Sequence[StoredScan], count: int, rng: np.random.Generator) -> Batch:
        """Draw ``count`` patches. Half of them are placed on a labelled voxel."""
        first = rng.integers(2)
        drawn = [
            self._draw(scans[int(rng.integers(len(scans)))], (first + index) % 2 == 0, rng)
            for index in range(count)
        ]
        images, masks = (torch.stack(part) for part in zip(*drawn, strict=True))
        return {"image": channels_last(images), "label": masks.float()}

    def _draw(
        self, scan: StoredScan, on_label: bool, rng: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        size = np.array((*self.patch, 1)[:3])
        room = np.maximum(np.array(scan.shape) - size, 0)
        corner = rng.integers(room + 1)
        if on_label and len(points := scan.foreground_points()):
            corner = (rng.choice(points) - rng.integers(size // 4, size - size // 4)).clip(0, room)
        box = tuple(slice(start, start + n) for start, n in zip(corner, size, strict=True))
        image, mask = scan.image(box), scan.mask(box)[None]
        if (missing := size - image.shape[1:]).any():
            # Centred, as sliding-window inference pads.
            margins = [int(m) for n in missing[::-1] for m in (n // 2, n - n // 2)]
            image = functional.pad(image, margins, value=BACKGROUND)
            mask = functional.pad(mask, margins)
        if self.spec.mirror and rng.random() < 0.5:
            image, mask = image.flip(1), mask.flip(1)
        if jitter := self.spec.jitter:
            gains = torch.from_numpy(rng.lognormal(0, jitter, (len(image), 1, 1, 1))).float()
            image = (image - BACKGROUND) * gains + BACKGROUND
        if len(self.patch) == 2:
            image, mask = image[..., 0], mask[..., 0]
        if self.spec.augment != _NO_AUGMENTATION:
            return augment(image, mask, self.spec.augment, rng)
        return image, mask
