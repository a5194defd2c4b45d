"""Withdrawing at a site: who is kept out, what is deleted, and what is on record."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from medpriv import MedprivError
from medpriv.privacy.ledger import Ledger
from medpriv.protocol.wire import unpack
from medpriv.site.config import SiteConfig
from medpriv.site.forgetting import cache_name
from medpriv.site.roll import find_patient, patients
from medpriv.site.withdrawal import study_of, withdraw
from medpriv.study.config_file import load_config
from medpriv.study.split import split_study
from tests.helpers import ROOT, medpriv, stop, write_rows
from tests.rounds.support import REQUEST, configure, coordinate, service, site
from tests.study.support import rows, write_config
from tests.study.test_standing_record import from_dicom

pytestmark = pytest.mark.usefixtures("in_own_folder")
NORTH = Path("sites/North")
STUDY = {"study.name": "Glioma [b]", "study.recipients": ["Acme", "Uni"]}


def lay_out(cases, method="federated", **settings):
    own = {"output": "run", "model.training.steps": 3, **STUDY, **settings}
    config = write_config("study", cases + rows("open", "public"), method)
    split_study(load_config(config, own), Path())
    assert coordinate() == 0
    return SiteConfig.load(NORTH / "site.yaml")


def command(patient, *more):
    return medpriv("withdraw", "--config", NORTH / "site.yaml", "--patient", patient, *more)


def new_study(cases=None):
    """Return whom a new request would use, and how many it would count."""
    if cases:
        write_rows(NORTH / "cases.csv", cases)
    shutil.rmtree("run")
    assert coordinate() == 0
    run = (own := service("North")).admit(own.read(REQUEST.read_bytes()))
    return " ".join(run.data.patients), run.patients


def test_they_are_kept_out_under_every_id_that_is_known_to_be_theirs(caplog):
    """They were in no run, so their scans are all that ties these IDs together."""
    others = rows("bob cat")
    lay_out(from_dicom("ann", "70311") + others)
    assert command("ANN") == 0
    assert new_study() == ("bob cat", 2) and "ann" in caplog.text
    for again in (rows("new", ids="Ann"), from_dicom("later", "70311")):
        assert new_study(again + others) == ("bob cat", 2)
    copied = from_dicom("ann", "99")[0] | {"patient": "copy"}
    assert new_study([copied, *others, *rows("dan")]) == ("bob cat dan", 3)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_dicom_patient_id_names_them_unless_it_is_an_id_in_the_manifest(has_run):
    config = lay_out(from_dicom("ann bob cat dan", "70311 cat 3 4"))
    assert not has_run or site("North") == 0
    assert [withdraw(config, name, "Lee").patient.id for name in ("70311", "cat")] == ["ann", "cat"]
    assert new_study() == ("bob dan", 2)


def test_an_id_that_only_an_earlier_run_ties_to_them_is_enough():
    config = lay_out(rows("ann bob cat"))
    assert site("North") == 0
    new_study(rows("ann bob cat", ids="7 bob cat"))
    assert site("North", "--output", "second.medpriv") == 0
    write_rows(NORTH / "cases.csv", rows("rescanned bob cat", ids="7 bob cat"))
    done = withdraw(config, "ann", "Lee")
    assert (done.patient.id, done.patient.spent) == ("7", 16)
    named = [(study.name, study.recipients) for study in map(study_of, done.releases)]
    assert named == [("Glioma [b]", ("Acme", "Uni"))] * 2
    assert new_study() == ("bob cat", 2)


def test_neither_an_anonymisers_id_nor_another_hospitals_takes_others_along():
    south = rows("eve fay", site="South", ids="1 2")
    config = lay_out(from_dicom("ann bob cat", "555 555 555") + south)
    with pytest.raises(MedprivError, match="share"):
        withdraw(config, "555", "Lee")
    assert withdraw(SiteConfig.load(Path("sites/South/site.yaml")), "1", "Lee").is_new
    assert withdraw(config, "ann", "Lee").is_new
    assert new_study(from_dicom("bob", "555") + rows("dan", ids="1")) == ("bob 1", 2)


def test_their_row_may_stay_although_their_files_are_gone():
    lay_out(rows("ann bob cat"))
    Path("ann.nii.gz").unlink()
    assert command("ann") == 0 and new_study() == ("bob cat", 2)


def test_a_typo_fails_and_twice_is_harmless_and_no_id_is_stored(home, capsys):
    config = lay_out(rows("annabel bob"))
    assert site("North") == 0
    assert command("anabel") == command("bob", "--by", " ") == 2
    assert not any(each.withdrawn for each in patients(config))
    assert command("annabel", "--by", "Dr Lee", "--reason", "letter") == command("annabel") == 0
    assert "Acme, Uni" in capsys.readouterr().out
    with Ledger(config.ledger).tables() as tables:
        assert sum("withdrawn" in note for note in tables.notes()) == 1
    assert not any(b"annabel" in f.read_bytes() for f in (config.ledger, home / "register.sqlite"))
    assert medpriv("ledger", NORTH / "site.yaml", "--patient", "annabel") == 0
    assert "Dr Lee" in capsys.readouterr().out


def test_it_outlives_a_restored_ledger_and_then_a_restored_home(home, tmp_path, monkeypatch):
    config = lay_out(rows("ann bob cat"))
    assert site("North") == 0
    ledger, older = config.ledger.read_bytes(), shutil.copytree(home, tmp_path / "older")
    assert command("ann") == 0
    config.ledger.write_bytes(ledger)
    assert new_study() == ("bob cat", 2)
    monkeypatch.setenv("MEDPRIV_HOME", str(older))
    assert new_study() == ("bob cat", 2)


def test_a_stored_withdrawal_still_keeps_them_out():
    config = lay_out(rows("ann bob cat", ids="renamed bob cat"))
    shutil.copy(ROOT / "tests/fixtures/withdrawal/site.ledger", config.ledger)
    assert new_study() == ("bob cat", 2)
    assert find_patient(config, "ann").withdrawn[2:4] == ("Dr Lee", "letter")


def cached():
    return {each.name for each in NORTH.glob("private/cache/*/*")}


def test_their_cache_and_the_stored_answers_go_and_later_answers_stay():
    config, first = lay_out(rows("ann bob")), REQUEST.read_bytes()
    assert site("North") == coordinate("--answers", "answers") == 0
    with (ledger := Ledger(config.ledger)).tables() as tables:
        (stored,) = (tables.answer(run, 1).values[-64:] for run in tables.lists())
    assert stored in ledger.path.read_bytes()
    assert cached() == {cache_name("ann"), cache_name("bob")}
    done = withdraw(config, "ann", "Lee")
    assert cached() == {cache_name("bob")} and (done.answers, len(done.deleted)) == (1, 1)
    assert stored not in ledger.path.read_bytes()
    assert "sums" not in unpack(service("North").respond(first)).tensors
    second = service("North").respond(REQUEST.read_bytes())
    done = withdraw(config, "ann", "Lee")
    assert (done.is_new, done.answers, done.deleted) == (False, 0, [])
    assert service("North").respond(REQUEST.read_bytes()) == second


def test_only_their_teacher_goes_and_the_stored_vote_is_never_sent_again():
    config = lay_out(rows("ann bob cat dan"), "pate", **{"teachers.per_site": 2})
    assert site("North") == 0
    (deal,) = NORTH.glob("private/studies/*/deal.json")
    hands = json.loads(deal.read_text())["teachers"]
    (kept,) = (hand["weights"] for hand in hands if "ann" not in hand["patients"])
    assert withdraw(config, "ann", "Lee").answers == 1
    assert [file.name for file in deal.parent.glob("teachers/*")] == [kept]
    assert '"ann"' not in deal.read_text()
    with pytest.raises(MedprivError, match="withdrawn"):
        service("North").respond(REQUEST.read_bytes())


def test_it_is_recorded_while_a_round_holds_the_folder_and_deletes_afterwards():
    config = lay_out(rows("ann bob"))
    assert site("North") == 0
    with ThreadPoolExecutor() as pool:
        with service("North").running():
            waiting = pool.submit(withdraw, config, "ann", "Lee")
            while not (waiting.done() or find_patient(config, "ann").withdrawn):
                time.sleep(0.01)
            assert not waiting.done() and len(cached()) == 2
        assert waiting.result().is_finished and cached() == {cache_name("bob")}


def test_whoever_next_holds_the_folder_finishes_an_interrupted_deletion(monkeypatch):
    config = lay_out(rows("ann bob"))
    assert site("North") == 0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("medpriv.site.withdrawal._copy_to_ledgers", stop)
        withdraw(config, "ann", "Lee")
    with service("North").running():
        assert cached() == {cache_name("bob")}
    with Ledger(config.ledger).tables() as tables:
        assert [tables.answer(run, 1).values for run in tables.lists()] == [None]


def test_the_list_of_patients_gives_each_ones_spending_and_opens_no_scan():
    lay_out(rows("ann bob"))
    configure("North", lifetime_epsilon=20, lifetime_delta=1e-4)
    config = SiteConfig.load(NORTH / "site.yaml")
    assert site("North") == command("bob") == 0
    write_rows(config.cases, rows("ann bob") + rows("cat", "validation"))
    for scan in Path().glob("*.nii.gz"):
        scan.unlink()
    ann, bob, cat = patients(config)
    found = [(p.id, p.spent, len(p.runs), bool(p.withdrawn)) for p in (ann, bob, cat)]
    assert found == [("ann", 8, 1, False), ("bob", 8, 1, True), ("cat", 0, 0, False)]
    assert (bob.left, cat.left) == (0, 20) and 12 <= ann.left < 20
    assert find_patient(config, "ANN").spent == 8 and find_patient(config, "nobody") is None
