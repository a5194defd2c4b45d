"""Finding the scans that a user named, and writing a mask for each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from medpriv._errors import MedprivError
from medpriv._progress import Progress, no_progress
from medpriv.segmentation.model import Segmenter
from medpriv.volumes.manifest import mask_names, read_manifest
from medpriv.volumes.nifti import find_nifti_files, write_nifti
from medpriv.volumes.scans import read_image


@dataclass(frozen=True)
class Job:
    images: tuple[Path, ...]
    mask: Path


@dataclass
class Outcome:
    written: int = 0
    kept: int = 0
    faults: list[str] = field(default_factory=list)


def find_jobs(inputs: Sequence[Path], output: Path, channels: Sequence[str]) -> list[Job]:
    """List the scans in folders, files and manifests, with where each one's mask goes."""
    scans = list(dict.fromkeys(scan for path in inputs for scan in _scans(path, output, channels)))
    root = inputs[0] if len(inputs) == 1 and inputs[0].is_dir() else None
    names = mask_names([scan[0] for scan in scans], root)
    jobs = [Job(scan, output / name) for scan, name in zip(scans, names, strict=True)]
    sources = {image.resolve() for scan in scans for image in scan}
    for job in jobs:
        if job.mask.resolve() in sources:
            raise MedprivError(f"{job.mask}: a mask would replace this scan. Use another --output.")
    return jobs


def label_scans(
    model: Segmenter,
    jobs: Sequence[Job],
    *,
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> Outcome:
    """Label every job that can be read. Existing masks are kept unless ``overwrite`` is set."""
    outcome = Outcome()
    for done, job in enumerate(jobs, 1):
        if job.mask.exists() and not overwrite:
            outcome.kept += 1
        else:
            try:
                values, grid = read_image(job.images, len(model.spec.task.channels))
                write_nifti(job.mask, model.segment(values, grid), grid)
                outcome.written += 1
            except MedprivError as error:
                outcome.faults.append(str(error))
        progress("Labelling", done, len(jobs))
    return outcome


def _scans(path: Path, output: Path, channels: Sequence[str]) -> list[tuple[Path, ...]]:
    if not path.exists():
        raise MedprivError(f"{path}: no such file or folder.")
    if path.suffix.lower() == ".csv":
        return [case.images for case in read_manifest(path, sequences=channels, study=False).cases]
    if not path.is_dir():
        return [(path,)]
    masks_inside = path.resolve() in output.resolve().parents
    found: list[tuple[Path, ...]] = [
        (file,)
        for file in find_nifti_files(path)
        if not (masks_inside and output.resolve() in file.resolve().parents)
    ]
    if not found:
        raise MedprivError(f"{path}: no .nii or .nii.gz files in this folder.")
    return found
