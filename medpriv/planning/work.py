"""The time, memory and disk that a study takes on a typical processor."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from medpriv.coordinator.heads import PAINTED_SLICES, WHITENED_SLICES
from medpriv.models import cost
from medpriv.models.cost import Cost, ScanSizes, SiteSizes
from medpriv.models.network import count_weights
from medpriv.planning.method import Forecast
from medpriv.planning.sizes import SizedStudy
from medpriv.rounds.halves import cost_at_site
from medpriv.site.workers import Workers

_PICTURED_SCANS, _PICTURE_BYTES, _LEDGER_BYTES = 6, 3e4, 4e4
_BACKBONE_LIBRARY_BYTES = 2e8


@dataclass(frozen=True)
class Needs:
    """What a party's part of a study takes."""

    seconds: float
    memory: float
    scratch: float
    #: The bytes that stay in the run's folder, or in a site's own.
    kept: float


def needs_of(forecast: Forecast, sites: Collection[str], *, coordinating: bool = True) -> Needs:
    """Forecast one machine that holds these sites, and perhaps the coordinator."""
    study, total, kept = forecast.study, Cost(cost.START_SECONDS), 0.0
    sizes = study.recipe.trained_at({site: study.sites[site] for site in sites}) if sites else {}
    for patients in sizes.values():
        scans = replace(study.train, count=round(study.train.count * patients / study.patients))
        machine = Workers(study.workers).count, torch.get_num_threads()
        site = SiteSizes(patients, scans, lambda _: study.hollow, *machine, is_usual=True)
        total += _checking(study, scans) + cost_at_site(forecast.method, forecast.request, site)
        kept += _LEDGER_BYTES + forecast.kept_at_site(patients)
    if coordinating:
        total, kept = total + _coordinating(study) + forecast.at_coordinator(), kept + _kept(study)
    library = _BACKBONE_LIBRARY_BYTES if study.features else 0
    return Needs(total.seconds, cost.PROCESS_BYTES + library + total.memory, total.disk, kept)


def _coordinating(study: SizedStudy) -> Cost:
    public, scored = study.public, study.scored
    total = _checking(study, public) + _checking(study, scored)
    total += study.labelling(scored).times(scored.count)
    total += study.labelling(public).times(min(public.count, _PICTURED_SCANS))
    if study.reads_public_scans:
        total += cost.preparing(public, study.task, stored=True).times(
            public.count + study.labelled
        )
    return total + (_whitening(study) if study.features else _pretraining(study))


def _kept(study: SizedStudy) -> float:
    models = study.models + (study.recipe.styles or 0)
    # Each training leaves a checkpoint with Adam's two moments.
    copies = 4 * models + 3 * bool(study.recipe.painting)
    kept = 4 * copies * count_weights(study.network, study.task) + 3 * study.whitening_bytes
    kept += _PICTURE_BYTES * (1 + min(study.public.count, _PICTURED_SCANS))
    if study.features:
        kept += 4 * study.hollow.network.num_parameters() * models
    if study.generated:
        every = study.train, study.public, study.scored
        kept += 3 * sum(sizes.count * math.prod(sizes.shape) for sizes in every)
    return kept


def _checking(study: SizedStudy, sizes: ScanSizes) -> Cost:
    """Two scans are opened at once. Generating one takes many times as long as that."""
    one = cost.preparing(sizes, study.task)
    seconds = one.seconds * (1 / min(2, torch.get_num_threads()) + 5 * study.generated)
    return Cost(seconds, 2 * one.memory).times(sizes.count)


def _pretraining(study: SizedStudy) -> Cost:
    recipe, total = study.recipe, Cost()
    if recipe.painting:
        total += study.training_in_public(recipe.painting.pretraining_steps, 12)
    if study.labelled:
        spec = recipe.model.pretraining
        total += cost.training(study.network, spec, study.task, torch.get_num_threads())
    return total


def _whitening(study: SizedStudy) -> Cost:
    assert study.features is not None
    each, width = cost.shown_slices(study.features, study.public, study.task), study.token_width
    scans = min(study.public.count, math.ceil(WHITENED_SLICES / each))
    prior = (
        study.labelled * cost.LESION_SLICES or bool(study.recipe.painting) * PAINTED_SLICES / each
    )
    tokens = study.describing(study.public).times(scans + prior)
    return Cost(tokens.seconds + 30 * width**3 * cost.OPERATION, tokens.memory + 40 * width**2)
