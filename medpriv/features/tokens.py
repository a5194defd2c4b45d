"""A scan as whitened backbone tokens, and the direction among them in which a lesion lies.

Whitening is fitted on public scans. After it, ordinary tissue has mean 0 and standard deviation 1
in every direction, so a token's score along a unit direction says how unusual it is.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import save
from torch.nn import functional

from medpriv.features.backbone import SIZE, Backbone
from medpriv.features.frames import Frame, as_in_scan, pictures
from medpriv.features.settings import FeatureSpec
from medpriv.support.errors import MedprivError
from medpriv.support.progress import Progress
from medpriv.volumes.preparing import BACKGROUND, nearest_labels, one_hot
from medpriv.volumes.scans import IGNORED, Task
from medpriv.volumes.store import PreparedScan, StoredScan

_LEAST_VARIANCE = 1e-4  # Of the largest. A flatter direction would magnify round-off.
TOO_LITTLE_TISSUE = "The public scans hold too little tissue. Add more of them."
_RING_WEIGHT = 0.3
_TELLING = 16  # No token of a square that was shown begins with this many zeros.
_LESION_SHARE = 0.4  # A token with more of a lesion than this is labelled as one.


@dataclass(frozen=True)
class Reader:
    """Shows some of a scan's channels to a backbone, and joins their tokens."""

    backbone: Backbone
    channels: Sequence[int]
    slice_mm: float
    #: Of the pictures, in pixels.
    side: int = SIZE
    skips_air: bool = False

    @property
    def width(self) -> int:
        return self.backbone.width * len(self.channels)

    def frame(self, image: torch.Tensor, spacing: tuple[float, ...]) -> Frame:
        return Frame.of(image, spacing, self.slice_mm)

    def tokens(self, slices: torch.Tensor) -> torch.Tensor:
        """Map (channels, n, x, y) slices to (n, x, y, width) tokens."""
        each = [
            self.backbone.tokens(pictures(slices[channel], self.side), self.skips_air)
            for channel in self.channels
        ]
        return torch.cat([as_in_scan(own) for own in each], -1).contiguous()

    def whitening(
        self, scans: Sequence[StoredScan], components: int, progress: Progress
    ) -> dict[str, torch.Tensor]:
        """Return the mean of these scans' tissue tokens, and their main directions, scaled."""

        def tissue() -> Iterator[torch.Tensor]:
            for done, scan in enumerate(scans, 1):
                frame = self.frame(image := scan.image(), scan.spacing)
                tokens = self.tokens(frame.cut(image, BACKGROUND))
                yield tokens[frame.tissue(image, self.backbone.cells)]
                progress("Public scans through the backbone", done, len(scans))

        return self.whitening_of(tissue(), components)

    def whitening_of(
        self, tokens: Iterable[torch.Tensor], components: int
    ) -> dict[str, torch.Tensor]:
        count, total = 0, torch.zeros(self.width, dtype=torch.float64)
        products = torch.zeros(self.width, self.width, dtype=torch.float64)
        for each in tokens:
            rows = each.flatten(0, -2).float()
            count, total = count + len(rows), total + rows.sum(0)
            products += rows.T @ rows
        if count <= components:
            raise MedprivError(TOO_LITTLE_TISSUE)
        mean = total / count
        variances, axes = torch.linalg.eigh(products / count - mean.outer(mean))
        deviations = variances.clamp(min=_LEAST_VARIANCE * variances[-1]).sqrt()
        matrix = (axes / deviations).flip(1)[:, :components]
        return {"whitening.mean": mean.float(), "whitening.matrix": matrix.float().contiguous()}


@dataclass(frozen=True)
class Features:
    """Turns slices into whitened tokens. All that it is made of is public."""

    reader: Reader
    whitening: dict[str, torch.Tensor]
    #: The hash under which a stored model, request or run knows the backbone.
    backbone_sha256: str | None = None

    @classmethod
    def checked(
        cls, spec: FeatureSpec, backbone: Backbone, tensors: Mapping[str, torch.Tensor]
    ) -> Self:
        """Rebuild what ``spec`` describes from a message or a model folder."""
        reader = Reader(backbone, spec.channels, spec.slice_mm, skips_air=spec.skips_air)
        shapes = {"mean": (reader.width,), "matrix": (reader.width, spec.components)}
        whitening = {name: tensors[name] for name in tensors if name.startswith("whitening.")}
        found = {name: (*values.shape, values.dtype) for name, values in whitening.items()}
        wanted = {f"whitening.{name}": (*shape, torch.float32) for name, shape in shapes.items()}
        features = cls(reader, whitening, spec.backbone_sha256)
        if (
            found != wanted
            or (spec.skips_air and not backbone.can_skip_air)
            or not backbone.is_known_as(spec.backbone_sha256)
            or features.spec != spec
        ):
            raise MedprivError("its backbone or whitening is not the one that it names")
        return features

    @cached_property
    def spec(self) -> FeatureSpec:
        return FeatureSpec(
            backbone_sha256=self.backbone_sha256 or self.reader.backbone.sha256,
            whitening_sha256=hashlib.sha256(save(self.whitening)).hexdigest(),
            channels=self.reader.channels,
            slice_mm=self.reader.slice_mm,
            components=self.whitening["whitening.matrix"].shape[1],
            skips_air=self.reader.skips_air,
        )

    def tokens(self, slices: torch.Tensor) -> torch.Tensor:
        """Map (channels, n, x, y) slices to (n, x, y, components) tokens."""
        return self.whitened(self.reader.tokens(slices))

    def whitened(self, tokens: torch.Tensor) -> torch.Tensor:
        centred = tokens - self.whitening["whitening.mean"]
        if self.reader.skips_air:  # What was not shown counts as ordinary.
            each = centred.unflatten(-1, (-1, self.reader.backbone.width))
            is_shown = tokens.unflatten(-1, each.shape[-2:])[..., :_TELLING].ne(0).any(-1, True)
            centred = each.mul_(is_shown).flatten(-2)
        return centred @ self.whitening["whitening.matrix"]

    def vote(self, scans: Iterable[PreparedScan], task: Task) -> torch.Tensor:
        """Return a (classes, components) direction of length 1 for each class in these scans."""
        total = torch.zeros(len(task.classes), self.spec.components)
        for scan in scans:
            total += self.contrast(*self._framed(scan, task))
        return functional.normalize(total, dim=1)

    def contrast(
        self, slices: torch.Tensor, masks: torch.Tensor, ignored: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Sum each class's tokens, less some of those just around it, which sharpens its edge."""
        if not (shown := masks.amax((0, 2, 3)) > 0).any():  # Only these need the backbone.
            return torch.zeros(len(masks), self.spec.components)
        shares = functional.adaptive_avg_pool2d(masks[:, shown], self.reader.backbone.cells)
        if ignored is not None:
            ignored = functional.adaptive_avg_pool2d(ignored[:, shown], shares.shape[2])
        weights = contrast_weights(shares, ignored)
        return torch.einsum("cnxy,nxyk->ck", weights, self.tokens(slices[:, shown]))

    def stored(self, scan: PreparedScan, task: Task, folder: Path) -> StoredScan:
        """Return the scan as a small one with a channel for each component, to train a head on."""
        slices, masks, ignored = self._framed(scan, task)
        tokens, cells = self.tokens(slices), self.reader.backbone.cells
        shares = functional.adaptive_avg_pool2d(masks, cells)
        if task.regions:
            labels = nearest_labels((shares > _LESION_SHARE).float(), task)
        else:
            labels = (shares.argmax(0) + 1) * (shares.sum(0) > _LESION_SHARE)
        if ignored is not None:
            labels[functional.adaptive_avg_pool2d(ignored, cells)[0] > 0.5] = IGNORED
        return StoredScan.create(folder, tokens.permute(3, 1, 2, 0), labels.movedim(0, 2).byte())

    def _framed(
        self, scan: PreparedScan, task: Task
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Return the slices, each class's mask on them, and what was not annotated."""
        assert scan.mask is not None
        frame = self.reader.frame(scan.image, scan.spacing)
        labels = frame.cut(scan.mask[None])[0]
        ignored = None if task.ignore is None else (labels == IGNORED)[None].float()
        return frame.cut(scan.image, BACKGROUND), one_hot(labels, task), ignored


def contrast_weights(shares: torch.Tensor, ignored: torch.Tensor | None) -> torch.Tensor:
    """Weigh tokens for a vote, given each class's (classes, n, x, y) shares of them."""
    inside = shares**2  # A token that is only partly lesion says little about one.
    near = functional.max_pool2d((shares > 0.1).float(), 3, 1, 1)
    around = near * (shares < 0.5) * (1 - shares) ** 2 * (1 if ignored is None else 1 - ignored)
    sizes, ring = (weights.sum((1, 2, 3), keepdim=True) for weights in (inside, around))
    return inside - _RING_WEIGHT * around * sizes / ring.clamp(min=1)
