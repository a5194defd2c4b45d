"""Reading DICOM. A folder names its one series, and a file the whole series that it belongs to."""

from dataclasses import replace
from pathlib import Path

from pydicom import Dataset

from medpriv.volumes.formats.dicom import rtstruct, seg
from medpriv.volumes.formats.dicom.opening import open_dataset, parsing
from medpriv.volumes.formats.dicom.repeats import setting_of
from medpriv.volumes.formats.dicom.series import Series, find_series, named_series
from medpriv.volumes.formats.dicom.stack import Stack
from medpriv.volumes.formats.named_segments import NamedSegments
from medpriv.volumes.geometry import Array, Grid

__all__ = ["Series", "find_series", "named_series", "read_headers", "varies_only_in_time"]


def read(path: Path) -> tuple[Array, Grid]:
    series = named_series(path)
    with parsing():
        if series.is_mask:
            reader = seg if series.modality == "SEG" else rtstruct
            return reader.read(open_dataset(series.path, pixels=True))
        stack = Stack.of(series.files)
        return stack.values(), replace(stack.grid, images=series.instances)


def read_named_segments(path: Path) -> NamedSegments | None:
    if not (series := named_series(path, mask=True)).is_mask:
        return None
    reader = seg if series.modality == "SEG" else rtstruct
    with parsing():
        return NamedSegments(*reader.read_segments(open_dataset(series.path, pixels=True)))


def read_headers(path: Path) -> list[Dataset]:
    """Return the datasets of an image series, without their pixels, in slice order."""
    with parsing():
        planes = Stack.of(named_series(path).files).planes
    return list({id(p.header): p.header for channel in planes for p in channel}.values())


def count_channels(path: Path) -> int:
    series = named_series(path)
    with parsing():
        return 1 if series.is_mask else len(Stack.of(series.files).planes)


def varies_only_in_time(path: Path) -> bool:
    """Tell a cine or a perfusion series from one of several echoes or b-values."""
    with parsing():
        settings = [setting_of(own[0]) for own in Stack.of(named_series(path).files).planes]
    return len({(each.echo, each.b_value) for each in settings}) == 1


def files(path: Path) -> list[Path]:
    """A folder may be named as a scan or as a mask, so every series in it counts."""
    return [file for series in find_series(path) or [named_series(path)] for file in series.files]
