"""The one place that clips, charges and adds noise.

Each contribution is clipped to an L2 ball, and one patient affects one contribution. Emptying a
patient therefore moves the sum by at most the sensitivity, and Gaussian noise of
``noise_multiplier`` times that is exactly the event written to the ledger.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from safetensors.torch import load, save

from medpriv.privacy.events import Event
from medpriv.privacy.ledger import Account
from medpriv.privacy.randomness import Randomness


@dataclass(frozen=True)
class Bound:
    """How contributions are clipped, and how far one patient can then move their sum."""

    radius: float
    sensitivity: float
    nonnegative: bool = False


def clipped_sum(
    contributions: Iterable[torch.Tensor], shape: tuple[int, int], bound: Bound
) -> torch.Tensor:
    """Add up batches of shape (contributors, releases, size), clipping each last-axis vector.

    The result is not private.
    """
    total = torch.zeros(shape, dtype=torch.float64)
    for batch in contributions:
        if batch.shape[1:] != shape:
            raise ValueError(f"contributions of shape {batch.shape[1:]}, expected {shape}")
        vectors = batch.detach().float()
        norms = vectors.square().sum(-1)
        if not (finite := norms.isfinite()).all():
            vectors = vectors.where(finite[..., None], 0.0)
        if bound.nonnegative:
            vectors = vectors.clamp(min=0)
        norms = vectors.square().sum(-1).sqrt()
        scales = (bound.radius / norms).clamp(max=1)
        total += (vectors * scales[..., None]).sum(0).cpu()
    return total


def release(
    contributions: Iterable[torch.Tensor],
    *,
    size: int,
    bound: Bound,
    event: Event,
    account: Account,
    randomness: Randomness,
    remember: bool = False,
) -> torch.Tensor:
    """Return ``event.count`` noisy sums of length ``size``, once their charge is on disk.

    With ``remember`` the answer is stored with the charge, and a repeat returns it at no cost.
    """
    if remember and (stored := account.stored_answer()) is not None:
        return decode_answer(stored)
    shape = (event.count, size)
    total = clipped_sum(contributions, shape, bound)
    total.add_(randomness.normal(shape), alpha=event.noise_multiplier * bound.sensitivity)
    # Rounding drops the low bits, in which floating-point noise betrays what it was added to.
    noisy = total.float()
    answer = encode_answer(noisy) if remember else None
    stored = account.charge(event, secure=randomness.secure, answer=answer)
    return noisy if stored is None else decode_answer(stored)


def encode_answer(sums: torch.Tensor) -> bytes:
    return save({"sums": sums.contiguous()})


def decode_answer(answer: bytes) -> torch.Tensor:
    return load(answer)["sums"]
