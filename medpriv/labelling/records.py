"""What is known of each mask in a folder, and the table that lists it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from medpriv.volumes.table import read_table, write_table

TABLE = "labelling.csv"
EDITED = "The mask was edited after the model drew it."
_MODEL_DIGITS = 12


class Record(BaseModel):
    """What became of one scan: a row of the folder's table."""

    #: The mask's path in the folder, or where it would have gone.
    name: str
    status: Literal["labelled", "kept", "refused", "failed"] = "labelled"
    #: The scan's files as the user named them, and as they are found from any folder.
    images: list[str] = []
    places: list[str] = []
    #: If each file is one sequence, their names.
    sequences: list[str] = []
    #: Which of a cine's frames the mask is of, counted from 1. It is 0 for a whole scan.
    frame: int = 0
    patient: str = ""
    date: str = Field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")
    #: Hashes of the model and of the scan's content. Where one is not known, it is empty.
    model: str = ""
    content: str = ""
    #: Hashes of the mask's file as the model wrote it, and as it was last measured.
    written: str = ""
    measured: str = ""
    millilitres: dict[str, float] = {}
    pieces: int | None = None
    #: The volumes in the table of an earlier release, which kept no records.
    listed: dict[str, float] = {}
    review: float | None = None
    refusal: str = ""
    #: What is doubtful about the scan, what about the model's mask, and what is wrong with a file.
    warnings: list[str] = []
    signs: list[str] = []
    fault: str = ""
    #: Where the mask went that was there before, and why.
    moved: str = ""
    #: The hashes that the picture was drawn from, and the sequence that it shows.
    pictured: str = ""
    shown: str = ""

    @property
    def has_mask(self) -> bool:
        return self.status in ("labelled", "kept")

    @property
    def is_edited(self) -> bool:
        return bool(self.content) and self.written != self.measured

    @property
    def score(self) -> float | None:
        """The model's doubts say nothing of a mask that a person has redrawn."""
        return None if self.is_edited else self.review

    @property
    def notes(self) -> list[str]:
        signs = [EDITED] if self.is_edited else self.signs
        notes = [self.fault, self.refusal, *signs, *self.warnings, self.moved]
        return list(dict.fromkeys(filter(None, notes)))

    @property
    def short_model(self) -> str:
        return self.model[:_MODEL_DIGITS]


def write_rows(folder: Path, records: Sequence[Record], classes: Sequence[str]) -> None:
    classes = list(dict.fromkeys([*classes, *(name for r in records for name in r.millilitres)]))
    sequences = list(dict.fromkeys(name for record in records for name in record.sequences))
    header = ["scan", "mask", "status", *(f"{name}_ml" for name in classes), "message"]
    header += ["review", "pieces", "patient", "model", "date"]
    rows: list[Sequence[object]] = [[*header, *(f"image_{name}" for name in sequences)]]
    for each in records:
        taken = dict(zip(each.sequences, each.images, strict=False))
        row: list[object] = [next(iter(each.images), ""), each.name * each.has_mask, each.status]
        row += [*map(each.millilitres.get, classes), " ".join(each.notes), each.score, each.pieces]
        rows.append([*row, each.patient, each.short_model, each.date, *map(taken.get, sequences)])
    write_table(folder / TABLE, rows)


def listed_in_table(folder: Path, classes: Sequence[str]) -> dict[str, Record]:
    """Return what the folder's table says of each mask, for masks that have no record."""
    found = {}
    for _, row in read_table(folder / TABLE, ("scan", "mask", "status")).rows:
        cells = {key: cell.removeprefix("'") for key, cell in row.items()}
        volumes = {n: cells.get("_".join(f"{n}_ml".lower().split()), "") for n in classes}
        name = Path(cells.get("mask", "")).as_posix()
        found[name] = Record(
            name=name,
            images=[cells["scan"]] if cells.get("scan") else [],
            listed={
                n: float(ml) for n, ml in volumes.items() if ml.replace(".", "", 1).isdecimal()
            },
        )
    return found
