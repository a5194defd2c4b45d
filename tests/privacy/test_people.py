"""Who counts as the same person in another run."""

import shutil
from pathlib import Path

import pytest

from medpriv import MedprivError
from medpriv.privacy.people import Person
from tests.helpers import ROOT, files_below
from tests.privacy.support import new_process, scanned, site, spend

pytestmark = pytest.mark.usefixtures("in_own_folder")
FIRST = Person.of("René 5", "", ["MRN1"], ["scan1"])
LATER = {
    "capitals": (Person.of("RENÉ 5"), 4),
    "another accent and space": (Person.of("rene\u0301\t5"), 4),
    "an invisible character": (Person.of("René\u200b\n 5"), 4),
    "the same DICOM ID": (Person.of("X", "", ["mrn1", "MRN2"]), 4),
    "the same scan": (scanned("X", "scan1", "scan2"), 4),
    "the same scan in another cohort": (scanned("X", "scan1", cohort="south"), 4),
    "the same IDs in another cohort": (Person.of("René 5", "south", ["MRN1"], ["scan2"]), 2),
    "nothing in common": (Person.of("X", "", ["MRN2"], ["scan2"]), 2),
}


@pytest.mark.parametrize(("person", "total"), LATER.values(), ids=LATER)
def test_a_person_is_known_by_any_one_mark(person, total):
    spend("north/a.ledger", "first", [FIRST])
    assert spend("south/b.ledger", "second", [person]) == total


def test_marks_join_people_through_any_chain():
    chain = [scanned("A", "1"), scanned("C", "2"), scanned("A", "3"), scanned("C", "3")]
    assert [spend("a.ledger", str(n), [each]) for n, each in enumerate(chain)] == [2, 2, 4, 8]
    assert spend("a.ledger", "last", [scanned("D", "1")]) == 10


def test_one_persons_scans_under_two_ids_are_refused():
    spend("a.ledger", "first", [scanned("A", "1", "2")])
    with pytest.raises(MedprivError, match="B and C"):
        spend("a.ledger", "second", [scanned("B", "1"), scanned("C", "2")])


def test_a_study_counts_once_although_its_ids_were_dealt_out_anew():
    spend("north.ledger", "first", [scanned("1", "a")])
    spend("south.ledger", "first", [scanned("2", "b")])
    assert spend("north.ledger", "second", [scanned("1", "b")]) == 4
    assert spend("south.ledger", "second", [scanned("2", "a")]) == 4


def test_a_copied_ledger_counts_once_and_both_may_go_on():
    spend("north.ledger", "first", ["A", "B"])
    shutil.copy("north.ledger", "south.ledger")
    assert spend("north.ledger", "study", ["A"]) == spend("north.ledger", "study", ["A"]) == 4
    assert spend("south.ledger", "study", ["B"]) == 4
    assert spend("west.ledger", "last", ["B"]) == 6


ASKED = {
    "another hospital": ("south/site.ledger", "South", scanned("1", "b"), 2),
    "another hospital with the same scan": ("south/site.ledger", "South", scanned("9", "a"), 4),
    "a ledger in the same folder": ("north/new.ledger", "Northern", scanned("1", "b"), 4),
    "the same name with a new ledger": ("new/site.ledger", "North", scanned("1", "b"), 4),
    "a study on this machine": ("own/site.ledger", None, scanned("1", "b"), 4),
}


@pytest.mark.parametrize(("path", "name", "person", "total"), ASKED.values(), ids=ASKED)
def test_each_hospital_gives_its_own_ids(path, name, person, total):
    spend("north/site.ledger", "first", [scanned("1", "a")], sent="North")
    assert spend(path, "second", [person], sent=name) == total


def test_a_shared_scan_brings_that_patients_other_runs_and_no_namesakes():
    spend("north/site.ledger", "first", [scanned("1", "a")], sent="North")
    spend("north/site.ledger", "second", [scanned("1", "b")], sent="North")
    for run in ("third", "fourth", "fifth"):
        spend("south/site.ledger", run, [scanned("1", "c")], sent="South")
    assert spend("south/site.ledger", "last", [scanned("9", "a")], sent="South") == 6


def test_an_old_ledgers_runs_stay_with_their_own_hospital():
    Path("north").mkdir()
    shutil.copy(ROOT / "tests/fixtures/format1/callback.ledger", "north/site.ledger")
    assert spend("north/site.ledger", "first", [scanned("1", "a")], sent="North") == 10
    assert spend("south/site.ledger", "second", [scanned("1", "b")], sent="South") == 2


def test_one_request_is_answered_once_for_a_patient():
    spend("north/site.ledger", "request", [scanned("1", "a")], sent="North")
    with pytest.raises(MedprivError, match="only once"):
        spend("south/site.ledger", "request", [scanned("9", "a")], sent="South")


def test_a_request_that_two_machines_answered_costs_twice(home, monkeypatch):
    for name in ("North", "South"):
        monkeypatch.setenv("MEDPRIV_HOME", str(home / name))
        spend(f"{name}/site.ledger", "request", [scanned("1", "a")], sent=name)
    assert spend("North/site.ledger", "later", [scanned("1", "a")], sent="North") == 6


@pytest.fixture
def old():
    """A format 2 ledger, whose patients A to L have spent epsilon 8."""
    shutil.copytree(ROOT / "tests/fixtures/record/format2/capped", "old")
    return "old/fit.ledger"


def test_a_format_2_ledger_knows_its_ids_and_learns_their_scans(old):
    assert spend(old, "new patient", ["Z"]) == 2
    assert spend(old, "known patient", [scanned("a", "1")]) == 10
    new_process()
    assert spend("far/a.ledger", "second ID", [scanned("X", "1")]) == 12
    assert spend("far/a.ledger", "far away", ["B"]) == 10


def test_naming_a_cohort_does_not_lose_what_a_format_2_ledger_beside_it_holds(old):
    assert spend("old/b.ledger", "beside", [Person.of("A", "named")]) == 10
    assert spend("far/a.ledger", "apart", [Person.of("B", "other")]) == 2
    assert site("far/a.ledger", [Person.of("A", "named")]).histories()[0].spent.epsilon == 10


def test_no_file_holds_an_id(home):
    spend("a.ledger", "run", [Person.of("Jane Doe", "", ["Jane-1"])])
    files = [folder / name for folder in (Path(), home) for name in files_below(folder)]
    assert not [file for file in files if b"jane" in file.read_bytes().lower()]
