"""The callback's side of the standing record: its ledger, and what its weights have cost."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from medpriv.privacy.account import Account, LedgerBinding
from medpriv.privacy.budget import Budget
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.people import Person
from medpriv.privacy.provenance import Inherited, Origin, Provenance
from medpriv.privacy.register import Register, standing_register
from medpriv.privacy.statement import Purpose, SiteStatement
from medpriv.privacy.tables import Cap
from medpriv.support.errors import MedprivError

_NOTE_BYTES = 2**16
#: A run's ledger, id, plan and starts, as plain values.
Note = Mapping[str, Any]


class SharedNote:
    """A little JSON in shared memory, so that a spawned process's writes reach its parent."""

    def __init__(self) -> None:
        self._bytes = torch.zeros(_NOTE_BYTES, dtype=torch.uint8, device="cpu").share_memory_()

    def read(self) -> dict[str, Any]:
        return dict(json.loads(self._bytes.numpy().tobytes().rstrip(b"\0") or "{}"))

    def write(self, content: dict[str, Any]) -> None:
        encoded = json.dumps(content).encode().ljust(_NOTE_BYTES, b"\0")
        self._bytes.copy_(torch.frombuffer(bytearray(encoded), dtype=torch.uint8))


@dataclass
class Record:
    """Where a callback's fits are charged."""

    ledger: Path | None
    cap: Cap | None
    cohort: str
    weights_are_public: bool
    #: In place of this machine's, for made-up patients.
    throwaway: Register | None = field(default=None, repr=False)

    @property
    def register(self) -> Register:
        return self.throwaway or standing_register()

    @property
    def usual_ledger(self) -> Path:
        return self.register.ledgers(self.cap) / "local.ledger"

    def account(self, note: Note, budget: Budget, patients: Sequence[Person]) -> Account:
        binding = self._binding(note, patients)
        exposed = [start["study"] for start in note["starts"] if not start["private"]]
        binding.require_unexposed("The module's weights", exposed, self.weights_are_public)
        return binding.account(note["run"], budget, Purpose.DPSGD)

    def statement(self, note: Note) -> SiteStatement:
        """The patients are those that the ledger lists, as another process may have trained."""
        binding = self._binding(note, ())
        if not (binding.path.exists() and (run := binding.open().declared(note["run"]))):
            raise MedprivError("There is no statement before the fit has taken a step.")
        return Account(binding, run).statement(note["patients"])

    def _binding(self, note: Note, patients: Sequence[Person]) -> LedgerBinding:
        starts = [study for origin in origins_of(note) for study in origin.studies or ()]
        about, inherited = {"study": note["run"], "starts": starts}, Inherited.of(origins_of(note))
        path = Path(note["ledgers"][-1])
        # Each fit of an earlier release had a ledger of its own, beside those of unrelated fits.
        is_capped = bool(self.cap) or (path.exists() and Ledger(path).cap != Cap())
        own = about, inherited, is_capped
        return LedgerBinding(path, self.cap, None, patients, self.register, *own)


def origins_of(note: Note) -> tuple[Origin, ...]:
    starts = (Provenance(**start) for start in note["starts"])
    return tuple(s.origin("model", f"the weights of run {s.study[:8]}", s.digest()) for s in starts)


def provenance_of(account: Account, note: Note) -> Provenance:
    spent = [history.spent for history in account.histories]
    cost = {"epsilon": max(spent).epsilon, "delta": max(each.delta for each in spent)}
    return Provenance(private=True, study=note["run"], includes=account.run.about["starts"], **cost)


def charges_by_run(paths: Iterable[Path]) -> dict[str, int]:
    """Where a ledger was copied, the longer record counts."""
    charges: dict[str, int] = {}
    for path in paths:
        with Ledger(path).tables() as tables:
            charges |= {
                r: max(charges.get(r, 0), tables.position(r).released) for r in tables.lists()
            }
    return charges


def locate_ledgers(saved: Note, standing: Path | None) -> list[Path]:
    """Return the ledgers behind a checkpoint, refusing if they know less than it does."""
    named = [*map(Path, saved["ledgers"]), *filter(None, [standing])] if saved else []
    known = charges_by_run(paths := [path for path in dict.fromkeys(named) if path.exists()])
    if any(known.get(run, 0) < count for run, count in saved.get("releases", {}).items()):
        raise MedprivError(
            f"The checkpoint's privacy ledger ({', '.join(saved['ledgers'])}) is missing or older "
            "than the checkpoint. If it has moved, pass its new path as ledger=."
        )
    own = charges_by_run([standing]).get(saved["run"]) if standing and standing in paths else None
    if own is not None and own < known[saved["run"]]:
        raise MedprivError(
            f"{standing} is an outdated copy of this run's ledger. Use the original."
        )
    return paths


def runs_behind(saved: Note, ledgers: Iterable[Path], besides: str) -> list[Provenance]:
    """A checkpoint of an earlier release lists the runs that its weights have been in."""
    wanted = saved.get("releases", {}).keys() - {besides}
    runs = (run for path in ledgers for run in map(Ledger(path).declared, wanted) if run)
    costs = ((run.id, run.budget.epsilon, run.budget.delta) for run in runs if run.budget.delta)
    return [Provenance(private=True, study=run, epsilon=e, delta=d) for run, e, d in costs]
