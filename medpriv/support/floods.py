"""Showing a long list of faults or warnings as a few examples and a file."""

import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.support.files import private_folder, write_atomically
from medpriv.support.names import printable

MOST_SHOWN, _EXAMPLES = 50, 20


def summarised(lines: Sequence[str], noun: str = "faults") -> list[str]:
    """Return a short list as it is. Of a long one, return examples and where to find it all."""
    if len(lines) <= MOST_SHOWN:
        return list(lines)
    seen, turns = Counter[str](), []
    for line in lines:
        # Kinds take turns, so that a rare fault is not hidden behind a common one.
        kind = re.sub(r"\S*[\d/\\]\S*", "", line[:1000].partition(": ")[2])
        seen[kind] += 1
        turns.append(seen[kind])
    shown = sorted(sorted(range(len(lines)), key=turns.__getitem__)[:_EXAMPLES])
    rest = f"There are {len(lines):,} {noun} in all, of which {_EXAMPLES} are shown."
    return [*(lines[at] for at in shown), f"{rest} {_saved(lines, noun)}"]


def _saved(lines: Sequence[str], noun: str) -> str:
    try:
        folder = private_folder.get() or Path(tempfile.mkdtemp(prefix="medpriv-"))
        text = "".join(f"{printable(line)}\n" for line in lines)
        write_atomically(path := folder / f"{noun}.txt", text, mode=0o600)
    except (OSError, MedprivError) as error:
        return f"The whole list could not be saved: {error}"
    return f"The whole list may name patients, so keep it private: {path}"
