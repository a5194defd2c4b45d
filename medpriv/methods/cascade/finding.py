"""The rounds that teach the finder. Patients first point at their lesions, as in a probe.

In later rounds they point away from what the finder mistakes for one.
"""

from collections.abc import Iterable

import torch
from torch.nn import functional

from medpriv.features.tokens import contrast_weights
from medpriv.rounds.messages import Tensors

_SHARPNESS = 1.5  # Turns a score into log-odds.


def vote(scans: Iterable[Tensors], directions: torch.Tensor) -> torch.Tensor:
    """Each scan has its ``tokens``, each class's ``shares`` of them, and the ``ignored`` share."""
    total = torch.zeros_like(directions)
    for scan in scans:
        tokens, shares, ignored = scan["tokens"].float(), scan["shares"], scan["ignored"]
        if directions.any():
            scores = _SHARPNESS * torch.einsum("ck,nxyk->cnxy", directions, tokens)
            weights = _against_rivals(scores, shares, ignored)
        else:
            weights = contrast_weights(shares, ignored)
        total += torch.einsum("cnxy,nxyk->ck", weights, tokens)
    # In a probe's vote, the classes share the length equally. Later, the worst class gets most.
    return total if directions.any() else functional.normalize(total, dim=1)


def _against_rivals(
    scores: torch.Tensor, shares: torch.Tensor, ignored: torch.Tensor
) -> torch.Tensor:
    """Return the gradient of each lesion token's log-chance to outscore all the tokens outside."""
    outside = scores + 4 * (1 - shares - ignored).clamp(min=1e-3).log()
    rivals = outside.logsumexp((1, 2, 3), keepdim=True)
    losing = shares**2 * (rivals - scores).sigmoid()
    weights = losing - (outside - rivals).exp() * losing.sum((1, 2, 3), keepdim=True)
    return weights / shares.square().sum((1, 2, 3), keepdim=True).clamp(min=1e-3)
