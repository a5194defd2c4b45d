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
_COUNTED = r"ses|session|visit|time_?point|tp|week|month|frame|phase|dyn|dynamic"
_DATE = r"(?:19|20)\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?[0-3]\d|\d\d[-.]\d\d[-.](?:19|20)\d\d"
_VISIT = rf"(?:{_COUNTED}){_GAP}?\d+|ses-[^\W_]+|(?:{_STAGE})\d*"
# In "scan_01" or "v2_017" these words may as well number people, so they count only after an ID.
_AFTER_AN_ID = (
    rf"{_DATE}|(?:{_STAGE}){_GAP}\d\d?|fu\d*d?|bl|pre|post|rescan|retest"
    rf"|e[ds]|(?:end{_GAP}?)?(?:dia|sy)stol(?:e|ic)|(?:(?:fr|echo|slice|cine){_GAP}?\d+|ph\d\d?)"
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
_NUMBERED = re.compile(rf"(.*?\d[^\W\d_]*?)({_GAP}\D*|[^\W\d_]+)\d+")
_PERSON = r"(?<![^\W\d_])(?:patient|pat|pt|p|subject|subj?|participant|case|id)"
_IN_TIME = r"t|f|time|vol|volume|card|cardiac"
# More look-alikes than this are a batch, unless they are named after one person.
_MOST_VISITS = 6
_FOLDER, _FRAMES = "folder", "frames"
_ENDINGS = "differ only in their endings"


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
    short = short.strip("-_. ") or name
    return short if short == name else person_of(short)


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
            traits += [(start.casefold(), _ENDINGS) for start in starts]
            if (parts := _NUMBERED.fullmatch(patient)) and _numbers_frames(*parts.groups()):
                traits.append(((_FRAMES, parts[1].casefold()), _ENDINGS))
        for trait in traits:
            groups[trait].append(patient)
    found = {}
    for (key, words), group in groups.items():
        patients = tuple(sorted(set(group)))
        # What a whole cohort shares is its own name, or an anonymiser's stand-in.
        is_cohort = len(patients) > 2 and len(group) == len(known)
        is_few = len(patients) <= _MOST_VISITS and not is_cohort
        if len(patients) > 1 and (is_few or _is_one_persons(key)):
            found[patients] = words
    return ((list(patients), words) for patients, words in sorted(found.items()))


def _is_one_persons(key: object) -> bool:
    match key:
        case (str(kind), str(name)):
            return kind == _FRAMES or (kind == _FOLDER and _names_person(Path(name).name))
    return False


def _numbers_frames(start: str, words: str) -> bool:
    """Tell P01_07 and heart3_t07, which number one person's files, from site1_07."""
    if re.search(rf"{_PERSON}{_GAP}*$", words, re.IGNORECASE):
        return False
    is_time = re.search(rf"(?<![^\W_])(?:{_IN_TIME}){_GAP}*$", words, re.IGNORECASE)
    return bool(is_time) or _names_person(start)


def _names_person(name: str) -> bool:
    """A batch or a data set has a small number or a year. A person has a word, or a long number."""
    if re.search(rf"{_PERSON}{_GAP}?\d+", name, re.IGNORECASE):
        return True
    is_batch = re.search(r"task|data_?set|site|cent(er|re)|batch|cohort", name, re.IGNORECASE)
    return not is_batch and bool(re.search(r"(?<!\d)(?!(?:19|20)\d\d$)\d{3,}$", name))


def words_of(text: str) -> str:
    """Spell a name so that one is found in another only as whole words and numbers."""
    words = re.findall(r"\d+|[^\W\d_]+", identity(text).casefold())
    return f" {' '.join(word.lstrip('0') or '0' for word in words)} "
