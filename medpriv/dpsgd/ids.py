"""Patient IDs, given as a sequence or read from each item."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from medpriv.privacy.people import Marks, Person
from medpriv.support.errors import MedprivError

#: A key of each dataset item, or a function of it.
IdReader = str | int | Callable[[Any], Any]
#: One ID per dataset item, or a way to read it from the item.
PatientIds = list[Hashable] | IdReader


class Withheld(NamedTuple):
    """Stands for an ID where the ID itself must not be saved."""

    marks: Marks


def person_of(patient: Hashable, cohort: str) -> Person:
    """An ID may be the one in a study's manifest, or the one in its DICOM files."""
    if isinstance(patient, Withheld):
        return Person("", patient.marks, cohort)
    if isinstance(patient, float) and patient.is_integer():  # A table's column may hold floats.
        patient = int(patient)
    name = patient.decode(errors="surrogateescape") if isinstance(patient, bytes) else str(patient)
    return Person.of(name, cohort, [name])


def parse_ids(given: Iterable[Any] | IdReader) -> PatientIds:
    if isinstance(given, str | int) or callable(given):
        return given
    if given is None or isinstance(given, bytes | dict | set):
        raise MedprivError(
            "patient_ids must be a sequence with one ID per dataset item, or a key or function "
            "of each item."
        )
    return [_plain(value, f"patient_ids[{index}]") for index, value in enumerate(given)]


def read_id(reader: IdReader, item: Any, index: int) -> Hashable:
    """Return the ID in an item. MONAI's transforms may have made it a list of crops."""
    crops = isinstance(item, list) and item and all(isinstance(part, Mapping) for part in item)
    if callable(reader):
        values = [reader(item)]
    else:
        try:
            values = [part[reader] for part in (item if crops else [item])]
        except (LookupError, TypeError):
            raise MedprivError(
                f"patient_ids names the key {reader!r}, but item {index} has no such key."
            ) from None
    first, *others = (_plain(value, f"The patient ID of item {index}") for value in values)
    if any(other != first for other in others):
        raise MedprivError(f"Item {index} holds crops of several patients. Give each their own.")
    return first


def _plain(value: Any, name: str) -> Hashable:
    """Elements of a tensor compare by identity, so each would count as another person."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, tuple):
        return tuple(_plain(part, name) for part in value)
    if type(value).__hash__ in (None, object.__hash__) or value is None or value != value:
        raise MedprivError(f"{name} is missing, or is not a string or number.")
    return value
