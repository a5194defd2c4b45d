"""Which patient goes to which teacher. Decided once, before any teacher trains."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt

from medpriv.privacy.randomness import Randomness
from medpriv.site.forgetting import Picker
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_json
from medpriv.support.spec import Stored

FORMAT = 1
DEAL, TEACHERS = "deal.json", "teachers"


@dataclass(frozen=True)
class Hand:
    """One teacher's patients, and the seed of its own random stream."""

    patients: list[str]
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)]
    #: How many more it was dealt, who have withdrawn since.
    withdrawn: NonNegativeInt = 0
    #: The name of its teacher's latest file, if that is known.
    weights: str = ""


class _Deal(Stored):
    """The content of ``deal.json``."""

    teachers: list[Hand]


def load_or_deal(
    path: Path, patients: Collection[str], teachers: int, randomness: Randomness
) -> list[Hand]:
    if path.exists():
        _require_same(path, hands := _Deal.read(path, FORMAT).teachers, patients, teachers)
        # Withdrawals may leave a teacher for each patient. The noise then allows for no sharing.
        if teachers < len(patients) or all(len(hand.patients) < 2 for hand in hands):
            return hands
    names = sorted(patients)
    order = [names[index] for index in randomness.permutation(len(names))]
    hands = [Hand(order[first::teachers], secrets.randbits(63)) for first in range(teachers)]
    _save(path, hands)
    return hands


def note_weights(path: Path, files: Sequence[Path]) -> None:
    """Say which file is whose, before they are written, so that a withdrawal spares the others."""
    hands = _Deal.read(path, FORMAT).teachers
    named = [replace(hand, weights=file.name) for hand, file in zip(hands, files, strict=True)]
    if named != hands:
        _save(path, named)


def forget(folder: Path, withdrawn: Picker) -> list[Path]:
    """Take those who have withdrawn out of the deal, and delete each teacher that may know them."""
    if not (path := folder / DEAL).exists():
        return []
    before = _Deal.read(path, FORMAT).teachers
    gone = withdrawn([patient for hand in before for patient in hand.patients])
    hands = [_without(hand, gone) for hand in before]
    if not any(hand.withdrawn for hand in hands):
        return []
    if hands != before:
        _save(path, hands)
    kept = {hand.weights for hand in hands}
    for file in (deleted := [f for f in folder.glob(f"{TEACHERS}/[!.]*") if f.name not in kept]):
        file.unlink(missing_ok=True)
    return deleted


def _without(hand: Hand, gone: Collection[str]) -> Hand:
    kept = [patient for patient in hand.patients if patient not in gone]
    left = len(hand.patients) - len(kept)
    return Hand(kept, hand.seed, hand.withdrawn + left) if left else hand


def _require_same(path: Path, hands: list[Hand], patients: Collection[str], teachers: int) -> None:
    dealt = sorted(patient for hand in hands for patient in hand.patients)
    sizes = [len(hand.patients) + hand.withdrawn for hand in hands]
    is_even = sizes == [len(range(first, sum(sizes), len(hands))) for first in range(len(hands))]
    if dealt != sorted(patients) or teachers != min(len(hands), len(patients)) or not is_even:
        raise MedprivError(
            f"{path}: the patient list or the number of teachers has changed since patients were "
            "dealt to teachers. Restore it, or start a new run in another folder."
        )


def _save(path: Path, hands: list[Hand]) -> None:
    write_json(path, {"format": FORMAT, "teachers": [asdict(hand) for hand in hands]})
