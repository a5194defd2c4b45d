"""What a vote and its student would take."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from medpriv.methods.pate.codecs.catalogue import load_codec, make_codec
from medpriv.methods.pate.codecs.settings import AutoencoderSettings, PcaSettings
from medpriv.methods.pate.request import Original, voted_shape
from medpriv.methods.pate.selection import affordable_scans
from medpriv.models import cost
from medpriv.models.cost import Cost
from medpriv.models.network import count_weights
from medpriv.planning.method import Forecast
from medpriv.volumes.store import HEAD_SHARE, ScanIdentity

_DEFLATED = 0.7  # The share of a scan's bytes that compression leaves.
_USUAL_RANK = 50  # PCA's own is known only once it is fitted.


class PateForecast(Forecast):
    """Every public scan is taken to have the mean size."""

    def settings(self) -> dict[str, Any]:
        study, own = self.study, self.study.recipe.own
        count = affordable_scans(study.recipe, study.sites, study.public.count)
        original = Original(name="", shape=study.public.shape, affine=[[0] * 4] * 3)
        return {
            "teachers": own.teachers.spec,
            "codec": own.codec,
            "codec_sha256": "",
            "code_size": self._codec_sizes[0],
            "scans": [ScanIdentity(sha256="", shape=self._shape)] * count,
            "originals": [original] * count * bool(own.teachers.outside),
        }

    @property
    def parts(self) -> float:
        """The classes share a code's length. The voxel codec shares it among all voxels too."""
        voxels = math.prod(self._shape) if self.request.codec.kind == "voxel" else 1
        return len(self.study.task.classes) * voxels

    def sent(self) -> float:
        request, teachers = self.request, self.study.recipe.own.teachers
        values = math.prod(voted_shape(self._shape, teachers.network, request.codec))
        scans = len(request.scans) * len(request.task.channels) * values * HEAD_SHARE * _DEFLATED
        start = 4 * count_weights(teachers.network, request.task) if teachers.weights else 0
        return self._codec_sizes[1] + start + (0 if teachers.outside else scans)

    def kept_at_site(self, patients: int) -> float:
        spec, trains = self.request.teachers, not self.request.originals
        weights = 4 * spec.count(patients) * count_weights(spec.network, self.study.task)
        return self.received() + weights * trains

    def at_coordinator(self) -> Cost:
        study, public, voted = self.study, self.study.public, len(self.request.scans)
        training = study.recipe.model.training
        prepared = cost.preparing(public, study.task, stored=True)
        student = study.describing(public).times(voted * cost.LESION_SLICES)
        if not study.features:
            student = study.training_in_public(training.steps, training.batch_size)
        # Decoding and snapping a label take about three times as long as preparing its scan.
        labels = replace(prepared, seconds=3 * prepared.seconds).times(voted)
        labels += study.labelling(public).times(public.count - voted)
        students = 1 + (study.recipe.styles or 0)
        return self._fitting() + (labels + replace(student, disk=0)).times(students)

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(map(round, self.study.public.working_shape(self.study.task)))

    @cached_property
    def _codec_sizes(self) -> tuple[int, float]:
        """The length of a scan's code, and the bytes of the codec's own weights."""
        settings, shape = self.study.recipe.own.codec, (len(self.study.task.classes), *self._shape)
        if file := getattr(settings, "file", None):
            codec = load_codec(file)
            return codec.size(shape), sum(weight.nbytes for weight in codec.weights.values())
        if isinstance(settings, PcaSettings):
            rank = settings.rank or _USUAL_RANK
            return shape[0] * rank, 4 * rank * math.prod(settings.grid)
        return make_codec(settings).size(shape), 0

    def _fitting(self) -> Cost:
        settings = self.request.codec
        if not isinstance(settings, AutoencoderSettings | PcaSettings) or settings.file:
            return Cost()
        cells = math.prod(settings.grid)
        if isinstance(settings, PcaSettings):  # Its examples, and their Gram matrix.
            return Cost(5e11 * cost.OPERATION + 2e4 * cells * cost.ACTIVATION, 3e8 + 3e4 * cells)
        step = 45 * cells * cost.ACTIVATION + 15 * cost.CALL
        return Cost((settings.steps + 100) * step, 8000 * cells)
