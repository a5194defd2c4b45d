"""Seeing that this machine has room for a study, before anything is charged."""

from pathlib import Path

import psutil

from medpriv.models.cost import in_bytes
from medpriv.planning.work import Needs
from medpriv.support.errors import MedprivError
from medpriv.support.files import free_bytes

# A forecast may be off by half. So a run is refused only if even half of it would not fit.
_PLAINLY, _BARELY = 0.5, 1.5


def check_room(needs: Needs, run: Path, scratch: Path) -> list[str]:
    """Refuse if the disk of the run's folder or of its scratch, or memory, is far too small."""
    wanted = {run: needs.kept, scratch: needs.scratch}
    if _disk_of(run) == _disk_of(scratch):
        wanted = {run: needs.kept + needs.scratch}
    warnings = []
    for folder, size in wanted.items():
        # What a resumed run has already written is part of the forecast.
        if (free := free_bytes(folder)) < _BARELY * size:
            written = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            text = (
                f"{folder}: the study needs about {in_bytes(size)} on this disk, and "
                f"{in_bytes(free)} is free. Free some, or choose other disks with --output and "
                "--runtime.scratch."
            )
            if free + written < _PLAINLY * size:
                raise MedprivError(text)
            warnings.append(f"Warning: {text}")
    if _PLAINLY * needs.memory > psutil.virtual_memory().total:
        raise MedprivError(memory_warnings(needs)[0].removeprefix("Warning: "))
    return warnings + memory_warnings(needs)


def memory_warnings(needs: Needs) -> list[str]:
    if needs.memory < (limit := psutil.virtual_memory().total):
        return []
    return [
        f"Warning: the study needs about {in_bytes(needs.memory)} of memory, and this machine "
        f"has {in_bytes(limit)}. Lower runtime.workers, a batch_size or a patch."
    ]


def _disk_of(folder: Path) -> int:
    return next(p for p in (folder, *folder.absolute().parents) if p.exists()).stat().st_dev
