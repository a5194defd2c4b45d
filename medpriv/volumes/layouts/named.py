"""Files that are named by case and sequence, as in BraTS: ``case_flair.nii.gz``."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from medpriv.support.names import identity
from medpriv.volumes.formats import volume_stem
from medpriv.volumes.layouts.found import Candidate, Found, Layout
from medpriv.volumes.layouts.people import folder_trait, person_at, words_of
from medpriv.volumes.sequences import MASK, USUAL, split_name

#: Enhancing tumour is 4 until 2022, and 3 after.
WHOLE_TUMOUR = {"tumour": [1, 2, 3, 4]}
_FOLDER_OF_MASKS = re.compile("mask|label|seg", re.IGNORECASE)


def read(folder: Path, files: Sequence[Path], channels: Sequence[str]) -> Layout:
    """``channels`` are names to look for besides the usual ones."""
    by_folder: dict[Path, dict[str, Found]] = defaultdict(dict)
    by_name: dict[str, list[Found]] = defaultdict(list)

    def case_of(file: Path, name: str) -> Found:
        if (key := _key(name or file.parent.name)) not in by_folder[file.parent]:
            by_folder[file.parent][key] = _new_case(folder, file, name)
            by_name[key].append(by_folder[file.parent][key])
        return by_folder[file.parent][key]

    def case_of_mask(file: Path, name: str) -> Found | None:
        beside = [case for case in by_folder[file.parent].values() if case.files]
        if _key(name or file.parent.name) in by_folder[file.parent]:
            return case_of(file, name)
        if beside:
            return beside[0] if len(beside) == 1 and not name else None
        namesakes = by_name[_key(name)]
        if len(namesakes) == 1 and _FOLDER_OF_MASKS.search(file.parent.name):
            return None if namesakes[0].masks else namesakes[0]
        return case_of(file, name)

    masks, unknown = [], []
    for file in files:
        # A number at a name's end means a channel only where a dataset.json says which.
        if not (parts := split_name(file, channels, numbered=False)):
            unknown.append(file)
        elif parts[1] == MASK:
            masks.append((file, parts[0]))
        else:
            case_of(file, parts[0]).files.append(Candidate(file, parts[1]))
    for file, name in sorted(masks, key=lambda mask: not _is_seg(mask[0])):
        case = case_of_mask(file, name)
        if case and (_is_seg(file) or not any(_is_seg(mask.path) for mask in case.masks)):
            case.masks.append(Candidate(file, MASK))
        else:
            unknown.append(file)
    for file in unknown:
        if owner := _owner(file, folder, by_folder[file.parent]):
            owner.files.append(Candidate(file, None))
    for place, beside in by_folder.items():
        for key, case in beside.items():
            above = (place.parent if key == _key(place.name) else place).parts[len(folder.parts) :]
            # A folder may be a person's if it has a number, or if its cases' names recur elsewhere.
            if above and (re.search(r"\d", above[-1]) or len(by_name[key]) > 1):
                case.traits = folder_trait(above)
    cases = [case for beside in by_folder.values() for case in beside.values()]
    held = {file.sequence for case in cases for file in case.files}
    return Layout(
        "BraTS", [name for name in USUAL if name in held], {"classes": WHOLE_TUMOUR}, cases
    )


def _new_case(folder: Path, file: Path, name: str) -> Found:
    parts = [*file.parent.relative_to(folder).parts, *filter(None, [name])]
    parts = parts or [folder.resolve().name]
    patient = person_at(parts)
    return Found(name if patient in name else "/".join(parts), patient)


def _is_seg(file: Path) -> bool:
    """BraTS's own ending comes before other words for a mask."""
    return volume_stem(file.name).lower().endswith(MASK)


def _owner(file: Path, folder: Path, beside: dict[str, Found]) -> Found | None:
    """Find the case that a file is named after, or else the one whose folder it lies in."""
    words = words_of(volume_stem(file.name))
    named = [case for case in beside.values() if words.startswith(words_of(case.name))]
    if named:
        return max(named, key=lambda case: len(case.name))
    return next(iter(beside.values())) if len(beside) == 1 and file.parent != folder else None


def _key(name: str) -> str:
    return identity(name).casefold()
