"""Teaching a model of any kind from patients' own masks, with the trainer that students use."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from medpriv.models.cascade import building, redrawing
from medpriv.models.cascade.fitting import Fitting
from medpriv.models.cascade.layers import outline_sizes
from medpriv.models.model import AveragedModel, HeadModel, Model, Segmenter
from medpriv.models.networks.head import directions_of, point
from medpriv.models.settings import TrainingSpec
from medpriv.models.training import train_student
from medpriv.support.devices import pick_device
from medpriv.support.progress import Progress
from medpriv.volumes.manifest import Case
from medpriv.volumes.store import StoredScan, store_case

_SEED = 0
#: Fewer patients than this would make a cascade's heads worse, and its student forget too much.
_ENOUGH = 8
#: As shares of a new student's steps and learning rate, for a network that has been taught before.
_BRIEF, _GENTLE = 0.3, 2 / 3
#: The student's share of a refitted cascade's log-odds. The outline has the rest.
_STUDENT_SHARE = 0.75
_ROUNDS, _RATE = 10, 1.5
_MOST_FITTED = 40  # More windows than this hardly change a linear head.
Labelled = tuple[redrawing.View, torch.Tensor]


@dataclass(frozen=True)
class _Lesson:
    """Some of the scans, by their places."""

    places: list[int]
    is_small: bool
    stage: str


class Tuner:
    """Keeps the prepared scans in ``scratch``, and shows each to a backbone only once."""

    def __init__(
        self,
        release: Segmenter,
        patients: Mapping[str, Sequence[Case]],
        scratch: Path,
        progress: Progress,
    ) -> None:
        self.release = self._latest = release
        self._scratch, self._progress = scratch, progress
        cases = [case for own in patients.values() for case in own]
        self._owners, self._scans = [case.patient for case in cases], list[StoredScan]()
        for case in cases:
            self._scans.append(store_case(case, release.spec.task, scratch))
            progress("Preparing scans", len(self._scans), len(cases))
        self._builders: dict[str, building.Builder] = {}

    def tuned(self, patients: Collection[str], stage: str) -> Segmenter:
        """Return a model that these patients have taught.

        It goes on from the last one, unless they are so few that it must stay near the release.
        """
        places = [at for at, owner in enumerate(self._owners) if owner in patients]
        lesson = _Lesson(places, len(patients) < _ENOUGH, stage)
        self._latest = self._tuned(self.release if lesson.is_small else self._latest, lesson)
        return self._latest

    def _tuned(self, model: Segmenter, lesson: _Lesson) -> Segmenter:
        if isinstance(model, AveragedModel):
            members = [self._tuned(member, lesson) for member in model.members]
            return AveragedModel(members, model.weights, model.names)
        assert isinstance(model, Model)
        if not isinstance(model, HeadModel):
            tuned = self._network(model, lesson)
        elif model.spec.cascade or model.features.reader.backbone.shows_squares(cells=8):
            tuned = self._cascade(model, lesson)
        else:
            tuned = self._head(model, lesson)
        tuned.known = model.known
        tuned.to(pick_device())
        return tuned

    def _network(self, model: Model, lesson: _Lesson) -> Model:
        network, patch = copy.deepcopy(model.network), model.spec.network.patch
        lessons = building.FLAT_LESSONS if len(patch) == 2 else building.DEEP_LESSONS
        scans = [self._scans[at] for at in lesson.places]
        self._teach(network, scans, _scaled(lessons, _GENTLE), patch, lesson.stage)
        return Model(model.spec, network)

    def _head(self, model: HeadModel, lesson: _Lesson) -> HeadModel:
        """For a backbone that cannot look at a window. Each scan votes, as in a probe."""
        task, head = model.spec.task, copy.deepcopy(model.head)
        votes = [model.features.vote([self._scans[at].load()], task) for at in lesson.places]
        own = functional.normalize(torch.stack(votes).sum(0), dim=1)
        point(head, directions_of(head, task) + own)
        return HeadModel(model.spec, head, model.features)

    def _cascade(self, release: HeadModel, lesson: _Lesson) -> HeadModel:
        """The finder stays as it is. A release that lacks any later layer gains it."""
        start, windows = self._windows(release, lesson)
        model, window = building.with_student(start, _SEED), start.layers.spec.window
        own, task, lessons = model.layers, model.spec.task, building.lessons_in(window)
        assert own.student
        unet, earlier = own.student.unet, start.layers.student
        scans = [StoredScan.create(self._scratch, v.image.float(), labels) for v, labels in windows]
        if earlier and lesson.is_small:
            self._teach(unet, scans, _scaled(lessons, _BRIEF), window.patch, lesson.stage)
            _move_halfway(unet, earlier.unet)
            return model
        lessons = _scaled(lessons, _GENTLE) if earlier else lessons
        self._teach(unet, scans, lessons, window.patch, lesson.stage)
        views, masks = zip(*windows[:: len(windows) // _MOST_FITTED + 1], strict=True)
        if not (lesson.is_small and release.spec.cascade):
            described = [redrawing.for_outline(view, window.is_flat) for view in views]
            fitting = Fitting(described, outline_sizes(task), task, window, _ROUNDS, _RATE, noise=0)
            own.outline[:] = fitting.on_masks(own.outline, masks)
        building.take_up_student(model, views, _STUDENT_SHARE)
        return model

    def _windows(self, release: HeadModel, lesson: _Lesson) -> tuple[HeadModel, list[Labelled]]:
        """A bare finder's window is fitted to all the scans, but to no mask."""
        scans, on_scan = self._scans, partial(self._progress, "Finding windows")
        builder, start = building.Builder(scans, on_scan, lambda at: scans[at].mask()), release
        if not release.spec.cascade:
            start = builder.with_window(release, is_sometimes_absent=True)
        builder = self._builders.setdefault(start.viewing_digest(), builder)
        windows = map(builder.views(start).__getitem__, lesson.places)
        return start, [(view, labels) for view, labels in windows if labels is not None]

    def _teach(
        self,
        network: torch.nn.Module,
        scans: Sequence[StoredScan],
        lessons: TrainingSpec,
        patch: tuple[int, ...],
        stage: str,
    ) -> None:
        task, on_step = self.release.spec.task, partial(self._progress, stage)
        train_student(
            network.train(), scans, lessons, patch=patch, task=task, seed=_SEED, on_step=on_step
        )


def _scaled(lessons: TrainingSpec, share: float) -> TrainingSpec:
    steps, rate = math.ceil(share * lessons.steps), share * lessons.learning_rate
    return lessons.model_copy(update={"steps": steps, "learning_rate": rate})


def _move_halfway(network: torch.nn.Module, towards: torch.nn.Module) -> None:
    """The mean of a network's weights before and after tuning keeps much of what each knew."""
    other = towards.state_dict()
    for name, values in network.state_dict().items():
        if values.is_floating_point():
            values.lerp_(other[name], 0.5)
