"""The coordinator's side of one private vote."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from medpriv.coordinator import codec_source
from medpriv.coordinator.brief import Brief
from medpriv.coordinator.merging import Consensus, collect_votes, merge_answers
from medpriv.coordinator.method import Method, Preview
from medpriv.coordinator.selection import MOST_NOISE, affordable_scans, representative_scans
from medpriv.coordinator.settings import Recipe
from medpriv.ensemble.voting import VotePlan, noise_on_mean, plan_vote
from medpriv.methods.pate.codecs.base import Codec
from medpriv.methods.pate.codecs.catalogue import make_codec, save_codec
from medpriv.methods.pate.codecs.settings import FittedSettings
from medpriv.models.inference import largest_component
from medpriv.models.model import Segmenter
from medpriv.models.network import freeze
from medpriv.models.snapping import snap_to_scan, strongest_lesion
from medpriv.models.weights import tensors_sha256
from medpriv.privacy.ledger import MAX_ANSWER_BYTES
from medpriv.privacy.statement import Statement
from medpriv.protocol.pate import Original, VoteRequest
from medpriv.protocol.sums import VoteAnswer
from medpriv.support.errors import MedprivError
from medpriv.support.spec import digest
from medpriv.volumes.preparing import nearest_labels, one_hot, restore_mask
from medpriv.volumes.scans import read_image
from medpriv.volumes.store import StoredScan

_NOISY_NOTE = (
    "Warning: at this noise many labels will be empty or wrong. More patients, a larger epsilon "
    "or fewer scans would lower it."
)


_FEW_TEACHERS = (
    "Warning: with only {} teacher(s), the votes will drown in the noise, and many labels will be "
    "empty or wrong. What counts is the number of teachers, not how good they are: about {} would "
    "be needed. Share the patients among more teachers, or use method: probe."
)


@dataclass(frozen=True)
class Outcome:
    """What a vote has given."""

    #: The scans that were voted on, with their labels.
    labelled: list[StoredScan]
    statement: Statement
    consensus: Consensus
    answers: list[VoteAnswer]


def vote_plans(recipe: Recipe, sizes: Mapping[str, int], available: int) -> dict[str, VotePlan]:
    """Plan each site's vote on as many public scans as the config asks for or the noise allows."""

    def plans(scans: int) -> dict[str, VotePlan]:
        return {
            site: plan_vote(
                patients=patients,
                teachers=recipe.teachers.count(patients),
                scans=scans,
                nonnegative=recipe.codec.nonnegative,
                epsilon=recipe.epsilon,
                delta=recipe.delta,
                any_shared=bool(recipe.trust == "secure_sum" and recipe.teachers.per_site),
            )
            for site, patients in sizes.items()
        }

    for_one = noise_on_mean(list(plans(1).values()), recipe.trust, recipe.colluders)
    return plans(min(recipe.votes.scans or affordable_scans(available, for_one), available))


class Vote(Method):
    """Chooses public scans and a codec, asks the sites to vote, and decodes the labels."""

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        if not (available := len(brief.images)):
            raise MedprivError(
                "PATE needs scans for the teachers to label. Add rows with split 'public' to the "
                "manifest; they need no masks."
            )
        self.plans = vote_plans(self.recipe, brief.sizes, available)
        self.noise = brief.noise_on_mean(list(self.plans.values()))
        images = (public.scan.image() for public in brief.public)
        self.chosen = representative_scans(images, next(iter(self.plans.values())).event.count)

    @cached_property
    def codec(self) -> Codec:
        return codec_source.obtain_codec(self.brief, self.noise)

    @cached_property
    def request(self) -> VoteRequest:
        return VoteRequest(
            study=self.brief.study,
            task=self.brief.task,
            teachers=self.recipe.teachers.spec,
            codec=self.codec.settings,
            codec_sha256=self.codec.sha256(),
            code_size=self._code_size(self.codec),
            scans=[self.brief.public[index].identity for index in self.chosen],
            epsilon=self.recipe.epsilon,
            delta=self.recipe.delta,
            trust=self.recipe.trust,
            parties=self.brief.parties,
            inherited=self.brief.inherited,
            start_sha256=tensors_sha256(self.start) if self.start else None,
            originals=list(map(self._original, self.chosen))
            if self.recipe.teachers.outside
            else (),
        )

    @cached_property
    def start(self) -> dict[str, torch.Tensor]:
        """The teachers' starting weights, if the config names any."""
        if "teachers" not in self.brief.starts:
            return {}
        return self.workshop.started("teachers", self.recipe.teachers.network)[0].state_dict()

    def preview(self) -> Preview:
        brief, settings, plans = self.brief, self.recipe.codec, self.plans
        fitting = isinstance(settings, FittedSettings) and not settings.file
        # An autoencoder's size is known without the minute that it takes to train.
        codec = make_codec(settings) if fitting and settings.kind == "autoencoder" else self.codec
        each = 8 if brief.parties else 4
        if each * self._code_size(codec) * len(self.chosen) > MAX_ANSWER_BYTES:
            raise MedprivError("The votes would be too large to store. Use a shorter code.")
        teachers = sum(plan.teachers for plan in plans.values())
        fit = f"Fit the {settings.kind} codec on shapes that are not private"
        stages = [
            *([fit] if fitting else []),
            f"Read the masks of {teachers} teachers that the sites trained themselves"
            if self.recipe.teachers.outside
            else f"Train {teachers} teachers inside their sites, unless they exist",
            f"Vote on {len(self.chosen)} of {len(brief.images)} public scans in the "
            f"{settings.kind} code ({self._code_size(codec):,} numbers a scan)",
            f"{brief.who_adds_noise.capitalize()}; the votes are merged and decoded into labels",
        ]
        rows = []
        for site, plan in plans.items():
            columns = {
                "Teachers": str(plan.teachers),
                "Sensitivity": f"{plan.bound.sensitivity:.3g}",
                "Noise multiplier": f"{plan.event.noise_multiplier:.3g}",
            }
            rows.append(self.row(site, plan.patients, columns))
        notes = [f"Noise on each number of the mean code: {self.noise:.3g} (a code's length is 1)."]
        needed = math.ceil(teachers * self.noise / MOST_NOISE)
        if needed > teachers:
            is_shared = teachers < sum(brief.sizes.values())
            notes.append(_FEW_TEACHERS.format(teachers, needed) if is_shared else _NOISY_NOTE)
        notes += self._teacher_notes()
        notes += codec.describe(self.noise, len(brief.task.classes))
        # A new run is in no ledger yet, so any name will do, and the codec need not be fitted.
        run = self.request.digest() if brief.is_resumed else brief.study
        return Preview(stages, rows, notes, (run, plan.budget))

    def pins(self) -> dict[str, str]:
        return {
            "teachers": self.recipe.teachers.digest(),
            "codec": digest([self.recipe.codec.digest(), self.codec.sha256()]),
            "the public scans": digest([scan.digest() for scan in self.request.scans]),
            "the request to the sites": self.request.digest(),
        }

    def vote(self) -> Outcome:
        """Vote, and put the chosen scans' labels and any fitted codec in the release's draft."""
        brief, request, codec = self.brief, self.request, self.codec
        if codec.weights:
            for place in (brief.folder, brief.draft):
                save_codec(codec, place / codec_source.FILE_NAME)
        images = (brief.public[index].scan.image() for index in self.chosen)
        packed = request.pack(codec, () if request.originals else images, self.start)
        answers = collect_votes(brief.link, request, packed, brief.sizes)
        ledger = brief.aggregator if request.trust == "aggregator" else None
        consensus = merge_answers(request, answers, ledger)
        names = tuple(brief.label_names[index].as_posix() for index in self.chosen)
        code = codec.settings.kind, codec.sha256()
        outside = bool(request.originals)
        statement = replace(
            consensus.statement, codec=code, voted_on=names, outside_teachers=outside
        )
        return Outcome([*self.write_labels(consensus, brief.draft)], statement, consensus, answers)

    def label_the_rest(self, model: Segmenter, folder: Path) -> None:
        """Give the scans that got no vote the released model's labels, which cost nothing."""
        for index in sorted(set(range(len(self.brief.label_names))) - set(self.chosen)):
            values, grid = read_image(self.brief.public[index].images)
            path = folder / "labels" / self.brief.label_names[index]
            self.brief.task.write_mask(path, model.segment(values, grid), grid)

    def write_labels(self, consensus: Consensus, folder: Path) -> Iterator[StoredScan]:
        single, task = self.recipe.model.largest_component, self.brief.task
        for index, maps in zip(self.chosen, consensus.maps(self.codec), strict=True):
            public = self.brief.public[index]
            image, maps = public.scan.image(), strongest_lesion(maps) if single else maps
            # A code's blur widens a small inner region far more than the lesion around it.
            maps[[at for at, parent in enumerate(task.parents) if parent is not None]] **= 2
            if self.recipe.votes.snap:
                labels = snap_to_scan(maps, image, public.scan.spacing, task)
            else:
                labels = nearest_labels(maps, task).numpy()
            mask = torch.from_numpy(largest_component(labels) if single else labels)
            native = restore_mask(one_hot(mask, task), public.grid, task)
            path = folder / "labels" / self.brief.label_names[index]
            self.brief.task.write_mask(path, native, public.grid)
            yield StoredScan.create(self.brief.scratch, image, mask, public.scan.spacing)

    def _original(self, index: int) -> Original:
        grid, name = self.brief.public[index].grid, self.brief.label_names[index].as_posix()
        return Original(name=name, shape=grid.shape, affine=grid.affine[:3].round(4).tolist())

    def _teacher_notes(self) -> list[str]:
        teachers = self.recipe.teachers
        if teachers.outside:
            names = ", ".join(self._original(index).name for index in self.chosen)
            return [f"Each teacher must have predicted these public scans: {names}."]
        network, notes = self.workshop.started("teachers", teachers.network)
        freeze(network, teachers.training.freeze)
        return notes

    def _code_size(self, codec: Codec) -> int:
        shapes = (self.brief.public[index].scan.shape for index in self.chosen)
        return max(codec.size((len(self.brief.task.classes), *shape)) for shape in shapes)
