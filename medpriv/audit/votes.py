"""Canaries for the PATE vote.

Teachers are replaced by the worst possible ones, which memorise their patients and reveal them in
every vote. The deal, the plan, the clipping, the noise, the ledger and the merge are the real ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from medpriv.audit.gradients import Trial
from medpriv.audit.sites import AuditSites
from medpriv.methods.pate.codecs.base import Codec
from medpriv.protocol.pate import PublicScan, VoteRequest
from medpriv.site.pate import Voter
from medpriv.site.teachers import Teacher
from medpriv.study.config import StudyConfig
from medpriv.volumes.manifest import Case
from medpriv.volumes.store import StoredScan

_STRENGTH, _SCANS = 1000, 10


@dataclass(frozen=True)
class _Record(Case):
    """A patient who makes a teacher vote on one number of the code."""

    number: int = 0
    strength: float = 0.0


class _Memoriser(Teacher):
    """Votes exactly as its patients' records say."""

    def is_ready(self) -> bool:
        return True

    def predict(self, scans: Sequence[StoredScan]) -> Iterator[torch.Tensor]:
        vote = torch.zeros(scans[0].shape[0])
        for case in self.cases:
            assert isinstance(case, _Record)
            vote[case.number] += case.strength
        return iter([vote] * len(scans))


class _CanaryVoter(Voter):
    """A site whose teachers memorise."""

    def teachers(self) -> list[Teacher]:
        return [_Memoriser(**vars(teacher)) for teacher in super().teachers()]


class _Unchanged(Codec):
    """Takes a vote as its own code."""

    def size(self, shape: tuple[int, ...]) -> int:
        return shape[1]

    def encode(self, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities

    def decode(self, code: torch.Tensor, shape: tuple[int, ...], noise: float) -> torch.Tensor:
        return code


def vote_trial(config: StudyConfig, present: torch.Tensor, folder: Path) -> Trial:
    """Give each canary a teacher, whose vote it turns towards one number of the code.

    If teachers may have several patients, each also gets a weaker one who votes the opposite way.
    Emptying the canary then swings the vote as far as the sensitivity allows.
    """
    count, shared = len(present), config.teachers.per_site is not None
    codec = _Unchanged(config.codec)
    scan = PublicScan(sha256="", shape=(2 * count, 1, 1))
    sites = AuditSites(config, folder)
    request = VoteRequest(
        task=config.data.task(("any",)),
        teachers=config.teachers.spec.model_copy(update={"per_site": count if shared else None}),
        codec=config.codec,
        codec_sha256=codec.sha256(),
        code_size=2 * count,
        scans=[scan] * (config.votes.scans or _SCANS),
        **sites.terms,
    )
    names = [str(index) for index in range(count * (1 + shared))]
    records = {name: [_Record(name, "", "train", (), None)] for name in names}
    site = _CanaryVoter(sites.target(records), request)
    hands = [[case.patient for case in teacher.cases] for teacher in site.teachers()]
    for number, (canary, *others) in enumerate(hands if shared else ([name] for name in names)):
        shout = _Record(canary, "", "train", (), None, number, _STRENGTH**2)
        records[canary] = [shout] if present[number] else []
        against = (count + number, _STRENGTH) if config.codec.nonnegative else (number, -_STRENGTH)
        records |= {name: [_Record(name, "", "train", (), None, *against)] for name in others}
    answer = site.answer([StoredScan(folder, scan.shape)] * len(request.scans), codec)
    codes = sites.merged(request, answer).codes.sum(0)
    opposed = shared and config.codec.nonnegative  # The weaker patients have numbers of their own.
    return codes[:count] - codes[count:] if opposed else codes[:count], answer.statement
