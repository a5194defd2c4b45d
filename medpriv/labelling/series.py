"""Choosing each visit's DICOM series for a model's channels, as ``medpriv manifest`` does."""

import logging
import os
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path

from medpriv.labelling.files import ScanToLabel
from medpriv.volumes.formats import count_channels, naming
from medpriv.volumes.formats.dicom import find_series, named_series
from medpriv.volumes.layouts import archive
from medpriv.volumes.layouts.choosing import Chooser
from medpriv.volumes.layouts.found import OTHER, Candidate, Found, below
from medpriv.volumes.sequences import canonical, sequence_of_channel

_log = logging.getLogger("medpriv")


class _Unquoted(Candidate):
    """A series that is shown by its path alone, because faults are written into the table."""

    def shown(self, folder: Path) -> str:
        return below(self.path, folder)


def join_series(
    volumes: Mapping[Path, Container[Path]],
    channels: Sequence[str],
    patterns: Mapping[str, Sequence[str]],
) -> Iterator[ScanToLabel]:
    """Give a scan for each visit. ``volumes`` says, for each input, what may be taken from it."""
    wanted = [canonical(channel) for channel in channels]
    found = dict(_image_series(volumes))
    folders = {path if path.is_dir() else path.parent for path in volumes}
    chooser = Chooser(Path(os.path.commonpath(folders)), patterns, masks=())
    picked = {own[0] for own in found.values() if len(own) == 1}
    for visit in _visits(folders, {path for own in found.values() for path in own}, wanted):
        choice, first = chooser.choose(Found("", "anybody", visit), wanted), visit[0].path
        has_no_rival = len(visit) == 1 or picked.issuperset(each.path for each in visit)
        if not choice.fault:
            images = tuple(choice.images[name].path for name in wanted)
            if left := ", ".join(each.shown(chooser.folder) for each in choice.left()):
                taken = (f"{s.shown(chooser.folder)} for {n}" for n, s in choice.images.items())
                _log.warning("Took %s. Not used: %s.", ", ".join(taken), left)
            yield ScanToLabel(images, images[0], is_dicom=True)
        elif has_no_rival and not patterns and _may_fit(first, wanted):
            for each in visit:
                warning = _doubt(each, wanted, is_picked=each.path in picked)
                yield ScanToLabel((each.path,), each.path, warning=warning, is_dicom=True)
        else:
            yield ScanToLabel((first,), first, f"{first}: its visit {choice.fault}.", is_dicom=True)
    for pattern in chooser.unmatched():
        _log.warning("No series matches the --sequence pattern %s.", pattern)


def _may_fit(series: Path, channels: Sequence[str]) -> bool:
    """A model of one channel also takes a cine."""
    return len(channels) == 1 or count_channels(series) in (len(channels), None)


def _image_series(volumes: Mapping[Path, Container[Path]]) -> Iterator[tuple[Path, list[Path]]]:
    """Give each input with the series that it holds, or is a file of."""
    seen: set[Path] = set()
    for given, allowed in volumes.items():
        if given.is_dir():
            series = [each for each in find_series(given) if each.path in allowed]
        elif given in seen:  # A shell's * names every slice.
            continue
        else:
            with naming(given):
                series = [named_series(given)]
            seen.update(series[0].files)
        for mask in (each for each in series if each.is_mask):
            _log.warning("Passed over %s: it is a mask.", mask.path)
        yield given, [each.path for each in series if not each.is_mask]


def _visits(folders: set[Path], paths: set[Path], channels: Sequence[str]) -> list[list[Candidate]]:
    """Group the series at ``paths``. One visit's series may be in several of the folders."""
    visits: dict[object, list[Candidate]] = defaultdict(list)
    for folder in sorted(folders):
        series = {each.path: each for each in find_series(folder)}
        for case in archive.read(folder, (), channels, None).cases:
            for file in (file for file in case.files if file.path in paths):
                paths.remove(file.path)
                study = series[file.path].study_uid
                visits[(case.patient, study) if study else case].append(_Unquoted(**vars(file)))
    # A series that goes on in a subfolder has another path there.
    for path in sorted(paths):
        visits[path].append(_Unquoted(path, OTHER))
    return list(visits.values())


def _doubt(series: Candidate, channels: Sequence[str], *, is_picked: bool) -> str:
    if len(channels) > 1 or not sequence_of_channel(channels[0]) or series.sequence == channels[0]:
        return ""
    expected = f"the model expects {channels[0]}"
    if series.sequence != OTHER:
        return f"{series.path}: it is described as the sequence {series.sequence}, but {expected}."
    return "" if is_picked else f"{series.path}: it is not described as any sequence; {expected}."
