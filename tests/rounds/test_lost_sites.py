"""Plans of several rounds whose sites fall silent, decline, join or replace their keys."""

import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from medpriv import MedprivError
from medpriv.methods.cascade.coordinator import Cascade
from medpriv.methods.cascade.request import SHARES
from medpriv.privacy.secure_sum import honest_shares
from medpriv.protocol.cover import REFUSAL, Refusal
from medpriv.protocol.links import Reply
from medpriv.protocol.roster import Keys, Roster
from medpriv.protocol.signatures import sign_answer
from medpriv.protocol.wire import pack
from medpriv.rounds.loop import Loop
from medpriv.rounds.plan import Stage
from medpriv.rounds.site import SiteRun
from medpriv.study.run import run_setup
from medpriv.study.setups import Coordinated
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import independent_epsilon, read_statement
from tests.methods.cascade.support import settings
from tests.rounds.support import (
    REQUEST,
    STAGED,
    charged,
    configure,
    coordinate,
    finish_by_files,
    forgotten_plugins,  # noqa: F401
    play,
    resigned,
    service,
    site,
    spent,
)

A, B, C, D = SITES = ["SiteA", "SiteB", "SiteC", "SiteD"]
pytestmark = [
    pytest.mark.usefixtures("forgotten_plugins"),
    pytest.mark.filterwarnings("ignore:divide by zero"),  # Opacus, for a rate of 1.
]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    spec = PhantomSpec(sites=4, patients_per_site=1, public=2, test=1, size=24)
    return write_phantoms(spec, tmp_path_factory.mktemp("four"))


@pytest.fixture
def four(apart, cases):
    """Four sites that leave ``policy.min_sites`` unset, and a plan of five rounds."""

    def lay_out(**more):
        config = apart(**STAGED | {"data.cases": cases, "privacy.trust": "secure_sum"} | more)
        for name in SITES:
            configure(name, {"min_sites": None})
        return config

    return lay_out


@dataclass
class Wire:
    """``instead`` gives a site's replies from a round on. ``asked`` has each round's sites."""

    instead: dict = field(default_factory=dict)
    asked: dict = field(default_factory=dict)

    def exchange(self, asking):
        self.asked[asking.round], replies = list(asking.sites), []
        for name in asking.sites:
            first, other = self.instead.get(name, (math.inf, None))
            own = other(asking) if asking.round >= first else service(name).respond(asking.content)
            replies += [Reply(name, own, name)] if own else []
        return replies

    def reject(self, faults):
        raise MedprivError("\n".join(faults))


def silent(_):
    return None


def declining(asking):
    return sign_answer(service(D).party, pack(REFUSAL, Refusal(request=asking.run, site=D)))


def spans():
    """Return the first and last round of each span, its number of sites, and if it was opened."""
    stated = read_statement(Path("run"))["participation"]
    return [(own["first"], own["last"], len(own["sites"]), own["opened"]) for own in stated]


def change_roster(path="roster.yaml", **lines):
    Roster({**Roster.load(Path("roster.yaml")).keys, **lines}).save(Path(path))


def test_no_smaller_group_has_less_noise_than_was_stated():
    for sites, colluders in ((s, t) for s in range(2, 12) for t in range(s)):
        planned = sites - colluders
        assert honest_shares(sites, colluders, sites) == planned
        for remaining in range(1, sites):
            shares = honest_shares(sites, colluders, remaining)
            for more in (0, 1, sites):  # A patient's own site is always honest.
                variance = max(1, remaining - colluders - more) / shares
                assert variance >= max(1, planned - more) / planned - 1e-12


@pytest.mark.parametrize("instead", [silent, declining])
def test_a_lost_site_costs_one_round(four, streams, monkeypatch, repeatable_keys, instead):
    config, wire, opened, open_ = four(), Wire({D: (3, instead)}), {}, Loop._open
    stages = [Stage("wide", (1, 4000), (1,) * 5)]
    monkeypatch.setattr(config.record.load("request"), "stages", lambda _: stages)
    monkeypatch.setattr(config.record.load("site"), "contribute", lambda *_: [])
    monkeypatch.setattr(Loop, "_open", lambda *given: opened.setdefault(given[1][0], open_(*given)))
    run_setup(Coordinated(config, wire))
    assert [len(own) for own in wire.asked.values()] == [4, 4, 4, 3, 3]
    assert spans() == [(1, 2, 4, True), (3, 3, 3, False), (4, 5, 3, True)]
    assert [charged(spent(name)) for name in SITES] == [[5], [5], [5], [2]]
    stated = read_statement(Path("run"))
    assert stated["lost_sites"] == {D: 3}
    assert f"lost {D} in round 3" in Path("run/release/report.html").read_text()
    assert [own.count for own in opened.values()] == [4, 4, 3, 3]
    shares = []  # Each site's noise, as it is measured in the opened sums.
    for own in opened.values():
        assert float(own.total.std()) == pytest.approx(own.noise_sd, rel=0.04)
        shares.append((own.noise_sd / own.count**0.5, own.count))
    shares.insert(2, shares[0])  # The missing answer could still open round 3.

    def epsilon(colluders):
        levels = (share * max(1, sites - colluders) ** 0.5 for share, sites in shares)
        events = [{"sampling_rate": 1, "noise_multiplier": z, "count": 1} for z in levels]
        return independent_epsilon(events, 1e-5)

    assert 7 < epsilon(1) <= independent_epsilon(stated["sites"][A]["events"], 1e-5) <= 8
    assert epsilon(2) == pytest.approx(stated["secure_sum"]["epsilon_if_one_more_colludes"], 0.01)
    assert epsilon(3) <= stated["secure_sum"]["epsilon_if_all_others_collude"]


@pytest.mark.parametrize(("trust", "first"), [("site", 1), ("aggregator", 3), ("site", 5)])
def test_without_a_secure_sum_it_costs_no_round(four, trust, first):
    wire = Wire({D: (first, silent)})
    release = run_setup(Coordinated(four(**{"privacy.trust": trust}), wire))
    assert [len(own) for own in wire.asked.values()] == [4] * first + [3] * (5 - first)
    assert [own.rounds for own in release.guarantee.sites.values()][:3] == [5] * 3
    assert all(opened for *_, opened in spans()) and release.statement["lost_sites"] == {D: first}


def test_a_site_that_keeps_sending_no_sums_is_left_out(four, monkeypatch):
    monkeypatch.setattr(SiteRun, "_is_outdated", lambda run, at: run.data.name == D and at[0] > 1)
    run_setup(Coordinated(four(), Wire()))
    assert spans() == [(1, 1, 4, True), (2, 3, 3, False), (4, 4, 3, True), (5, 5, 3, True)]


@pytest.mark.parametrize("is_back", [True, False])
def test_a_policy_stops_the_study_until_the_site_is_back_or_it_is_changed(four, is_back):
    config, wire = four(), Wire({D: (2, silent)})
    configure(B, {"min_sites": 4})
    with pytest.raises(MedprivError, match=f"policy.min_sites at {B} "):
        run_setup(Coordinated(config, wire))
    configure(B, {"min_sites": 4 if is_back else 3})
    release = run_setup(Coordinated(config, Wire() if is_back else wire))
    assert all(opened for *_, opened in spans()) == is_back == (not release.guarantee.lost_sites)
    assert charged(spent(A)) == [6]


def test_the_decision_outlasts_a_crash_and_a_late_answer(four, streams, monkeypatch):
    config = four()
    assert coordinate() == 0
    late = shutil.copy(REQUEST, "late")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(config.record.load("coordinator"), "begin", lambda *_: 1 / 0)
        play(A, B, C, more=["--without", D])
    assert site(D, request=late) == 0 == coordinate("--answers", "answers")
    assert site(D) == 2 and finish_by_files(A, B, C) == 4
    assert spans() == [(1, 1, 3, False), (2, 4, 3, True), (5, 5, 3, True)]


def test_a_site_answers_a_round_for_one_sound_group(four, streams):
    four()
    assert coordinate() == 0
    first = REQUEST.read_bytes()
    play(*SITES)
    second, own = REQUEST.read_bytes(), service(A)

    def ask(*sites, of=second, **more):
        group = {"sites": sites, "keys_sha256": own.party.roster.digest({*sites} & {*SITES})}
        return own.respond(resigned(of, lambda body: body.update(remaining=group | more)))

    for cause, groups in {
        "fewer of its own": [SITES, (A, B, "SiteE"), (A, A, B), (B, A, C)],
        "does not include": [(B, C, D)],
        "min_sites": [(A, B)],
    }.items():
        for group in groups:
            with pytest.raises(MedprivError, match=cause):
                ask(*group)
    with pytest.raises(MedprivError, match="later rounds"):
        ask(A, B, C, of=first)
    assert b"sums" not in ask(A, B, C, keys_sha256="0") and charged(spent(A)) == [1]
    assert ask(A, B, C) == ask(A, B, C)
    for other in (lambda: ask(A, B, D), lambda: own.respond(second)):
        with pytest.raises(MedprivError, match="answered before"):
            other()
    assert charged(spent(A)) == [2]


def test_new_members_void_neither_a_pending_request_nor_a_running_plan(four):
    four()
    assert coordinate() == site(A) == 0
    change_roster(SiteE=Keys().public)
    play(B, C, D)
    change_roster(**{f"New{n}": Keys().public for n in range(5)})
    assert finish_by_files(*SITES) == 4 and all(opened for *_, opened in spans())


@pytest.mark.parametrize(("coordinator_knows", "played"), [(True, 0), (True, 1), (False, 1)])
def test_a_site_that_replaces_its_keys_is_lost_under_either_roster(four, coordinator_knows, played):
    four()
    assert coordinate() == 0
    for _ in range(played):
        play(*SITES)
    (keys := Keys()).save(Path(f"sites/{D}/private/site.keys"))
    shutil.copy("roster.yaml", "old.yaml")
    change_roster("new.yaml", SiteD=keys.public)
    for name, roster in zip(SITES, ("old", "new", "old", "new"), strict=True):
        configure(name, roster=f"../../{roster}.yaml")
    assert site(D) == 2
    if coordinator_knows:
        shutil.copy("new.yaml", "roster.yaml")
    else:
        play(A, B, C, more=["--without", D])
    assert finish_by_files(A, B, C) == 4 - played
    assert read_statement(Path("run"))["lost_sites"] == {D: played + 1}
    assert [first for first, *_, opened in spans() if not opened] == [played + 1]


@pytest.mark.slow
@pytest.mark.parametrize("first", [1, 4, 5])
def test_federated_training_keeps_its_model_if_any_round_is_lost(four, monkeypatch, first):
    monkeypatch.setattr("medpriv.coordinator.settings.Recipe.choice_share", lambda *_, **__: 0.1)
    config = four(method="federated", **{"federated.sampling_rate": 1})
    release = run_setup(Coordinated(config, Wire({D: (first, silent)})))
    assert [own[0] for own in spans() if not own[3]] == [first] and spans()[-1][1] == 5
    assert ("taught" in release.statement) == (first < 5) == (not release.guarantee.limits)
    assert all(torch.isfinite(own).all() for own in release.model.network.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("first", [1, 4, 10])
def test_a_cascade_makes_its_model_if_any_round_is_lost(four, backbone, monkeypatch, first):
    """The survey and the choice have one round each. Round 4 brings the outline's setup."""
    monkeypatch.setattr(Cascade, "_is_taught", lambda _, state: "taught" in state)
    for stage, (share, rounds) in SHARES.items():
        monkeypatch.setitem(SHARES, stage, (share, min(rounds, 2)))
    config = four(**settings(backbone) | {"privacy.trust": "secure_sum"})
    release = run_setup(Coordinated(config, Wire({D: (first, silent)})))
    assert [own[:2] for own in spans() if not own[3]] == [(first, first)] and spans()[-1][1] == 10
    assert release.statement["taught"] and charged(spent(A)) == [10]
    assert all(torch.isfinite(own).all() for own in release.model.network.parameters())
