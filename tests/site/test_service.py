import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from medpriv import MedprivError, run_study
from medpriv.protocol.wire import unpack
from medpriv.site.config import SiteConfig
from medpriv.site.replies import reply_live
from tests.helpers import medpriv
from tests.rounds.support import REQUEST, charged, configure, coordinate, service, site, spent


@pytest.fixture
def asked(apart):
    apart(**{"method": "federated", "federated.sampling_rate": 1})
    assert coordinate() == 0
    return REQUEST.read_bytes()


def taking(seconds, monkeypatch):
    """Have each answer seem to take this long. Return the times at which they leave."""
    left, ticks = [], (tick for _ in range(99) for tick in (0, seconds))
    clock = SimpleNamespace(monotonic=ticks.__next__, sleep=lambda nap: left.append(seconds + nap))
    monkeypatch.setattr("medpriv.site.replies.time", clock)
    return left


@pytest.mark.parametrize(("taken", "leaves"), [(0.3, 2), (2.5, 4)])
def test_answers_and_refusals_leave_at_a_steady_pace(asked, monkeypatch, caplog, taken, leaves):
    left, own = taking(taken, monkeypatch), service("SiteA", round_seconds=2)
    reply_live(own, asked)
    with pytest.raises(MedprivError):
        reply_live(own, asked[:-1])
    overruns = [record.args[0] for record in caplog.records if "round_seconds" in record.message]
    assert left == pytest.approx([leaves] * 2) and overruns == [taken] * 2 * (taken > 2)


def test_the_usual_pace_follows_the_declared_sizes_and_not_the_scans(asked, monkeypatch):
    """One of SiteB's patients has two scans, and none of SiteA's."""
    left = taking(0.1, monkeypatch)
    for name, count in (("SiteA", 2), ("SiteB", 2), ("SiteB", 20)):
        configure(name, round_seconds=None, largest_scan={"per_patient": count})
        reply_live(service(name), asked)
    assert 2 < left[0] == left[1] and left[2] == pytest.approx(10 * left[0], rel=0.05)


def test_a_scan_beyond_the_declared_size_is_a_fault(asked, capsys):
    configure("SiteA", largest_scan={"voxels": [8, 8, 8]})
    assert site("SiteA") == 2 and "largest_scan" in capsys.readouterr().err and not spent("SiteA")


def test_a_restored_ledger_is_noticed_although_the_home_is_new(asked, monkeypatch, tmp_path):
    assert site("SiteA") == site("SiteB") == coordinate("--answers", "answers") == 0
    older = shutil.copy(ledger := "sites/SiteA/site.ledger", "older")
    assert site("SiteA") == 0
    shutil.copy(older, ledger)
    monkeypatch.setenv("MEDPRIV_HOME", str(tmp_path / "new"))
    with pytest.raises(MedprivError, match="older copy"):
        service("SiteA").respond(REQUEST.read_bytes())


def test_what_an_abandoned_plan_prepared_is_cleared_away(asked):
    assert site("SiteA") == site("SiteA", "--dry-run") == 0
    (prepared,) = Path("sites/SiteA/private/cache").iterdir()
    os.utime(prepared, (0, 0))
    assert site("SiteA", "--dry-run") == 0 and not prepared.exists()


def test_a_policy_cannot_name_what_is_no_method(apart):
    apart()
    configure("SiteA", {"methods": ["pooled"]})
    with pytest.raises(MedprivError, match="policy.methods"):
        SiteConfig.load(Path("sites/SiteA/site.yaml"))


def withdraw(name):
    """Take the last patient off a site's manifest, and return their ID."""
    rows = (path := Path(f"sites/{name}/cases.csv")).read_text().splitlines()
    patient = rows[-1].split(",")[0]
    path.write_text("\n".join(row for row in rows if row.split(",")[0] != patient))
    return patient


def sums_in(answer):
    return unpack(answer).tensors.get("sums")


def test_a_stored_round_is_sent_again_only_if_none_of_its_patients_has_withdrawn(asked):
    assert site("SiteA") == site("SiteB") == coordinate("--answers", "answers") == 0
    withdraw("SiteA")
    assert sums_in(service("SiteA").respond(asked)) is None
    first, again = (service("SiteA").respond(REQUEST.read_bytes()) for _ in range(2))
    assert first == again and sums_in(first) is not None
    withdraw("SiteA")
    assert sums_in(service("SiteA").respond(REQUEST.read_bytes())) is None
    assert charged(spent("SiteA")) == [2]


def test_a_single_stored_answer_is_refused_once_a_patient_has_withdrawn(apart):
    apart(**{"method": "federated", "model.training.steps": 1})
    assert coordinate() == site("SiteA") == 0
    withdraw("SiteA")
    with pytest.raises(MedprivError, match="withdrawn"):
        service("SiteA").respond(REQUEST.read_bytes())


def test_a_live_site_stops_using_a_patient_who_withdraws_and_keeps_the_count(asked):
    live = service("SiteA")
    live.respond(asked)
    before = {*live.admit(question := live.read(asked)).data.patients}
    gone, run = withdraw("SiteA"), live.admit(question)
    assert {*run.data.patients} == before - {gone} and run.patients == len(before)


@pytest.fixture
def set_aside(apart):
    """Train a model in ``own`` on SiteA's patients, and return a way to set that run aside."""
    config = apart(method="federated")
    own = {"data.cases": "sites/SiteA/cases.csv", "data.channels": config.data.channels}
    own |= {"method": "dpsgd", "model": config.model.model_dump(), "dpsgd.schedule": "constant"}
    Path("own.yaml").write_text("{}")
    run_study("own.yaml", "own", own | {"data.classes": config.data.classes})
    return lambda: medpriv("ledger", "--set-aside", "own", "--by", "Dr Lee")


def test_a_run_that_an_answered_request_was_built_on_cannot_be_set_aside(set_aside):
    assert coordinate("--model.weights", "own") == site("SiteA") == 0
    assert set_aside() == 2


def test_a_coordinator_sends_nothing_that_was_set_aside(set_aside):
    assert set_aside() == 0
    assert coordinate("--model.weights", "own") == 2 and not REQUEST.exists()
