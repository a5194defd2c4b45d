"""Which of the register's runs count for the patients of one ledger."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from medpriv.privacy.lifetime import Entry, History
from medpriv.privacy.listings import Hospitals
from medpriv.privacy.people import Marks, Person
from medpriv.privacy.register import Register
from medpriv.support.errors import MedprivError

_DATE = attrgetter("date")


class View:
    """The register as seen from one ledger. It holds only within one ``journal.reading``.

    Args:
        own: The ledger's id, or nothing before it is created.
        beside: The ledgers in its folder, by id.
        site: The name of the hospital that asks, if it sends answers out from its own ledger.
        whole_folder: Whether runs that list nobody count from all of ``beside``.
    """

    def __init__(
        self,
        register: Register,
        own: str,
        beside: Mapping[str, Path],
        site: str | None,
        whole_folder: bool,
    ) -> None:
        self._register, self._own, self._beside, self._site = register, own, beside, site
        near = (
            each for each in register.unlisted if each == own or (whole_folder and each in beside)
        )
        #: The runs that count for every patient here, because they list nobody.
        self._unlisted = frozenset(at for each in near for at in register.unlisted[each])

    def histories(self, patients: Sequence[Person]) -> list[History]:
        """Return one history for each group of the patients who took part in the same runs."""
        groups = defaultdict[frozenset[int], list[Person]](list)
        found = self._register.listings.runs_of(map(self._marks, patients), self._hospitals)
        for patient, places in zip(patients, found, strict=True):
            groups[places].append(patient)
        return [self.history(places | self._unlisted, own) for places, own in groups.items()]

    def history(self, places: Iterable[int], patients: Sequence[Person] = ()) -> History:
        first = bisect_left(places := sorted(places), 0)
        withdrawals = sorted((self._register.withdrawals[~at] for at in places[:first]), key=_DATE)
        entries, aside = map(self._register.entries.__getitem__, places[first:]), []
        counted = sorted(entries, key=attrgetter("started"))
        if len(set(map(attrgetter("id"), counted))) < len(counted):
            counted = _once_each(counted)
        if studies := self._register.set_aside:
            aside = [entry for entry in counted if entry.study in studies]
            counted = [entry for entry in counted if entry.study not in studies]
        return History(tuple(counted), patients, tuple(aside), tuple(withdrawals))

    def marks_of(self, patient: Person) -> set[str]:
        """Return every mark that the record ties to a patient. A stranger has none."""
        return self._register.listings.marks_of(self._marks(patient), self._hospitals)

    def require_distinct(self, patients: Sequence[Person]) -> None:
        if twins := self._register.listings.twins([p.marks for p in patients], self._hospitals):
            first, second = (patients[at].name or "a patient" for at in twins)
            raise MedprivError(
                f"{first} and {second} were one patient in an earlier run, going by their scans or "
                "DICOM PatientIDs. One person would count as two, so give them one ID."
            )

    def adopt(self, patients: Sequence[Person], also: Iterable[int] = ()) -> None:
        """Tie the patients to their runs in earlier formats, which then follow their scans too."""
        hospital = "" if self._site is None else self._own
        keyed = [marks for p in patients if (marks := self._marks(p)) != p.marks]
        self._register.tie(hospital, keyed)
        if places := self._unlisted.union(also):
            self._register.tie(hospital, [patient.marks for patient in patients], places)

    def keys(self, cohort: str) -> list[str]:
        """Return the keys of the format 2 ledgers whose IDs may be these patients'.

        Such a ledger knows no cohorts, and takes an ID to be one person in its whole folder.
        """
        return self._near_keys if cohort or self._site is not None else self._all_keys

    def _marks(self, patient: Person) -> Marks:
        keyed = patient.keyed_marks(self.keys(patient.cohort))
        return (*patient.marks, *filter(self._register.listings.knows, keyed))

    @cached_property
    def _all_keys(self) -> list[str]:
        return list(self._register.keys.values())

    @cached_property
    def _near_keys(self) -> list[str]:
        keys = self._register.keys.items()
        return [key for ledger, key in keys if ledger == self._own or ledger in self._beside]

    @cached_property
    def _hospitals(self) -> Hospitals:
        if self._site is None:
            return None
        return {self._own, *self._beside, *self._register.hospitals.get(self._site, ())}


def _once_each(entries: list[Entry]) -> list[Entry]:
    """A study has one id in all its sites' ledgers, and a patient was at only one of them.

    Only hospitals that answered on their own may each have had the same person.
    """

    def rank(entry: Entry) -> tuple[bool, float, float]:
        return entry.is_listed, entry.epsilon, -(entry.cap.epsilon or math.inf)

    chosen = {entry.id: entry for entry in sorted(entries, key=rank)}
    return [entry for entry in entries if chosen[entry.id] is entry or entry.counts_apart]
