"""The marks by which a record knows a person again: hashes of their IDs and of their scans."""

import hashlib
import hmac
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from medpriv.support.names import identity

#: The first letter of a mark says what it is a hash of. A format 2 ledger's marks have none.
ID, DICOM_ID, SCAN = "i", "p", "s"
Marks = tuple[str, ...]


class Person(NamedTuple):
    """A patient. Anyone who shares one of their marks is the same person."""

    #: Their ID, if it is at hand. It is never stored.
    name: str
    #: The mark of their ID comes first.
    marks: Marks
    cohort: str = ""

    @classmethod
    def of(
        cls, name: str, cohort: str = "", dicom_ids: Iterable[str] = (), scans: Iterable[str] = ()
    ) -> Self:
        """IDs count only within their ``cohort``. A scan is the same person's in any cohort."""
        others = {_mark(DICOM_ID, cohort, each) for each in dicom_ids}
        others |= {SCAN + signature[:16] for signature in scans}
        return cls(name, (_mark(ID, cohort, name), *sorted(others)), cohort)

    def keyed_marks(self, keys: Collection[str]) -> Marks:
        """Return the marks that format 2 ledgers with these keys list their ID by."""
        if not (self.name and any(keys)):
            return ()
        name = _folded(self.name).encode(errors="surrogatepass")
        return tuple(hmac.digest(key.encode(), name, "sha256")[:16].hex() for key in keys)


def is_keyed(marks: Marks) -> bool:
    return not marks[0].startswith((ID, DICOM_ID, SCAN))


def _mark(kind: str, cohort: str, name: str) -> str:
    text = f"{cohort and _folded(cohort)}\0{_folded(name)}".encode(errors="surrogatepass")
    return kind + hashlib.sha256(text).hexdigest()[:16]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", identity(name).casefold())
