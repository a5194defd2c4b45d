"""The time, memory and disk that a study takes on this machine's processor, stage by stage."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from medpriv.coordinator.heads import PAINTED_SLICES, WHITENED_SLICES
from medpriv.methods.pate.codecs.settings import AutoencoderSettings, PcaSettings
from medpriv.models import cost
from medpriv.models.cost import Cost, ScanSizes
from medpriv.models.network import count_weights
from medpriv.models.pace import measure_pace
from medpriv.planning.outline import Outline
from medpriv.planning.traffic import traffic_of, whitening_bytes
from medpriv.protocol.pate import voted_shape
from medpriv.site.workers import Workers
from medpriv.volumes.store import stored_bytes

# In calls of ``cost.overhead``: loading PyTorch, starting a fit, and one charged, noisy sum.
_START, _FIT, _RELEASE = 16_000, 150, 35
_PICTURED_SCANS, _PICTURE_BYTES, _LEDGER_BYTES = 6, 3e4, 4e4
_LESION_SLICES = 0.4  # The share of a scan's slices that a probe shows to the backbone.
_BACKBONE_LIBRARY_BYTES = 2e8


@dataclass(frozen=True)
class Needs:
    """What a party's part of a study takes."""

    seconds: float
    memory: float
    scratch: float
    #: The bytes that stay in the run's folder, or in a site's own.
    kept: float


def needs_of(study: Outline, sites: Collection[str], *, coordinating: bool = True) -> Needs:
    """Forecast one machine that holds these sites, and perhaps the coordinator."""
    work = _Work(study, [study.sites[site] for site in sites], torch.get_num_threads())
    total, kept = Cost(cost.overhead(_START)), 0.0
    if sites:
        total, kept = total + work.at_sites(), kept + work.kept_at_sites()
    if coordinating:
        total, kept = total + work.at_coordinator(), kept + work.kept_at_coordinator()
    library = _BACKBONE_LIBRARY_BYTES if study.features else 0
    return Needs(total.seconds, cost.PROCESS_BYTES + library + total.memory, total.disk, kept)


@dataclass(frozen=True)
class _Work:
    """The stages of a study, on a machine that holds sites with these numbers of patients."""

    study: Outline
    sizes: list[int]
    threads: int

    def at_sites(self) -> Cost:
        study, recipe = self.study, self.study.recipe
        scans = study.train.count * sum(self.sizes) / study.patients
        total = self._checking(study.train).times(scans)
        if recipe.method == "pate":
            return total + self._teaching()
        one = cost.preparing(study.train, study.task, stored=not study.features)
        tokens = self._describing(study.train)
        if recipe.method == "probe":
            return total + (one + replace(tokens.times(_LESION_SLICES), disk=0)).times(scans)
        total += (one + tokens).times(scans)
        spec = recipe.model.training
        if recipe.method == "nonprivate":
            return total + cost.training(study.network, spec, study.task, self.threads)
        rate = (recipe.dpsgd if recipe.method == "dpsgd" else recipe.federated).sampling_rate
        for patients in [sum(self.sizes)] if recipe.is_pooled else self.sizes:
            total += cost.training(study.network, spec, study.task, self.threads, rate * patients)
            total += Cost(cost.overhead(_FIT + _RELEASE * spec.steps))
        return total

    def at_coordinator(self) -> Cost:
        study, recipe, public, scored = (
            self.study,
            self.study.recipe,
            self.study.public,
            self.study.scored,
        )
        total = self._checking(public).times(public.count) + self._checking(scored).times(
            scored.count
        )
        total += self._labelling(scored).times(scored.count)
        total += self._labelling(public).times(min(public.count, _PICTURED_SCANS))
        prepared = cost.preparing(public, study.task, stored=True)
        if study.reads_public_scans:
            total += prepared.times(public.count + study.labelled)
        total += self._whitening() if study.features else self._pretraining()
        if recipe.method == "pate":
            voted, students = study.voted_scans, 1 + (recipe.styles or 0)
            student = self._describing(public).times(voted * _LESION_SLICES)
            if not study.features:
                student = self._training(
                    recipe.model.training.steps, recipe.model.training.batch_size
                )
            # Decoding and snapping a label take about three times as long as preparing its scan.
            labels = replace(prepared, seconds=3 * prepared.seconds).times(voted)
            labels += self._labelling(public).times(public.count - voted)
            total += self._codec() + (labels + replace(student, disk=0)).times(students)
        return total

    def kept_at_sites(self) -> float:
        study, recipe, traffic = self.study, self.study.recipe, traffic_of(self.study)
        # A ledger holds each answer, and under PATE a file holds it too.
        answers = traffic.from_site * (2 if recipe.method == "pate" else 1) if traffic else 0
        kept = len(self.sizes) * (_LEDGER_BYTES + answers)
        if recipe.method == "pate" and not recipe.teachers.outside:
            teachers = sum(map(recipe.teachers.count, self.sizes))
            kept += 4 * teachers * count_weights(recipe.teachers.network, study.task)
        if recipe.method == "federated":
            kept += len(self.sizes) * whitening_bytes(study)
        return kept

    def kept_at_coordinator(self) -> float:
        study, recipe = self.study, self.study.recipe
        models = len(study.sites) if recipe.method == "dpsgd" and not recipe.is_pooled else 1
        # Each training leaves a checkpoint with Adam's two moments.
        copies = 4 * (models + (recipe.styles or 0)) + 3 * bool(recipe.painting)
        kept = 4 * copies * count_weights(study.network, study.task) + 2 * whitening_bytes(study)
        kept += _PICTURE_BYTES * (1 + min(study.public.count, _PICTURED_SCANS))
        if study.backbone and study.features:
            kept += 4 * study.backbone.network.num_parameters() * (models + (recipe.styles or 0))
        if not self.sizes and recipe.method != "federated" and (traffic := traffic_of(study)):
            kept += traffic.to_site
        if study.generated:
            every = study.train, study.public, study.scored
            kept += 3 * sum(sizes.count * math.prod(sizes.shape) for sizes in every)
        return kept

    def _checking(self, sizes: ScanSizes) -> Cost:
        """Two scans are opened at once. Generating one takes many times as long as that."""
        one = cost.preparing(sizes, self.study.task)
        generating = 5 * one.seconds if self.study.generated else 0
        return Cost(one.seconds / min(2, self.threads) + generating, 2 * one.memory)

    def _teaching(self) -> Cost:
        study, spec, task = self.study, self.study.recipe.teachers, self.study.task
        teachers, shape = sum(map(spec.count, self.sizes)), study.public.working_shape(task)
        if spec.outside:
            return cost.preparing(study.public, task).times(teachers * study.voted_scans)
        workers = min(Workers(study.workers).count, max(map(spec.count, self.sizes)))
        threads = self.threads if workers == 1 else 1
        voted = voted_shape([*map(round, shape)], spec.network, study.recipe.codec)
        scans = study.train.count / study.patients * sum(self.sizes) / teachers
        own = cost.preparing(study.train, task, stored=True).times(scans)
        one = own + cost.training(spec.network, spec.training, task, threads)
        one += cost.inference(spec.network, voted, task, threads).times(study.voted_scans)
        whole = (one + Cost(cost.overhead(_FIT))).times(teachers, workers)
        starting = cost.overhead(_START) if workers > 1 else 0
        scratch = workers * own.disk + study.voted_scans * stored_bytes(voted, len(task.channels))
        cores = min(workers, self.threads if study.workers is None else os.cpu_count() or 1)
        return Cost(starting + whole.seconds / cores, whole.memory, scratch)

    def _codec(self) -> Cost:
        settings, pace = self.study.recipe.codec, measure_pace(self.threads)
        if getattr(settings, "file", None):
            return Cost()
        if isinstance(settings, AutoencoderSettings):
            cells = math.prod(settings.grid)
            step = 45 * cells * pace.activation + cost.overhead(15)
            return Cost((settings.steps + 100) * step, 8000 * cells)
        if isinstance(settings, PcaSettings):  # Its examples, and their Gram matrix.
            cells = math.prod(settings.grid)
            return Cost(5e11 * pace.operation + 2e4 * cells * pace.activation, 3e8 + 3e4 * cells)
        return Cost()

    def _pretraining(self) -> Cost:
        recipe, total = self.study.recipe, Cost()
        if recipe.painting:
            total += self._training(recipe.painting.pretraining_steps, 12)
        if self.study.labelled:
            spec = recipe.model.pretraining
            total += cost.training(self.study.network, spec, self.study.task, self.threads)
        return total

    def _training(self, steps: int, batch_size: int) -> Cost:
        """Training on public scans, into which lesions may be painted."""
        study, own = self.study, {"steps": steps, "batch_size": batch_size}
        spec = study.recipe.model.training.model_copy(update=own)
        painted = steps * batch_size * math.prod(study.network.patch) * bool(study.recipe.painting)
        painting = Cost(3 * painted * measure_pace(self.threads).activation)
        return cost.training(study.network, spec, study.task, self.threads) + painting

    def _whitening(self) -> Cost:
        study, width = self.study, self.study.token_width
        assert study.features is not None
        each = cost.shown_slices(study.features, study.public, study.task)
        scans = min(study.public.count, math.ceil(WHITENED_SLICES / each))
        prior = (
            study.labelled * _LESION_SLICES or bool(study.recipe.painting) * PAINTED_SLICES / each
        )
        tokens = self._describing(study.public).times(scans + prior)
        axes = 30 * width**3 * measure_pace(self.threads).operation
        return Cost(tokens.seconds + axes, tokens.memory + 40 * width**2)

    def _describing(self, sizes: ScanSizes) -> Cost:
        study = self.study
        if not (study.backbone and study.features):
            return Cost()
        return cost.describing(study.backbone, study.features, sizes, study.task, self.threads)

    def _labelling(self, sizes: ScanSizes) -> Cost:
        """Reading a scan, applying the model, and bringing its mask back to the scan's grid."""
        study, prepared = self.study, cost.preparing(sizes, self.study.task)
        applied = self._describing(sizes)
        if not study.features:
            shape = sizes.working_shape(study.task)
            applied = cost.inference(study.network, shape, study.task, self.threads)
            if study.recipe.method == "dpsgd" and not study.recipe.is_pooled:
                applied = applied.times(len(study.sites))
        # The raw scan is held meanwhile.
        return Cost(2 * prepared.seconds + applied.seconds, 1.5 * prepared.memory + applied.memory)
