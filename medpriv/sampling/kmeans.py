"""Weighted private k-means on an importance sample."""

import secrets
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field

from medpriv.clustering.inputs import to_numpy
from medpriv.privacy.account import Account, LedgerBinding
from medpriv.privacy.budget import Floats, PurePlan, Sampler
from medpriv.privacy.mechanism import Bound, Shape, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.records import Purpose
from medpriv.privacy.statement import Statement
from medpriv.sampling.importance import keep_chances, plan_sampling
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Count, Positive, Spec

_PUBLIC_START = "Each record is taken to be one patient. The bound and the start must be public."


class Prototypes(NamedTuple):
    """The centres that private k-means found, and their guarantee."""

    centres: Floats
    #: The noisy number of patients nearest to each centre.
    sizes: Floats
    statement: dict[str, Any]


class _Settings(Spec):
    """The arguments of ``private_kmeans`` that are not arrays or paths."""

    epsilon: Positive = Field(ge=1e-4)
    bound: Positive
    iterations: Count
    sampler: Sampler
    sampling_rate: Positive = Field(ge=1e-6, le=1)


def private_kmeans(
    records: Any,
    centres: Any,
    *,
    epsilon: float,
    bound: float,
    ledger: str | PathLike[str],
    iterations: int = 3,
    sampler: Sampler = "constrained",
    sampling_rate: float = 1.0,
    public_records: Any = None,
) -> Prototypes:
    """Move public ``centres`` towards the clusters in ``records``, with pure epsilon-DP.

    The guarantee is for each record, so each must be one patient. Every call is charged to
    ``ledger``, and the result's ``statement`` gives the total.

        found = private_kmeans(records, [[1, 1], [-1, -1]], epsilon=1, bound=6, ledger="a.ledger")
        print(found.centres, found.statement["epsilon"])

    Args:
        records: One vector per patient. Longer ones than ``bound`` are clipped, and one that is
            not finite counts as empty.
        centres: Where to start. They must not come from the records.
        ledger: The path of the ledger that is charged.
        sampler: ``constrained`` keeps each record as seldom as epsilon allows. ``coreset``
            favours long records. ``uniform`` is the baseline.
        sampling_rate: The share of records to keep, if they resemble ``public_records``.
        public_records: Public examples, for their lengths. By default, the centres.
    """
    given = _Settings.from_arguments(locals(), "private_kmeans")
    try:
        examples = centres if public_records is None else public_records
        arrays = [to_numpy(rows).astype(float) for rows in (records, centres, examples)]
    except (ValueError, TypeError):
        arrays = [np.zeros(0)]
    if any(a.ndim != 2 or not a.size or a.shape[1] != arrays[0].shape[1] for a in arrays):
        raise MedprivError(
            "records, centres and public_records must be rows of numbers, of one length."
        )
    points, start, examples = (array / given.bound for array in arrays)
    if not (np.isfinite(start).all() and np.isfinite(examples).all()):
        raise MedprivError("centres and public_records must be finite.")
    lengths = np.linalg.norm(examples, axis=1).clip(max=1)
    plan = plan_sampling(
        given.epsilon, given.iterations, sampler, given.sampling_rate, points.shape[1], lengths
    )
    binding = LedgerBinding(Path(ledger).expanduser())
    account = binding.account(secrets.token_hex(16), plan, Purpose.KMEANS)
    found, sizes = _lloyd(points, start, plan, account, Randomness())
    statement = Statement({"local": account.statement(len(points))}, (_PUBLIC_START,))
    return Prototypes(found * given.bound, sizes, statement.to_json())


@dataclass(frozen=True)
class WeightedRadial:
    """Noise for a pure event. Each record reaches one sum, with a weight that its plan pays for."""

    randomness: Randomness
    rows: torch.Tensor
    weights: torch.Tensor

    @property
    def secure(self) -> bool:
        return self.randomness.secure

    def add(self, contributions: Any, shape: Shape, bound: Bound, sd: float) -> torch.Tensor:
        vectors, scales = bound.clip(contributions)
        noisy = self.randomness.radial(shape) * sd
        return noisy.index_add_(0, self.rows, vectors * (scales * self.weights[:, None])).float()


def draw_sample(points: Floats, plan: PurePlan, randomness: Randomness) -> tuple[Floats, Floats]:
    """Return the kept records, clipped to length 1, and their weights."""
    with np.errstate(over="ignore"):
        lengths = np.linalg.norm(points, axis=1)
    points, lengths = points[np.isfinite(lengths)], lengths[np.isfinite(lengths)]
    chances = keep_chances(plan, lengths.clip(max=1))
    kept = randomness.poisson_sample(len(points), chances)
    return points[kept] / lengths[kept, None].clip(min=1), 1 / chances[kept]


def _lloyd(
    points: Floats, centres: Floats, plan: PurePlan, account: Account, randomness: Randomness
) -> tuple[Floats, Floats]:
    """Run k-means on one sample, and return the centres and their noisy sizes."""
    kept, weights = map(torch.from_numpy, draw_sample(points, plan, randomness))
    means = torch.from_numpy(centres)
    for _ in range(plan.iterations):
        nearest = (means.square().sum(1) - 2 * kept @ means.T).argmin(1)
        noise = WeightedRadial(randomness, nearest, weights)
        counts, sums = (
            noisy_sum(vectors, (len(means), vectors.shape[1]), Bound(), noise, event, account)
            for vectors, event in zip((torch.ones(len(kept), 1), kept), plan.pair, strict=True)
        )
        # A cluster that noise alone could explain stays where it is.
        means = torch.where(counts > max(1.0, plan.count_noise), sums / counts, means)
        means = means / means.norm(dim=1, keepdim=True).clamp(min=1)
    return means.numpy(), counts[:, 0].clamp(min=0).numpy()
