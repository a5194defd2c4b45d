"""Which patient goes to which teacher. Decided once, before any teacher trains."""

import secrets
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from medpriv.privacy.randomness import Randomness
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_json
from medpriv.support.spec import Stored

FORMAT = 1


@dataclass(frozen=True)
class Hand:
    """One teacher's patients, and the seed of its own random stream."""

    patients: list[str]
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)]


class _Deal(Stored):
    """The content of ``deal.json``."""

    teachers: list[Hand]


def load_or_deal(
    path: Path, patients: Collection[str], teachers: int, randomness: Randomness
) -> list[Hand]:
    if not path.exists():
        names = sorted(patients)
        order = [names[index] for index in randomness.permutation(len(names))]
        hands = [Hand(order[first::teachers], secrets.randbits(63)) for first in range(teachers)]
        write_json(path, {"format": FORMAT, "teachers": [asdict(hand) for hand in hands]})
    hands = _Deal.read(path, FORMAT).teachers
    dealt = sorted(patient for hand in hands for patient in hand.patients)
    sizes = [len(range(first, len(patients), teachers)) for first in range(teachers)]
    if dealt != sorted(patients) or [len(hand.patients) for hand in hands] != sizes:
        raise MedprivError(
            f"{path}: the patient list or the number of teachers has changed since patients were "
            "dealt to teachers. Restore it, or start a new run in another folder."
        )
    return hands
