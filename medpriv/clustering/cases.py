"""Cases in compact form, and what an error model offers to the optimiser."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from medpriv.volumes.geometry import Array


class Reports(NamedTuple):
    """One case's reports as they were given. An absent client's report is ``None``.

    The correction counts as one more client, who comes last and makes no errors.
    """

    reports: list[Array | None]
    #: The client whose report was corrected, or -1.
    corrector: int

    @property
    def present(self) -> Array:
        return np.array([report is not None for report in self.reports])

    @property
    def shape(self) -> tuple[int, ...]:
        return next(report.shape for report in self.reports if report is not None)


class Review(NamedTuple):
    """One case's labels, and what they rest on. Clients are given by their index."""

    #: By style, as ``predict`` returns them.
    labels: Array
    #: Each client's probability of each style.
    shares: Array
    #: By style: ``drawn`` by its readers, ``corrected``, ``derived`` from another, or a ``copy``.
    origins: list[str]
    #: The clients whose masks were left out, and why.
    blunders: dict[int, str]
    #: Clients whose masks contradict each other, with no other mask to decide.
    disputed: list[int]


class CompactCases(NamedTuple):
    """One row per case. The error model decides what ``values`` and ``weights`` hold."""

    values: Array
    weights: Array
    present: Array
    corrector: Array

    @classmethod
    def stack(cls, rows: Sequence["CompactCases"]) -> "CompactCases":
        """Join single cases, padding with zeros."""
        return cls(*(_stack_padded(part) for part in zip(*rows, strict=True)))

    def take(self, rows: Array) -> "CompactCases":
        return CompactCases(*(part[rows] for part in self))


@dataclass(frozen=True)
class Beliefs:
    """The best belief about each case's labels, given who follows which style."""

    #: Each case's part of the objective.
    evidence: Array
    #: The expected log-likelihood of each report, by case, client and style.
    fits: Array
    statistics: tuple[Array, ...]


class Errors(Protocol):
    """A model of clients' errors. ``shares`` is the chance that a report follows each style."""

    def expect(self, cases: CompactCases, shares: Array) -> Beliefs: ...

    def distances(self, cases: CompactCases) -> Array:
        """Return how far each two reports of a case lie apart."""

    def labels(self, case: Reports, shares: Array) -> Array:
        """Return one case's label in each style."""


def _stack_padded(arrays: Sequence[Array]) -> Array:
    shape = np.max([array.shape for array in arrays], axis=0).astype(int)
    stacked = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for row, array in enumerate(arrays):
        stacked[row, ...][tuple(map(slice, array.shape))] = array
    return stacked
