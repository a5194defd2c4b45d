"""A patient's withdrawal: recording it, and deleting what was kept of them."""

import logging
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from medpriv.privacy.lifetime import Entry, History
from medpriv.privacy.people import Person
from medpriv.privacy.records import Withdrawn, now
from medpriv.protocol.cover import About
from medpriv.site.config import SiteConfig
from medpriv.site.forgetting import forget_caches, forget_work
from medpriv.site.roll import Patient, Roll
from medpriv.support.errors import MedprivError
from medpriv.support.files import exclusive_folder
from medpriv.support.scratch import claimed, lasting_scratch

_WAITING = "The withdrawal is recorded. Waiting for the work in %s to stop, to delete their files."


@dataclass(frozen=True)
class Withdrawal:
    """What withdrawing one patient did."""

    patient: Patient
    #: Whether they had not withdrawn before.
    is_new: bool
    #: Their cached scans and features, and the teachers and updates that learned from them.
    deleted: Sequence[Path]
    #: How many stored answers that held them were deleted from ledgers.
    answers: int
    #: If not, a round was at work, and deletes their files when it ends.
    is_finished: bool

    @property
    def releases(self) -> list[Entry]:
        """The runs that they are already in. ``study_of`` says who got each."""
        return [each for each in self.patient.runs if each.is_exposure or not each.is_inherited]


def study_of(entry: Entry) -> About:
    """Return a run's name, purpose, approval and recipients. Older runs have none."""
    return About(**entry.run.about.get("cover", {}))


def withdraw(
    config: SiteConfig | Roll, patient: str, by: str, reason: str = "", *, wait: bool = True
) -> Withdrawal:
    """Record it at once. Then wait for any round at work, and delete what was kept of them.

    Without ``wait``, a site's round that is at work is left to delete it.
    """
    roll = Roll.of(config)
    if not by.strip():
        raise MedprivError("Name who records this withdrawal.")
    if not (person := roll.find(patient, by_scans=True)):
        raise MedprivError(
            f"Nobody has the ID {patient!r}, in {roll.manifest} or in any run on record. Nothing "
            "was withdrawn."
        )
    ledger, register = roll.opened(), roll.ledger.register
    with register.locked():
        earlier = roll.records([person])[0].history.withdrawals
        if {*person.marks}.difference(*(each.marks for each in earlier)):
            where = (ledger.id, roll.site.name) if roll.site else ()
            register.note(Withdrawn(person.marks, now(), by, reason, *where).note())
    (record,) = roll.records([person])
    answers, deleted, is_held = _copy_to_ledgers(roll, record.history), [], True
    if roll.site:
        with _waiting_for(roll.folder, wait) as is_held:
            deleted += forget_at_site(roll, is_locked=True) if is_held else []
    runs = (*record.runs, *record.history.set_aside)
    studies = {Path(each.run.about["folder"]) for each in runs if "folder" in each.run.about}
    for private in sorted(studies | (set() if roll.site else {roll.folder.resolve()})):
        if (private / "run.json").exists():
            with _waiting_for(private), claimed(private, private / "scratch"):
                deleted += forget_in(roll, [*private.glob("sites/*")])
    return Withdrawal(record, not earlier, deleted, answers, is_held)


def forget_at_site(
    roll: Roll, gone: Collection[str] = (), *, is_locked: bool = False
) -> list[Path]:
    """Finish every withdrawal at a site. ``gone`` adds the IDs that only their scans give away."""
    assert roll.site is not None
    cache = lasting_scratch(roll.folder, roll.site.scratch)
    for left in cache.glob("*/tmp*") if is_locked else ():  # A killed worker's copies of scans.
        shutil.rmtree(left)
    kept = roll.rows.keys() - roll.withdrawn(roll.named(roll.rows)) - {*gone}
    return forget_caches(cache, kept) + forget_in(roll, [*roll.folder.glob("studies/*")], gone)


def forget_in(roll: Roll, folders: Sequence[Path], gone: Collection[str] = ()) -> list[Path]:
    return forget_work(folders, lambda names: roll.withdrawn(roll.named(names)).union(gone))


def mend_ledger(roll: Roll) -> None:
    """Copy a site's withdrawals to its ledger, which a crash or a backup may have left without."""
    ledger, register = roll.opened(), roll.ledger.register
    with ledger.tables() as tables:
        noted = tables.notes()
    with roll.ledger.view() as view:
        own = (each for each in register.withdrawals if each.hospital in ("", ledger.id))
        histories = view.histories([Person("", w.marks) for w in own if w.note() not in noted])
    for history in histories:
        _copy_to_ledgers(roll, history)


def _copy_to_ledgers(roll: Roll, history: History) -> int:
    register = roll.ledger.register
    runs: dict[Path, list[str]] = {roll.ledger.path.absolute(): []}
    for entry in (*history.entries, *history.set_aside):
        for path in register.paths(entry.ledger):
            runs.setdefault(path, []).append(entry.id)
    notes = history.withdrawals
    return sum(register.note_withdrawal(note, *own) for own in runs.items() for note in notes)


@contextmanager
def _waiting_for(folder: Path, wait: bool = True) -> Iterator[bool]:
    with ExitStack() as stack:
        is_held = True
        try:
            stack.enter_context(exclusive_folder(folder, folder / "scratch"))
        except MedprivError:
            if is_held := wait:
                logging.getLogger("medpriv").warning(_WAITING, folder)
                stack.enter_context(exclusive_folder(folder, folder / "scratch", wait=True))
        yield is_held
