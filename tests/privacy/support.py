"""Small runs, and a way to spend them."""

import random
from dataclasses import replace
from pathlib import Path

from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.accounting import calibrate
from medpriv.privacy.budget import Exposure, FixedPlan
from medpriv.privacy.events import Event
from medpriv.privacy.people import Person
from medpriv.privacy.records import Purpose
from medpriv.privacy.register import register_in


def plan(epsilon, delta=1e-5, steps=1, rate=1):
    return FixedPlan(epsilon, delta, calibrate([Event(rate, 1, steps)], epsilon, delta))


PLAN = plan(2.0, steps=3)
STEP = replace(PLAN.events[0], count=1)


def site(path, patients=(), cap=None, *, sent=None, study=None, **options):
    """Patients are IDs or Persons. ``sent`` names a hospital that answers on its own."""
    people = [Person.of(each) if isinstance(each, str) else each for each in patients]
    about = {"study": study} if study else {}
    about |= {"sent": True, "site": sent} if sent else {}
    return LedgerBinding(Path(path), cap, patients=people, about=about, **options)


def spend(path, run, patients=(), cap=None, budget=PLAN, **options):
    """Take one step of a run. Return the epsilon that its release would state."""
    account = site(path, patients, cap, **{"study": run} | options).account(run, budget, "test")
    account.charge(replace(budget.events[0], count=1), secure=True)
    return account.statement(len(patients) or 1).epsilon


def expose(path, study, patients):
    site(path, patients, study=study).account(f"{study} all", Exposure(), Purpose.PUBLIC).reserve()


def new_process():
    """Forget all that this one has read of any register."""
    register_in.cache_clear()


def scanned(name, *scans, **options):
    return Person.of(name, scans=scans, **options)


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def sampled_bits(content, count):
    """Most of a page is empty, so take bits in and beside the bytes that are not zero."""
    used = [at for at in range(len(content)) if any(content[max(0, at - 1) : at + 2])]
    return random.Random(0).sample([8 * at + bit for at in used for bit in range(8)], count)
