"""What a model knows of ordinary scans. All of it comes from public scans."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from scipy.optimize import linear_sum_assignment
from torch.nn import functional

from medpriv.features.tokens import Reader
from medpriv.models.appearance import CONTRASTS, LAYOUT, Appearance
from medpriv.models.drawing import Drawing, evenly
from medpriv.support.errors import MedprivError
from medpriv.volumes.geometry import Array

KNOWN_FILE, FORMAT = "known.safetensors", 1
#: Fewer public scans do not show how much ordinary scans differ.
FEWEST_SCANS = 5
_SCANS, _SLICES = 16, 128
_MOST_TOKENS, _FOLDS = 2048, 5
_BEST_MATCHED = 0.3  # Of a scan's tokens. The others may be a lesion, or a missing skull's edge.
_SIMILAR = 0.2  # The public scans nearer than this share may be odd ones themselves.
_SHRINKAGE = 0.3
Drawn = tuple[torch.Tensor, tuple[float, ...], Drawing]


@dataclass(frozen=True, eq=False)
class Known:
    """How the public scans look, and how the model draws on them. Arrays have a row a scan."""

    #: As in ``Appearance``.
    layouts: Array
    hazes: Array
    contrasts: Array
    lengths: Array
    #: As in ``Drawing``.
    doubts: Array
    contacts: Array
    #: A sample of (channels, n, width) tokens, which is empty without a backbone.
    tokens: Array
    #: For each channel, how far a public scan's tokens usually are from the other scans'.
    usual_distances: Array

    @classmethod
    def of(cls, scans: Iterable[Drawn]) -> Self:
        """Learn from prepared public scans, each with its spacing and the model's drawing."""
        rows, samples = [], []
        for image, spacing, drawing in scans:
            own = Appearance.of(image, spacing)
            rows.append(
                (own.layout, own.haze, own.contrasts, own.lengths, drawing.doubt, drawing.contacts)
            )
            samples += [] if drawing.tokens is None else [drawing.tokens]
        columns: list[Array] = [np.array(column, np.float32) for column in zip(*rows, strict=True)]
        if samples:
            columns += [_pooled(samples).numpy(), _usual_distances(samples)]
        else:
            columns += [np.zeros((0, 0, 0), np.float16), np.zeros(0, np.float32)]
        return cls(*columns)

    def to_bytes(self) -> bytes:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {name: torch.tensor(own).contiguous() for name, own in arrays.items()}
        return save(tensors | {"format": torch.tensor(FORMAT)})

    @classmethod
    def from_bytes(cls, content: bytes, channels: int) -> Self:
        damaged = MedprivError(f"its {KNOWN_FILE} is damaged, or from a later medpriv")
        try:
            arrays = {name: values.numpy() for name, values in load(content).items()}
            version, known = arrays.pop("format").tolist(), cls(**arrays)
            scans, (read, _, _) = len(known.hazes), known.tokens.shape
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise damaged from error
        each = [(len(LAYOUT),), (), (channels, CONTRASTS), (3,), (), (3, 2)]
        shapes = [*((scans, *shape) for shape in each), known.tokens.shape, (read,)]
        found = [getattr(known, field.name).shape for field in fields(cls)]
        is_finite = all(np.isfinite(values).all() for values in arrays.values())
        if version != FORMAT or found != shapes or not (scans and is_finite):
            raise damaged
        return known

    def fits(self, reader: Reader | None) -> bool:
        channels, _, width = self.tokens.shape
        wanted = (len(reader.channels), reader.backbone.width // 2) if reader else (0, 0)
        return (channels, width) == wanted

    def layout_gaps(self, scan: Appearance) -> Array:
        """Return how far each part of a layout is from that of a similar public scan."""
        gaps = np.abs(self.layouts - scan.layout)
        return np.asarray(gaps[np.linalg.norm(gaps, axis=1).argsort()[int(_SIMILAR * len(gaps))]])

    def strangeness(self, tokens: torch.Tensor | None) -> Array:
        """For each channel, 0 if its tokens match as a public scan's do, and 1 if not at all."""
        if tokens is None or not self.tokens.size:
            return np.zeros(1)
        usual = self.usual_distances
        return np.asarray((self._bank.distances(tokens) - usual) / np.maximum(1 - usual, 0.1))

    def likeliest_order(self, scan: Appearance) -> tuple[list[int], float]:
        """Return which channel each one resembles, and how much better that fits than their order.

        The fit is a squared Mahalanobis distance.
        """
        means = self.contrasts.mean(0)
        spread = np.cov((self.contrasts - means).reshape(-1, CONTRASTS).T)
        spread += _SHRINKAGE * (np.diag(spread.diagonal()) - spread) + 1e-4 * np.eye(CONTRASTS)
        gaps = scan.contrasts[:, None] - means
        costs = np.einsum("ijf,fg,ijg->ij", gaps, np.linalg.inv(spread), gaps)
        given, resembled = linear_sum_assignment(costs)
        return resembled.tolist(), float(costs.trace() - costs[given, resembled].sum())

    @cached_property
    def _bank(self) -> "_Bank":
        return _Bank(torch.tensor(self.tokens))


def worth_knowing(scans: int, depth: int) -> list[int]:
    """Choose evenly among the public scans, and more of them if they have few slices."""
    count = min(scans, max(_SCANS, _SLICES // depth))
    return [round(at) for at in np.linspace(0, scans - 1, count)]


class _Bank:
    """Finds each token's nearest neighbour, by its angle about the mean."""

    def __init__(self, tokens: torch.Tensor) -> None:
        self.mean = tokens.float().mean(1, keepdim=True)
        self.directions = functional.normalize(tokens - self.mean, dim=2)

    def distances(self, tokens: torch.Tensor) -> Array:
        cosines = functional.normalize(tokens - self.mean, dim=2) @ self.directions.mT
        return (1 - cosines.amax(2)).quantile(_BEST_MATCHED, dim=1).numpy()


def _pooled(samples: Sequence[torch.Tensor]) -> torch.Tensor:
    return evenly(torch.cat([*samples], 1), _MOST_TOKENS)


def _usual_distances(samples: list[torch.Tensor]) -> Array:
    """Neighbours in a manifest are often one patient's, so they are left out together."""
    distances = []
    for fold in np.array_split(np.arange(len(samples)), min(_FOLDS, len(samples))):
        others = _Bank(_pooled(samples[: fold[0]] + samples[fold[-1] + 1 :]))
        distances += [others.distances(samples[at]) for at in fold]
    return np.asarray(np.median(distances, 0))
