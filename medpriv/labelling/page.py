"""One offline page on which to review a folder's masks, worst first."""

import base64
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from PIL import Image

from medpriv.labelling.inspection import Inspector
from medpriv.labelling.records import Record
from medpriv.support.files import write_atomically
from medpriv.support.names import printable
from medpriv.volumes.pictures import COLOURS

PAGE = "review.html"


def write_page(inspector: Inspector, records: Sequence[Record]) -> None:
    def picture(record: Record) -> dict[str, object] | None:
        if not inspector.has_picture(record):
            return None
        with Image.open(path := inspector.folder.picture(record.name)) as image:
            return {"size": image.size, "data": base64.b64encode(path.read_bytes()).decode()}

    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters["plain"] = printable
    page = templates.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        folder=inspector.folder.path.resolve().name,
        records=sorted(records, key=_urgency),
        counts=Counter("with a mask" if r.has_mask else r.status for r in records),
        colours=dict(zip(inspector.spec.task.classes, cycle(COLOURS))),
        model=inspector.model,
        picture=picture,
    )
    write_atomically(inspector.folder.path / PAGE, page)


def _urgency(record: Record) -> tuple[bool, bool, float]:
    """Scans without a mask come first, and masks that a person has edited come last."""
    is_sound = record.has_mask and not record.fault
    return is_sound, is_sound and record.is_edited, -(2 if record.score is None else record.score)
