"""The time that masking adds to a site's answer, beside a plain noisy sum of the same size.

python benchmarks/masking.py
"""

import time

import torch
from shared import throwaway

from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.accounting import calibrate
from medpriv.privacy.budget import FixedPlan
from medpriv.privacy.events import Event
from medpriv.privacy.mechanism import Bound, Gaussian, MaskedShare, noisy_sum
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.secure_sum import Share
from medpriv.protocol.roster import Keys, Party, Roster

SITES, PATIENTS = 40, 25
SIZES = {"A probe": 256, "A vote on ten scans": 204_800, "A large U-Net's update": 2_000_000}
PLAN = FixedPlan(8, 1e-5, calibrate([Event(1.0, 1.0)], 8, 1e-5))


def seconds(size: int, party: Party | None) -> float:
    votes, noise = torch.ones(1, 1, size).expand(PATIENTS, -1, -1), Gaussian(Randomness())
    with throwaway() as folder:
        (account := LedgerBinding(folder / "ledger").account("run", PLAN, "")).reserve()
        started = time.perf_counter()
        if party:
            share = Share(party.name, SITES - 1, party.secrets_with(party.roster.sites), "")
            noise = MaskedShare(Randomness(), share)
        noisy_sum([votes], (1, size), Bound(), noise, PLAN.events[0], account)
        return time.perf_counter() - started


def main() -> None:
    keys = {f"site{number}": Keys() for number in range(SITES)}
    party = Party("site0", keys["site0"], Roster({name: k.public for name, k in keys.items()}))
    for name, size in SIZES.items():
        plain, masked = (min(seconds(size, each) for _ in range(3)) for each in (None, party))
        print(f"{name}: {masked - plain:.3f} s more, {masked / plain:.1f} times a plain sum")


if __name__ == "__main__":
    main()
