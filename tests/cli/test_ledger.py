"""medpriv ledger."""

import json
import re
import shutil
from pathlib import Path

import pytest

from medpriv.privacy.ledger import Ledger
from medpriv.privacy.people import Person
from medpriv.privacy.records import Cap
from medpriv.privacy.register import standing_register
from tests.helpers import ROOT, medpriv
from tests.privacy.support import expose, new_process, plan, site, spend


@pytest.fixture
def shown(tmp_path, home, monkeypatch, capsys):
    """Put four runs on record. Return a way to get the runs and totals that a command shows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("medpriv.cli.terminal.console._width", 200)
    spend(home / "ledgers/north.ledger", "aaaa", [Person.of("Ann", "", ["MRN7"]), "Bob"])
    spend("kept/north.ledger", "bbbb", ["Ann"], Cap(10, 1e-4), plan(3))
    spend("kept/south.ledger", "cccc", [Person.of("Ann", "trial")], budget=plan(7))
    spend("site/site.ledger", "dddd", ["Bob"], budget=plan(4), sent="West")

    def show(*words):
        capsys.readouterr()
        new_process()
        assert medpriv("ledger", *words) == 0
        text = capsys.readouterr().out
        runs = re.findall(r"\d\d:\d\d +(\w+)", text)
        return runs, list(map(float, re.findall(r"Epsilon: (\S+) spent", text)))

    return show


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))
    return path


def run_folder(study, ledger, **data):
    ledgers = {"north": Ledger(Path(ledger)).id}
    write("run/private/run.json", {"format": 1, "study": study, "pins": {}, "ledgers": ledgers})
    write("run/private/config.yaml", {"data": data})
    return "run"


def test_a_path_chooses_the_ledgers_and_each_shows_its_patients_whole_total(shown, home):
    runs, totals = shown()
    assert (sorted(runs), sorted(totals)) == (["aaaa", "bbbb", "cccc", "dddd"], [5, 6, 6, 7])
    study = write("configs/study.yaml", {"data": {"cases": "x"}, "privacy": {"ledgers": "../kept"}})
    assert shown("kept") == shown(study) == (["bbbb", "cccc"], [5, 7])
    assert shown("kept/south.ledger") == (["cccc"], [7])
    assert shown(run_folder("aaaa", home / "ledgers/north.ledger")) == (["aaaa"], [6])
    assert medpriv("ledger", "missing") == 2 and not Path("missing").exists()


def test_a_patient_is_found_by_either_id_within_their_cohort(shown):
    assert shown("--patient", "ann") == shown("--patient", "MRN7") == (["aaaa", "bbbb"], [5])
    study = write("study.yaml", {"data": {"cases": "x", "cohort": "trial"}})
    run = run_folder("cccc", "kept/south.ledger", cohort="trial")
    for where in (["--cohort", "trial"], [study], [run]):
        assert shown(*where, "--patient", "Ann") == (["cccc"], [7])
    assert shown("--patient", "Nobody") == ([], [])


def test_a_sites_config_leaves_out_other_hospitals_namesakes(shown):
    spend("east/site.ledger", "eeee", ["Bob"], sent="East")
    config = {"name": "West", "cases": "cases.csv", "ledger": "site.ledger"}
    path = write("site/site.yaml", config | {"lifetime_epsilon": 99, "lifetime_delta": 1e-3})
    assert shown(path, "--patient", "Bob") == (["aaaa", "dddd"], [6])
    assert shown("--patient", "Bob") == (["aaaa", "dddd", "eeee"], [8])


def test_what_is_left_of_a_cap_and_who_is_exposed(shown, home, capsys):
    assert medpriv("ledger", "--patient", "Ann") == 0
    assert "5 left of 10" in capsys.readouterr().out
    expose(home / "ledgers/study.exposed.ledger", "open", ["Ann"])
    assert shown("--patient", "Ann") == (["aaaa", "bbbb", "open"], [])


@pytest.mark.parametrize("by_folder", [False, True])
def test_a_run_is_set_aside_on_somebodys_word(shown, by_folder):
    name = run_folder("bbbb", "kept/north.ledger") if by_folder else "bb"
    assert medpriv("ledger", "--set-aside", name) == 2
    assert shown("--patient", "Ann")[1] == [5]
    shown("--set-aside", name, "--by", "Dr [b]Lee", "--reason", "a trial")
    assert shown("--patient", "Ann") == (["aaaa", "bbbb"], [2])
    with Ledger(Path("kept/north.ledger")).tables() as tables:
        (note,) = tables.notes()
    assert (note["set_aside"], note["by"], note["reason"]) == ("bbbb", "Dr [b]Lee", "a trial")


@pytest.mark.parametrize("name", ["dddd", "ffff", ""])
def test_a_run_that_was_sent_or_is_unknown_is_not_set_aside(shown, name):
    assert medpriv("ledger", "--set-aside", name, "--by", "Dr Lee") == 2
    assert not standing_register().set_aside


def test_a_restored_ledger_still_shows_the_runs_that_it_lacks(shown):
    shutil.copy("kept/north.ledger", "backup")
    spend("kept/north.ledger", "eeee", ["Ann"])
    shutil.copy("backup", "kept/north.ledger")
    assert shown("kept/north.ledger") == (["bbbb", "eeee"], [7])


def test_an_import_records_every_run_that_it_can_and_names_the_rest(shown, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format1", "old"))
    Path("rounds/private/config.yaml").write_text("method: unknown")
    assert medpriv("ledger", "--import") == 2
    assert "rounds" in capsys.readouterr().err
    (run,) = Ledger(Path("unfinished/private/ledgers/sitea.ledger")).runs()
    assert run.id[:8] in shown()[0]
    assert site("far/a.ledger", ["phantom0002"]).histories()[0].exposures


def test_an_import_says_if_a_runs_ledgers_are_not_here(shown, monkeypatch):
    monkeypatch.setattr("medpriv.study.inheritance.take_up", lambda run: None)
    run = run_folder("bbbb", "kept/north.ledger")
    monkeypatch.setenv("MEDPRIV_HOME", "another home")
    assert medpriv("ledger", "--import", run) == 2
    shown("kept")
    assert shown("--import", run) == (["bbbb"], [3])
