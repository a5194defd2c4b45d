"""After a withdrawal, a site's sums are those of the same site with that patient emptied."""

import json
from pathlib import Path

import pytest
import torch

from medpriv.methods.cascade.coordinator import Cascade
from medpriv.methods.cascade.request import SHARES
from medpriv.privacy.account import Account
from medpriv.privacy.tables import Tables
from medpriv.protocol.wire import unpack
from medpriv.site.withdrawal import withdraw
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.fixtures.write_released import seeded_noise
from tests.helpers import read_statement, stop
from tests.rounds.support import REQUEST, Hospital, charged, coordinate, service, spent

PATIENTS = 4
BRIEF = {"model.training.steps": 3, "teachers.training.steps": 2, "federated.sampling_rate": 1}


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    sizes = {"sites": 1, "patients_per_site": PATIENTS, "public": 1, "test": 0, "size": 16}
    return [
        write_phantoms(PhantomSpec(**sizes, validation=more), tmp_path_factory.mktemp("cohort"))
        for more in (0, PATIENTS)
    ]


def sums_of(site, content):
    with seeded_noise():
        return unpack(answer := site.respond(content)).tensors["sums"], answer


@pytest.mark.parametrize(
    ("method", "settings", "answered"),
    [
        ("federated", {}, 1),
        ("probe", {}, 0),
        ("pate", {}, 0),
        ("pate", {"teachers.per_site": 2}, 0),
        ("validation", {}, 0),
        pytest.param("cascade", {}, 2, marks=pytest.mark.slow),
    ],
)
def test_later_sums_equal_those_with_the_patient_emptied(
    method, settings, answered, apart, cohorts, backbone, finished, tmp_path, monkeypatch
):
    """A live site has ``answered`` some rounds, and is stopped as it is about to charge another."""
    settings = BRIEF | settings | {"method": method, "data.cases": cohorts[method == "validation"]}
    if method in ("probe", "cascade"):
        settings["model.backbone.name"] = str(backbone)
    if method == "validation":
        settings["validation.models"] = json.dumps([str(finished / "release/model")])
    if method == "cascade":  # Unless it believes these few patients, its later stages are idle.
        monkeypatch.setattr(Cascade, "_is_taught", lambda _, state: "taught" in state)
        for stage, (share, rounds) in SHARES.items():
            monkeypatch.setitem(SHARES, stage, (share, min(rounds, 2)))
    apart(**settings)
    assert coordinate() == 0
    (answers := Path("answers")).mkdir()
    live = service("SiteA")
    whole = Hospital(live.admit(live.read(REQUEST.read_bytes())).data).with_patients(tmp_path / "w")
    leaver, rounds, moved = [*whole.data.patients][1], 0, 0
    emptied = whole.with_patients(tmp_path / "emptied", **{leaver: ()})
    while not Path("run/release").exists():
        content = REQUEST.read_bytes()
        if rounds == answered:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Tables, "add_charge", stop)
                sums_of(live, content)
            withdraw(live.config, leaver, "Dr Lee")
        sums, answer = sums_of(live, content)
        with_them, without = (sums_of(each, content)[0] for each in (whole, emptied))
        assert torch.equal(sums, with_them if rounds < answered else without)
        moved += rounds >= answered and not torch.equal(with_them, without)
        (answers / "SiteA.medpriv").write_bytes(answer)
        assert coordinate("--answers", answers) == 0
        rounds += 1
    stated = read_statement(Path("run"))
    assert moved > (method == "cascade") and stated["epsilon"] == 8
    assert (stated["sites"] or stated["validation"])["SiteA"]["patients"] == PATIENTS
    assert charged(spent("SiteA")) == charged(whole.runs)


def test_a_round_at_work_is_done_again_without_one_who_withdraws_before_its_charge(
    apart, cohorts, tmp_path, monkeypatch
):
    apart(**BRIEF | {"method": "federated", "data.cases": cohorts[0]})
    assert coordinate() == 0
    live, content, charge = service("SiteA"), REQUEST.read_bytes(), Account.charge
    data = live.admit(live.read(content)).data
    leaver = next(iter(data.patients))
    emptied = Hospital(data).with_patients(tmp_path / "emptied", **{leaver: ()})
    monkeypatch.setattr("medpriv.privacy.randomness.Randomness.normal", lambda _, s: torch.ones(s))
    monkeypatch.setattr(
        "medpriv.privacy.randomness.Randomness.seeds", lambda _, s: torch.ones(s).long()
    )
    expected = unpack(emptied.respond(content)).tensors["sums"]

    def late(*given, **options):
        withdraw(live.config, leaver, "Dr Lee")
        return charge(*given, **options)

    live.admit(live.read(content)).account.reserve()
    monkeypatch.setattr(Account, "charge", late)
    assert torch.equal(unpack(live.respond(content)).tensors["sums"], expected)
    assert charged(spent("SiteA")) == [1]
