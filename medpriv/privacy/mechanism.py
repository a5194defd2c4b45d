"""The one place that clips, charges and adds noise.

Each contribution is clipped to an L2 ball, and one patient affects one contribution. Emptying a
patient therefore moves the sum by at most the bound's sensitivity, and noise of
``noise_multiplier`` times that is exactly the event written to the ledger.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from safetensors.torch import load, save

from medpriv.privacy.account import Account
from medpriv.privacy.events import AnyEvent
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.records import Answer
from medpriv.privacy.secure_sum import LEAST_NOISE, STEPS_IN_RADIUS, Share
from medpriv.support.errors import MedprivError

_SHORTEST_NORMALISED = 1e-6
_BLOCK = 1024
_ADDED_AT_ONCE = 32
Shape = tuple[int, int]
#: Stacks of shape (contributors, sums, numbers).
Contributions = Iterable[torch.Tensor]


@dataclass(frozen=True)
class Bound:
    """How contributions are clipped, and so how far one patient can move their sum."""

    radius: float = 1.0
    #: Whether a contribution may come from several patients.
    is_shared: bool = False
    nonnegative: bool = False
    #: Also scale short contributions up, to just under the radius.
    normalise: bool = False

    @property
    def sensitivity(self) -> float:
        """A patient's own contribution goes to zero. A shared one may go anywhere in the ball."""
        return self.radius * ((math.sqrt(2) if self.nonnegative else 2) if self.is_shared else 1)

    def clip(self, stack: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the last axis's vectors, made finite, and the factor that clips each."""
        vectors = stack.detach().float()
        finite = (norms := _norms(vectors)).isfinite()
        if not (vectors.is_cpu and finite.all()):  # On a GPU, asking costs more than the copy.
            vectors, norms = vectors.where(finite, 0.0), norms.where(finite, 0.0)
        if self.nonnegative:
            norms = _norms(vectors := vectors.clamp(min=0))
        shortest = _SHORTEST_NORMALISED if self.normalise else self.radius
        return vectors, self.radius / norms.clamp(min=shortest)

    def total(self, contributions: Contributions, shape: Shape) -> torch.Tensor:
        """Return the clipped sum in float64 on the CPU. It is not private."""
        total, on_device = torch.zeros(shape, dtype=torch.float64), None
        for stack in contributions:
            on_device = on_device or _CompensatedSum(shape, stack.device)
            on_device.add(*self.clip(_of_shape(stack, shape)))
        return on_device.add_to(total) if on_device else total


class SiteSums(Bound):
    """For an aggregator, whose contributions are sums that sites have clipped with this bound."""

    def clip(self, stack: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return stack, torch.ones_like(stack[..., :1])


class Noise(Protocol):
    """Who adds the noise, and in what form."""

    @property
    def secure(self) -> bool: ...

    def add(self, contributions: Any, shape: Shape, bound: Bound, sd: float) -> torch.Tensor:
        """Return the clipped sum, with what it takes to have noise of this standard deviation."""


@dataclass(frozen=True)
class Gaussian:
    """All the noise, added here."""

    randomness: Randomness
    #: If set, each sum is followed by its noisy length, which one patient moves no further than the
    #: sum. The length gets this share of 1/z², where z is the noise multiplier.
    norm_share: float = 0.0
    #: Adds, in place, the clipped sum of the patients in other processes.
    add_other_shards: Callable[[torch.Tensor], None] = lambda total: None

    @property
    def secure(self) -> bool:
        return self.randomness.secure

    def add(self, contributions: Any, shape: Shape, bound: Bound, sd: float) -> torch.Tensor:
        self.add_other_shards(total := bound.total(contributions, shape))
        noisy = self.randomness.normal((shape[0], shape[1] + bool(self.norm_share)))
        noisy[:, : shape[1]].mul_(sd / math.sqrt(1 - self.norm_share)).add_(total)
        if self.norm_share:
            noisy[:, -1].mul_(sd / math.sqrt(self.norm_share)).add_(total.norm(dim=1))
        # The lowest bits of floating-point noise can reveal what it was added to. This drops them.
        return noisy.float()


@dataclass(frozen=True)
class MaskedShare:
    """One site's share of the noise, in whole numbers under a mask: see ``secure_sum``."""

    randomness: Randomness
    share: Share

    @property
    def secure(self) -> bool:
        return self.randomness.secure

    def add(self, contributions: Any, shape: Shape, bound: Bound, sd: float) -> torch.Tensor:
        noise = (self.randomness.normal(shape) * self.share.deviation(sd / bound.radius)).round()
        # The lowest bits of a large float are uneven. A little further noise covers them.
        total = noise.long() + (self.randomness.normal(shape) * LEAST_NOISE).round().long()
        for stack in contributions:
            total = total.to(stack.device)
            for vector, scale in zip(*bound.clip(_of_shape(stack, shape)), strict=True):
                # Rounding toward zero keeps it within the bound, and makes the sum exact.
                total += (vector * scale).div_(bound.radius).mul_(STEPS_IN_RADIUS).long()
        return self.share.masked(total.cpu())


class LeftToAggregator:
    """None here: a trusted aggregator adds it. It is still this site's patients who pay."""

    secure = True

    def add(self, contributions: Any, shape: Shape, bound: Bound, sd: float) -> torch.Tensor:
        return bound.total(contributions, shape).float()


def noisy_sum(
    contributions: Any,
    shape: Shape,
    bound: Bound,
    noise: Noise,
    event: AnyEvent,
    account: Account,
    stored_as: tuple[int, str] | None = None,
) -> Any:
    """Return noisy sums of clipped contributions, once their charge is on disk.

    A round is ``stored_as`` the number of sums before it and the hash of what it asks, in the same
    write as its charge. A repeat gets the same sums at no cost, or ``None`` if they are not kept.
    """
    after, asked = stored_as or (0, "")
    if not (answer := stored_as and account.stored_answer(after + event.count)):
        noisy = noise.add(contributions, shape, bound, event.noise_multiplier * bound.sensitivity)
        own = stored_as and Answer(asked, save({"sums": noisy.contiguous()}))
        if not (answer := account.charge(event, secure=noise.secure, answer=own, after=after)):
            return noisy
    if answer.asked not in ("", asked):
        raise MedprivError("this round was answered before, and it then asked something else")
    return load(answer.values)["sums"] if answer.values else None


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


def _of_shape(stack: torch.Tensor, shape: Shape) -> torch.Tensor:
    if stack.shape[1:] != shape:
        raise MedprivError(f"a contribution has the shape {tuple(stack.shape[1:])}, not {shape}")
    return stack


def _norms(vectors: torch.Tensor) -> torch.Tensor:
    """Go block by block: over millions of float32 values, one running sum would drift."""
    whole = vectors.shape[-1] // _BLOCK * _BLOCK
    blocks = vectors[..., :whole].unflatten(-1, (whole // _BLOCK, _BLOCK))
    parts = torch.cat([torch.linalg.vector_norm(blocks, dim=-1), vectors[..., whole:]], dim=-1)
    return parts.square().sum(-1, keepdim=True).sqrt()
