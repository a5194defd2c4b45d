"""The coordinator's side of one private vote."""

import math
from functools import cached_property
from typing import Any

from medpriv.coordinator.method import RoundsCoordinator
from medpriv.coordinator.public import PublicStudy
from medpriv.methods.pate.codec_source import obtain_codec
from medpriv.methods.pate.codecs.base import Codec
from medpriv.methods.pate.codecs.catalogue import make_codec, save_codec
from medpriv.methods.pate.codecs.settings import FittedSettings
from medpriv.methods.pate.labels import Labels
from medpriv.methods.pate.request import Original, VoteRequest
from medpriv.methods.pate.selection import (
    MOST_NOISE,
    affordable_scans,
    noise_on_code,
    representative_scans,
)
from medpriv.methods.pate.settings import CODEC_FILE, PateGroups
from medpriv.models.network import freeze
from medpriv.models.weights import tensors_sha256
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Stage
from medpriv.support.errors import MedprivError
from medpriv.support.spec import digest

_DROWNED_NOTE = (
    "At this noise, the votes may teach nothing, and the budget is spent all the same. About {} "
    "teachers would be enough, and there are {}. Their number counts, not how good they are."
)


class Vote(RoundsCoordinator[VoteRequest]):
    """Chooses public scans and a codec, and asks the sites to vote."""

    def __init__(self, study: PublicStudy) -> None:
        super().__init__(study)
        self.own: PateGroups = self.recipe.own
        if not study.images:
            raise MedprivError(
                "PATE needs scans for the teachers to label. Add rows with split 'public' to the "
                "manifest; they need no masks."
            )
        count = affordable_scans(self.recipe, study.sizes, len(study.images))
        self.noise = noise_on_code(self.recipe, study.sizes, count)
        self.chosen = representative_scans((each.scan.image() for each in study.scans), count)

    @cached_property
    def codec(self) -> Codec:
        return obtain_codec(self.study, self.noise)

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.study, self.codec, self.chosen)

    @cached_property
    def teachers_start(self) -> Tensors:
        """The teachers' starting weights, if the config names any."""
        if "teachers" not in self.study.starts:
            return {}
        return self.maker.started("teachers", self.own.teachers.network)[0].state_dict()

    def settings(self) -> dict[str, Any]:
        return {
            "teachers": self.own.teachers.spec,
            "codec": self.codec.settings,
            "codec_sha256": self.codec.sha256(),
            "code_size": self._code_size(self.codec),
            "scans": [self.study.scans[index].identity for index in self.chosen],
            "start_sha256": tensors_sha256(self.teachers_start) if self.teachers_start else None,
            "originals": [self._original(at) for at in self.chosen if self.own.teachers.outside],
        }

    def stages(self) -> list[str]:
        study, settings, teachers = self.study, self.own.codec, self._teachers
        is_fitted = isinstance(settings, FittedSettings) and not settings.file
        return [
            *[f"Fit the {settings.kind} codec on shapes that are not private"] * is_fitted,
            f"Read the masks of {teachers} teachers that the sites trained themselves"
            if self.own.teachers.outside
            else f"Train {teachers} teachers inside their sites, unless they exist",
            f"Vote on {len(self.chosen)} of {len(study.images)} public scans in the "
            f"{settings.kind} code ({self._code_size(self._unfitted):,} numbers a scan)",
            f"{study.who_adds_noise.capitalize()}; the votes are merged and decoded into labels",
        ]

    def notes(self) -> list[str]:
        teachers = self.own.teachers
        notes = [f"Noise on each number of the mean code: {self.noise:.3g} (a code's length is 1)."]
        if (needed := math.ceil(self._teachers * self.noise / MOST_NOISE)) > self._teachers:
            notes.append(_DROWNED_NOTE.format(needed, self._teachers))
        if teachers.outside:
            names = ", ".join(self._original(index).name for index in self.chosen)
            notes.append(f"Each teacher must have predicted these public scans: {names}.")
        else:
            network, unfit = self.maker.started("teachers", teachers.network)
            freeze(network, teachers.training.freeze)
            notes += unfit
        return notes + self._unfitted.describe(self.noise, len(self.study.task.classes))

    def pins(self) -> dict[str, str]:
        return super().pins() | {
            "teachers": self.own.teachers.digest(),
            "codec": digest([self.own.codec.digest(), self.codec.sha256()]),
            "the public scans": digest([scan.digest() for scan in self.request.scans]),
        }

    def begin(self, stage: Stage, state: Tensors) -> tuple[Tensors, Tensors]:
        study, request = self.study, self.request
        for place in (study.folder, study.draft) if self.codec.weights else ():
            save_codec(self.codec, place / CODEC_FILE)
        images = (study.scans[at].scan.image() for at in self.chosen if not request.originals)
        return state, request.setup_of(self.codec, images, self.teachers_start)

    def stated(self, *, taught: bool) -> dict[str, Any]:
        return {
            "codec": (self.codec.settings.kind, self.codec.sha256()),
            "voted_on": tuple(self.study.label_names[index].as_posix() for index in self.chosen),
            "outside_teachers": bool(self.request.originals),
            "taught": taught,
        }

    @property
    def _teachers(self) -> int:
        return sum(map(self.own.teachers.count, self.study.sizes.values()))

    @property
    def _unfitted(self) -> Codec:
        """An autoencoder's size is known without the minute that it takes to train."""
        settings = self.own.codec
        is_slow = settings.kind == "autoencoder" and not settings.file
        return make_codec(settings) if is_slow else self.codec

    def _original(self, index: int) -> Original:
        grid, name = self.study.scans[index].grid, self.study.label_names[index].as_posix()
        return Original(name=name, shape=grid.shape, affine=grid.affine[:3].round(4).tolist())

    def _code_size(self, codec: Codec) -> int:
        shapes = (self.study.scans[index].scan.shape for index in self.chosen)
        return max(codec.size((len(self.study.task.classes), *shape)) for shape in shapes)
