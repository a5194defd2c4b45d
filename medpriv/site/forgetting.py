"""Deleting what a site's folders keep of those who have withdrawn."""

import re
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from medpriv.rounds.method import methods
from medpriv.support.spec import digest

#: Picks, from some patients' IDs, those who have withdrawn.
Picker = Callable[[Collection[str]], Collection[str]]


def cache_name(patient: str) -> str:
    return digest(patient.casefold())[:16]


def forget_caches(cache: Path, kept: Iterable[str]) -> list[Path]:
    """Delete all but these patients' folders: the rest may lie under IDs that nobody recalls."""
    names = set(map(cache_name, kept))
    found = (each for each in cache.glob("*/*") if re.fullmatch("[0-9a-f]{16}", each.name))
    for folder in (deleted := [each for each in found if each.is_dir() and each.name not in names]):
        shutil.rmtree(folder)
    return deleted


def forget_work(folders: Iterable[Path], withdrawn: Picker) -> list[Path]:
    """Have each method delete what it trained on them, in these studies' folders at a site."""
    deleted = []
    for folder in folders:
        # The first releases kept each answer in a file. Only their number is still used.
        for update in (each for each in folder.glob("updates/[!.]*") if each.stat().st_size):
            update.write_bytes(b"")
            deleted.append(update)
        for method in (each for each in methods().values() if "forget" in each.parts):
            deleted += method.load("forget")(folder, withdrawn)
    return deleted
