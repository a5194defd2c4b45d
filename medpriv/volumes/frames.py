"""Telling a cine's frames, each of which is a scan of its own, from one scan's channels."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from medpriv.support.errors import MedprivError
from medpriv.volumes.formats import Source, format_of, naming
from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.scans import read_image

# A file with more volumes than a protocol has sequences is taken for a series in time.
_MOST_SEQUENCES = 4
# From one frame to the next, most tissue changes by less than this share of its brightness.
_MOST_CHANGE = 0.12


def read_frames(sources: Sequence[Source], channels: int) -> tuple[list[Array], Grid]:
    """Return a scan as ``read_image`` does, or each frame if it is a cine for one channel."""
    may_be_cine = channels == len(sources) == 1
    values, grid = read_image(sources, None if may_be_cine else channels)
    if (count := values.shape[3]) == channels:
        return [values], grid
    if not _are_frames(sources[0], values):
        raise MedprivError(
            f"{sources[0]}: the scan has {count} channel(s) where 1 is expected, and they seem to "
            "be sequences, echoes or b-values. Give only the one that the model reads. If they are "
            "frames in time, split the scan into one file for each. Channels go on the last axis."
        )
    return np.split(values, count, 3), grid


def require_content(source: Source, number: int, frame: Array) -> None:
    if not np.ptp(frame):
        raise MedprivError(f"{source}: frame {number} is blank; every voxel has the same value.")


def frames_note(source: Source, count: int) -> str:
    return f"{source}: its {count} volumes were taken for frames in time, and labelled one by one."


def _are_frames(source: Source, values: Array) -> bool:
    if isinstance(source, Path) and format_of(source) == "dicom":
        from medpriv.volumes.formats.dicom import varies_only_in_time  # It loads pydicom.

        with naming(source):
            return varies_only_in_time(source)
    # Other formats' headers are no guide: the Decathlon's sequences are stored a second apart.
    if values.shape[3] > _MOST_SEQUENCES:
        return bool(len(values) > _MOST_SEQUENCES)  # If not, its channels may come first.
    return all(_change(*pair) < _MOST_CHANGE for pair in pairwise(values.T))


def _change(before: Array, after: Array) -> float:
    if not (tissue := before > before.mean()).any():
        return np.inf
    return float(np.median(np.abs(after - before)[tissue] / (before[tissue] - before.min())))
