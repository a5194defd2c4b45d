"""Reading a case's images and masks, and what a model is asked to do with them."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from medpriv.support.errors import MedprivError
from medpriv.support.spec import Millimetres, Spec
from medpriv.volumes.formats import Source, is_dicom_mask, naming, read_named_segments, read_volume
from medpriv.volumes.formats.nifti import write_nifti
from medpriv.volumes.geometry import (
    MAX_VALUES,
    Array,
    Grid,
    align,
    marked,
    on_first_fit,
    renumbered,
    resample,
)
from medpriv.volumes.segments import paint

HIGHEST_VALUE = 2**16 - 1
#: The label of a voxel that was not annotated.
IGNORED = 255
_LEAST_COVERED = 0.25
#: The numbers that stand for each class in mask files, background first.
LabelMap = Sequence[Sequence[int]]
_Step = Annotated[Millimetres, Field(ge=0.01)] | None
Number = Annotated[int, Field(ge=0, le=HIGHEST_VALUE)]
Numbers = Annotated[tuple[Number, ...], Field(min_length=1)]
Spacing = tuple[_Step, _Step, _Step]


class Task(Spec):
    """What goes into a model and what comes out. All of it is public."""

    channels: tuple[str, ...] = Field(min_length=1)
    #: Without the background.
    classes: tuple[str, ...] = Field(min_length=1, max_length=254)
    #: Voxel size in mm along right, anterior and superior. ``None`` keeps the scan's own.
    spacing: Spacing = (None, None, None)
    #: The label map. Left empty, it is 0, 1, 2 and so on.
    labels: tuple[Numbers, ...] = Field((), max_length=IGNORED)
    #: If the classes may overlap, each one's places in the label map.
    regions: tuple[Numbers, ...] = ()
    #: The number in mask files for voxels that were not annotated.
    ignore: Number | None = None
    #: Other names that segments have in mask files: the background's, and then each class's.
    synonyms: tuple[tuple[str, ...], ...] = ()

    @model_validator(mode="after")
    def _regions_fit_labels(self) -> Self:
        used = {label for region in self.members for label in region}
        if len(self.members) != len(self.classes) or used != set(range(1, len(self.label_map))):
            raise ValueError("the classes, regions and labels do not agree")
        if len(self.synonyms) not in (0, len(self.classes) + 1):
            raise ValueError("the classes and their synonyms do not agree")
        return self

    @property
    def members(self) -> LabelMap:
        """The labels that make up each class. A voxel's label is its place in the label map."""
        return self.regions or [(label,) for label in range(1, len(self.classes) + 1)]

    @property
    def parents(self) -> list[int | None]:
        """For each class, the smallest other one that holds all of it."""
        sets = [set(labels) for labels in self.members]
        around = ([at for at, other in enumerate(sets) if own < other] for own in sets)
        return [min(each, key=lambda at: len(sets[at]), default=None) for each in around]

    @property
    def outermost_first(self) -> list[int]:
        return sorted(range(len(self.classes)), key=lambda at: -len(self.members[at]))

    @property
    def uses_sigmoid(self) -> bool:
        """Whether a network scores each class on its own. If not, it also scores the background."""
        return bool(self.regions) or len(self.classes) == 1

    @property
    def outputs(self) -> int:
        return len(self.classes) + (not self.uses_sigmoid)

    def class_masks(self, labels: Array) -> list[Array]:
        return [np.isin(labels, own) if own[1:] else labels == own[0] for own in self.members]

    @property
    def label_map(self) -> LabelMap:
        return self.labels or [(number,) for number in range(len(self.classes) + 1)]

    @property
    def segment_names(self) -> list[tuple[str, ...]]:
        """Every name of the background, and of each class."""
        own = ("background", *self.classes)
        others = self.synonyms or [()] * len(own)
        return [(name, *more) for name, more in zip(own, others, strict=True)]

    def is_like(self, other: "Task") -> bool:
        """Tell whether both take the same channels and draw the same classes."""
        same_labels = list(map(tuple, self.label_map)) == list(map(tuple, other.label_map))
        names = "channels", "classes", "regions"
        return same_labels and all(getattr(self, n) == getattr(other, n) for n in names)

    def read_mask(self, path: Path, grid: Grid) -> Array:
        """Return uint8 classes on the image's grid."""
        classes, warnings = self.read_mask_quietly(path, grid)
        log_warnings(warnings)
        return classes

    def read_mask_quietly(self, path: Path, grid: Grid) -> tuple[Array, list[str]]:
        """Return the classes, and the warnings that ``read_mask`` would show."""
        if named := read_segments(path, grid, self):
            return named
        return to_classes(path, read_numbers(path, grid), self.label_map, self.ignore), []

    def write_mask(self, path: Path, classes: Array, grid: Grid) -> None:
        write_nifti(path, self.to_numbers(classes), grid)

    def to_numbers(self, classes: Array) -> Array:
        """Give each class the first of its numbers."""
        written = [numbers[0] for numbers in self.label_map]
        return renumbered(classes, np.array(written, np.min_scalar_type(max(written))))


def read_image(paths: Sequence[Source], channels: int | None = None) -> tuple[Array, Grid]:
    """Return the raw (x, y, z, channels) values of one scan, on its first file's grid.

    The grid's ``notes`` are warnings that the user should see.
    """
    values, grid = _read_sequence(paths[0])
    parts = [values]
    for path in paths[1:]:
        values, own = _read_sequence(path)
        with naming(path):
            values, notices = _onto_first(values, own, grid)
        notes = (*grid.notes, *own.notes, *(f"{path}: {notice}" for notice in notices))
        grid = replace(grid, notes=notes, others=(*grid.others, own))
        parts.append(values)
    if len(parts) > 1:
        values = np.concatenate([part.T for part in parts]).T
    if channels not in (None, values.shape[3]):
        fault = (
            f"{paths[0]}: the scan has {values.shape[3]} channel(s) where {channels} are expected. "
            "Channels go on the last axis, or in one file each."
        )
        raise MedprivError(" ".join([fault, *grid.notes]))
    if len(blank_channels(values, paths)) == values.shape[3]:
        raise MedprivError(f"{paths[0]}: the image is blank; every voxel has the same value.")
    return values, grid


def blank_channels(values: Array, paths: Sequence[Source]) -> list[str]:
    """Return a warning for each channel that holds one value throughout."""
    files = paths if len(paths) == values.shape[3] else [paths[0]] * values.shape[3]
    return [
        f"{file}: channel {index + 1} is blank, as a zero-filled sequence would be."
        for index, (file, channel) in enumerate(zip(files, values.T, strict=True))
        if not np.ptp(channel[len(channel) // 2]) and not np.ptp(channel)
    ]


def read_numbers(path: Path, grid: Grid | None, *, pad: bool = True) -> Array:
    """Return a mask's whole numbers on ``grid``. With ``pad``, the file may cover only a box."""
    if grid and (named := read_segments(path, grid)):
        log_warnings(named[1])
        return named[0]
    values, own = read_volume(path)
    if values.shape[3] > 1:
        raise MedprivError(f"{path}: the mask has several channels. Save it as one label map.")
    whole = np.rint(held := np.append(marked(values), 0))
    if whole.min() < 0 or whole.max() > HIGHEST_VALUE:
        raise MedprivError(f"{path}: the mask holds negative or huge values, not labels.")
    if np.abs(held - whole).max() > 0.05:
        raise MedprivError(
            f"{path}: the mask holds fractional values, as probabilities or interpolated labels "
            "do. Threshold it, or resample it by nearest neighbour."
        )
    numbers = np.empty_like(values[..., 0], np.uint8 if whole.max() < 256 else np.uint16)
    np.rint(values[..., 0], out=numbers, casting="unsafe")
    if not grid:
        return numbers
    try:
        return on_first_fit(partial(align, numbers, own, pad=pad), [grid, *grid.others], grid)
    except MedprivError as error:
        raise MedprivError(f"{path}: {_misfit(error, own, grid)}.") from error


def read_segments(
    path: Path, grid: Grid, task: Task | None = None
) -> tuple[Array, list[str]] | None:
    """Return a mask with named segments, and warnings; or ``None`` for any other mask."""
    if not (outlines := read_named_segments(path)):
        return None
    with naming(path):
        classes = (task.segment_names, task.members) if task else ((), ())
        labels, notes = paint(outlines, grid, *classes)
    return labels, [f"{path}: {note}" for note in notes]


def read_255_as_1(numbers: Array) -> Array:
    """Many tools save a yes-or-no mask as 0 and 255. Any other mask is returned as it is."""
    return numbers // 255 if numbers.max() == 255 and not (numbers % 255).any() else numbers


def to_classes(path: Path, numbers: Array, labels: LabelMap, ignore: int | None = None) -> Array:
    table = np.full(HIGHEST_VALUE + 1, -1, np.int16)
    for index, values in enumerate(labels):
        table[list(values)] = index
    if ignore is not None:
        table[ignore] = IGNORED
    if len(labels) == 2 and table[255] < 0 and read_255_as_1(numbers) is not numbers:
        table[255] = 1
    held = marked(numbers)
    if (unknown := held[table[held] < 0]).size:
        known = ", ".join(map(str, sorted(value for values in labels for value in values)))
        raise MedprivError(
            f"{path}: the mask holds label {unknown.max()}, but data.classes covers "
            f"only {known}. Name every label there, as in {{tumour: [1, 2, 4]}}."
        )
    return renumbered(numbers, table.astype(np.uint8))


def voxel_hash(values: Array, grid: Grid) -> str:
    """Return a hash that a change of file name, number type or axis order leaves alone."""
    return hashlib.sha256(np.ascontiguousarray(grid.to_ras(values)).data).hexdigest()


def working_shape(grid: Grid, spacing: Spacing) -> tuple[int, ...]:
    # Rounded twice, so that a header's last digit does not decide between 7.4999999 and 7.5.
    shape = tuple(
        length if target is None else max(1, round(round(length * own / target, 3)))
        for length, own, target in zip(grid.ras_shape, grid.ras_spacing, spacing, strict=True)
    )
    if math.prod(shape) > MAX_VALUES:
        raise MedprivError(f"At spacing {spacing} mm, a scan would have {shape} voxels.")
    return shape


def _read_sequence(path: Source) -> tuple[Array, Grid]:
    if is_dicom_mask(path):
        raise MedprivError(f"{path}: this is a DICOM SEG or RTSTRUCT, which is a mask, not a scan.")
    values, grid = read_volume(path)
    return values, replace(grid, notes=tuple(f"{path}: {note}" for note in grid.notes))


def _onto_first(values: Array, own: Grid, first: Grid) -> tuple[Array, list[str]]:
    """Bring a later sequence onto the first one's grid, and say what that took."""
    frames = {own.frame_of_reference, first.frame_of_reference}
    is_apart = len(frames - {""}) > 1
    try:
        doubt = (
            "it has the first sequence's grid, but another frame of reference. Is it this scan's?"
        )
        return align(values, own, first), [doubt] if is_apart else []
    except MedprivError as error:
        if is_apart:
            raise MedprivError(
                "its grid and its frame of reference differ from the first sequence's, so their "
                "positions cannot be compared. Register it to that sequence"
            ) from error
        if "" in frames:
            raise MedprivError(
                f"{_misfit(error, own, first)}. That is done for you only where DICOM shows that "
                "both share a frame of reference"
            ) from error
    covered = resample(np.ones(own.shape, np.uint8), own, first, order=0) > 0
    if covered.mean() < _LEAST_COVERED:
        raise MedprivError(
            f"it covers only {covered.mean():.0%} of the first sequence. Put the sequence with "
            "the smallest field of view first"
        )
    channels = [
        np.where(covered, resample(channel, own, first, order=1), channel.min())
        for channel in np.moveaxis(values, 3, 0)
    ]
    return np.stack(channels, 3), [
        f"it was resampled onto the grid of the first sequence, and covers {covered.mean():.0%} "
        "of it. This is not registration: if the patient moved between them, they stay misaligned."
    ]


def _misfit(error: MedprivError, own: Grid, image: Grid) -> str:
    """Name the likely cause of a file not lying on its image's grid."""
    if image.shape[0] <= 8 and image.shape[1:] == own.shape[:2]:
        return f"{error}. The image may have its channels first; they go on the last axis"
    for name, grid in (("Its", own), ("The image's", image)):
        if np.array_equal(np.abs(grid.affine), np.eye(4)):
            return (
                f"{error}. {name} affine is the identity, as when a header is lost in saving. "
                "Save it again with the right one"
            )
    return f"{error}. Resample it onto the image's grid"


def log_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        logging.getLogger("medpriv").warning("Warning: %s", warning)
