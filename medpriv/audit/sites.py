"""The sites of an audit, and what the attacker gets from them.

The canaries are all at one site. In a secure sum the other sites hold nobody. The colluders among
them add no noise, which gives the attacker what they would get by subtracting it.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from medpriv.coordinator.merging import Consensus, merge_answers
from medpriv.privacy.account import LedgerBinding
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.register import Register
from medpriv.protocol.messages import Parties
from medpriv.protocol.roster import Keys, Party, Roster
from medpriv.protocol.sums import SumRequest, VoteAnswer
from medpriv.site.premises import Premises
from medpriv.site.probe import Prober
from medpriv.study.config import StudyConfig

TARGET = "audit"
_USUAL_SITES = 4


class _KnownNoise(Randomness):
    """A colluder's noise, once the coordinator has subtracted it."""

    def normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float64)


class AuditSites:
    """One site with canaries and, under ``secure_sum``, as many others as the config names."""

    def __init__(self, config: StudyConfig, folder: Path) -> None:
        self._config, self._folder, self.parties = config, folder, None
        self._keys: dict[str, Keys] = {}
        if config.privacy.trust == "secure_sum":
            colluders = config.privacy.colluders
            count = max(len(config.sites) or _USUAL_SITES, colluders + 1)
            self._keys = {name: Keys() for name in (TARGET, *map(str, range(count - 1)))}
            names, digest = sorted(self._keys), self._roster.digest()
            self.parties = Parties(sites=names, colluders=colluders, keys_sha256=digest)

    @property
    def terms(self) -> dict[str, Any]:
        """The fields that every request for a sum takes from the config."""
        privacy = self._config.privacy.model_dump(include={"epsilon", "delta", "trust"})
        return {"study": "audit", "parties": self.parties, **privacy}

    def target(self, patients: Mapping[str, Any]) -> Premises:
        return self._premises(TARGET, patients, Randomness())

    @cached_property
    def others(self) -> list[Premises]:
        colluders = self._config.privacy.colluders
        return [
            self._premises(name, {"nobody": ()}, _KnownNoise() if n < colluders else Randomness())
            for n, name in enumerate(list(self._keys)[1:])
        ]

    def merged(self, request: SumRequest, answer: VoteAnswer) -> Consensus:
        # With no patient, every method's site sums no vote.
        empty = [Prober(each, request).summed(()) for each in self.others]  # type: ignore[arg-type]
        aggregator = LedgerBinding(self._folder / "aggregator", register=Register(self._folder))
        return merge_answers(request, [answer, *empty], aggregator)

    @property
    def _roster(self) -> Roster:
        return Roster({name: keys.public for name, keys in self._keys.items()})

    def _premises(self, name: str, patients: Mapping[str, Any], noise: Randomness) -> Premises:
        home, device = self._folder / name, self._config.runtime.accelerator
        party = Party(name, self._keys[name], self._roster) if self._keys else None
        places = LedgerBinding(home / "ledger", register=Register(home)), home, home, home
        return Premises(name, patients, *places, accelerator=device, randomness=noise, party=party)
