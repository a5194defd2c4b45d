"""Keep a patient out of every later round and study, delete what was kept of them, and list the
releases that they are already in.
"""

import getpass
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv.cli.ledger import say_withdrawn
from medpriv.cli.terminal import say, show_table

if TYPE_CHECKING:
    from medpriv.privacy.lifetime import Entry
    from medpriv.site.roll import Roll


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, required=True, help="this site's own config, or a study's")
    add("--patient", required=True, help="their ID, an earlier one, or their DICOM PatientID")
    add("--by", help="who records this; by default your login name")
    add("--reason", default="", help="kept on record, so leave the patient's name and ID out")


def run(options: Namespace) -> None:
    from medpriv.report.wording import WITHDRAWAL
    from medpriv.site.withdrawal import withdraw

    roll, by = _roll_in(options.config), _login() if options.by is None else options.by
    done = withdraw(roll, options.patient, by, options.reason)
    say_withdrawn(done.patient.id, done.patient.history, "" if done.is_new else "already ")
    say(
        f"Deleted {done.answers} stored answer(s). No teacher or cache of theirs is left"
        + (". These were deleted:" if done.deleted else ".")
    )
    for path in done.deleted:
        say(f"  {path}", "dim")
    if roll.site and roll.site.teachers:
        say(f"Any teacher in {roll.site.teachers} that learned from them is yours to replace.")
    say("They are already in these releases:" if done.releases else "They are in no release.")
    show_table(list(map(_row, done.releases)))
    say(WITHDRAWAL)


def _roll_in(config: Path) -> "Roll":
    """Return the patients of a site's config, or of a study's."""
    from medpriv.site.config import SiteConfig, is_site_config
    from medpriv.site.roll import Roll
    from medpriv.support.yaml_files import read_yaml

    if is_site_config(read_yaml(config)):
        return Roll.of(SiteConfig.load(config))
    from medpriv.study.config_file import load_config
    from medpriv.study.consent import roll_of

    return roll_of(load_config(config))


def _row(entry: "Entry") -> dict[str, str]:
    from medpriv.site.withdrawal import study_of

    study = study_of(entry)
    return {
        "Started (UTC)": entry.started[:16],
        "Run": entry.study[:8],
        "Study": study.name or "not named",
        "Purpose": entry.run.purpose,
        "Recipients": ", ".join(study.recipients) or "not named",
    }


def _login() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return ""
