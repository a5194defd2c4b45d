"""Telling from names which cases are visits of one person.

Counting two people as one only costs accuracy, while counting one person as two breaks the
guarantee. So a clear sign of a visit joins cases, and a weak one is shown to the user.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.support.names import identity
from medpriv.volumes.layouts.found import Found, below
from medpriv.volumes.sequences import guess_sequence

_GAP = r"[-_. ]"
_SUBJECT = re.compile(r"(?<![^\W_])sub-[^\W_]+", re.IGNORECASE)
# These two namings end in a visit's number.
_BRATS = re.compile(r"(brats(?:-[a-z]+)+-\d+|brats1\d_\w+)[-_]\d+", re.IGNORECASE)
_STAGE = r"base_?line|follow[-_ ]?up|(?:pre|post|mid|intra)[-_]?(?:op|rt|treatment|surgery)"
_COUNTED = r"ses|session|visit|time_?point|tp|week|month"
_DATE = r"(?:19|20)\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?[0-3]\d|\d\d[-.]\d\d[-.](?:19|20)\d\d"
_VISIT = rf"(?:{_COUNTED}){_GAP}?\d+|ses-[^\W_]+|(?:{_STAGE})\d*"
# In "scan_01" or "v2_017" these words may as well number people, so they count only after an ID.
_AFTER_AN_ID = (
    rf"{_DATE}|(?:{_STAGE}){_GAP}\d\d?|fu\d*d?|bl|pre|post|rescan|retest"
    rf"|(?:scan|study|exam|run|time|day|year|mri?){_GAP}?\d\d?|v\d\d?"
)
_SAYS_NOTHING = re.compile(
    rf"{_VISIT}|{_DATE}|pre|post|anat|nii|nifti|mri?|raw|data|im(?:age|g)s?|scans?|volume"
    r"|masks?|labels?|seg|segmentations?",
    re.IGNORECASE,
)
_ENDING = re.compile(
    rf"(.*\d[^\W\d_]*?)(?:{_GAP}+(\d\d?\d?|(?:19|20)\d\d|[^\W\d_]+\d?\d?)|[a-z])", re.IGNORECASE
)
# More look-alikes than this are a batch, not the visits of one person.
_MOST_VISITS = 6
_FOLDER = "folder"


def person_of(name: str) -> str:
    """Return a case's name without the words that name a visit."""
    name = identity(name)
    if subject := _SUBJECT.search(name):
        return name[: subject.end()]
    if brats := _BRATS.fullmatch(name):
        return brats[1]
    end = r"(?![^\W_])"
    short = re.sub(rf"^(.*?\d.*?)(?:{_GAP}+(?:{_AFTER_AN_ID}){end})+", r"\1", name, flags=re.I)
    short = re.sub(rf"(?:^|{_GAP}+|(?<=\d))(?:{_VISIT}){end}", "", short, flags=re.I)
    return short.strip("-_. ") or name


def person_at(parts: Sequence[str]) -> str:
    """Return the person that the last telling one of a case's folders and name stands for."""
    for index in reversed(range(len(parts))):
        part, above = parts[index], parts[index - 1] if index else ""
        is_visit = _SAYS_NOTHING.fullmatch(part) or (
            re.search(r"\d", above)
            and re.fullmatch(rf"{_AFTER_AN_ID}|(?:19|20)\d\d", part, re.IGNORECASE)
        )
        if not (is_visit or (guess_sequence(part) and part.isalnum())):
            return person_of(part)
    return identity(parts[-1])


def folder_trait(folders: Sequence[str]) -> dict[tuple[str, ...], str]:
    """Return the trait of lying in a folder that may be one person's."""
    path = Path(*folders).as_posix()
    return {(_FOLDER, path): f"lie in the folder {path}"} if folders else {}


def name_patients(cases: Sequence[Found], folder: Path, pattern: re.Pattern[str]) -> None:
    """Take each case's patient from its path. That replaces what names and folders suggest."""
    for case in cases:
        paths = (below(file.path, folder) for file in (*case.files, *case.masks))
        case.patient = next(filter(None, (patient_in(path, pattern) for path in paths)), "")
        case.traits = {key: why for key, why in case.traits.items() if key[0] != _FOLDER}
    if not any(case.patient for case in cases):
        raise MedprivError(f"--patient {pattern.pattern} matches no path below {folder}.")


def patient_in(path: str, pattern: re.Pattern[str]) -> str:
    match = pattern.search(path)
    return identity(match[match.lastindex or 0]) if match else ""


def spell_alike(cases: Sequence[Found]) -> None:
    """Letter case never makes two people of one."""
    first: dict[str, str] = {}
    for case in cases:
        case.patient = first.setdefault(case.patient.casefold(), case.patient)


def look_alikes(cases: Sequence[Found], *, by_name: bool) -> Iterator[tuple[list[str], str]]:
    """Yield patients who may be one person, and words that follow "they" and say why."""
    known = [case for case in cases if case.patient]
    groups: dict[tuple[object, str], list[str]] = defaultdict(list)
    for case in known:
        patient = case.patient
        traits: list[tuple[object, str]] = list(case.traits.items())
        traits.append((words_of(patient), "differ only in zeros or punctuation"))
        if by_name:
            ending = _ENDING.fullmatch(patient)
            starts = {patient, ending[1] if ending else patient}
            traits += [(start.casefold(), "differ only in their endings") for start in starts]
        for trait in traits:
            groups[trait].append(patient)
    found = {}
    for (_, words), group in groups.items():
        patients = tuple(sorted(set(group)))
        # What a whole cohort shares is its own name, or an anonymiser's stand-in.
        is_cohort = len(patients) > 2 and len(group) == len(known)
        if 1 < len(patients) <= _MOST_VISITS and not is_cohort:
            found[patients] = words
    return ((list(patients), words) for patients, words in sorted(found.items()))


def words_of(text: str) -> str:
    """Spell a name so that one is found in another only as whole words and numbers."""
    words = re.findall(r"\d+|[^\W\d_]+", identity(text).casefold())
    return f" {' '.join(word.lstrip('0') or '0' for word in words)} "
