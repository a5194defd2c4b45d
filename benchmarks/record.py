"""The time that the standing record adds to a run, when much is on record already.

python benchmarks/record.py

A check is what --dry-run does for each site, timed in a fresh process after its imports.
The best of five is shown.
"""

import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.budget import FixedPlan
from medpriv.privacy.events import Event
from medpriv.privacy.people import Person
from medpriv.privacy.records import Cap, Position, Run
from medpriv.privacy.register import Register

RUNS, STEPS, REPEATS = 200, 100, 5
STEP = Event(0.1, 8.0)
PLAN = FixedPlan(0.5, 1e-5, (replace(STEP, count=STEPS),))


@dataclass(frozen=True)
class Case:
    """What is on record. Each run took a random ``share`` of the patients."""

    sites: int = 1
    patients: int = 10_000
    share: float = 1.0
    cap: Cap | None = None

    def bindings(self, home: Path, study: str) -> list[LedgerBinding]:
        register, about = Register(home), {"study": study}
        ids = map(str, range(self.patients))
        people = [Person.of(each, "", [f"MRN{each}"], [each.zfill(16)]) for each in ids]
        paths = [register.ledgers(self.cap) / f"site{at}.ledger" for at in range(self.sites)]
        return [
            LedgerBinding(path, self.cap, None, people[at :: self.sites], register, about)
            for at, path in enumerate(paths)
        ]

    def fill(self, home: Path) -> None:
        """Write each ledger in one transaction, and have the register copy it."""
        draw = random.Random(0).sample
        for site in self.bindings(home, ""):
            site.register.read([(ledger := site.open()).path])
            with ledger.tables(write=True) as tables:
                for name in map(str, range(RUNS)):
                    chosen = draw(site.patients, round(self.share * len(site.patients)))
                    tables.enter(Run(name, PLAN, about={"study": name}), chosen)
                    for step in range(1, STEPS // self.sites + 1):
                        tables.add_charge(name, Position(step, step / STEPS), STEP, True, None)
            site.register.read([site.path])


CASES = {
    "The same patients in every run": Case(),
    "A random half in each run": Case(share=0.5),
    "A random half, under a cap": Case(share=0.5, cap=Cap(50, 1e-4)),
    "10 sites of 100 patients": Case(sites=10, patients=1000, share=0.5),
    "100 sites of 100 patients": Case(sites=100, share=0.5),
}


def check(case: Case, home: Path) -> tuple[float, float]:
    """Return the seconds taken, and the epsilon that the new run would state."""
    started = time.perf_counter()
    accounts = [site.account("new", PLAN, "") for site in case.bindings(home, "new")]
    most = max(history.spent for account in accounts for history in account.histories)
    return time.perf_counter() - started, most.epsilon


def step_ms(site: LedgerBinding) -> float:
    """A private step charges its sum, and then asks how far the run is."""
    account, seconds = site.account("new", PLAN, ""), []
    account.reserve()
    for _ in range(STEPS):
        started = time.perf_counter()
        account.charge(STEP, secure=True)
        account.position()
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)


def main() -> None:
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            case.fill(Path(folder))
            with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
                tries = [fresh.submit(check, case, Path(folder)).result() for _ in range(REPEATS)]
        seconds, epsilon = min(tries)
        print(f"{name}: {seconds:.2f} s to check a run, which states epsilon {epsilon:g}")
    with tempfile.TemporaryDirectory() as folder:
        case, new, full = Case(patients=100), Path(folder, "new"), Path(folder, "full")
        case.fill(full)
        (first,), (later,) = case.bindings(new, "new"), case.bindings(full, "new")
        apart = replace(later, path=Path(folder, "site.ledger"))
        places = {"an empty ledger": first, f"a ledger of {RUNS} runs": later}
        for name, site in (places | {"a ledger outside the home": apart}).items():
            print(f"A step's charge to {name}: {step_ms(site):.1f} ms")


if __name__ == "__main__":
    main()
