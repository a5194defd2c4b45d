"""Seeing that this machine has room for a study, before anything is charged."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from medpriv.models.cost import in_bytes
from medpriv.planning.work import Needs
from medpriv.support.errors import MedprivError

# A forecast may be off by half. So a run is refused only if even half of it would not fit.
_PLAINLY, _BARELY = 0.5, 1.5
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_room(needs: Needs, run: Path, scratch: Path) -> list[str]:
    """Refuse if the disk of the run's folder or of its scratch, or memory, is far too small."""
    wanted = {run: needs.kept, scratch: needs.scratch}
    if _existing(run).stat().st_dev == _existing(scratch).stat().st_dev:
        wanted = {run: needs.kept + needs.scratch}
    warnings = []
    for folder, size in wanted.items():
        # What a resumed run has already written is part of the forecast.
        if (free := shutil.disk_usage(_existing(folder)).free) < _BARELY * size:
            written = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            text = (
                f"{folder}: the study needs about {in_bytes(size)} on this disk, and "
                f"{in_bytes(free)} is free. Free some, or choose other disks with --output and "
                "--runtime.scratch."
            )
            if free + written < _PLAINLY * size:
                raise MedprivError(text)
            warnings.append(f"Warning: {text}")
    if _PLAINLY * needs.memory > memory_limit():
        raise MedprivError(memory_warnings(needs)[0].removeprefix("Warning: "))
    return warnings + memory_warnings(needs)


def memory_warnings(needs: Needs) -> list[str]:
    if needs.memory < (limit := memory_limit()):
        return []
    return [
        f"Warning: the study needs about {in_bytes(needs.memory)} of memory, and this machine "
        f"has {in_bytes(limit)}. Lower runtime.workers, a batch_size or a patch."
    ]


def memory_limit() -> float:
    """Return the machine's memory, or a container's share of it. Windows tells neither."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _MEMORY_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())
