"""Where a study's ledgers are: in its own folder, or standing ones shared by many runs."""

import math
from pathlib import Path
from urllib.parse import quote

from medpriv._errors import MedprivError
from medpriv.privacy.budget import Budget
from medpriv.privacy.ledger import Ledger
from medpriv.study.config import StudyConfig
from medpriv.study.run_folder import RunFolder

# Sites' file names never hold a dot, so none can take these.
AGGREGATOR = "study.aggregator"
POOLED = "study.pooled"


class Ledgers:
    """Ledgers go by ``file_name(site)``, or by one of the names above."""

    def __init__(self, config: StudyConfig, folder: RunFolder) -> None:
        # A control reads no patient, so it is not charged to their standing ledgers.
        standing = None if config.control else config.privacy.ledgers
        self.standing = standing is not None
        self._folder = standing or folder.private / "ledgers"
        self._cap = config.privacy.cap()
        self._run = folder

    def open(self, name: str) -> Ledger:
        path = self._path(name)
        if not self._run.started:
            return Ledger.open_or_create(path, None if "." in name else self._cap)
        ledger = Ledger(path)  # One that has vanished must not be replaced by a blank one.
        if ledger.id != self._run.ledger_ids.get(name):
            raise MedprivError(f"{path} is not the ledger that this run began with. Restore it.")
        return ledger

    def check_room(self, name: str, run: str, budget: Budget) -> list[str]:
        """Refuse what the ledger would refuse, without creating it. Return notes for the user."""
        path, cap = self._path(name), self._cap
        if path.exists() or self._run.started:
            ledger = self.open(name)
            ledger.account(run, budget, "")
            spent = math.fsum(earlier.budget.epsilon for earlier in ledger.runs())
            state = f"epsilon {spent:g} spent so far"
        elif cap and (
            budget.epsilon > (cap.epsilon or math.inf) or budget.delta > (cap.delta or 1)
        ):
            raise MedprivError("privacy.epsilon or privacy.delta is above its lifetime cap.")
        else:
            state = "NEW, so it knows of no earlier spending"
        return (
            [f"Ledger {path.absolute()}: {state}."]
            if self.standing or self._run.release.exists()
            else []
        )

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.ledger"


def file_name(site: str) -> str:
    """Make a site's name safe as one part of a path. Letter case is not a new site."""
    return quote(site.casefold(), safe="").replace(".", "%2E")
