"""The one place that clips, charges and adds noise.

Each contribution is clipped to an L2 ball, and one patient affects one contribution. Emptying a
patient therefore moves the sum by at most the sensitivity, and noise of
``noise_multiplier`` times that is exactly the event written to the ledger.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from safetensors.torch import load, save

from medpriv.privacy.account import Account
from medpriv.privacy.events import AnyEvent, PureEvent
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import LEAST_NOISE, STEPS_IN_RADIUS, Share
from medpriv.privacy.tables import Answer

_SHORTEST_NORMALISED = 1e-6
_BLOCK = 1024
_ADDED_AT_ONCE = 32


@dataclass(frozen=True)
class Bound:
    """How contributions are clipped, and how far one patient can then move their sum."""

    radius: float
    sensitivity: float
    nonnegative: bool = False
    #: Also scale short contributions up, to just under the radius.
    normalise: bool = False


class Weighted(NamedTuple):
    """Contributors who each add one vector to one row. A ``PurePlan`` pays for the weights."""

    vectors: torch.Tensor
    rows: torch.Tensor
    weights: torch.Tensor


def clipped_sum(
    contributions: Iterable[torch.Tensor | Weighted],
    shape: tuple[int, int],
    bound: Bound,
    *,
    weighted: bool = False,
) -> torch.Tensor:
    """Add up batches of shape (contributors, sums, size), clipping each last-axis vector.

    The work stays on the batches' device. The result is in float64 on the CPU, and is not private.
    """
    total, on_device = torch.zeros(shape, dtype=torch.float64), None
    for batch in contributions:
        if isinstance(batch, Weighted) != weighted:
            raise TypeError("only a pure event pays for weights, and it takes nothing else")
        if isinstance(batch, Weighted):
            vectors, scales = _clip(batch.vectors, bound)
            total.index_add_(0, batch.rows, vectors * (scales * batch.weights.double()[:, None]))
        else:
            _require_shape(batch, shape)
            on_device = on_device or _CompensatedSum(shape, batch.device)
            on_device.add(*_clip(batch, bound))
    return on_device.add_to(total) if on_device else total


def noisy_sum(
    contributions: Iterable[torch.Tensor | Weighted],
    *,
    size: int,
    bound: Bound,
    event: AnyEvent,
    account: Account,
    randomness: Randomness,
    remember: bool = False,
    rows: int = 1,
    norm_share: float = 0.0,
    add_other_shards: Callable[[torch.Tensor], None] | None = None,
    share: Share | None = None,
) -> torch.Tensor:
    """Return ``event.count`` noisy sums of length ``size``, once their charge is on disk.

    With ``remember`` the answer is stored with the charge, and a repeat returns it at no cost.

    A pure event has ``rows`` sums instead, and each ``Weighted`` contributor reaches one.

    With ``norm_share`` each row ends with the noisy length of its sum. One patient moves that
    length no further than the sum. The length gets that share of the event's 1/z², where z is the
    noise multiplier, and the sum gets the rest.

    ``add_other_shards`` adds, in place, the ``clipped_sum`` of patients in other processes.

    With ``share`` the sums are masked whole numbers, with only this site's share of the noise.
    ``event`` then describes the noise that the honest sites add together.
    """
    if remember and (stored := account.stored_answer(event.count)) is not None:
        return decode_answer(stored.values)
    pure = isinstance(event, PureEvent)
    shape = (rows if pure else event.count, size)
    deviation = event.noise_multiplier * bound.sensitivity
    if share:
        assert not (pure or norm_share)
        noise = (randomness.normal(shape) * share.deviation(deviation / bound.radius)).round()
        # The lowest bits of a large float are uneven. A little further noise covers them.
        cover = (randomness.normal(shape) * LEAST_NOISE).round().long()
        noisy = share.masked(_sum_in_steps(contributions, shape, bound) + noise.long() + cover)
    else:
        total = clipped_sum(contributions, shape, bound, weighted=pure)
        if add_other_shards:
            add_other_shards(total)
        draw = randomness.radial if pure else randomness.normal
        noisy = draw((shape[0], size + bool(norm_share)))
        noisy[:, :size].mul_(deviation / math.sqrt(1 - norm_share)).add_(total)
        if norm_share:
            noisy[:, size].mul_(deviation / math.sqrt(norm_share)).add_(total.norm(dim=1))
        # The lowest bits of floating-point noise can reveal what it was added to. This drops them.
        noisy = noisy.float()
    answer = Answer("", encode_answer(noisy)) if remember else None
    stored = account.charge(event, secure=randomness.secure, answer=answer)
    return noisy if stored is None else decode_answer(stored.values)


class _CompensatedSum:
    """Kahan's sum: float32 that keeps what rounding drops, since some devices have no float64."""

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self._rounded, self._rest = torch.zeros(2, *shape, dtype=torch.float32, device=device)

    def add(self, vectors: torch.Tensor, scales: torch.Tensor) -> None:
        for count, (vector, scale) in enumerate(zip(vectors, scales, strict=True), 1):
            # Not a matrix product, which TF32 or autocast would round to a few bits.
            self._rest.addcmul_(vector, scale)
            if count % _ADDED_AT_ONCE == 0 or count == len(vectors):
                before, self._rounded = self._rounded, self._rounded + self._rest
                self._rest += before.sub_(self._rounded)

    def add_to(self, total: torch.Tensor) -> torch.Tensor:
        return total.add_(self._rounded.cpu()).add_(self._rest.cpu())


def _sum_in_steps(
    contributions: Iterable[torch.Tensor | Weighted], shape: tuple[int, int], bound: Bound
) -> torch.Tensor:
    """Clip each contribution, and round it toward zero, so that their sum is exact."""
    total = torch.zeros(shape, dtype=torch.int64)
    for batch in contributions:
        assert isinstance(batch, torch.Tensor)
        _require_shape(batch, shape)
        total = total.to(batch.device)
        for vector, scale in zip(*_clip(batch, bound), strict=True):
            total += (vector * scale).div_(bound.radius).mul_(STEPS_IN_RADIUS).long()
    return total.cpu()


def _require_shape(batch: torch.Tensor, shape: tuple[int, int]) -> None:
    if batch.shape[1:] != shape:
        raise ValueError(f"contributions of shape {batch.shape[1:]}, expected {shape}")


def _clip(batch: torch.Tensor, bound: Bound) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the vectors, made finite, and the factor that clips each."""
    vectors = batch.detach().float()
    finite = (norms := _norms(vectors)).isfinite()
    if not (vectors.is_cpu and finite.all()):  # On a GPU, asking costs more than the copy.
        vectors, norms = vectors.where(finite, 0.0), norms.where(finite, 0.0)
    if bound.nonnegative:
        norms = _norms(vectors := vectors.clamp(min=0))
    shortest = _SHORTEST_NORMALISED if bound.normalise else bound.radius
    return vectors, bound.radius / norms.clamp(min=shortest)


def _norms(vectors: torch.Tensor) -> torch.Tensor:
    """Go block by block: over millions of float32 values, one running sum would drift."""
    whole = vectors.shape[-1] // _BLOCK * _BLOCK
    blocks = vectors[..., :whole].unflatten(-1, (whole // _BLOCK, _BLOCK))
    parts = torch.cat([torch.linalg.vector_norm(blocks, dim=-1), vectors[..., whole:]], dim=-1)
    return parts.square().sum(-1, keepdim=True).sqrt()


def encode_answer(sums: torch.Tensor) -> bytes:
    return save({"sums": sums.contiguous()})


def decode_answer(answer: bytes) -> torch.Tensor:
    return load(answer)["sums"]
