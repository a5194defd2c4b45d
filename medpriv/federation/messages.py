"""Everything that crosses a site's boundary. Messages are data, never code."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field

from medpriv._errors import MedprivError
from medpriv._spec import Count, Positive, Spec
from medpriv.ensemble.codecs.base import Codec
from medpriv.ensemble.codecs.catalogue import CodecSpec
from medpriv.ensemble.teachers import TeacherSpec
from medpriv.ensemble.voting import VotePlan, plan_vote
from medpriv.volumes.scans import Task

Trust = Literal["site", "aggregator"]


class PublicScan(Spec):
    """Names a scan that everyone holds, by the hash of its voxels."""

    sha256: str
    shape: tuple[Count, Count, Count]


class VoteRequest(Spec):
    """Asks a site to vote on public scans. It names a budget; the site works out the noise."""

    study: str
    task: Task
    teachers: TeacherSpec
    codec: CodecSpec
    codec_sha256: str
    #: Shorter codes are padded with zeros to this length.
    code_size: Count
    scans: tuple[PublicScan, ...] = Field(min_length=1)
    epsilon: Positive
    delta: Positive
    trust: Trust

    def mask_shapes(self) -> list[tuple[int, ...]]:
        return [(len(self.task.classes), *scan.shape) for scan in self.scans]

    def require_codec(self, codec: Codec) -> None:
        if codec.sha256() != self.codec_sha256 or codec.settings != self.codec:
            raise MedprivError(
                f"The request is for codec {self.codec_sha256[:12]}, not {codec.sha256()[:12]}. "
                "Votes in different codes cannot be added."
            )

    def plan(self, patients: int) -> VotePlan:
        return plan_vote(
            patients=patients,
            teachers=self.teachers.count(patients),
            scans=len(self.scans),
            nonnegative=self.codec.nonnegative,
            epsilon=self.epsilon,
            delta=self.delta,
        )


@dataclass(frozen=True)
class VoteAnswer:
    """A site's summed codes, one row per scan. They are noisy unless trust is ``aggregator``."""

    request: str
    site: str
    patients: int
    sums: torch.Tensor
    statement: dict[str, Any]
