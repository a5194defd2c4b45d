"""The noise that a study would add, from the same plans that its run follows."""

import math
from typing import NamedTuple

from medpriv.coordinator.federated import training_plan
from medpriv.coordinator.heads import probe_noise
from medpriv.dpsgd.schedules import Schedule, make_schedule
from medpriv.ensemble.voting import noise_on_mean
from medpriv.planning.outline import Outline
from medpriv.privacy.budget import FixedPlan
from medpriv.privacy.tables import Position
from medpriv.protocol.probe import probe_plan


class Noise(NamedTuple):
    """How much noise there is, and how far the patients stand above it."""

    #: Of the first noisy sum.
    multiplier: float
    #: Signal to noise: the length of the mean vote or gradient if all patients agreed, over the
    #: noise on each of its numbers. A training's steps are averaged.
    ratio: float


def noise_of(study: Outline) -> Noise:
    recipe, classes = study.recipe, len(study.task.classes)
    if recipe.method == "nonprivate":
        return Noise(0, math.inf)
    if recipe.method == "probe":
        multiplier = probe_plan(1, recipe.epsilon, recipe.delta).event.noise_multiplier
        return Noise(multiplier, 1 / probe_noise(recipe, study.sites) / math.sqrt(classes))
    if recipe.method == "pate":
        plans = list(study.votes.values())
        # The classes share a code's length. The voxel codec shares it among all voxels too.
        voxels = math.prod(study.public.working_shape(study.task))
        parts = classes * (voxels if recipe.codec.kind == "voxel" else 1)
        noise = noise_on_mean(plans, recipe.trust, recipe.colluders)
        return Noise(plans[0].event.noise_multiplier, 1 / noise / math.sqrt(parts))
    return _of_gradients(study)


def _of_gradients(study: Outline) -> Noise:
    recipe, noises = study.recipe, float(1 if study.recipe.is_pooled else len(study.sites))
    schedule: Schedule
    if recipe.method == "federated":
        schedule = training_plan(recipe, "", study.task).schedule(study.patients)
        if recipe.trust == "secure_sum":
            noises /= max(1, len(study.sites) - recipe.colluders)
    else:
        sizes = recipe.model.training.steps, study.patients
        schedule = make_schedule(recipe.dpsgd.plan(recipe.epsilon, recipe.delta, *sizes))
    steps = schedule.plan.steps
    if isinstance(schedule.budget, FixedPlan):
        precision = sum(e.count / e.noise_multiplier**2 for e in schedule.budget.events)
    else:  # Later levels follow the data. Take that of a last step with an equal share left.
        even = schedule.multiplier(Position(steps - 1, 1 - 1 / steps), 1)
        precision = steps / (even or math.inf) ** 2
    ratio = schedule.plan.rate * study.patients * math.sqrt(precision / noises)
    return Noise(schedule.multiplier(Position(), 1) or 0, ratio)
