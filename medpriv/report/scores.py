"""A model's scores: exact on public patients, and noisy on validation patients."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Any

_WIDTH = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class ClassScore:
    """One class's mean Dice over the patients who have it, or were given it by the model."""

    dice: float
    patients: int
    #: Connected pieces of the true masks that the prediction touches, and those that it does not.
    found: int
    missed: int

    def __str__(self) -> str:
        return f"Dice {self.dice:.3f}; {self.found} piece(s) found, {self.missed} missed"


@dataclass(frozen=True)
class Score:
    """The mean Dice over patients, and the same by class."""

    dice: float
    classes: Mapping[str, ClassScore]


@dataclass(frozen=True)
class NoisyScore:
    """The mean Dice over patients, by class. The noise can take a value outside 0 to 1."""

    model: str
    sha256: str
    patients: int
    classes: Mapping[str, float]
    #: The standard deviation of the noise on each class's mean.
    class_noise_sd: float

    @property
    def dice(self) -> float:
        return _possible(fmean(self.classes.values()))

    @property
    def noise_sd(self) -> float:
        return float(self.class_noise_sd / len(self.classes) ** 0.5)

    @property
    def interval(self) -> tuple[float, float]:
        """Holds these patients' true mean 95% of the time. It says nothing of other patients."""
        centre, reach = fmean(self.classes.values()), _WIDTH * self.noise_sd
        return _possible(centre - reach), _possible(centre + reach)

    @property
    def by_class(self) -> dict[str, float]:
        return {name: _possible(dice) for name, dice in self.classes.items()}

    def to_json(self) -> dict[str, Any]:
        own = {"dice": self.dice, "noise_sd": self.noise_sd, "interval": list(self.interval)}
        return own | vars(self) | {"classes": self.by_class}

    def __str__(self) -> str:
        low, high = self.interval
        return f"Dice {self.dice:.3f} (95% interval of the noise: {low:.3f} to {high:.3f})"


def _possible(dice: float) -> float:
    return min(max(dice, 0.0), 1.0)
