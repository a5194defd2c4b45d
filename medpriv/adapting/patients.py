"""Which rows of a table a model is adapted on, and whose they are."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.ledger import EXPOSED
from medpriv.privacy.people import Person
from medpriv.privacy.register import standing_register
from medpriv.support.errors import MedprivError
from medpriv.support.identities import Identities
from medpriv.support.progress import Progress
from medpriv.volumes.checks import survey_cases
from medpriv.volumes.manifest import SPLITS, Case, parse_manifest, raise_faults
from medpriv.volumes.scans import Task, log_warnings

_FEWEST_ADVISED = 3


def read_patients(path: Path, task: Task, cohort: str, progress: Progress) -> dict[str, list[Case]]:
    """Return the checked train rows of each patient who has not withdrawn."""
    rows = _train_rows(path, task)
    gone = _withdrawn([Person.of(case.patient, cohort) for case in rows])  # These stay unopened.
    rows = [case for case in rows if case.patient not in gone]
    # An anonymiser's PatientID is no fault here, since no guarantee rests on who is who.
    ids = Identities(cohort=cohort, dicom_ids_are_unique=False)
    survey = survey_cases(rows, len(task.channels), task, progress, ids).require_sound()
    by_dicom = (Person.of(each.case.patient, cohort, each.dicom_ids) for each in survey.findings)
    if gone := gone | _withdrawn([*survey.people.values(), *by_dicom]):
        log_warnings([f"left out, as they have withdrawn: {', '.join(sorted(gone))}."])
    findings = [each for each in survey.findings if each.case.patient not in gone]
    patients = defaultdict(list)
    for finding in findings:
        patients[finding.case.patient].append(finding.case)
    if len(patients) < 2:
        raise MedprivError(
            f"{path} has {len(patients)} train patient(s). Adapting needs one to learn from and "
            f"one to check the result on, and {_FEWEST_ADVISED} or more are advised."
        )
    if not any(finding.classes for finding in findings):
        raise MedprivError(f"{path}: every train mask is empty, so there is nothing to learn.")
    survey.warn()
    if len(sites := sorted({each.case.site for each in findings} - {""})) > 1:
        log_warnings([f"The model will hold the patients of several sites: {', '.join(sites)}."])
    if len(patients) < _FEWEST_ADVISED:
        log_warnings(["With two patients, the choice of model is little better than a guess."])
    return dict(patients)


def _train_rows(path: Path, task: Task) -> list[Case]:
    """In a table with no splits, all rows are train rows."""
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
    if others := Counter(case.split for case in cases if case.split != "train"):
        left = ", ".join(f"{count} {split}" for split, count in others.items())
        notes.append(f"Only train rows are used. These are left out: {left}.")
    log_warnings(notes)
    return [case for case in cases if case.split == "train"]


def _withdrawn(people: list[Person]) -> set[str]:
    """The ledger only says where to look. It is neither created nor charged."""
    ledger = LedgerBinding(standing_register().ledgers() / f"{EXPOSED}.ledger", patients=people)
    return {person.name for person in ledger.withdrawn()}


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
