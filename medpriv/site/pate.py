"""A hospital's side of a vote. Its teachers and their patients never leave it."""

import math
import shutil
from collections.abc import Iterator, Sequence
from operator import methodcaller
from pathlib import Path

import torch

from medpriv.methods.pate.codecs.base import Codec
from medpriv.models import cost
from medpriv.models.cost import Cost, ScanSizes
from medpriv.models.weights import tensor_bytes
from medpriv.privacy.account import Account
from medpriv.privacy.ledger import MAX_ANSWER_BYTES
from medpriv.privacy.statement import Purpose
from medpriv.protocol.pate import VOTE, VoteRequest, voted_shape
from medpriv.protocol.sums import VoteAnswer
from medpriv.protocol.wire import Message
from medpriv.site.config import Policy
from medpriv.site.deal import load_or_deal
from medpriv.site.outside import outside_teachers
from medpriv.site.sums import Summer
from medpriv.site.teachers import Teacher, Voting
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.spec import digest
from medpriv.volumes.store import StoredScan

_MOST_CELLS = 2**21


class Voter(Summer[VoteRequest]):
    """Trains the site's teachers, and sends the sum of their votes on public scans."""

    purpose, raw_purpose = Purpose.VOTE, Purpose.AGGREGATED_VOTE

    @staticmethod
    def read(message: Message, policy: Policy) -> VoteRequest:
        request = message.read(VOTE, VoteRequest)
        if getattr(request.codec, "file", None) or getattr(request.codec, "masks", None):
            raise MedprivError("its codec names a file")
        cells = math.prod(getattr(request.codec, "grid", ())) * len(request.task.classes)
        if (cells > _MOST_CELLS and policy.fixed_limits) or request.answer_bytes > MAX_ANSWER_BYTES:
            raise MedprivError("its codes are too large")
        return request

    def quote(self, message: Message) -> Account:
        for _ in self.request.images_in(message):
            pass
        self.request.codec_in(message)
        self.request.start_in(message)
        if self.request.originals:
            self.check_outside()
        return self.account

    def check_outside(self) -> None:
        """Open every mask of the site's own teachers."""
        for teacher in self.teachers():
            for _ in teacher.predict(()):
                pass

    def cost(self, sizes: ScanSizes) -> Cost:
        request, task, spec = self.request, self.request.task, self.request.teachers
        if request.originals:
            masks = spec.count(len(self.premises.patients)) * len(request.scans)
            largest = tuple(
                max(each.shape[axis] for each in request.originals) for axis in range(3)
            )
            largest = tuple(map(max, largest, *(scan.shape for scan in request.scans)))
            unscaled = task.model_copy(update={"spacing": (None, None, None)})
            return cost.preparing(ScanSizes(1, largest, largest), unscaled).times(masks)
        one = cost.training(spec.network, spec.training, task)
        one += cost.preparing(sizes, task).times(0)  # Each worker prepares its own scans.
        shapes = [voted_shape(scan.shape, spec.network, request.codec) for scan in request.scans]
        for shape in shapes:
            one += cost.inference(spec.network, shape, task)
        teachers = spec.count(len(self.premises.patients))
        public = sum(4 * len(task.channels) * math.prod(shape) for shape in shapes)
        codes = request.answer_bytes * (6 + 2 * self.premises.workers.count)
        whole = one.times(teachers, min(teachers, self.premises.workers.count))
        whole += self.premises.reading_cost(sizes, task, None)
        return Cost(whole.seconds, whole.memory + public + codes, whole.disk + public)

    def respond(self, message: Message) -> bytes:
        scratch, images = self.premises.scratch, self.request.images_in(message)
        try:
            scans = [StoredScan.create(scratch, image) for image in images]
            if start := self.request.start_in(message):
                write_atomically(self._start_file, tensor_bytes(start))
            return self.answer(scans, self.request.codec_in(message)).pack()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def answer(self, scans: list[StoredScan], codec: Codec) -> VoteAnswer:
        """Train what is missing and vote. A repeated request gets the stored answer."""
        _ = self.account  # A request over the cap is refused before patients are dealt.
        return self.summed(self._votes(self.teachers(), scans, codec))

    def teachers(self) -> Sequence[Voting]:
        request, premises, patients = self.request, self.premises, self.premises.patients
        if request.originals:
            if not premises.outside:
                raise MedprivError("it asks for this site's own teachers, and its config has none")
            return outside_teachers(premises.outside, request, patients)
        count = request.teachers.count(len(patients))
        hands = load_or_deal(premises.folder / "deal.json", patients, count, premises.randomness)
        places = premises.folder / "teachers", premises.scratch
        start = self._start_file if request.start_sha256 else None
        device = premises.accelerator, premises.precision
        teachers = []
        for hand in hands:
            cases = tuple(case for patient in hand.patients for case in patients[patient])
            teachers.append(
                Teacher(request.task, cases, request.teachers, hand.seed, *places, *device, start)
            )
        return teachers

    @property
    def _start_file(self) -> Path:
        return self.premises.scratch / digest(self.request.start_sha256)

    def _votes(
        self, teachers: Sequence[Voting], scans: list[StoredScan], codec: Codec
    ) -> Iterator[torch.Tensor]:
        """Nothing runs until the votes are read, so a stored answer trains nothing."""
        name, workers, progress = self.premises.name, self.premises.workers, self.premises.progress
        untrained = [t for t in teachers if isinstance(t, Teacher) and not t.is_ready()]
        ready = len(teachers) - len(untrained)
        progress(stage := f"Teachers at {name}", ready, len(teachers))
        for done, _ in enumerate(workers.map(Teacher.train, untrained), ready + 1):
            progress(stage, done, len(teachers))
        vote = methodcaller("vote", scans, codec, self.request.shape)
        for done, codes in enumerate(workers.map(vote, teachers), 1):
            progress(f"Votes at {name}", done, len(teachers))
            yield torch.from_numpy(codes)[None]
