"""What was released, in the terms that an accountant needs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Event:
    """``count`` Gaussian releases, each of a fresh Poisson sample of the patients.

    ``noise_multiplier`` is the noise's standard deviation over the L2 sensitivity.
    """

    sampling_rate: float
    noise_multiplier: float
    count: int = 1

    def __post_init__(self) -> None:
        if not (0 < self.sampling_rate <= 1 and 0 < self.noise_multiplier < math.inf):
            raise ValueError(f"impossible sampling rate or noise in {self}")
        if self.count < 1:
            raise ValueError(f"impossible count in {self}")

    def same_mechanism(self, other: "Event") -> bool:
        return replace(other, count=self.count) == self


def merge_repeats(events: Iterable[Event]) -> list[Event]:
    """Join neighbouring events that differ only in their count."""
    merged: list[Event] = []
    for event in events:
        if merged and merged[-1].same_mechanism(event):
            merged[-1] = replace(event, count=merged[-1].count + event.count)
        else:
            merged.append(event)
    return merged
