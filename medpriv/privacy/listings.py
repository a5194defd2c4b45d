"""The register's index from people to their runs.

A listing is one patient as some runs knew them. Listings that share a mark are one person, and so
on through any chain of them. Runs are named by their places in the register. A withdrawal is found
as a run is, and has a negative place.
"""

import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from medpriv.privacy.people import DICOM_ID, ID, Marks

#: The ledgers whose IDs are meant. Each hospital gives its own. ``None`` means anyone's.
Hospitals = Collection[str] | None


class Listings:
    """Who was in which runs."""

    def __init__(self) -> None:
        # With its marks, a listing has the ledger that gave them, if that is a hospital's own.
        self._listings: list[tuple[str, Marks]] = []
        self._numbers: dict[tuple[str, Marks], int] = {}
        self._with: dict[str, list[int]] = defaultdict(list)
        self._runs: list[list[int]] = []
        self._members: dict[int, bytes] = defaultdict(bytes)

    def encode(self, hospital: str, patients: Iterable[Marks]) -> tuple[list[Marks], bytes]:
        """Return the patients who have no listing yet, and the numbers of the others."""
        numbers = {marks: self._numbers.get((hospital, marks)) for marks in patients}
        known = _packed([number for number in numbers.values() if number is not None])
        return [marks for marks, number in numbers.items() if number is None], known

    def add(self, hospital: str, new: Iterable[Marks], known: bytes, runs: Sequence[int]) -> None:
        """Put what ``encode`` returned into these runs."""
        before = len(self._listings)
        for marks in new:
            self._numbers[hospital, marks] = number = len(self._listings)
            self._listings.append((hospital, marks))
            self._runs.append([])
            for mark in marks:
                self._with[mark].append(number)
        members = known + _packed(range(before, len(self._listings)))
        for run in runs:
            self._members[run] += members
            for own in map(self._runs.__getitem__, _unpacked(members)):
                own.append(run)

    def knows(self, mark: str) -> bool:
        return mark in self._with

    def has(self, hospital: str, marks: Marks, runs: Iterable[int] = ()) -> bool:
        number = self._numbers.get((hospital, marks))
        return number is not None and set(runs).issubset(self._runs[number])

    def patients_in(self, runs: Iterable[int]) -> set[Marks]:
        numbers = set[int]().union(*(_unpacked(self._members[run]) for run in runs))
        return {self._listings[number][1] for number in numbers}

    def runs_of(self, people: Iterable[Marks], hospitals: Hospitals) -> Iterator[frozenset[int]]:
        """Yield each person's runs. A chain is followed once, however many people it joins."""
        followed: dict[int, frozenset[int]] = {}
        for marks in people:
            own = set()
            for number in self._matches(marks, hospitals):
                if number not in followed:
                    chain = self._chain(number, hospitals)
                    runs = frozenset[int]().union(*map(self._runs.__getitem__, chain))
                    followed |= dict.fromkeys(chain, runs)
                own.add(followed[number])
            yield own.pop() if len(own) == 1 else frozenset[int]().union(*own)

    def marks_of(self, marks: Marks, hospitals: Hospitals) -> set[str]:
        """Return all that one person is listed by, without the IDs that other hospitals gave."""
        chains = (self._chain(number, hospitals) for number in {*self._matches(marks, hospitals)})
        return {
            mark
            for number in set[int]().union(*chains)
            for mark in self._listings[number][1]
            if self._is_from(number, hospitals) or not mark.startswith((ID, DICOM_ID))
        }

    def twins(self, people: Sequence[Marks], hospitals: Hospitals) -> tuple[int, int] | None:
        """Find two people whose files an earlier run gave to one patient.

        Their IDs are no evidence of that, since IDs may have been dealt out anew.
        """
        owners: dict[int, int] = {}
        for at, marks in enumerate(people):
            for number in self._matches(marks[1:], hospitals):
                if owners.setdefault(number, at) != at:
                    return owners[number], at
        return None

    def _matches(self, marks: Iterable[str], hospitals: Hospitals) -> Iterator[int]:
        for mark in marks:
            counts_anywhere = hospitals is None or not mark.startswith((ID, DICOM_ID))
            for number in self._with.get(mark, ()):
                if counts_anywhere or self._is_from(number, hospitals):
                    yield number

    def _chain(self, first: int, hospitals: Hospitals) -> list[int]:
        chain, found, tried = [first], {first}, set[tuple[str, str]]()
        for number in chain:
            # A scan may lead to another hospital, whose IDs then mean its own patients.
            other = "" if self._is_from(number, hospitals) else self._listings[number][0]
            marks = [mark for mark in self._listings[number][1] if (other, mark) not in tried]
            tried.update((other, mark) for mark in marks)
            new = set(self._matches(marks, [other] if other else hospitals)) - found
            found |= new
            chain += new
        return chain

    def _is_from(self, number: int, hospitals: Hospitals) -> bool:
        hospital = self._listings[number][0]
        return hospitals is None or not hospital or hospital in hospitals


def _packed(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}I", *numbers)


def _unpacked(numbers: bytes) -> Sequence[int]:
    return struct.unpack(f"<{len(numbers) // 4}I", numbers)
