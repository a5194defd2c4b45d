"""What a ledger records: a cap, runs, charges and answers, and the rows that hold them."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from medpriv.privacy.budget import Budget, budget_from_dict
from medpriv.privacy.events import AnyEvent, Event, PureEvent


class Purpose(StrEnum):
    """What a run without rounds was for. Ledgers store these words, so they must never change."""

    DPSGD = "DP-SGD"
    POOLED_DPSGD = "Pooled DP-SGD"
    DPSGD_VALIDATION = "Validation during DP-SGD"
    KMEANS = "Private k-means"
    START = "Starting weights from an earlier release"
    PUBLIC = "Taken as public"
    NO_NOISE = "Training without noise"


#: Ends the purpose of a run whose sums leave a site without noise.
THROUGH_AN_AGGREGATOR = " through an aggregator"


def now() -> str:
    """Return the time in UTC, finely enough to tell which of two runs came first."""
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f}"


@dataclass(frozen=True)
class Cap:
    """The most that a patient may spend in all their runs. ``None`` sets no limit.

    A checkpoint may hold a pickled one, so it must stay in this module.
    """

    epsilon: float | None = None
    delta: float | None = None
    #: ``filters`` or ``sum``. A ledger keeps the rule that it was created with.
    rule: str = field(default="filters", compare=False)

    @classmethod
    def given(cls, epsilon: float | None, delta: float | None) -> "Cap | None":
        return cls(epsilon, delta) if epsilon or delta else None

    def __str__(self) -> str:
        limits = {"epsilon": self.epsilon, "delta": self.delta}
        return " and ".join(f"{name} {limit:g}" for name, limit in limits.items() if limit)


@dataclass(frozen=True)
class Run:
    """A run's budget, and the noisy sums charged to it so far."""

    id: str
    budget: Budget
    purpose: str = ""
    events: tuple[AnyEvent, ...] = ()
    secure: bool = True
    started: str = field(default_factory=now)
    #: Its ``study``, the ``starts`` that it built on, and ``sent`` if a ``site`` sent it out.
    about: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def study(self) -> str:
        """A study is one run in each of its ledgers, and more if it validates or exposes."""
        return str(self.about.get("study", self.id))

    @property
    def is_sent(self) -> bool:
        return bool(self.about.get("sent"))

    @property
    def is_on_one_machine(self) -> bool:
        """Such a study has checked that no patient is at two of its sites."""
        return "study" in self.about and not self.is_sent


class Withdrawn(NamedTuple):
    """A note that a person has withdrawn, as ledgers and the register keep it."""

    #: All that they were then known by. No ID is kept.
    marks: tuple[str, ...]
    date: str
    by: str
    reason: str = ""
    #: The ledger and the name of the hospital whose IDs these are, if it answers on its own.
    hospital: str = ""
    site: str = ""

    @classmethod
    def read(cls, note: Mapping[str, Any]) -> "Withdrawn":
        return cls(**note["withdrawn"] | {"marks": tuple(note["withdrawn"]["marks"])})

    def note(self) -> dict[str, Any]:
        return {"withdrawn": self._asdict() | {"marks": list(self.marks)}}


class Answer(NamedTuple):
    """What a round gave, and the hash of what was asked in it."""

    asked: str
    #: ``None`` if the round was paid for, but its values were never made or are no longer kept.
    values: bytes | None


class Position(NamedTuple):
    """How far a run is: how many noisy sums it drew, and what share of its budget they used."""

    released: int = 0
    used: float = 0.0


class Charge(NamedTuple):
    """A row of the table ``charges``, without its run and its answer."""

    released: int
    used: float
    #: A pure event has none.
    sampling_rate: float | None
    noise_multiplier: float
    repeats: int
    secure: int

    @classmethod
    def of(cls, after: Position, event: AnyEvent, secure: bool) -> "Charge":
        """Take the types that SQLite will give back, or the checksum would not match."""
        rate = float(event.sampling_rate) if isinstance(event, Event) else None
        noise, count = float(event.noise_multiplier), int(event.count)
        return cls(int(after.released), float(after.used), rate, noise, count, int(secure))

    def event(self) -> AnyEvent:
        if self.sampling_rate is None:
            return PureEvent(self.noise_multiplier, self.repeats)
        return Event(self.sampling_rate, self.noise_multiplier, self.repeats)


class RunRow(NamedTuple):
    """A row of the table ``runs``. An empty checksum means that there is nothing to check."""

    id: str
    purpose: str
    budget: str
    started: str
    released: int = 0
    used: float = 0.0
    charges_sum: str = ""
    patients_sum: str = ""
    #: Of the one answer that a run of an earlier format may have.
    answer_sum: str = ""
    about: str = "{}"

    @classmethod
    def of(cls, run: Run) -> "RunRow":
        """Describe a run without its charges and its patients."""
        budget, about = json.dumps(asdict(run.budget)), json.dumps(run.about)
        return cls(run.id, run.purpose, budget, run.started, about=about)

    def read(self) -> Run:
        budget, about = _read_budget(self.budget), json.loads(self.about)
        return Run(self.id, budget, self.purpose, started=self.started, about=about)

    def after(self, charge: Charge) -> "RunRow":
        chained = chain(self.charges_sum, charge)
        return self._replace(released=charge.released, used=charge.used, charges_sum=chained)


@lru_cache(maxsize=1024)
def _read_budget(text: str) -> Budget:
    return budget_from_dict(json.loads(text))


def chain(earlier: str, charge: Charge) -> str:
    return checksum([earlier, charge])


def checksum(value: object) -> str:
    # Damage can turn any value into bytes, which JSON does not know.
    content = value if isinstance(value, bytes) else json.dumps(value, default=repr).encode()
    return hashlib.sha256(content).hexdigest()
