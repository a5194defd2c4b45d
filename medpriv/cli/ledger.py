"""Show the runs on record, and what patients have spent. A run that never left this hospital can be
set aside, after which it is not counted and later releases name it.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from medpriv.cli.terminal import say, show_table
from medpriv.support.errors import MedprivError

if TYPE_CHECKING:
    from medpriv.privacy.lifetime import Entry, History
    from medpriv.privacy.records import Cap

_RUN_STATE = "private/run.json"


class _Found(NamedTuple):
    """The ledgers that a path stands for, and what it says of their patients' IDs."""

    paths: list[Path]
    cohort: str = ""
    #: Set by a site's config.
    site: str | None = None


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    what = "a ledger, a config, a run or a folder of ledgers; by default all on this machine"
    add("path", type=Path, nargs="?", help=what)
    add("--patient", help="show one patient's runs and total, by their ID or DICOM PatientID")
    add("--cohort", help="the patient's cohort, unless the config or the run names it")
    add("--set-aside", metavar="RUN", help="a run's folder, or its id as this command shows it")
    add("--by", help="who states that nothing of that run ever left this hospital")
    add("--reason", default="", help="kept with that statement")
    taking = "record the run folders below PATH, which an earlier release or another machine made"
    add("--import", dest="take_up", action="store_true", help=taking)


def run(options: Namespace) -> None:
    from medpriv.privacy.register import standing_register

    if options.take_up:
        _take_up(options.path or Path())
    found, register = _find(options.path), standing_register()
    register.read(found.paths)
    if options.set_aside is not None:
        _set_aside(options.set_aside, options.by, options.reason)
    elif not (found.paths or options.take_up or (options.patient and register.withdrawals)):
        raise MedprivError(f"{options.path or register.home}: there is no ledger here.")
    elif options.patient is not None:
        _show_patient(options.patient, found._replace(cohort=options.cohort or found.cohort))
    else:
        for path in found.paths:
            show_ledger(path)
            _show_decisions(path)


def show_ledger(path: Path) -> None:
    from medpriv.privacy.account import LedgerBinding
    from medpriv.privacy.ledger import Ledger

    ledger, entries = Ledger(path), LedgerBinding(path).entries()
    charges = {run.id: sum(event.count for event in run.events) for run in ledger.runs()}
    say(f"Ledger {path}", "bold")
    show_table([_row(each) | {"Noisy sums": str(charges.get(each.id, "?"))} for each in entries])
    if lost := sum(entry.id not in charges for entry in entries):
        say(f"This copy lacks {lost} run(s), which still count. Restore the latest.")
    about = next((entry.run.about for entry in reversed(entries) if entry.run.is_sent), {})
    histories = LedgerBinding(path, about=about).with_listed().histories()
    if any(history.patients for history in histories):
        say("Of its patients, the one who has spent most, here and elsewhere:")
    _show_total(histories, [ledger.cap])
    say()


def _show_decisions(path: Path) -> None:
    from medpriv.privacy.ledger import Ledger
    from medpriv.site.consent import decisions

    for each in decisions(Ledger(path)):
        line = f"Request {each.terms.id[:8]} {each.terms.cover.study.name}: {each}"
        say(" ".join(line.split()))


def say_withdrawn(name: str, history: "History", already: str = "") -> None:
    for note in history.withdrawals[:1]:
        why = f" Reason: {note.reason}" if note.reason else ""
        when = f"{note.date[:16]} UTC"
        say(f"{name} has {already}withdrawn, as {note.by} recorded on {when}.{why}", "bold")


def _show_patient(name: str, found: _Found) -> None:
    from medpriv.privacy.account import LedgerBinding
    from medpriv.privacy.ledger import EXPOSED
    from medpriv.privacy.people import Person
    from medpriv.privacy.register import standing_register

    patients = [Person.of(name, found.cohort, [name])]
    about = {} if found.site is None else {"sent": True, "site": found.site}
    # Runs that list nobody count only in their own folder.
    paths = found.paths or [standing_register().ledgers() / f"{EXPOSED}.ledger"]
    folders = {path.parent: path for path in paths}.values()
    asked = (LedgerBinding(path, patients=patients, about=about) for path in folders)
    histories = [history for each in asked for history in each.histories()]
    history = max(histories, key=lambda each: (each.added, len(each.set_aside)))
    say_withdrawn(name, history)
    if entries := sorted((*history.entries, *history.set_aside), key=lambda each: each.started):
        show_table(list(map(_row, entries)))
        _show_total([history], [])
    else:
        say(f"No run on record lists {name}. If they belong to a named cohort, give --cohort.")


def _row(entry: "Entry") -> dict[str, str]:
    from medpriv.privacy.register import standing_register
    from medpriv.privacy.site_statement import RunStatement

    run, register = entry.run, standing_register()
    purpose = f"{run.purpose} (NOT PRIVATE)" if run.id in register.insecure else run.purpose
    if name := run.about.get("cover", {}).get("name"):
        purpose += f": {' '.join(name.split())}"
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


def _show_total(histories: "list[History]", caps: "list[Cap]") -> None:
    protected = [each for each in histories if not each.exposures]
    if len(protected) < len(histories):
        whom = "Some patients are not" if protected else "Not"
        say(f"{whom} protected any more: they were public, or were used without noise.")
    if protected:
        most = max(protected, key=lambda each: (each.spent, each.added))
        caps = [*caps, *(entry.cap for entry in most.entries)]
        epsilon = min(filter(None, (cap.epsilon for cap in caps)), default=None)
        delta = min(filter(None, (cap.delta for cap in caps)), default=None)
        left = f"{most.left(*caps):g} left of {epsilon:g} for one more run" if epsilon else "no cap"
        say(f"Epsilon: {most.spent.epsilon:g} spent, {left}")
        say(f"Delta: {most.spent.delta:g} spent, " + (f"cap {delta:g}" if delta else "no cap"))


def _find(path: Path | None) -> _Found:
    from medpriv.privacy.ledger import is_of_patients, ledgers_in
    from medpriv.privacy.register import standing_register
    from medpriv.site.config import SiteConfig, is_site_config
    from medpriv.support.yaml_files import read_yaml

    (register := standing_register()).read()
    if path is None:
        known = {each for ledger in [*register.places] for each in register.paths(ledger)}
        return _Found(sorted(filter(is_of_patients, known)))
    if path.suffix.lower() in (".yaml", ".yml"):
        if is_site_config(read_yaml(path)):
            site = SiteConfig.load(path)
            return _find(site.ledger)._replace(cohort=site.cohort, site=site.name)
        from medpriv.study.config_file import load_config

        study = load_config(path)
        return _find(study.privacy.ledgers)._replace(cohort=study.data.cohort)
    if not path.is_dir():
        return _Found([path.absolute()] if path.exists() else [])
    paths, cohort = ledgers_in(path.absolute(), below=True), ""
    if (path / _RUN_STATE).is_file():
        paths += [each for own in _state(path)["ledgers"].values() for each in register.paths(own)]
        cohort = str(read_yaml(path / "private/config.yaml")["data"].get("cohort", ""))
    return _Found(sorted(filter(is_of_patients, {*paths})), cohort)


def _state(run: Path) -> dict[str, Any]:
    from medpriv.support.files import read_json

    return read_json(run / _RUN_STATE, version=range(1, 3))


def _take_up(folder: Path) -> None:
    from medpriv.study.inheritance import take_up

    faults = []
    if not (runs := [state.parents[1] for state in sorted(folder.rglob(_RUN_STATE))]):
        raise MedprivError(f"{folder}: there is no run folder here or below.")
    for each in runs:
        try:
            take_up(each)
            _require_ledgers(each)
            say(f"Recorded {each}")
        except (MedprivError, OSError) as error:
            faults.append(f"{each} was not wholly recorded: {error}")
    if faults:
        raise MedprivError("\n".join(faults))


def _require_ledgers(run: Path) -> None:
    if _state(run)["ledgers"] and not ((run / "private/ledgers").exists() or _find(run).paths):
        raise MedprivError("its ledgers are elsewhere. Give their folder to medpriv ledger first.")


def _set_aside(name: str, by: str | None, reason: str) -> None:
    from medpriv.privacy.register import standing_register

    if not (name and by and by.strip()):
        raise MedprivError("Name the run, and who states that it never left, with --by NAME.")
    if Path(name, _RUN_STATE).is_file():
        standing_register().read(_find(Path(name)).paths)
        name = _state(Path(name))["study"]
    entries = standing_register().put_aside(name, by, reason)
    say(
        f"Run {entries[0].study[:8]} is set aside, on the word of {by}. Later releases will say "
        "so. Its results must never leave this hospital."
    )
