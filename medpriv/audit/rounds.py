"""Canaries for any plan of rounds.

The method's site half is replaced by the worst possible one, in which each canary pushes a number
of their own as hard as it can. The stages, the deal, the lots, the clipping, the noise, the masks,
the ledgers, the messages and the loop are the real ones. The canaries are all at one site. In a
secure sum the others hold nobody, and the colluders among them add no noise, as if the attacker had
subtracted it. If a site is to be lost, an honest one falls silent in the second round.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from medpriv.planning.method import Forecast
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.register import Register
from medpriv.privacy.site_statement import SiteStatement
from medpriv.protocol.links import Asking, MemoryLink, Reply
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


@dataclass
class CanarySite(SiteHalf[CanaryRequest]):
    """A patient's one case is a number and how hard they push it. An absent canary's push is zero.

    Without its canary, a group swings as far as the bound allows.
    """

    #: The patients who share each contribution.
    hands: Sequence[Sequence[str]]

    def contribute(self, stage: Stage, sent: Tensors, lot: list[Drawn]) -> Iterator[torch.Tensor]:
        pushes: dict[str, Any] = {patient.name: patient.cases[0] for patient in lot}
        hands = [own for hand in self.hands if (own := [pushes[n] for n in hand if n in pushes])]
        rows, count = np.zeros((len(hands), stage.shape[1]), np.float32), stage.shape[1] // 2
        for row, hand in zip(rows, hands, strict=True):
            for number, push in hand:
                is_turned = stage.nonnegative and push < 0  # It pushes a number of its own instead.
                row[number + count * is_turned] += -push if is_turned else push
        yield torch.from_numpy(rows * stage.radius)[:, None].expand(-1, stage.shape[0], -1)


@dataclass
class _Attacker(CoordinatorHalf[CanaryRequest]):
    """Adds up all that it is told, giving more weight to rounds with less noise."""

    asked: CanaryRequest

    @property
    def request(self) -> CanaryRequest:
        return self.asked

    def update(self, stage: Stage, step: int, state: Tensors, answer: NoisySum) -> Tensors:
        towards, away = answer.total.sum(0).view(2, -1)
        score = towards - away * bool(stage.groups and stage.nonnegative)
        weight = stage.rate * stage.radius / answer.noise_sd**2
        return {"score": state.get("score", 0) + weight * score}


class _KnownNoise(Randomness):
    """A colluder's noise, once the coordinator has subtracted it."""

    def normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float64)


@dataclass(frozen=True)
class _LosingLink(MemoryLink):
    """One site never hears of any round but the first."""

    lost: str = ""

    def exchange(self, asking: Asking) -> list[Reply]:
        heard = {*asking.sites} - {self.lost} if asking.round > 1 else asking.sites
        return super().exchange(asking._replace(sites=heard))


def rounds_trial(
    forecast: Forecast, present: torch.Tensor, folder: Path, *, loses_site: bool = False
) -> Trial:
    count, terms = len(present), forecast.study.terms
    stages = [
        replace(stage, shape=(stage.shape[0], 2 * count), groups=stage.groups and count)
        for stage in forecast.plan.stages
    ]
    parties = (request := CanaryRequest(**terms, own=stages)).parties
    keys = {name: Keys() for name in (parties.sites if parties else [TARGET])}
    roster, runs = Roster({name: own.public for name, own in keys.items()}), dict[str, SiteRun]()
    if parties:  # A forecast knows no keys, and a site masks only with those that it is told of.
        parties = parties.model_copy(update={"keys_sha256": roster.digest(keys)})
        request = request.model_copy(update={"parties": parties})
    # A group has a second patient, who is there in both runs.
    names = list(map(str, range(count * (1 + any(stage.groups for stage in stages)))))
    patients: dict[str, Any] = dict.fromkeys(names)
    hands = [names[first::count] for first in range(count)]
    if deal := forecast.method.load("deal"):
        hands = [hand.patients for hand in deal(SiteData(TARGET, patients, folder, folder), count)]
    for number, hand in enumerate(hands):
        patients[hand[0]] = [(number, _STRENGTH**2 * bool(present[number]))]
        if len(names) > count:
            patients[hand[1]] = [(number, -_STRENGTH)]
    parts = {"request": CanaryRequest, "site": partial(CanarySite, hands=hands)}
    method = replace(forecast.method, parts=parts)
    for at, name in enumerate(sorted(keys, key=lambda name: name == TARGET)):
        data = SiteData(name, patients if name == TARGET else {"": ()}, folder / name, folder)
        ledger = LedgerBinding(folder / name / "ledger", register=Register(folder / name))
        party = Party(name, keys[name], roster)
        runs[name] = SiteRun(Question(method, request), data, ledger, party)
        runs[name].min_sites = 1
        if parties and at < parties.colluders:
            runs[name].randomness = _KnownNoise()

    def respond(name: str, content: bytes) -> bytes:
        return runs[name].answer(Question.read(unpack(content), lambda _: method))

    lost = [*runs][-2] if loses_site else ""
    link = _LosingLink({name: partial(respond, name) for name in runs}, lost=lost)
    aggregator = LedgerBinding(folder / "aggregator", register=Register(folder))
    loop = Loop(method, _Attacker(request), link, runs, aggregator, folder / "state", roster=roster)
    state, statement = loop.run()
    return state["score"], statement.sites[TARGET]
