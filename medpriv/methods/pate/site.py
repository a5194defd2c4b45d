"""A hospital's side of a vote. Its teachers and their patients never leave it."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import methodcaller
from pathlib import Path

import numpy as np
import torch

from medpriv.methods.pate.deal import DEAL, TEACHERS, Hand, load_or_deal, note_weights
from medpriv.methods.pate.outside import outside_teachers
from medpriv.methods.pate.request import VoteRequest, voted_shape
from medpriv.methods.pate.teachers import Teacher, Voting
from medpriv.models import cost
from medpriv.models.cost import Cost, ScanSizes, SiteSizes
from medpriv.models.weights import tensor_bytes
from medpriv.privacy.randomness import Randomness
from medpriv.rounds.halves import Drawn, SiteHalf
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Stage
from medpriv.site.data import SiteData
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.spec import digest
from medpriv.volumes.store import StoredScan, stored_bytes

_MOST_CELLS = 2**24


class PateSite(SiteHalf[VoteRequest]):
    """Trains the site's teachers, and gives each one's votes on the public scans."""

    @staticmethod
    def cost(request: VoteRequest, stage: Stage, site: SiteSizes) -> tuple[Cost, Cost]:
        task, spec, teachers = request.task, request.teachers, stage.contributors(site.patients)
        if request.originals:
            grids = [each.shape for each in request.originals] + [s.shape for s in request.scans]
            largest = tuple(np.max(grids, 0))
            unscaled = task.model_copy(update={"spacing": (None, None, None)})
            one = cost.preparing(ScanSizes(1, largest, largest), unscaled)
            return Cost(), one.times(teachers * len(request.scans))
        workers = min(teachers, site.workers)
        threads = site.threads if workers == 1 else 1
        own = cost.preparing(site.scans, task, stored=True).times(site.scans.count / teachers)
        one = own + cost.training(spec.network, spec.training, task, threads)
        one += Cost(150 * cost.CALL)
        shapes = [voted_shape(scan.shape, spec.network, request.codec) for scan in request.scans]
        for shape in shapes:
            one += cost.inference(spec.network, shape, task, threads)
        public = sum(stored_bytes(shape, len(task.channels)) for shape in shapes)
        codes, whole = 4 * math.prod(stage.shape) * (6 + 2 * workers), one.times(teachers, workers)
        seconds = whole.seconds / min(workers, site.threads)
        return Cost(), Cost(seconds, whole.memory + 4 * public + codes, workers * own.disk + public)

    def check(self, stage: Stage, setup: Tensors) -> None:
        request = self.request
        if getattr(request.codec, "file", None) or getattr(request.codec, "masks", None):
            raise MedprivError("its codec names a file")
        if math.prod(getattr(request.codec, "grid", ())) * len(request.task.classes) > _MOST_CELLS:
            raise MedprivError("its codes are too large")
        self._codec, self._start = request.codec_in(setup), request.start_in(setup)
        deque(request.images_in(setup), 0)
        if request.originals:
            deque(chain(*(teacher.predict(()) for teacher in self._teachers(Path()))), 0)
        elif (self.data.folder / DEAL).exists():  # The first ledgers do not list their patients.
            hands_at(self.data, request.teachers.count(len(self.data.patients)))

    def prepare(self, stage: Stage, setup: Tensors, cache: Path) -> None:
        self._scans = [StoredScan.create(cache, image) for image in self.request.images_in(setup)]
        self._voters = self._teachers(cache)
        if self._start:
            write_atomically(self._start_file(cache), tensor_bytes(self._start))
        if own := [each for each in self._voters if isinstance(each, Teacher)]:
            note_weights(self.data.folder / DEAL, [each.weights for each in own])
        untrained = [each for each in own if not each.is_ready()]
        trained = self.data.workers.map(Teacher.train, untrained)
        deque(self.data.counting(trained, len(untrained), "Teachers"), 0)

    def contribute(self, stage: Stage, sent: Tensors, lot: list[Drawn]) -> Iterator[torch.Tensor]:
        """A teacher without patients votes zero."""
        voters = [teacher for teacher in self._voters if teacher.cases]
        vote = methodcaller("vote", self._scans, self._codec, stage.shape)
        votes = self.data.workers.map(vote, voters)
        return map(torch.from_numpy, self.data.counting(votes, len(voters), "Votes"))

    def _teachers(self, cache: Path) -> Sequence[Voting]:
        request, data, patients = self.request, self.data, self.data.patients
        if request.originals:
            if not data.outside:
                raise MedprivError("it asks for this site's own teachers, and its config has none")
            return outside_teachers(data.outside, request, patients)
        spec = request.teachers
        places, device = (data.folder / TEACHERS, cache), (data.accelerator, data.precision)
        start, teachers = self._start_file(cache) if request.start_sha256 else None, []
        for hand in hands_at(data, spec.count(len(patients))):
            cases = tuple(case for patient in hand.patients for case in patients[patient])
            teachers.append(Teacher(request.task, cases, spec, hand.seed, *places, *device, start))
        return teachers

    def _start_file(self, cache: Path) -> Path:
        return cache / digest(self.request.start_sha256)


def hands_at(data: SiteData, teachers: int) -> list[Hand]:
    return load_or_deal(data.folder / DEAL, data.patients, teachers, Randomness())
