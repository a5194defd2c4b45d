"""The standing record of one machine: who took part in which run, in whichever ledger.

Ledgers hold the charges, and each is whole without this. The register copies their runs and
indexes them by person, so a patient's total does not depend on which ledger a run names. It also
knows how far each run got, which shows up a ledger that was restored from a backup.
"""

import os
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_data_path

from medpriv.privacy.budget import budget_from_dict
from medpriv.privacy.journal import Append, Fact, Journal
from medpriv.privacy.ledger import Ledger, ledgers_in
from medpriv.privacy.lifetime import Entry
from medpriv.privacy.people import SCAN, Marks, Person, is_keyed
from medpriv.privacy.provenance import MARK_BYTES, Provenance, distinct
from medpriv.privacy.statement import Purpose
from medpriv.privacy.tables import Cap, Run, Tables, now
from medpriv.support.errors import MedprivError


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
        self.home = home
        self.journal = Journal(home / "register.sqlite", self._learn, self._forget)
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return register_in, (self.home,)

    def ledgers(self, cap: Cap | None = None) -> Path:
        """Return the folder for runs that name none. A ledger has one cap, so each has its own."""
        below = f"cap-{cap.epsilon or 0!r}-{cap.delta or 0!r}" if cap else ""
        return self.home / "ledgers" / below

    @contextmanager
    def locked(self, folder: Path) -> Iterator[None]:
        """Keep other runs from entering, also those of another home that shares these ledgers."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.home / ".register.lock"), FileLock(folder / ".ledgers.lock"):
            yield

    def read(self, paths: Iterable[Path] = ()) -> list[str]:
        """Learn the runs in these ledgers, and return the ledgers' ids."""
        with self.journal.reading():
            if not self._stamps:  # The register may be lost, or older than the home's ledgers.
                self._stamps[self.home] = (), ""
                self.read(ledgers_in(self.ledgers(), below=True))
            return [self._read(path) for path in paths]

    def runs_of(self, person: Person, sites: Collection[str] | None = None) -> set[int]:
        """Return a person's places in ``entries``.

        Hospitals give their own IDs. So one that asks names its own ledgers as ``sites``, and an
        ID that another hospital listed does not count.
        """
        keyed = (person.keyed_mark(key) for key in self._keys) if person.name else ()
        marks, found = [*person.marks, *keyed], set[int]()
        for mark in marks:
            for listing in self._listings_with.get(mark, ()):
                site, own = self._listings[listing]
                is_theirs = sites is None or not site or site in sites or mark.startswith(SCAN)
                if is_theirs and listing not in found:
                    found.add(listing)
                    marks += own
        return set().union(*(self._entries_of[listing] for listing in found))

    def adopt(self, unlisted: Iterable[int], patients: Sequence[Person]) -> None:
        """Tie these patients' marks to their runs in earlier formats, which then follow them."""
        everyone = [person.marks for person in patients]
        keyed = ((*p.marks, p.keyed_mark(key)) for key in self._keys for p in patients)
        known = [m for m in keyed if m[-1] in self._listings_with and ("", m) not in self._numbers]
        if known or (unlisted and everyone):
            with self.journal.writing() as append:
                self._list(append, {}, "", known)
                for entry in map(self.entries.__getitem__, unlisted):
                    self._list(append, {"ledger": entry.ledger, "run": entry.run.id}, "", everyone)

    def patients_in(self, places: Iterable[int]) -> list[Marks]:
        wanted, pairs = {*places}, zip(self._listings, self._entries_of, strict=True)
        return [marks for (_, marks), own in pairs if not wanted.isdisjoint(own)]

    def note(self, fact: Fact, numbers: bytes = b"") -> None:
        with self.journal.writing() as append:
            append(fact, numbers)

    def note_product(self, marks: Collection[bytes], provenance: Provenance) -> None:
        if marks:
            self.note({"made": provenance.model_dump()}, b"".join(sorted(marks)))

    def recognise(self, marks: Collection[bytes]) -> list[Provenance]:
        """Return the studies that made any part of some weights or labels."""
        with self.journal.reading():
            return distinct(
                Provenance(**made)
                for made, own in self._products
                if any(own[at : at + MARK_BYTES] in marks for at in range(0, len(own), MARK_BYTES))
            )

    def put_aside(self, study: str, by: str, reason: str = "") -> list[Entry]:
        """Stop counting a study that never left, on the word of ``by``. ``study`` may be cut."""
        self.read()
        if len(found := {e.run.study for e in self.entries if e.run.study.startswith(study)}) != 1:
            raise MedprivError(
                f"{len(found)} runs on record are named {study}; see medpriv ledger."
            )
        (study,) = found
        own = [entry for entry in self.entries if entry.run.study == study]
        if any(e.run.about.get("sent") or e.run.purpose == Purpose.START for e in own):
            raise MedprivError(f"Run {study[:8]} was sent to others, so it cannot be set aside.")
        for later in (entry.run for entry in self.entries):
            if study in later.about.get("starts", ()) and later.study not in self.set_aside:
                raise MedprivError(
                    f"Run {later.study[:8]} was built on run {study[:8]}. Set that aside first."
                )
        if study not in self.set_aside:
            note = {"set_aside": study, "by": by, "reason": reason, "date": now()}
            self.note(note)
            for path in {entry.path for entry in own}:
                with suppress(MedprivError), Ledger(path).tables(write=True) as tables:
                    tables.add_note(note)
        return own

    def require_not_set_aside(self, studies: Iterable[str]) -> None:
        self.read()
        for study in self.set_aside.keys() & {*studies}:
            raise MedprivError(
                f"Run {study[:8]} was set aside as never leaving this hospital, so it cannot go "
                "on, and nothing that it made can be used in another run."
            )

    def _forget(self) -> None:
        self.entries: list[Entry] = []
        #: The places in ``entries`` by ledger, and then by run.
        self.places: dict[str, dict[str, int]] = defaultdict(dict)
        self.unlisted: list[int] = []
        #: Who set each study aside, and when.
        self.set_aside: dict[str, Fact] = {}
        #: The runs that drew seeded noise.
        self.insecure: set[str] = set()
        # A listing is one patient as some runs knew them, with the ledger if it is a hospital's.
        self._listings: list[tuple[str, Marks]] = []
        self._numbers: dict[tuple[str, Marks], int] = {}
        self._listings_with: dict[str, list[int]] = defaultdict(list)
        self._entries_of: list[list[int]] = []
        self._keys: set[str] = set()
        self._lists: set[tuple[str, str, str]] = set()
        self._products: list[tuple[Mapping[str, Any], bytes]] = []
        self._stamps: dict[Path, tuple[object, str]] = {}

    def _read(self, path: Path) -> str:
        status = path.stat()
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if self._stamps.get(path, (None,))[0] != stamp:
            with (ledger := Ledger(path)).tables() as tables:
                if next(self._news(tables), None):
                    with self.journal.writing() as append:
                        for news in self._news(tables):
                            self._copy(append, news, tables, path)
            self._stamps[path] = stamp, ledger.id
        return self._stamps[path][1]

    def _news(self, tables: Tables) -> Iterator[Fact]:
        for run, listed in tables.lists().items():
            if (tables.id, run, listed) not in self._lists:
                yield {"ledger": tables.id, "run": run, "list": listed}
        for note in tables.notes():
            if "set_aside" in note and note["set_aside"] not in self.set_aside:
                yield note

    def _copy(self, append: Append, news: Fact, tables: Tables, path: Path) -> None:
        if "run" not in news:
            return append(news, b"")
        run, patients = tables.run(news["run"]), tables.patients(news["run"])
        key = tables.key if any(map(is_keyed, patients)) else ""
        own: dict[str, Any] = {"path": str(path), "cap": astuple(tables.cap), "key": key}
        own |= {
            "purpose": run.purpose,
            "budget": asdict(run.budget),
            "started": run.started,
            "about": run.about,
        }
        self._list(
            append, {**news, **own}, tables.id if key or run.about.get("sent") else "", patients
        )
        if not run.secure:
            append({"insecure": run.id}, b"")

    def _list(self, append: Append, fact: Fact, site: str, patients: Sequence[Marks]) -> None:
        new = [marks for marks in patients if (site, marks) not in self._numbers]
        known = [self._numbers[site, marks] for marks in patients if (site, marks) in self._numbers]
        append({**fact, "site": site, "new": new}, array("I", known).tobytes())

    def _learn(self, fact: Fact, numbers: bytes) -> None:
        if "made" in fact:
            self._products.append((fact["made"], numbers))
        elif "set_aside" in fact:
            self.set_aside[fact["set_aside"]] = fact
        elif "insecure" in fact:
            self.insecure.add(fact["insecure"])
        else:
            places = [self._enter(fact)] if "run" in fact else []
            for listing in array("I", numbers):
                self._entries_of[listing] += places
            for marks in map(tuple, fact["new"]):
                self._numbers[fact["site"], marks] = listing = len(self._listings)
                self._listings.append((fact["site"], marks))
                self._entries_of.append([*places])
                for mark in marks:
                    self._listings_with[mark].append(listing)

    def _enter(self, fact: Fact) -> int:
        ledger, name, place = fact["ledger"], fact["run"], len(self.entries)
        if "list" in fact:
            self._lists.add((ledger, name, fact["list"]))
            self._keys.update(filter(None, [fact["key"]]))
        if self.places[ledger].setdefault(name, place) == place:
            run = Run(name, budget_from_dict(fact["budget"]), fact["purpose"], about=fact["about"])
            run, cap = replace(run, started=fact["started"]), Cap(*fact["cap"])
            self.entries.append(Entry(Path(fact["path"]), ledger, cap, run, bool(fact["list"])))
            self.unlisted += [] if fact["list"] else [place]
        return self.places[ledger][name]
