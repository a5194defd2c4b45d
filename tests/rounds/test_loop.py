"""One site's round and the coordinator's loop, with contributions that the test chooses."""

import math
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from medpriv import MedprivError
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.register import Register
from medpriv.protocol.links import MemoryLink
from medpriv.protocol.wire import unpack
from medpriv.rounds.halves import CoordinatorHalf, NoisySum, SiteHalf
from medpriv.rounds.loop import Loop
from medpriv.rounds.messages import Question
from medpriv.rounds.method import Method
from medpriv.rounds.plan import Plan, Request, Stage
from medpriv.rounds.site import SiteRun
from medpriv.site.data import SiteData
from tests.rounds.support import TERMS, charged

WIDE = Stage("wide", (2, 10_000))


class Asked(Request):
    own: tuple[Stage, ...]

    def stages(self):
        return list(self.own)


class Given(SiteHalf):
    """Each of a patient's cases is a contribution, or the value of all its numbers."""

    def contribute(self, stage, sent, lot):
        for case in (case for patient in lot for case in patient.cases):
            yield case if torch.is_tensor(case) else torch.full(stage.shape, case)


@dataclass
class Keeper(CoordinatorHalf):
    asked: Asked

    @property
    def request(self):
        return self.asked


METHOD = Method(name="given", parts={"request": Asked, "site": Given})


def asked(*stages, **terms):
    return Asked(**TERMS | terms, own=stages)


@pytest.fixture
def bind(tmp_path):
    return lambda name: LedgerBinding(
        tmp_path / name / "ledger", register=Register(tmp_path / name)
    )


@pytest.fixture
def run(tmp_path, bind):
    """Drive a request at sites with these patients. ``carry`` may change an answer on its way."""

    def respond(name, patients, carry, content):
        question, folder = Question.read(unpack(content), lambda _: METHOD), tmp_path / name
        data = SiteData(name, dict(enumerate(patients)), folder, folder / "cache")
        return carry(SiteRun(question, data, bind(name)).answer(question))

    def drive(request, carry=lambda answer: answer, **sites):
        link = MemoryLink({n: partial(respond, n, own, carry) for n, own in sites.items()})
        checkpoint = tmp_path / request.digest()
        state, statement = Loop(METHOD, Keeper(request), link, sites, bind("hub"), checkpoint).run()
        return NoisySum.from_state(state), statement

    return drive


@pytest.mark.parametrize("trust", ["site", "aggregator"])
@pytest.mark.parametrize(
    ("groups", "nonnegative", "sensitivity"),
    [(None, False, 1), (3, False, 1), (2, True, math.sqrt(2)), (1, False, 2)],
)
def test_the_noise_is_the_ledgers_times_the_sensitivity(
    run, repeatable_keys, trust, groups, nonnegative, sensitivity
):
    request = asked(replace(WIDE, radius=3, groups=groups, nonnegative=nonnegative), trust=trust)
    answer, statement = run(request, North=[[]] * 3, South=[[]] * 3)
    (event,) = statement.sites["North"].events
    expected = 3 * sensitivity * event.noise_multiplier * (2 if trust == "site" else 1) ** 0.5
    assert answer.total.std(1).tolist() == pytest.approx([expected] * 2, rel=0.03)
    assert (answer.noise_sd, answer.count) == pytest.approx((expected, 2 * (groups or 3)))
    assert event.count == 2 and abs(torch.corrcoef(answer.total)[0, 1]) < 0.04
    assert list(answer.by_site) == ["North", "South"] * (trust == "site")


def test_a_small_sites_share_also_covers_groups_that_others_share():
    parties = {"sites": ["A", "B", "C"], "colluders": 1, "keys_sha256": ""}
    stage = Stage("vote", groups=5)
    plain, secure = Plan(asked(stage)), Plan(asked(stage, trust="secure_sum", parties=parties))
    bounds = plain.bound(stage, 3), secure.bound(stage, 3), secure.bound(stage, 30)
    assert [bound.sensitivity for bound in bounds] == [1, 2, 2]


def test_an_aggregator_noises_one_set_of_answers_once(run, bind):
    request, patients = asked(WIDE, trust="aggregator"), [[1.0]] * 2
    first, statement = run(request, North=patients, South=patients)
    assert torch.equal(run(request, North=patients, South=patients)[0].total, first.total)
    with pytest.raises(MedprivError, match="North, South"):
        run(request, North=patients)
    assert charged(bind("hub").open().runs()) == [2] and statement.trust == "aggregator"
    assert run(asked(WIDE), North=patients)[1].trust == "aggregator"


def test_raw_sums_are_never_rounded(run):
    """One patient would set the step to which everybody's sum is rounded."""
    given, raw = torch.rand(1, 50) / 10, []
    request = asked(Stage("raw", (1, 50), compress=True), trust="aggregator")
    run(request, lambda answer: raw.append(unpack(answer)) or answer, North=[[given]])
    torch.testing.assert_close(raw[0].tensors["sums"], given)


def test_an_aggregator_goes_on_after_a_round_whose_values_are_lost(run, bind):
    request = asked(Stage("fit", noise=(3, 2, 1)), trust="aggregator")
    plan = Plan(request)
    account = bind("North").account(request.digest(), plan.budget, "")
    account.charge(plan.rounds[0].event, secure=True)
    assert run(request, North=[[1.0]])[1].sites["North"].rounds == 2
    for name in ("North", "hub"):
        assert tuple(bind(name).open().runs()[0].events) == plan.budget.events


@pytest.mark.parametrize(
    ("stage", "patients"),
    [
        (Stage("twice"), [[1.0, 1.0]]),
        (Stage("too many", groups=1), [[1.0], [1.0]]),
        (Stage("too long", (1, 2)), [[torch.ones(4)], [1.0]]),
    ],
)
def test_contributions_that_the_stage_does_not_cover_are_not_sent(run, bind, stage, patients):
    with pytest.raises(MedprivError, match="contribution"):
        run(asked(stage), North=patients)
    assert bind("North").open().runs() == []


@pytest.mark.parametrize(
    "stages",
    [
        lambda: [Stage("a"), Stage("a")],
        lambda: [Stage("a", noise=())],
        lambda: [Stage("a", radius=0)],
        lambda: [Stage("a", (2, 1), rate=0.5)],
        lambda: [Stage("a", groups=2, rate=0.5)],
        lambda: [Stage("a", (1, 2**30))],
    ],
)
def test_an_unsound_plan_is_refused(stages):
    with pytest.raises(MedprivError):
        Plan(asked(), stages())


def test_each_patient_is_drawn_at_the_stages_rate(run, repeatable_keys):
    request = asked(Stage("lot", rate=0.3), epsilon=100)
    answer = run(request, North=[[1.0]] * 2000)[0]
    assert answer.count == 600 and float(answer.mean) == pytest.approx(1, abs=0.1)
