"""Show the runs on record, and what patients have spent. A run that never left this hospital can be
set aside, after which it is not counted and later releases name it.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv.cli.terminal import say, show_table
from medpriv.support.errors import MedprivError

if TYPE_CHECKING:
    from medpriv.privacy.lifetime import Entry, History


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    what = "a ledger, a config, a run or a folder of ledgers; by default all on this machine"
    add("path", type=Path, nargs="?", help=what)
    add("--patient", help="show one patient's runs and total, by their ID or DICOM PatientID")
    add("--cohort", help="the patient's cohort, unless the config names it")
    add("--set-aside", metavar="RUN", help="a run's folder, or its id as this command shows it")
    add("--by", help="who states that nothing of that run ever left this hospital")
    add("--reason", default="", help="kept with that statement")
    taking = "record the run folders below PATH, which an earlier release or another machine made"
    add("--import", dest="take_up", action="store_true", help=taking)


def run(options: Namespace) -> None:
    from medpriv.privacy.account import LedgerBinding
    from medpriv.privacy.people import Person
    from medpriv.privacy.register import standing_register

    if options.take_up:
        _take_up(options.path or Path())
    register = standing_register()
    paths, cohort, is_site = _ledgers(options.path)
    if options.set_aside:
        register.read(paths)
        return _set_aside(options.set_aside, options.by, options.reason)
    if not paths:
        raise MedprivError(f"{options.path or register.home}: there is no ledger here.")
    if options.patient is None:
        for path in paths:
            show_ledger(path)
        return
    register.read(paths)
    person = Person.of(options.patient, options.cohort or cohort, [options.patient])
    asked = [LedgerBinding(p, patients=[person], about={"sent": is_site}) for p in paths]
    history = max((each.histories()[0] for each in asked), key=lambda own: len(own.entries))
    show_table([_row(entry) for entry in (*history.entries, *history.set_aside)])
    say(f"{options.patient}: {_total([history])}")


def show_ledger(path: Path) -> None:
    from medpriv.privacy.account import LedgerBinding

    ledger = (binding := LedgerBinding(path)).open()
    charges = {run.id: sum(event.count for event in run.events) for run in ledger.runs()}
    say(f"Ledger {path}", "bold")
    entries = binding.entries()
    show_table([_row(e) | {"Noisy sums": str(charges.get(e.run.id, "?"))} for e in entries])
    say(f"Its patients: {_total(binding.with_all_listed().histories())}")
    say(f"Lifetime cap: {str(ledger.cap) or 'none'}\n")


def _row(entry: "Entry") -> dict[str, str]:
    from medpriv.privacy.register import standing_register
    from medpriv.privacy.statement import RunStatement

    run, register = entry.run, standing_register()
    purpose = f"{run.purpose} (NOT PRIVATE)" if run.id in register.insecure else run.purpose
    if aside := register.set_aside.get(run.study):
        purpose += f" (set aside by {aside['by']})"
    return {
        "Started (UTC)": run.started[:16],
        "Run": run.study[:8],
        "Purpose": purpose,
        "Trust": RunStatement.of(run).trust,
        "Epsilon": f"{run.budget.epsilon:g}",
        "Delta": f"{run.budget.delta:g}",
    }


def _total(histories: "list[History]") -> str:
    if not (protected := [each for each in histories if not each.exposures]):
        return "not protected, after a run that used them without noise."
    most = max(protected, key=lambda each: each.spent)
    spent, caps = most.spent, [e.cap.epsilon for e in most.entries if e.cap.epsilon]
    text = f"epsilon {spent.epsilon:g} and delta {spent.delta:g} spent"
    text += " by those who have spent most." if len(histories) > 1 else "."
    return f"{text} One more run may have up to epsilon {most.room():g}." if caps else text


def _ledgers(path: Path | None) -> tuple[list[Path], str, bool]:
    """Return the ledgers that a path stands for, its cohort, and whether it is a site's config."""
    from medpriv.privacy.ledger import is_of_patients, ledgers_in
    from medpriv.privacy.register import standing_register
    from medpriv.site.config import SiteConfig, is_site_config
    from medpriv.study.config_file import load_config
    from medpriv.support.files import read_json
    from medpriv.support.yaml_files import read_yaml

    (register := standing_register()).read()
    known, cohort = {entry.path: entry.ledger for entry in register.entries}, ""
    if path and path.suffix.lower() in (".yaml", ".yml"):
        if is_site_config(read_yaml(path)):
            site = SiteConfig.load(path)
            return [site.ledger] * site.ledger.exists(), site.cohort, True
        study = load_config(path)
        path, cohort = study.privacy.ledgers, study.data.cohort
    found = list(known) if path is None else ledgers_in(path, below=True) or [path]
    if path and (state := path / "private/run.json").is_file():
        own = read_json(state, version=range(1, 3))["ledgers"].values()
        found += [place for place, ledger in known.items() if ledger in own]
    found = [place.absolute() for place in found if place.is_file() and is_of_patients(place)]
    return sorted({*found}), cohort, False


def _take_up(folder: Path) -> None:
    from medpriv.study.inheritance import take_up

    for state in sorted(folder.rglob("private/run.json")):
        take_up(state.parents[1])
        say(f"Recorded {state.parents[1]}")


def _set_aside(name: str, by: str | None, reason: str) -> None:
    from medpriv.privacy.register import standing_register
    from medpriv.support.files import read_json

    if not (by and by.strip()):
        raise MedprivError("Say who states that this run never left the hospital, with --by NAME.")
    if (state := Path(name, "private/run.json")).is_file():
        name = read_json(state, version=range(1, 3))["study"]
    entries = standing_register().put_aside(name, by, reason)
    say(
        f"Run {entries[0].run.study[:8]} is set aside, on the word of {by}. Later releases will "
        "say so. Its results must never leave this hospital."
    )
