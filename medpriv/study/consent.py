"""Keeping those who have withdrawn out of a study's rows."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.ledger import EXPOSED
from medpriv.privacy.register import standing_register
from medpriv.site.roll import Roll
from medpriv.study.config import StudyConfig
from medpriv.study.run_folder import RunFolder
from medpriv.volumes.checks import Survey
from medpriv.volumes.manifest import PRIVATE_SPLITS, Case, Manifest


class Consenting(NamedTuple):
    """What is left of a study's rows."""

    manifest: Manifest
    survey: Survey
    #: Those in the manifest who have withdrawn since the run began. They are empty records.
    emptied: frozenset[str] = frozenset()


def roll_of(config: StudyConfig) -> Roll:
    """A withdrawal is noted in the one ledger of the study's folder that fixes no cap."""
    folder = config.privacy.ledgers or standing_register().ledgers()
    ledger = LedgerBinding(folder / f"{EXPOSED}.ledger")
    return Roll(config.data.cases, config.data, ledger, config.output / "private")


def consenting(
    config: StudyConfig,
    manifest: Manifest,
    folder: RunFolder,
    survey: Callable[[Sequence[Case]], Survey],
) -> Consenting:
    """Check the rows' files. A new run's ``folder`` is told whom it does not count."""
    if not config.data.cases:  # Phantoms are nobody.
        return Consenting(manifest, survey(manifest.cases))
    found, gone = (roll := roll_of(config)).surveyed(manifest.cases, survey)
    if not folder.started:
        folder.left_out = sorted(person.marks[0] for person in roll.named(gone))
    # Without noise, a resumed run could not hide that it had begun to learn from them.
    began_with = counted(config, manifest, folder).cases if config.record.is_private else ()
    emptied = frozenset(gone & {c.patient for c in began_with if c.split in PRIVATE_SPLITS})
    findings = [each for each in found.findings if each.case.patient not in gone]
    return Consenting(without(manifest, gone - emptied), replace(found, findings=findings), emptied)


def counted(config: StudyConfig, manifest: Manifest, folder: RunFolder) -> Manifest:
    """Return the rows that a run began with."""
    people = roll_of(config).named({case.patient for case in manifest.cases})
    return without(manifest, {p.name for p in people if p.marks[0] in folder.left_out})


def without(manifest: Manifest, patients: Collection[str]) -> Manifest:
    return replace(manifest, cases=tuple(c for c in manifest.cases if c.patient not in patients))
