"""The patients of a site or a study, and what is on record of each. It needs no folder's lock."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.lifetime import Entry, History
from medpriv.privacy.people import Person
from medpriv.privacy.records import Cap, Withdrawn
from medpriv.site.config import SiteConfig
from medpriv.support.errors import MedprivError
from medpriv.support.files import read_json, write_json
from medpriv.support.identities import Identities
from medpriv.volumes.checks import Survey, survey_cases
from medpriv.volumes.identities import dicom_ids
from medpriv.volumes.manifest import Case, parse_manifest

FORMAT = 1
_log = logging.getLogger("medpriv")


@dataclass(frozen=True)
class Patient:
    """What is on record of one person."""

    #: Their ID in the manifest, or else the one that was asked for.
    id: str
    #: Empty if the manifest does not list them.
    split: str
    history: History = field(repr=False)
    cap: Cap = field(repr=False)

    @property
    def spent(self) -> float:
        """Their epsilon. It is infinite once they were public, or used without noise."""
        return float("inf") if self.history.exposures else self.history.spent.epsilon

    @property
    def left(self) -> float:
        """The epsilon that one more run may have. It is infinite without a cap."""
        return 0 if self.history.exposures or self.withdrawn else self.history.left(self.cap)

    @property
    def runs(self) -> Sequence[Entry]:
        return self.history.entries

    @property
    def withdrawn(self) -> Withdrawn | None:
        return next(iter(self.history.withdrawals), None)


@dataclass(frozen=True)
class Roll:
    """A manifest, and the record in which its IDs are looked up."""

    manifest: Path | None
    identities: Identities
    ledger: LedgerBinding
    #: The private folder in which work on them is kept.
    folder: Path
    #: Set for a hospital that answers on its own.
    site: SiteConfig | None = None

    @classmethod
    def of(cls, config: "SiteConfig | Roll") -> "Roll":
        if isinstance(config, Roll):
            return config
        cap, note = Cap.given(config.lifetime_epsilon, config.lifetime_delta), _note(config.folder)
        known = read_json(note, version=FORMAT)["ledger"] if note.exists() else None
        ledger = LedgerBinding(config.ledger, cap, known, about={"site": config.name, "sent": True})
        return cls(config.cases, config, ledger, config.folder, config)

    def opened(self) -> Ledger:
        """A site's folder remembers its ledger, so that a lost one is not quietly replaced."""
        ledger = self.ledger.open()
        if self.site and not self.ledger.known_id:
            write_json(_note(self.folder), {"format": FORMAT, "ledger": ledger.id})
        return ledger

    @cached_property
    def rows(self) -> dict[str, list[Case]]:
        """Each patient's cases. A fault in the manifest must not keep anyone from withdrawing."""
        rows: dict[str, list[Case]] = {}
        try:
            for case in parse_manifest(self.manifest)[0].cases if self.manifest else ():
                if not self.site or case.site == self.site.name:
                    rows.setdefault(case.patient, []).append(case)
        except MedprivError as error:
            _log.warning("Warning: %s", error)
        return rows

    def named(self, names: Iterable[str]) -> list[Person]:
        return [Person.of(name, self.identities.cohort) for name in names]

    def withdrawn(self, people: Sequence[Person]) -> set[str]:
        return {person.name for person in replace(self.ledger, patients=people).withdrawn()}

    def surveyed(
        self, cases: Sequence[Case], survey: Callable[[Sequence[Case]], Survey]
    ) -> tuple[Survey, set[str]]:
        """Check the files, and name those who have withdrawn. One known by ID is not opened."""
        gone = self.withdrawn(self.named({case.patient for case in cases}))
        found = survey([case for case in cases if case.patient not in gone])
        gone |= self.withdrawn([*found.people.values()])
        if gone:
            _log.warning("Warning: left out, as they have withdrawn: %s.", ", ".join(sorted(gone)))
        return found, gone

    def records(self, people: Sequence[Person]) -> list[Patient]:
        cap = Ledger(path, only_to_read=True).cap if (path := self.ledger.path).exists() else None
        with replace(self.ledger, patients=people).view() as view:
            found = {person: each for each in view.histories(people) for person in each.patients}
        splits = (self.rows[p.name][0].split if p.name in self.rows else "" for p in people)
        return [
            Patient(person.name, split, found[person], cap or self.ledger.cap or Cap())
            for person, split in zip(people, splits, strict=True)
        ]

    def find(self, name: str, *, by_scans: bool = False) -> Person | None:
        """Return a person with every mark that is known to be theirs, given any of their IDs.

        An ID in the manifest comes first, since it may also be another's DICOM PatientID.
        """
        own, as_dicom = Person.of(name, self.identities.cohort, [name]).marks
        listed = {person.marks[0]: person.name for person in self.named(self.rows)}
        marks = self._tied(name, [own]) | ({own} & listed.keys()) or self._tied("", [as_dicom])
        if not (marks := marks or self._tied("", self._in_headers(as_dicom), keep=True)):
            return None
        names = [listed[mark] for mark in sorted(marks & listed.keys(), key=own.__ne__)]
        if by_scans:
            marks |= self._tied("", self._in_files(names), keep=True)
        ordered = sorted(marks, key=lambda mark: (mark[0] != own[0], mark))
        return Person([*names, name][0], tuple(ordered), self.identities.cohort)

    def _tied(self, name: str, marks: Collection[str], *, keep: bool = False) -> set[str]:
        person = Person(name, tuple(marks), self.identities.cohort)
        with replace(self.ledger, patients=[person]).view() as view:
            return view.marks_of(person).union(marks if keep else ())

    def _in_headers(self, mark: str) -> list[str]:
        """Find a DICOM PatientID that no run has recorded. Return it with its one owner's ID."""
        owners = []
        for name, cases in self.rows.items() if self.identities.dicom_ids_are_unique else ():
            with suppress(MedprivError):
                ids = [each for case in cases for each in dicom_ids(case)]
                if mark in (person := Person.of(name, self.identities.cohort, ids)).marks:
                    owners.append(person)
        if len(owners) > 1:
            raise MedprivError(
                f"{owners[0].name} and {owners[1].name} share that DICOM PatientID. Give the ID "
                "that the manifest has."
            )
        return [each for owner in owners for each in owner.marks]

    def _in_files(self, names: Sequence[str]) -> list[str]:
        """Two other patients are read too, which shows up an atlas or an anonymiser's ID."""
        if not names:
            return []
        site = self.rows[names[0]][0].site
        others = (own for name, own in self.rows.items() if name not in names)
        near = [own[0] for own in islice((own for own in others if own[0].site == site), 2)]
        own = [replace(case, mask=None) for name in names for case in self.rows[name]]
        survey = survey_cases([*own, *near], identities=self.identities)
        for finding in (each for each in survey.findings[: len(own)] if not each.grid):
            _log.warning("Warning: %s That scan may not be recognised later.", *finding.faults[:1])
        return [m for name in names if name in survey.people for m in survey.people[name].marks]


def patients(config: SiteConfig | Roll) -> list[Patient]:
    """Return the manifest's patients, in its order. They are looked up by ID: no scan is read."""
    roll = Roll.of(config)
    return roll.records(roll.named(roll.rows))


def find_patient(config: SiteConfig | Roll, name: str) -> Patient | None:
    """Look a person up by any ID: the manifest's, an earlier one, or a DICOM PatientID."""
    roll = Roll.of(config)
    return roll.records([person])[0] if (person := roll.find(name)) else None


def _note(folder: Path) -> Path:
    return folder / "site.json"
