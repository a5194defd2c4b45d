"""The CSV file that lists a cohort."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.support.floods import summarised
from medpriv.support.names import identity
from medpriv.volumes.formats import file_hash, format_of, volume_stem
from medpriv.volumes.remembered import remembered
from medpriv.volumes.sequences import column_for, unnamed_channels
from medpriv.volumes.table import read_table

#: Their patients are protected. Validation patients are scored, and never trained on.
PRIVATE_SPLITS = ("train", "validation")
SPLITS = (*PRIVATE_SPLITS, "public", "test")
_COLUMNS = ("patient", "site", "split", "image", "mask")


@dataclass(frozen=True)
class Case:
    """One row: one scan of one patient. ``images`` holds one path, or one per sequence."""

    patient: str
    site: str
    split: str
    images: tuple[Path, ...]
    mask: Path | None

    def fingerprint(self) -> list[str]:
        """Return hashes of the files' content, wherever they lie."""
        paths = filter(None, (*self.images, self.mask))
        return [remembered("hash", [path], partial(file_hash, path)) for path in paths]


@dataclass(frozen=True)
class Manifest:
    """The cases that a cohort's CSV file lists."""

    path: Path
    cases: tuple[Case, ...]
    #: The names in ``image_<name>`` columns, in the order of each case's files.
    sequences: tuple[str, ...] = ()

    def split(self, name: str) -> list[Case]:
        return [case for case in self.cases if case.split == name]

    def sites(self, split: str = "train") -> dict[str, dict[str, list[Case]]]:
        """Return a private split's cases by site, then by patient."""
        sites: dict[str, dict[str, list[Case]]] = {}
        for case in self.split(split):
            sites.setdefault(case.site, {}).setdefault(case.patient, []).append(case)
        return dict(sorted(sites.items()))


def read_manifest(path: Path, *, sequences: Sequence[str] = (), study: bool = True) -> Manifest:
    manifest, faults = parse_manifest(path, sequences=sequences, study=study)
    raise_faults(faults)
    return manifest


def parse_manifest(
    path: Path, *, sequences: Sequence[str] = (), study: bool = True
) -> tuple[Manifest, list[str]]:
    """Return a manifest and its faults, with ``image_<name>`` columns ordered as ``sequences``.

    Without ``study`` only the image columns are needed, as for labelling.
    """
    table = read_table(path, _COLUMNS)
    columns = _image_columns(path, table.header, sequences)
    needed = ["patient", "site", "split", *columns] if study else columns
    faults, cases = list(table.faults(needed, _COLUMNS)), []
    for where, row in table.rows:
        split = row["split"].lower()
        if study and split and split not in SPLITS:
            faults.append(
                f"{where}: split is '{row['split']}'; use train, validation, public or test."
            )
        if study and split in (*PRIVATE_SPLITS, "test") and not row["mask"]:
            faults.append(f"{where}: a {split} row needs a mask.")
        images = tuple(table.locate(row[name]) for name in columns)
        mask = table.locate(row["mask"]) if row["mask"] else None
        if all(row[name] for name in columns):
            cases.append(Case(identity(row["patient"]), identity(row["site"]), split, images, mask))
    faults += [f"{path}: {fault}" for fault in _identity_faults(cases) if study]
    names = tuple(name.removeprefix("image_") for name in columns if name != "image")
    return Manifest(path, tuple(cases), names), faults


def masks_by_patient(manifest: str | os.PathLike[str]) -> list[list[Path]]:
    """Return the mask files of each patient in a manifest's train split.

    Nothing here is private. It groups the masks so that each patient becomes one record:

        records = [describe(masks) for masks in masks_by_patient("cases.csv")]
    """
    sites = read_manifest(Path(manifest)).sites().values()
    return [[case.mask for case in cases if case.mask] for site in sites for cases in site.values()]


def raise_faults(faults: Sequence[str]) -> None:
    if faults:
        raise MedprivError("\n".join(summarised(faults)))


def mask_names(images: Sequence[Path], root: Path | None = None) -> list[Path]:
    """Name each scan's mask by its path below ``root``, by default the folder that all share."""
    images = [Path(os.path.normpath(image.absolute())) for image in images]
    shared = root.absolute() if root else os.path.commonpath([image.parent for image in images])
    below = [image.relative_to(os.path.normpath(shared)) for image in images]
    names = [path.with_name(f"{volume_stem(path.name)}.nii.gz") for path in below]
    owners: dict[str, Path] = {}
    for image, name in zip(images, names, strict=True):
        if (key := str(name).casefold()) in owners:
            raise MedprivError(f"{owners[key]} and {image} would share the mask {name}.")
        owners[key] = image
    return names


def released_names(images: Sequence[Path], names: Sequence[Path]) -> list[Path]:
    """Number the public scans that are DICOM, because exports build their paths from tags."""
    return [
        Path(f"dicom_{number:04}.nii.gz") if format_of(image) == "dicom" else name
        for number, (image, name) in enumerate(zip(images, names, strict=True), 1)
    ]


def _image_columns(path: Path, header: list[str], sequences: Sequence[str]) -> list[str]:
    named = [name for name in header if name.startswith("image_")]
    if named and "image" in header:
        raise MedprivError(f"{path}: use either an image column or image_<name> columns, not both.")
    if not named:
        return ["image"]
    if not sequences or tuple(sequences) == unnamed_channels(len(named)):
        return named
    wanted = {name: column_for(name, named) for name in sequences}
    if missing := [f"image_{name.lower()}" for name, column in wanted.items() if not column]:
        raise MedprivError(f"{path}: no column named {', '.join(missing)}, which the model needs.")
    return [column for column in wanted.values() if column]


def _identity_faults(cases: Sequence[Case]) -> Iterator[str]:
    """Find people who would be counted as two, or treated as both private and public."""
    for kind in ("split", "site"):
        for patient, values in _conflicts((c.patient, getattr(c, kind)) for c in cases):
            yield f"patient {patient} is in two {kind}s ({values}). Keep each person in one {kind}."
    for kind in ("patient", "site"):
        names = (getattr(case, kind) for case in cases)
        for _, values in _conflicts((name.casefold(), name) for name in names):
            yield f"the {kind} names {values} differ only in letter case. Spell them alike."


def _conflicts(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    groups = defaultdict(set)
    for key, value in pairs:
        groups[key].add(value)
    return [(key, " and ".join(sorted(group))) for key, group in groups.items() if len(group) > 1]
