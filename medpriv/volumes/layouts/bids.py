"""A BIDS folder: ``sub-01/ses-1/anat/sub-01_ses-1_FLAIR.nii.gz``, with masks beside or derived."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from medpriv.volumes.formats import volume_stem
from medpriv.volumes.layouts.found import OTHER, Candidate, Found, Layout, below, common_channels
from medpriv.volumes.layouts.named import WHOLE_TUMOUR
from medpriv.volumes.sequences import MASK, canonical, guess_sequence

_MASK_SUFFIX = re.compile(r"d?seg|segmentation|gtv|roi|(lesion-?)?ma?sk|lesion(-manual)?|labels?")
# Pipelines derive masks of the whole brain and its tissues, and masks in a template's space.
_NOT_OUR_MASK = re.compile(
    r"(label|desc)-(brain|head|gm|wm|csf|aseg|aparc\w*)_|space-(?!orig|t[12]w|flair|dwi|native)"
)
_LESION = re.compile(r"lesion|tumou?r|gtv|stroke|infarct|wmh|manual")
_TISSUE = re.compile(
    r"(?<![a-z])(gm|wm|csf|(gr[ae]y|white)[\W_]?matter|cerebrospinal|cortex)(?![a-z])"
)
_OF_TISSUES = re.compile(
    r"(?<![a-z])([fsd]mriprep|(qsi|asl|pet|deep)prep|nibabies|mriqc|(free|fast)surfer|synthseg|cat12"
    r"|spm|fast|atropos|tissues?|atlas|a?parc|aseg|ribbon)(?![a-z])"
)
# The standard keeps these folders outside the data set. Originals may still show a face or a name.
_OUTSIDE = {"sourcedata", "code", "stimuli"}


def is_bids(folder: Path, files: Sequence[Path]) -> bool:
    named = [file for file in files if file.name.startswith("sub-")]
    is_described = (folder / "dataset_description.json").is_file()
    return any(is_described or file.parent.name == "anat" for file in named)


def read(folder: Path, files: Sequence[Path]) -> Layout:
    subjects: dict[str, dict[str, Found]] = defaultdict(dict)
    derived, originals, tissues = [], [], []
    for file in files:
        path, sequence = below(file, folder), _sequence(volume_stem(file.name))
        if _OUTSIDE.intersection(path.lower().split("/")):
            # Any other file there is reported as a stray, and so may be somebody's mask.
            originals += [file] if sequence not in (MASK, None) else []
            continue
        if not (subject := _entity("sub", path)):
            continue
        if sequence == MASK and _is_of_tissues(file, folder):
            sequence = None
            tissues.append(path)
        session = _entity("ses", path)
        if sequence in (MASK, None) or "derivatives" in path.lower().split("/"):
            derived.append((subject, session, file, sequence))
            continue
        name = "_".join(filter(None, (subject, session)))
        case = subjects[subject.casefold()].setdefault(session.casefold(), Found(name, subject))
        case.files.append(Candidate(file, sequence))
    raw = {(subject, session) for subject, visits in subjects.items() for session in visits}
    for subject, session, file, sequence in derived:
        visits, key = subjects[subject.casefold()], session.casefold()
        if not session and len(visits) == 1:
            (key,) = visits
        name = "_".join(filter(None, (subject, session)))
        case = visits.setdefault(key, Found(name, subject))
        if sequence == MASK:
            case.masks.append(Candidate(file, MASK))
        else:  # A processed copy is taken only on request, or if there is nothing else.
            is_copy = sequence and (subject.casefold(), key) in raw
            case.files.append(Candidate(file, OTHER if is_copy else sequence))
    cases = [case for visits in subjects.values() for case in visits.values()]
    masks = [volume_stem(mask.path.name) for case in cases for mask in case.masks]
    is_brats = all(name.endswith("_seg") for name in masks)
    classes = WHOLE_TUMOUR if is_brats else {"lesion": [1]}
    notes = ["BIDS does not say what the masks' labels mean. Correct the classes to match yours."]
    if any(name.endswith("_dseg") for name in masks):
        notes.append(
            "A _dseg file often holds tissues, such as grey matter. Check that these do not."
        )
    if tissues:
        notes.append(
            f"{len(tissues)} file(s) such as {tissues[0]} outline tissues or an atlas, so they are "
            "taken for masks only with --mask PATTERN."
        )
    if originals:
        notes.append(
            f"Not used: {len(originals)} scan(s) such as {below(originals[0], folder)}, which BIDS "
            "keeps outside the data set."
        )
    channels, labels = common_channels(cases), {"classes": classes}
    return Layout("BIDS", channels, labels, cases, notes, outside=frozenset(originals))


def _is_of_tissues(mask: Path, folder: Path) -> bool:
    """Go by the file's name, then by its table of labels, and then by the pipeline that made it."""
    stem = volume_stem(mask.name).lower()
    if _LESION.search(stem):
        return False
    if table := _table_of(mask, folder):
        return bool(_TISSUE.search(table.read_text("utf-8", "replace").lower()))
    path = below(mask, folder).lower()
    if _LESION.search(path):
        return False
    beside = (file.name.lower() for file in mask.parent.glob("*_probseg.*"))
    has_maps = stem.endswith("_dseg") and any(map(_TISSUE.search, beside))
    return has_maps or bool(_OF_TISSUES.search(path))


def _table_of(mask: Path, folder: Path) -> Path | None:
    """A table applies to the files below it whose names hold every part of its own."""
    parts = set(volume_stem(mask.name).split("_"))
    for above in mask.relative_to(folder).parents:
        tables = sorted((folder / above).glob("*dseg.tsv"), key=lambda table: -len(table.name))
        for table in tables:
            if parts.issuperset(table.stem.split("_")) and table.is_file():
                return table
    return None


def _entity(key: str, path: str) -> str:
    found = re.findall(rf"(?<![^\W_]){key}-[^\W_]+", path, re.IGNORECASE)
    return found[-1] if found else ""


def _sequence(stem: str) -> str | None:
    stem = stem.lower()
    suffix = stem.rpartition("_")[2]
    if _MASK_SUFFIX.fullmatch(suffix):
        return None if _NOT_OUR_MASK.search(stem) else MASK
    if re.search(r"_(label-|part-(?!mag))", stem):
        return None
    sequence = guess_sequence(canonical(suffix))
    has_agent = re.search(r"_ce-(?!no|pre|false|0)|_acq-(ce|gd|gad\w*|post\w*)_", stem)
    return "t1ce" if sequence == "t1" and has_agent else sequence
