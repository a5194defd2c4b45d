"""A site that trains a whole model in a loop of its own, in a study on one machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from medpriv.privacy.account import LedgerBinding
from medpriv.rounds.plan import TrainingRequest
from medpriv.site.data import SiteData
from medpriv.support.spec import digest

_Request = TypeVar("_Request", bound=TrainingRequest)


@dataclass
class LocalSite(Generic[_Request]):
    """The site half of a method that has no rounds."""

    request: _Request
    data: SiteData
    ledger: LedgerBinding
    #: For a pooled site, the ledgers of the hospitals whose patients it holds.
    members: Sequence[LedgerBinding]
    checkpoints: Path

    def fit_options(self, *inputs: str) -> dict[str, Any]:
        """The checkpoint is named by all its inputs, so that no other training resumes it."""
        data, name = self.data, digest([self.request.study, *inputs])[:16]
        return {
            "accelerator": data.accelerator,
            "devices": data.devices,
            "checkpoint": self.checkpoints / f"{name}.ckpt",
            "on_step": partial(data.progress, f"Training at {data.name}"),
        }
