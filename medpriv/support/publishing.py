"""Putting a command's output in its place: whole or not at all, and over nothing."""

import shutil
from collections.abc import Callable
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.support.files import exclusive_folder, partial_name, rename_durably


def publish(parts: list[Path], content: str, write: Callable[[Path], None]) -> None:
    """Have ``write`` make the parts in a hidden folder, and move them to their places.

    Once whole, they wait under the digest of their ``content``. So if this process is killed
    between two moves, the same command finishes the job, and no other one takes them for its own.
    """
    work = parts[-1].parent / partial_name(parts[-1].name)
    draft, whole = work / "draft", work / content
    is_disposable = False
    try:
        with exclusive_folder(work, draft):
            # Keep what a killed command still needs: the second of its two parts.
            is_disposable = not any(0 < len([*d.iterdir()]) < len(parts) for d in work.glob("*/"))
            if not whole.is_dir() or any((whole / p.name).exists() == _is_taken(p) for p in parts):
                refuse_existing(parts)
                write(draft)
                refuse_existing(parts)  # Writing takes a while.
                shutil.rmtree(whole, ignore_errors=True)
                rename_durably(draft, whole)
            for part in (part for part in parts if (whole / part.name).exists()):
                if part.is_dir():
                    part.rmdir()  # It is empty. Windows cannot rename onto a folder.
                rename_durably(whole / part.name, part)
                is_disposable = part == parts[-1]
            is_disposable = True
    finally:
        if is_disposable:
            shutil.rmtree(work, ignore_errors=True)


def _is_taken(path: Path) -> bool:
    is_vacant = path.is_dir() and not any(path.iterdir()) and not path.samefile(".")
    return path.is_symlink() or (path.exists() and not is_vacant)


def refuse_existing(paths: list[Path]) -> None:
    for path in filter(_is_taken, paths):
        raise MedprivError(f"{path} already exists. Name a new --output.")


def require_outside_release(folder: Path, why: str) -> None:
    places = folder.resolve(), *folder.resolve().parents
    if any(each.name == "release" and (each / "privacy.json").exists() for each in places):
        raise MedprivError(
            f"{folder} lies in a release, which is shared, and {why}. Use another --output."
        )
