"""The standing record of one machine: who took part in which run, in whichever ledger.

Ledgers hold the charges, and each is whole without this. The register copies their runs and
indexes them by person, so a patient's total does not depend on which ledger a run names. It also
knows how far each run got, which shows up a ledger that was restored from a backup.
"""

import logging
import os
import time
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from filelock import FileLock
from platformdirs import user_data_path

from medpriv.privacy.journal import Append, Fact, Journal
from medpriv.privacy.ledger import Ledger, ledgers_in
from medpriv.privacy.lifetime import Entry
from medpriv.privacy.listings import Listings
from medpriv.privacy.people import Marks, is_keyed
from medpriv.privacy.provenance import Provenance, distinct
from medpriv.privacy.records import Cap, Purpose, Run, RunRow, Withdrawn, now
from medpriv.support.errors import MedprivError
from medpriv.support.files import writing

# A file's times move in ticks, so they cannot show a write that comes this soon after another.
_TICK_NS = 20_000_000
_COPIED_AT_ONCE = 25
_REBUILT = (
    "Warning: %s was missing, and has been made again from the ledgers. It no longer knows which "
    "weights and labels medpriv made, nor any ledger that is gone. Restore a backup if you have "
    "one. If not, repeat any medpriv ledger --import."
)
_log = logging.getLogger("medpriv")
# All of a ledger's runs share these.
_path, _cap = lru_cache(Path), lru_cache(Cap)


def home_folder() -> Path:
    chosen = os.environ.get("MEDPRIV_HOME")
    return Path(chosen).expanduser().absolute() if chosen else user_data_path("medpriv", False)


def standing_register() -> "Register":
    return register_in(home_folder())


@lru_cache(maxsize=4)
def register_in(home: Path) -> "Register":
    """A process reads each register once, and after that only its new rows."""
    return Register(home)


class Register:
    """The runs, patients and products that one home folder knows of."""

    def __init__(self, home: Path) -> None:
        self.home = home.absolute()
        # Kept apart, so that a register that is lost or restored can find them all again.
        self._paths_elsewhere = self.home / "ledgers-elsewhere.txt"
        self.journal = Journal(self.home / "register.sqlite", self._learn, self._forget)

    def __reduce__(self) -> tuple[Any, ...]:
        return register_in, (self.home,)

    def ledgers(self, cap: Cap | None = None) -> Path:
        """Return the folder for runs that name none. A ledger has one cap, so each has its own."""
        below = f"cap-{float(cap.epsilon or 0)}-{float(cap.delta or 0)}" if cap else ""
        return self.home / "ledgers" / below

    def is_writable(self) -> bool:
        nearest = next(
            folder for folder in (self.home, *self.home.parents) if os.access(folder, os.F_OK)
        )
        files = filter(os.path.exists, [nearest, self.journal.path])
        return nearest.is_dir() and all(os.access(each, os.W_OK) for each in files)

    def require_writable(self) -> None:
        if not self.is_writable():
            raise MedprivError(
                f"{self.home}: the standing record of privacy spending cannot be written here. "
                "Allow that, or set MEDPRIV_HOME to a lasting folder that does. Move any record "
                "there first: an empty folder knows of no spending."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs from entering, and from raising a count."""
        self.require_writable()
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.home / ".register.lock"):
            yield

    def read(self, paths: Iterable[Path] = (), *, afresh: bool = False) -> list[str]:
        """Learn the runs in these ledgers, and return the ledgers' ids."""
        with self.journal.reading():
            if not self._is_loaded:
                self._load()
            return [self._read(path.absolute(), afresh) for path in paths]

    def read_folder(self, folder: Path, study: str, *, afresh: bool = False) -> dict[str, Path]:
        """Learn a folder's ledgers, and return them by id. A ``study``'s sites share one look."""
        with self.journal.reading():
            if afresh or not study or self._looks.get(folder, ("",))[0] != study:
                paths = ledgers_in(folder)
                self._looks[folder] = study, dict(zip(self.read(paths), paths, strict=True))
            return self._looks[folder][1]

    def paths(self, ledger: str) -> list[Path]:
        """Return where a ledger and its copies are, as far as is known."""
        return sorted(filter(Path.exists, self._paths.get(ledger, ())))

    def tie(self, hospital: str, patients: Collection[Marks], places: Iterable[int] = ()) -> None:
        """List these patients, and put them in runs whose ledgers do not list them."""
        runs = {at: (self.entries[at].ledger, self.entries[at].id) for at in places}
        if new := [marks for marks in patients if not self.listings.has(hospital, marks, runs)]:
            with self._writing() as append:
                self._list(append, {"runs": list(runs.values())}, hospital, new)

    def note(self, fact: Fact, numbers: bytes = b"") -> None:
        with self._writing() as append:
            append(fact, numbers)

    def note_product(self, marks: Collection[bytes], provenance: Provenance) -> None:
        if marks:
            self.note({"made": provenance.model_dump()}, b"".join(sorted(marks)))

    def recognise(self, marks: Collection[bytes]) -> list[Provenance]:
        """Return the studies that made any part of some weights or labels."""
        wanted = set(array("Q", b"".join(marks)))
        with self.journal.reading():
            found = (made for made, own in self._products if not wanted.isdisjoint(array("Q", own)))
            return distinct(Provenance(**made) for made in found)

    def put_aside(self, study: str, by: str, reason: str = "") -> list[Entry]:
        """Stop counting a study that never left, on the word of ``by``. ``study`` may be cut."""
        with self.locked():
            self.read()
            own = [entry for entry in self.entries if entry.run.study.startswith(study)]
            if len(found := {entry.run.study for entry in own}) != 1:
                raise MedprivError(
                    f"{len(found)} runs on record are named {study}; see medpriv ledger."
                )
            (study,) = found
            if any(_may_have_left(entry.run) for entry in own):
                raise MedprivError(
                    f"Run {study[:8]} was sent to others, or its ledger cannot show that it was "
                    "not. So it cannot be set aside."
                )
            for later in (entry.run for entry in self.entries):
                if study in later.about.get("starts", ()) and later.study not in self.set_aside:
                    raise MedprivError(
                        f"Run {later.study[:8]} was built on run {study[:8]}. Set that aside first."
                    )
            if study not in self.set_aside:
                self.note({"set_aside": study, "by": by, "reason": reason, "date": now()})
            for path in {path for entry in own for path in self.paths(entry.ledger)}:
                with Ledger(path).tables(write=True) as tables:
                    if self.set_aside[study] not in tables.notes():
                        tables.add_note(self.set_aside[study])
            return own

    def note_withdrawal(self, withdrawn: Withdrawn, path: Path, runs: Iterable[str]) -> int:
        """Copy a withdrawal to a ledger that lacks it, and count the answers that this deletes."""
        with self.locked():
            self.note_path(path)
            with Ledger(path).tables(write=True) as tables:
                if withdrawn.note() in tables.notes():
                    return 0
                tables.add_note(withdrawn.note())
                return sum(tables.drop_large_answers(run, 0) for run in runs)

    def require_not_set_aside(self, studies: Iterable[str]) -> None:
        self.read()
        for study in self.set_aside.keys() & {*studies}:
            raise MedprivError(
                f"Run {study[:8]} was set aside as never leaving this hospital. It cannot go on or "
                "be released, and nothing that it made can be used in another run."
            )

    def _forget(self) -> None:
        self.entries: list[Entry] = []
        #: The places in ``entries`` by ledger, and then by run.
        self.places: dict[str, dict[str, int]] = defaultdict(dict)
        #: The places of the runs that list nobody, by ledger.
        self.unlisted: dict[str, list[int]] = defaultdict(list)
        self.listings = Listings()
        #: The keys of the format 2 ledgers that list patients.
        self.keys: dict[str, str] = {}
        #: The ledgers from which a site of each name has sent answers.
        self.hospitals: dict[str, set[str]] = defaultdict(set)
        #: Who set each study aside, and when.
        self.set_aside: dict[str, Fact] = {}
        #: In ``listings``, the first has the place -1, the second -2, and so on.
        self.withdrawals: list[Withdrawn] = []
        #: The runs that drew seeded noise.
        self.insecure: set[str] = set()
        self._lists: set[tuple[str, str, str]] = set()
        self._products: list[tuple[Mapping[str, Any], bytes]] = []
        self._found: dict[Path, tuple[object, str]] = {}
        self._paths: dict[str, set[Path]] = defaultdict(set)
        self._looks: dict[Path, tuple[str, dict[str, Path]]] = {}
        self._elsewhere: set[Path] = set()
        self._is_loaded = False

    def _load(self) -> None:
        """Read every ledger that it knows of, since one may be newer than the register."""
        copied = {entry.path for entry in self.entries}
        if self._paths_elsewhere.is_file():
            lines = self._paths_elsewhere.read_bytes().split()
            self._elsewhere = {Path(os.fsdecode(unquote_to_bytes(line))) for line in lines}
        for path in (*ledgers_in(self.ledgers(), below=True), *sorted(self._elsewhere)):
            try:
                if os.access(path, os.F_OK):
                    self._read(path)
            except MedprivError as error:
                if path not in copied:
                    raise
                _log.warning("Warning: %s Runs in other folders use the register's copy.", error)
        if self.entries and not copied:
            _log.warning(_REBUILT, self.journal.path)
        self._is_loaded = True

    def _read(self, path: Path, afresh: bool = False) -> str:
        status = path.stat()
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if afresh or self._found.get(path, (None,))[0] != stamp:
            is_settled = abs(time.time_ns() - status.st_mtime_ns) > _TICK_NS
            with (ledger := Ledger(path, only_to_read=True)).tables() as tables:
                lists, notes = tables.lists(), tables.notes()
            if lists or notes:
                self.note_path(path)
            news = [each for each in lists.items() if (ledger.id, *each) not in self._lists]
            for at in range(0, len(news), _COPIED_AT_ONCE):
                self._copy(ledger, dict(news[at : at + _COPIED_AT_ONCE]))
            for note in notes:
                if "set_aside" in note and note["set_aside"] not in self.set_aside:
                    self.note(note)
                if "withdrawn" in note and Withdrawn.read(note) not in self.withdrawals:
                    self.note(note)
            self._found[path] = stamp if is_settled else None, ledger.id
            self._paths[ledger.id].add(path)
        return self._found[path][1]

    def note_path(self, path: Path) -> None:
        """Remember a ledger that lies outside the home."""
        is_found_here = path.is_relative_to(self.ledgers()) and path.suffix == ".ledger"
        if not (is_found_here or path in self._elsewhere):
            self.require_writable()
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with writing(self._paths_elsewhere), self._paths_elsewhere.open("a") as stream:
                stream.write(f"\n{quote(os.fsencode(path))}")
            self._elsewhere.add(path)

    def _copy(self, ledger: Ledger, lists: Mapping[str, str]) -> None:
        with ledger.tables() as tables:
            runs = [(tables.run(name), tables.patients(name)) for name in lists]
        own = {"ledger": ledger.id, "path": str(ledger.path), "cap": astuple(ledger.cap)}
        with self._writing() as append:
            for run, patients in runs:
                key = tables.key if any(map(is_keyed, patients)) else ""
                fact = {"run": RunRow.of(run), "list": lists[run.id], "secure": run.secure}
                self._list(
                    append, own | fact | {"key": key}, ledger.id if run.is_sent else "", patients
                )

    def _writing(self) -> AbstractContextManager[Append]:
        self.require_writable()
        return self.journal.writing()

    def _list(self, append: Append, fact: Fact, hospital: str, patients: Iterable[Marks]) -> None:
        new, known = self.listings.encode(hospital, patients)
        append({**fact, "hospital": hospital, "new": new}, known)

    def _learn(self, fact: Fact, numbers: bytes) -> None:
        if "made" in fact:
            self._products.append((fact["made"], numbers))
        elif "set_aside" in fact:
            self.set_aside[fact["set_aside"]] = fact
        elif "withdrawn" in fact:
            self.withdrawals.append(own := Withdrawn.read(fact))
            listed = self.listings.encode(own.hospital, [own.marks])
            self.listings.add(own.hospital, *listed, [-len(self.withdrawals)])
            if own.site:
                self.hospitals[own.site].add(own.hospital)
        elif "insecure" in fact:
            self.insecure.add(fact["insecure"])
        else:
            tied = [self.places[ledger][run] for ledger, run in fact.get("runs", ())]
            places = [self._enter(fact)] if "run" in fact else tied
            self.listings.add(fact["hospital"], map(tuple, fact["new"]), numbers, places)

    def _enter(self, fact: Fact) -> int:
        ledger, run, listed = fact["ledger"], RunRow(*fact["run"]).read(), fact["list"]
        self._lists.add((ledger, run.id, listed))
        if fact["key"]:
            self.keys[ledger] = fact["key"]
        if "site" in run.about:
            self.hospitals[run.about["site"]].add(ledger)
        if not fact["secure"]:
            self.insecure.add(run.id)
        if run.id not in (places := self.places[ledger]):
            places[run.id] = len(self.entries)
            path, cap = _path(fact["path"]), _cap(*fact["cap"])
            self.entries.append(Entry(path, ledger, cap, run, is_listed=bool(listed)))
            if not listed:
                self.unlisted[ledger].append(places[run.id])
        return places[run.id]


def _may_have_left(run: Run) -> bool:
    """Earlier releases did not note what a site sent out, but it never sent these."""
    stayed = run.purpose.startswith((Purpose.DPSGD, Purpose.POOLED_DPSGD, Purpose.KMEANS))
    return not (run.is_on_one_machine or (stayed and not run.is_sent))
