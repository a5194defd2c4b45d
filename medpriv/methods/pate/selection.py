"""Which public scans to spend the budget on. Only public information decides."""

from collections.abc import Iterable, Mapping

import torch

from medpriv.coordinator.settings import Recipe
from medpriv.rounds.plan import Plan, Request, Stage
from medpriv.volumes.preparing import resize
from medpriv.volumes.scans import Task

_THUMBNAIL = (12, 12, 8)
# With more noise on the mean code, the highest bump is too often not the lesion.
MOST_NOISE = 0.13
_FEWEST = 3  # So that one wrong label is outvoted in the student.


def affordable_scans(recipe: Recipe, sizes: Mapping[str, int], available: int) -> int:
    """Noise grows with the square root of the number of scans. Return how many keep it low."""
    low = max(_FEWEST, int((MOST_NOISE / noise_on_code(recipe, sizes, 1)) ** 2))
    return min(recipe.own.votes.scans or low, available)


def noise_on_code(recipe: Recipe, sizes: Mapping[str, int], scans: int) -> float:
    """Return the noise on each number of the mean code, in a vote on this many scans."""
    own, parties = recipe.own, recipe.parties(sizes, lambda _: "")
    groups, task = own.teachers.per_site, Task(channels=["any"], classes=["any"])
    stage = Stage("vote", (scans, 1), nonnegative=own.codec.nonnegative, groups=groups)
    plan = Plan(Request(**recipe.terms("", task, parties)), [stage])
    teachers = sum(map(stage.contributors, sizes.values()))
    return plan.noise_on_sum(plan.rounds[0], sizes.values()) / teachers


def representative_scans(images: Iterable[torch.Tensor], count: int) -> list[int]:
    """Greedily pick the scans that leave every scan closest to a picked one.

    Unlike picking the most distant ones, this passes over outliers, on which teachers do badly.
    """
    thumbnails = torch.stack([resize(image, _THUMBNAIL).flatten() for image in images])
    distances = torch.cdist(thumbnails, thumbnails)
    nearest = torch.full((len(distances),), torch.inf)
    picked: list[int] = []
    for _ in range(count):
        remaining = torch.minimum(distances, nearest).sum(1)
        remaining[picked] = torch.inf
        picked.append(int(remaining.argmin()))
        nearest = torch.minimum(nearest, distances[picked[-1]])
    return sorted(picked)
