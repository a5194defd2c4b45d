"""The callback's side of the standing record: its ledger, and what its weights have cost."""

import json
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from medpriv.privacy.account import Account, LedgerBinding
from medpriv.privacy.budget import Budget
from medpriv.privacy.ledger import Ledger, ledgers_in
from medpriv.privacy.people import Person
from medpriv.privacy.provenance import Inherited, Origin, Provenance, distinct, refuse_adapted
from medpriv.privacy.records import Cap, Purpose
from medpriv.privacy.register import Register, standing_register
from medpriv.privacy.site_statement import SiteStatement
from medpriv.support.errors import MedprivError

_NOTE_BYTES, _LOADED = 2**16, "_medpriv_loaded"
#: A run in plain values, as checkpoints keep it. Its own ledger is the last of its ``ledgers``.
#: ``starts`` made its first weights, and ``made`` is what its own have cost. A checkpoint of an
#: earlier release has neither: the runs ``behind`` its weights count for the patients instead.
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

    def resumed(self, saved: Note, plan: str) -> Note | None:
        """Return the note of a checkpoint's run, if it can go on with this plan."""
        ledgers, run = self._ledgers_of(saved), saved["run"]
        held = {path: runs[run] for path, runs in ledgers.items() if run in runs}
        if saved["plan"] != plan or not held or self.ledger not in (None, *held):
            return None
        own = self.ledger or max(held, key=held.__getitem__)
        if held[own] < max(held.values()):
            raise MedprivError(f"{own} is an outdated copy of this run's ledger. Use the original.")
        behind = saved.get("behind", list(saved["releases"]))
        paths = [str(path) for path in ledgers if behind and path != own]
        note = {"run": run, "plan": plan, "steps": saved["steps"], "ledgers": [*paths, str(own)]}
        return note | {"starts": saved.get("starts", []), "behind": behind}

    def begun(
        self, plan: str, steps: int, marks: Collection[bytes], loaded: Iterable[Note]
    ) -> Note:
        """Return the note of a new run, whose weights have these marks and ``loaded`` notes."""
        starts, behind, paths = self.register.recognise(marks), [], []
        for saved in loaded:
            if "made" in saved:
                own = [saved["made"]] if any(saved["releases"].values()) else saved["starts"]
                starts += [Provenance(**each) for each in own]
            else:
                behind += saved["releases"]
                paths += [str(path) for path in self._ledgers_of(saved) if path != self._usual]
        note = {"run": secrets.token_hex(16), "plan": plan, "steps": steps, "behind": behind}
        made = [each.model_dump(mode="json") for each in distinct(starts)]
        return note | {"starts": made, "ledgers": [*paths, str(self._usual)]}

    def withdrawn(self, patients: Sequence[Person], saved: Note) -> tuple[set[Person], int]:
        """Return those who have withdrawn, and how many a checkpoint's run must count as empty."""
        register = self.register
        binding = LedgerBinding(self._usual, patients=patients, register=register)
        gone = {*binding.withdrawn()}
        with register.journal.reading():
            places = (at for at, each in enumerate(register.entries) if each.id == saved.get("run"))
            listed = [Person("", marks) for marks in register.listings.patients_in(places)]
        empty = len(replace(binding, patients=listed).withdrawn())
        return gone, empty if len(patients) - len(gone) + empty == saved.get("patients") else 0

    def require_apart(
        self, training: Sequence[Person], validation: Sequence[Person], note: Note
    ) -> None:
        """Refuse a patient in both sets, who would pay for both."""
        known = {patient.marks for patient in training}
        if both := [patient for patient in validation if patient.marks in known]:
            raise MedprivError(
                f"{len(both)} patient(s), such as {both[0].name or 'the first'}, are in both "
                "patient_ids and validation_ids. Split the items by patient. If these are "
                "different people, give them different IDs."
            )
        with self._binding(note, everyone := [*training, *validation]).view() as view:
            view.require_distinct(everyone)

    def account(
        self, note: Note, budget: Budget, patients: Sequence[Person], *, validating: bool = False
    ) -> Account:
        binding, register = self._binding(note, patients), self.register
        with binding.view() as view:
            if view.keys(self.cohort) and not all(patient.name for patient in patients):
                raise MedprivError(
                    "This callback was pickled, which dropped its patient_ids, and the ledgers of "
                    "an earlier release know patients only by those. Create it in this process, "
                    "or give patient_ids as a key."
                )
            if behind := note["behind"]:
                ledgers = register.read(filter(Path.exists, map(Path, note["ledgers"])))
                places = (register.places[ledger].get(run) for ledger in ledgers for run in behind)
                view.adopt(patients, [place for place in places if place is not None])
        refuse_adapted("The module's weights", (Provenance(**start) for start in note["starts"]))
        exposed = [start["study"] for start in note["starts"] if not start["private"]]
        binding.require_unexposed("The module's weights", exposed, self.weights_are_public)
        if validating:
            return binding.account(validation_run(note), budget, Purpose.DPSGD_VALIDATION)
        return binding.account(note["run"], budget, Purpose.DPSGD)

    def statement(self, note: Note) -> SiteStatement:
        """The patients are those on record, as another process may have trained."""
        binding = self._binding(note, ())
        if not (binding.path.exists() and (run := binding.open().declared(note["run"]))):
            raise MedprivError("There is no statement before the fit has taken a step.")
        return Account(binding, run).statement(note["patients"])

    def validation_statement(self, note: Note) -> SiteStatement | None:
        """There is none before the first validation, since nothing depends on its patients."""
        binding = self._binding(note, ())
        run = binding.open().declared(validation_run(note))
        return Account(binding, run).statement(note["validation_patients"]) if run else None

    @property
    def _usual(self) -> Path:
        return self.ledger or self.register.ledgers(self.cap) / "local.ledger"

    def _binding(self, note: Note, patients: Sequence[Person]) -> LedgerBinding:
        origins, path = origins_of(note), Path(note["ledgers"][-1])
        starts = {*note["behind"], *(study for each in origins for study in each.studies or ())}
        about = {"study": note["run"], "starts": sorted(starts - {note["run"]})}
        # Earlier releases gave each fit a ledger of its own, beside those of unrelated fits. They
        # took a folder's ledgers together only if one had a cap.
        caps = (Ledger(each, only_to_read=True).cap for each in ledgers_in(path.parent))
        is_capped = bool(self.cap) or any(cap != Cap() for cap in caps)
        own = self.register, about, Inherited.of(origins), is_capped
        return LedgerBinding(path, self.cap, None, patients, *own)

    def _ledgers_of(self, saved: Note) -> dict[Path, dict[str, int]]:
        """Return each run's charges in a checkpoint's ledgers. Refuse if it knows of more."""
        found = {}
        for path in filter(Path.exists, [*map(Path, saved["ledgers"]), self._usual]):
            with Ledger(path, only_to_read=True).tables() as tables:
                runs = tables.lists().keys() & {saved["run"], *saved["releases"]}
                found[path] = {run: tables.position(run).released for run in runs}
        for run, count in saved["releases"].items():
            if count > max((runs.get(run, 0) for runs in found.values()), default=0):
                raise MedprivError(
                    f"The checkpoint's privacy ledger ({', '.join(saved['ledgers'])}) is missing "
                    "or older than the checkpoint. If it has moved, pass its new path as ledger=."
                )
        return found


def origins_of(note: Note) -> tuple[Origin, ...]:
    starts = (Provenance(**start) for start in note["starts"])
    return tuple(s.origin("model", f"the weights of run {s.study[:8]}", s.digest()) for s in starts)


def validation_run(note: Note) -> str:
    return f"{note.get('run')} validation"


def provenance_of(note: Note, *accounts: Account) -> Provenance:
    """The weights depend on validation patients too, whose scores may have steered training."""
    spent = [history.spent for account in accounts for history in account.histories]
    run = accounts[0].run
    costs = [*spent, *origins_of(note)]
    cost = {key: max(getattr(each, key) or 0 for each in costs) for key in ("epsilon", "delta")}
    return Provenance(private=True, study=run.id, includes=run.about["starts"], **cost)


def tag_as_loaded(module: torch.nn.Module, saved: Note) -> None:
    """Let a later fit know of a checkpoint that the register may not, also from any one part."""
    for part in module.modules():
        vars(part)[_LOADED] = json.dumps(saved)


def loaded_notes(module: torch.nn.Module) -> list[Note]:
    tags = {vars(part).get(_LOADED) for part in module.modules()}
    return list(map(json.loads, sorted(filter(None, tags))))
