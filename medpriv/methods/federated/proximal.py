"""What the coordinator does with the sites' mean gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from medpriv.methods.federated.settings import StepSettings
from medpriv.models.module import learning_rate_share


@dataclass
class ProximalStep:
    """A step of Adam or SGD, followed by the l1 term and the limits on the weights."""

    settings: StepSettings
    learning_rate: float
    rounds: int
    #: The weights, and Adam's two moments.
    state: torch.Tensor
    #: Maps weights to the nearest allowed ones, before the l1 term and the range apply.
    project: Callable[[torch.Tensor], torch.Tensor] | None = None

    @property
    def weights(self) -> torch.Tensor:
        return self.state[0]

    def take(self, gradient: torch.Tensor, number: int) -> None:
        moved, sizes = self.weights.clone(), torch.tensor(self.learning_rate)
        if self.settings.optimiser == "adam":
            rate = self.learning_rate * learning_rate_share(number - 1, self.rounds)
            adam, moved.grad = torch.optim.Adam([moved], rate), gradient
            _, mean, square = self.state
            done = torch.tensor(number - 1.0)
            adam.state[moved] = {"step": done, "exp_avg": mean, "exp_avg_sq": square}
            adam.step()
            # The l1 term shrinks each weight in proportion to that weight's own step size.
            power = square / (1 - adam.defaults["betas"][1] ** number)
            sizes = rate / (power.sqrt() + adam.defaults["eps"])
        else:
            moved -= sizes * gradient
        bound = self.settings.max_weight or math.inf
        if self.project:
            moved = self.project(moved)
        self.state[0] = moved.sign() * (moved.abs() - sizes * self.settings.l1).clamp(0, bound)
