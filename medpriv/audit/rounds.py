"""Canaries for any plan of rounds.

The method's site half is replaced by the worst possible one, in which each canary pushes a number
of their own as hard as it can. The stages, the lots, the clipping, the noise, the masks, the
ledgers, the messages and the loop are the real ones. The canaries are all at one site. In a secure
sum the others hold nobody, and the colluders among them add no noise, as if the attacker had
subtracted it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from medpriv.planning.method import Forecast
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.register import Register
from medpriv.privacy.statement import SiteStatement
from medpriv.protocol.links import MemoryLink
from medpriv.protocol.roster import Keys, Party, Roster
from medpriv.protocol.wire import unpack
from medpriv.rounds.halves import CoordinatorHalf, Drawn, NoisySum, SiteHalf
from medpriv.rounds.loop import Loop
from medpriv.rounds.messages import Question, Tensors
from medpriv.rounds.plan import Request, Stage
from medpriv.rounds.site import SiteRun
from medpriv.site.data import SiteData

TARGET, _STRENGTH = "audit", 1000
#: Each canary's score, and the site's statement.
Trial = tuple[torch.Tensor, SiteStatement]


class CanaryRequest(Request):
    """Has a method's stages, with two numbers for each canary."""

    own: tuple[Stage, ...]

    def stages(self) -> list[Stage]:
        return list(self.own)


class CanarySite(SiteHalf[CanaryRequest]):
    """A patient's one case is their number. Half of a round's numbers are pushed the other way."""

    def contribute(self, stage: Stage, sent: Tensors, lot: list[Drawn]) -> Iterator[torch.Tensor]:
        count, present = stage.shape[1] // 2, torch.zeros(stage.shape[1] // 2, dtype=torch.bool)
        present[[int(patient.name) for patient in lot if patient.name.isdigit()]] = True
        rows = torch.eye(count, 2 * count) * present[:, None]
        if stage.groups and self.data.name == TARGET:
            # Without its canary, a group swings as far as the bound allows.
            away = torch.eye(count, 2 * count)
            rows += (away.roll(count, 1) if stage.nonnegative else -away) * ~present[:, None]
        rows = rows[rows.any(1)] * (_STRENGTH * stage.radius)
        yield rows[:, None].expand(-1, stage.shape[0], -1)


class _Attacker(CoordinatorHalf[CanaryRequest]):
    """Adds up all that it is told, giving more weight to rounds with less noise."""

    def __init__(self, request: CanaryRequest) -> None:
        self._request = request

    @property
    def request(self) -> CanaryRequest:
        return self._request

    def update(self, stage: Stage, step: int, state: Tensors, answer: NoisySum) -> Tensors:
        towards, away = answer.total.sum(0).view(2, -1)
        score = towards - away * bool(stage.groups and stage.nonnegative)
        weight = stage.rate * stage.radius / answer.noise_sd**2
        return {"score": state.get("score", 0) + weight * score}


class _KnownNoise(Randomness):
    """A colluder's noise, once the coordinator has subtracted it."""

    def normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float64)


def rounds_trial(forecast: Forecast, present: torch.Tensor, folder: Path) -> Trial:
    count, terms = len(present), forecast.study.terms
    stages = [
        replace(stage, shape=(stage.shape[0], 2 * count), groups=stage.groups and count)
        for stage in forecast.plan.stages
    ]
    request = CanaryRequest(**terms, own=stages)
    parts = {"request": "rounds:CanaryRequest", "site": "rounds:CanarySite"}
    method = replace(forecast.method, package="medpriv.audit", parts=parts)
    keys = {name: Keys() for name in (request.parties.sites if request.parties else [TARGET])}
    roster, runs = Roster({name: own.public for name, own in keys.items()}), dict[str, SiteRun]()
    # A group has a second patient, who is there in both runs.
    canaries = {str(at): [at] * bool(there) for at, there in enumerate(present)}
    canaries |= {f"beside {at}": [at] for at in range(count * any(s.groups for s in stages))}
    for at, name in enumerate(sorted(keys, key=lambda name: name == TARGET)):
        patients: Any = canaries if name == TARGET else {"nobody": ()}
        data = SiteData(name, patients, folder / name, folder / name / "cache")
        ledger = LedgerBinding(folder / name / "ledger", register=Register(folder / name))
        party = Party(name, keys[name], roster)
        runs[name] = SiteRun(Question(method, request), data, ledger, party)
        if request.parties and at < request.parties.colluders:
            runs[name].randomness = _KnownNoise()

    def respond(name: str, content: bytes) -> bytes:
        return runs[name].answer(Question.read(unpack(content), lambda _: method))

    link = MemoryLink({name: partial(respond, name) for name in runs})
    aggregator = LedgerBinding(folder / "aggregator", register=Register(folder))
    loop = Loop(method, _Attacker(request), link, runs, aggregator, folder / "state")
    state, statement = loop.run()
    return state["score"], statement.sites[TARGET]
