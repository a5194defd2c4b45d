"""Which axial slices of a scan a backbone is shown, and the way back from its tokens to voxels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from medpriv.features.backbone import SIZE
from medpriv.volumes.preparing import BACKGROUND

_TISSUE = BACKGROUND + 1
_LEAST_TISSUE = 0.005  # Of a slice. With less it is air.
_MOST_MARGIN, _USUAL_SIDE_MM = 1.5, 240  # A wider field of view than both is cropped.
_SMOOTHING_MM = 4.0


@dataclass(frozen=True)
class Frame:
    """A square, in millimetres, around the head on evenly spaced slices. It may pass the edges."""

    shape: tuple[int, ...]
    #: The voxels to add before and after the y and x axes, as ``pad`` takes them. Negatives crop.
    margins: tuple[int, ...]
    slices: list[int]
    slice_gap_mm: float

    @classmethod
    def of(cls, image: torch.Tensor, spacing: tuple[float, ...], slice_mm: float) -> Self:
        tissue = image.numpy().max(0) > _TISSUE
        step = max(1, min(round(slice_mm / spacing[2]), tissue.shape[2]))
        spaced = range(step // 2, tissue.shape[2], step)
        shares = np.array([np.count_nonzero(plane) for plane in tissue.T])
        kept = [at for at, z in enumerate(spaced) if shares[z] >= _LEAST_TISSUE * shares.max()]
        spans = [np.flatnonzero(tissue.any((1 - axis, 2))) for axis in (0, 1)]
        spans = [span if len(span) else np.zeros(1, int) for span in spans]
        head = max((np.ptp(span) + 1) * mm for span, mm in zip(spans, spacing, strict=False))
        whole = max(length * mm for length, mm in zip(tissue.shape[:2], spacing, strict=False))
        margins: list[int] = []
        for length, span, mm in zip(tissue.shape, spans, spacing, strict=False):
            side = max(1, round(min(whole, max(_USUAL_SIDE_MM, _MOST_MARGIN * head)) / mm))
            start = (length - side) // 2
            if side < length:
                start = int(np.clip((span[0] + span[-1] + 1 - side) // 2, 0, length - side))
            margins = [-start, start + side - length, *margins]
        slices = list(spaced[min(kept, default=0) : max(kept, default=0) + 1])
        return cls(tissue.shape, tuple(margins), slices, step * spacing[2])

    def cut(self, volume: torch.Tensor, outside: float = 0.0) -> torch.Tensor:
        """Return the frame's (channels, slices, x, y) part of a (channels, x, y, z) volume."""
        planes = volume.transpose(1, 3)[:, self.slices].mT  # Scans lie in memory with x last.
        return functional.pad(planes, self.margins, value=outside).contiguous()

    def tissue(self, image: torch.Tensor, cells: int) -> torch.Tensor:
        """Return which (slices, x, y) tokens are mostly tissue."""
        tissue = self.cut(image, BACKGROUND).amax(0) > _TISSUE
        return functional.adaptive_avg_pool2d(tissue.float(), cells) > 0.5

    def spread(self, scores: torch.Tensor) -> torch.Tensor:
        """Turn the tokens' (classes, slices, x, y) scores into the voxels' (classes, x, y, z)."""
        width = _SMOOTHING_MM / self.slice_gap_mm
        smooth = torch.from_numpy(
            ndimage.gaussian_filter1d(scores.numpy(), width, 1, mode="nearest")
        )
        above, below, left, right = self.margins
        side = self.shape[0] + left + right, self.shape[1] + above + below
        planes = functional.interpolate(smooth, side, mode="bicubic")
        planes = functional.pad(planes, [-margin for margin in self.margins])
        depths = np.arange(self.shape[2])
        places = torch.from_numpy(np.interp(depths, self.slices, np.arange(len(self.slices))))
        lower, upper = planes[:, places.floor().long()], planes[:, places.ceil().long()]
        return lower.lerp_(upper, places.frac().float()[:, None, None]).movedim(1, 3)


def pictures(slices: torch.Tensor, side: int = SIZE) -> torch.Tensor:
    """Turn (n, x, y) slices into upright greys: air is black, and typical tissue is mid-grey."""
    greys = ((slices - BACKGROUND) / (-2 * BACKGROUND)).clamp(0, 1).transpose(1, 2).flip(1)
    return functional.interpolate(greys[:, None], side, mode="bilinear", antialias=True)[:, 0]


def as_in_scan(tokens: torch.Tensor) -> torch.Tensor:
    """Undo the turn that ``pictures`` made, on (n, rows, columns, width) tokens."""
    return tokens.flip(1).transpose(1, 2)
