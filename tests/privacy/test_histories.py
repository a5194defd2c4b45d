"""Random histories, against an accountant that knows who is who and shares no formula with ours."""

import math
import random
import shutil
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from opacus.accountants.analysis.rdp import compute_rdp
from scipy import optimize, stats

from medpriv import BudgetError
from medpriv.privacy.budget import (
    EarlierRelease,
    FixedPlan,
    GaussianFilter,
    PurePlan,
    RenyiFilter,
    SharedPlan,
)
from medpriv.privacy.events import Event
from medpriv.privacy.provenance import Inherited
from medpriv.privacy.records import Cap
from medpriv.privacy.register import standing_register
from medpriv.sampling.importance import plan_sampling
from tests.privacy.support import new_process, plan, scanned, site

CAPS = [None, Cap(7, 1e-4), Cap(7, 1e-4), Cap(7), Cap(10, 4e-5), Cap(delta=5e-5)]
#: medpriv keeps a thousandth in hand, so a history this close to a limit may go either way.
MARGIN = 0.997


@cache
def budgets():
    unsampled = [plan(1), plan(2, steps=3), plan(3, 1e-6), plan(6.9), GaussianFilter(2, 1e-5)]
    sampled = [plan(2, steps=20, rate=0.2), RenyiFilter(2, 1e-5, 10), RenyiFilter(4, 1e-5, 4)]
    pure = plan_sampling(1, 1, "uniform", 1, 2, np.ones(1))
    return [*unsampled, *unsampled[:2], *sampled, pure, SharedPlan.of(plan(2), 3, 1)]


def first_event(budget):
    if isinstance(budget, FixedPlan):
        return replace(budget.events[0], count=1)
    return budget.pair[0] if isinstance(budget, PurePlan) else Event(0.5, 50)


@cache
def mu_squared(epsilon, delta):
    def excess(mu):
        cdf = stats.norm.cdf
        return cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * cdf(-mu / 2 - epsilon / mu) - delta

    return optimize.brentq(excess, 0.01, 20) ** 2


def most_divergence(epsilon, delta, order):
    """Balle et al., arXiv:1905.09982, theorem 21."""
    return epsilon - math.log(1 - 1 / order) + math.log(delta * order) / (order - 1)


@cache
def costs(budget, order):
    """Return a budget's mu squared, and its Rényi divergence."""
    if isinstance(budget, FixedPlan):
        (event,) = budget.events
        terms = {"noise_multiplier": event.noise_multiplier, "steps": event.count}
        divergence = compute_rdp(q=event.sampling_rate, orders=[order], **terms)[0]
        return event.count / event.noise_multiplier**2, divergence
    if isinstance(budget, GaussianFilter):
        return (own := mu_squared(budget.epsilon, budget.delta)), own * order / 2
    if isinstance(budget, PurePlan):
        return math.inf, min(budget.epsilon, order * budget.epsilon**2 / 2)
    whole = most_divergence(budget.epsilon, budget.delta, budget.order)
    return math.inf, whole * order / budget.order if order <= budget.order else math.inf


@dataclass(eq=False)
class Run:
    number: float
    budget: object
    cap: Cap
    path: Path
    patients: dict = field(default_factory=dict)

    @property
    def is_start(self):
        return isinstance(self.budget, EarlierRelease)


def is_within(figures, cap):
    limits = (cap.epsilon or math.inf, cap.delta or math.inf)
    return all(own <= limit * (1 + 1e-9) for own, limit in zip(figures, limits, strict=True))


def total(runs, slack):
    """Return one patient's epsilon and delta, or nothing if their runs break a cap's rule."""
    runs = sorted(runs, key=lambda run: run.number)
    added = sum(run.budget.epsilon for run in runs), sum(run.budget.delta for run in runs)
    true, first = [added], runs[0]
    epsilon, delta = first.cap.epsilon, first.cap.delta or first.budget.delta
    if epsilon and delta and not first.is_start:
        order = max(range(2, 99), key=lambda a: most_divergence(epsilon, delta / 2, a) / a)
        own = [run.budget for run in runs if not run.is_start]
        squares, divergence = np.sum([costs(budget, order) for budget in own], axis=0)
        if not (
            squares <= slack * mu_squared(epsilon, delta / 2)
            or divergence <= slack * most_divergence(epsilon, delta / 2, order)
            or (len(own) == 1 and is_within((own[0].epsilon, own[0].delta), Cap(epsilon, delta)))
        ):
            return None
        true += [(epsilon, delta)] if len(own) == len(runs) else []
    if all(any(is_within(each, run.cap) for each in true) for run in runs):
        return min(true, key=lambda figures: figures[0])
    return None


class World:
    """People, ledgers and runs, with what happens to them."""

    def __init__(self, seed, folder):
        self.random, self.folder, self.seen = random.Random(seed), folder, Counter()
        self.runs, self.caps = [], {}
        self.usual_cap = CAPS[seed % len(CAPS)]
        self.known_as = {person: [] for person in range(9)}

    def name(self):
        return f"{self.random.getrandbits(64):016x}"

    def new_path(self):
        folders = [standing_register().ledgers(), self.folder / "east", self.folder / "west"]
        (folder := self.random.choice(folders)).mkdir(parents=True, exist_ok=True)
        return folder / f"{self.name()}.ledger"

    def appearance(self, person):
        """They keep an ID or a scan that is on record, and the other may be new."""
        name, scan = self.random.choice(self.known_as[person] or [(self.name(), self.name())])
        return self.random.choice([(name.upper(), scan), (self.name(), scan), (name, self.name())])

    def runs_of(self, person):
        return [run for run in self.runs if person in run.patients]

    def start_a_run(self):
        if not self.caps or self.random.random() < 0.3:
            self.caps[self.new_path()] = self.random.choice([*CAPS, *[self.usual_cap] * 12])
        path, cap = self.random.choice(list(self.caps.items()))
        number = max((run.number for run in self.runs), default=0) + self.random.random() + 1
        new = [Run(number, self.random.choice(budgets()), cap or Cap(), path)]
        if self.random.random() < 0.08:
            new.insert(0, Run(number - 0.5, EarlierRelease(1, 1e-6), cap or Cap(), path))
        self.ask(new, self.random.sample(list(self.known_as), self.random.randint(1, 3)))

    def join_a_run(self):
        if runs := [run for run in self.runs if not run.is_start and len(run.patients) < 4]:
            run = self.random.choice(runs)
            self.ask([run], self.random.sample(sorted(self.known_as.keys() - run.patients), 1))

    def ask(self, new, people):
        run, looks = new[-1], {person: self.appearance(person) for person in people}
        patients = [scanned(*own) for own in (run.patients | looks).values()]
        start = Inherited(sha256=self.name() * 4, epsilon=1, delta=1e-6) if new[1:] else None
        name = f"run {run.number} "
        binding = site(run.path, patients, self.caps[run.path], study=name, inherited=start)
        try:
            account = binding.account(name, run.budget, "test")
            if run.patients:
                account.reserve()
            else:
                account.charge(first_event(run.budget), secure=True)
        except BudgetError:
            assert not all(total([*self.runs_of(person), *new], MARGIN) for person in people)
            self.seen["refused"] += 1
            return
        for each in new:
            self.runs += [] if each.patients else [each]
            each.patients |= looks
        for person in people:
            self.known_as[person].append(looks[person])
        assert all(total(self.runs_of(person), 1.002) for person in people)
        self.compare(run, patients, account)

    def compare(self, run, patients, account):
        stated = account.statement(len(patients))
        for person, patient in zip(run.patients, patients, strict=True):
            (own,) = (
                each.spent for each in account.binding.histories() if patient in each.patients
            )
            runs = self.runs_of(person)
            # Once a run is set aside, the others may be under a cap that never admitted them.
            added = [sum(getattr(r.budget, key) for r in runs) for key in ("epsilon", "delta")]
            if true := total(runs, 1.002):
                assert own[:2] == pytest.approx(true) or own[:2] == pytest.approx(added)
            else:
                assert own[:2] == pytest.approx(added)
            if true := total(runs, MARGIN):
                assert own[:2] == pytest.approx(true)
            assert stated.epsilon >= own.epsilon and stated.delta >= own.delta
            self.seen["cap" if own.is_cap else "sum"] += 1

    def copy_a_ledger(self):
        if self.runs:
            path = self.random.choice(self.runs).path
            self.caps[Path(shutil.copy(path, self.new_path()))] = self.caps[path]

    def move_a_ledger(self):
        if self.runs:
            old = self.random.choice(self.runs).path
            self.caps[new := old.rename(self.new_path())] = self.caps.pop(old)
            for run in self.runs:
                run.path = new if run.path == old else run.path
            standing_register().read([new])

    def set_a_run_aside(self):
        if runs := [run for run in self.runs if not run.is_start]:
            self.runs.remove(run := self.random.choice(runs))
            standing_register().put_aside(f"run {run.number} ", "an operator")

    def lose_the_register(self):
        standing_register().journal.path.unlink(missing_ok=True)

    def go_on(self):
        changes = [self.copy_a_ledger, self.move_a_ledger, self.lose_the_register, new_process]
        steps = [*[self.start_a_run] * 14, *[self.join_a_run] * 2, self.set_a_run_aside, *changes]
        self.random.choice(steps)()


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 60), marks=pytest.mark.slow)])
def test_totals_and_refusals_agree_with_an_independent_accountant(seeds, tmp_path, monkeypatch):
    seen = Counter()
    for seed in seeds:
        monkeypatch.setenv("MEDPRIV_HOME", str(tmp_path / f"{seed}/home"))
        world = World(seed, tmp_path / str(seed))
        for _ in range(50):
            world.go_on()
        seen += world.seen
    assert min(seen[outcome] for outcome in ("refused", "sum", "cap")) >= 20
