"""A Medical Segmentation Decathlon or nnU-Net folder, which a dataset.json describes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from medpriv.support.names import identity
from medpriv.volumes.dataset_json import FILE_NAME, Listed, read_dataset_json
from medpriv.volumes.formats import volume_stem
from medpriv.volumes.layouts.found import WHOLE, Candidate, Found, Layout, below
from medpriv.volumes.layouts.people import folder_trait, person_at, person_of
from medpriv.volumes.sequences import MASK, distinct_channels, split_name
from medpriv.volumes.table import in_any_case

_NUMBERED = re.compile(r"(.+)_(\d{4})")


def read(folder: Path, files: Sequence[Path]) -> Layout:
    described = read_dataset_json(folder / FILE_NAME)
    channels, notes = distinct_channels(described.channels), list[str]()
    cases: dict[tuple[Path, ...], Found] = {}
    absent = []
    for entry in described.listed:
        images = tuple(map(_locate, entry.images))
        if not all(image.exists() for image in images):
            absent.append(entry)
            continue
        case = cases.setdefault(images, _listed_case(folder, entry.name, images, channels))
        _add_mask(case, entry, folder)
    listed = {file.path for case in cases.values() for file in (*case.files, *case.masks)}
    others = [file for file in files if file not in listed]
    found = [*cases.values(), *_unlisted_cases(folder, others, channels)]
    by_name = {case.name: case for case in reversed(found)}
    for entry in absent:  # The first nnU-Net lists a.nii.gz for the files a_0000.nii.gz and so on.
        if same := by_name.get(volume_stem(entry.images[0].name)):
            _add_mask(same, entry, folder)
        else:
            missing = next(image for image in entry.images if not _locate(image).exists())
            notes.append(f"{FILE_NAME} lists {below(missing, folder)}, which is missing.")
    _pair_by_name(folder, found, others)
    return Layout("Decathlon or nnU-Net", list(channels), described.settings(), found, notes)


def _locate(path: Path) -> Path:
    return in_any_case(Path(os.path.normpath(path)))


def _listed_case(folder: Path, name: str, images: Sequence[Path], channels: Sequence[str]) -> Found:
    stem = volume_stem(images[0].name)
    if len(images) > 1 and (parts := split_name(images[0], channels)):
        stem = parts[0]
    elif len(channels) == 1 and not name and stem.endswith("_0000") and _is_alone(images[0]):
        stem = stem.removesuffix("_0000")
    path = [*Path(below(images[0].parent, folder)).parts, *filter(None, [stem])]
    patient = person_of(name) if name else person_at(path or [images[0].name])
    case = Found(name or (stem if patient in stem else "/".join(path)), patient)
    sequences = [WHOLE] if len(images) == 1 else channels
    case.files = [Candidate(*pair) for pair in zip(images, sequences, strict=False)]
    if len(images) != len(sequences):
        case.fault = f"has {len(images)} files in {FILE_NAME} for {len(channels)} channel(s)"
    return case


def _is_alone(image: Path) -> bool:
    """Tell nnU-Net's a_0000 from the first of the cases a_0000, a_0001 and so on."""
    return not image.with_name(image.name.replace("_0000", "_0001")).exists()


def _add_mask(case: Found, entry: Listed, folder: Path) -> None:
    if entry.mask and (mask := Candidate(_locate(entry.mask), MASK)) not in case.masks:
        case.masks.append(mask)
        if not mask.path.exists():
            case.fault = f"lacks the mask {below(mask.path, folder)} that {FILE_NAME} lists"


def _unlisted_cases(
    folder: Path, files: Sequence[Path], channels: Sequence[str]
) -> Iterator[Found]:
    images = [file for file in files if _top(file, folder) in ("imagestr", "imagests")]
    masks = {volume_stem(f.name) for f in files if _top(f, folder).startswith("labels")}
    matches = {file: _NUMBERED.fullmatch(volume_stem(file.name)) for file in images}
    # In a_0001 the number is a channel or the case's own. Only a case's has a mask of its name.
    firsts = sum(match[2] == "0000" for match in matches.values() if match)
    own = sum(match[2] != "0000" and match[0] in masks for match in matches.values() if match)
    cases: dict[tuple[Path, str], Found] = {}
    for file, match in matches.items():
        name, sequence = volume_stem(file.name), WHOLE
        if match and own < firsts and not (len(channels) == 1 and name in masks):
            name, index = match[1], int(match[2])
            sequence = channels[index] if index < len(channels) else match[2]
        patient = person_at([*(above := file.relative_to(folder).parts[1:-1]), name])
        case = cases.setdefault((file.parent, _key(name)), Found(name, patient))
        case.files.append(Candidate(file, sequence))
        if above and re.search(r"\d", above[-1]):  # A folder with a number may be a person's.
            case.traits = folder_trait(above)
    return iter(cases.values())


def _pair_by_name(folder: Path, cases: Sequence[Found], files: Sequence[Path]) -> None:
    """Give each case without a mask the one of its name, or else of nearly its name."""
    exact: dict[tuple[str, str], list[Path]] = defaultdict(list)
    near: dict[tuple[str, str], list[Path]] = defaultdict(list)
    tops = {}
    for file in files:
        if (top := _top(file, folder)).startswith("labels"):
            stem, tops[top] = volume_stem(file.name), folder / file.relative_to(folder).parts[0]
            exact[top, stem].append(file)
            ending = r"(_0000)?([-_. ](seg|segmentation|labels?|mask|gt))?$"
            near[top, re.sub(ending, "", _key(stem))].append(file)
    for case in (case for case in cases if not case.masks):
        top = _top(case.files[0].path, folder).replace("images", "labels")
        masks = exact[top, case.name] or near[top, _key(case.name)]
        if len(masks) > 1:  # Names may repeat in folders below.
            folders = Path(below(case.files[0].path, folder)).parts[1:-1]
            masks = [m for m in masks if m.relative_to(folder).parts[1:-1] == folders] or masks
        case.masks, case.masks_in = [Candidate(mask, MASK) for mask in masks], tops.get(top)


def _top(file: Path, folder: Path) -> str:
    first, *rest = Path(below(file, folder)).parts
    return first.lower() if rest else ""


def _key(name: str) -> str:
    return identity(name).casefold()
