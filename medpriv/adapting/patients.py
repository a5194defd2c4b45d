"""Which rows of a table a model is adapted on, and whose they are."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.support.identities import Identities
from medpriv.support.progress import Progress
from medpriv.volumes.checks import survey_cases
from medpriv.volumes.manifest import SPLITS, Case, parse_manifest, raise_faults
from medpriv.volumes.scans import Task, log_warnings

_FEWEST_ADVISED = 3


def read_patients(path: Path, task: Task, progress: Progress) -> dict[str, list[Case]]:
    """Return each patient's checked train rows. In a table with no splits, all rows are those."""
    manifest, faults = parse_manifest(path, sequences=task.channels, study=False)
    cases, notes = list(manifest.cases), []
    if not any(case.split for case in cases):
        cases = [replace(case, split="train") for case in cases]
    if not any(case.patient for case in cases):
        cases = [replace(case, patient=f"row {n}") for n, case in enumerate(cases, 1)]
        notes.append(
            f"{path} names no patients, so each row counts as one. If someone has several scans, "
            "add a patient column, or the held-out Dice will be too high."
        )
    raise_faults([*faults, *_faults(cases)])
    used = [case for case in cases if case.split == "train"]
    patients = defaultdict(list)
    for case in used:
        patients[case.patient].append(case)
    if len(patients) < 2:
        raise MedprivError(
            f"{path} has {len(patients)} train patient(s). Adapting needs one to learn from and "
            f"one to check the result on, and {_FEWEST_ADVISED} or more are advised."
        )
    if others := Counter(case.split for case in cases if case.split != "train"):
        left = ", ".join(f"{count} {split}" for split, count in others.items())
        notes.append(f"Only train rows are used. These are left out: {left}.")
    if len(sites := sorted({case.site for case in used} - {""})) > 1:
        notes.append(f"The model will hold the patients of several sites: {', '.join(sites)}.")
    if len(patients) < _FEWEST_ADVISED:
        notes.append("With two patients, the choice of model is little better than a guess.")
    ids = Identities(dicom_ids_are_unique=False)  # No guarantee rests on who is who.
    survey = survey_cases(used, len(task.channels), task, progress, ids).require_sound()
    if not any(finding.classes for finding in survey.findings):
        raise MedprivError(f"{path}: every train mask is empty, so there is nothing to learn.")
    survey.warn()
    log_warnings(notes)
    return dict(patients)


def _faults(cases: list[Case]) -> list[str]:
    faults, trained = [], {case.patient for case in cases if case.split == "train"}
    for case in cases:
        if case.split not in SPLITS:
            fault = f"its split is '{case.split}'; use train, validation, public or test"
        elif not case.patient:
            fault = "its row names no patient, although others do"
        elif case.split == "train" and not case.mask:
            fault = "its row needs a mask, in a column named mask"
        elif case.split != "train" and case.patient in trained:
            fault = f"patient {case.patient} is in both train and {case.split}. Keep them in one"
        else:
            continue
        faults.append(f"{case.images[0]}: {fault}.")
    return faults
