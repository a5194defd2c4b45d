"""Two runs on generated cohorts. Each canary is present in one, and empty in the other."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from medpriv.audit.bounds import epsilon_lower_bound
from medpriv.audit.gradients import callback_trial, rounds_trial
from medpriv.audit.probes import probe_trial
from medpriv.audit.validation import validation_trial
from medpriv.audit.votes import vote_trial
from medpriv.dpsgd.seeding import global_streams_kept, reseed
from medpriv.study.config import StudyConfig
from medpriv.support.errors import MedprivError
from medpriv.support.progress import Progress, no_progress

_TRIALS = {
    "pate": vote_trial,
    "dpsgd": callback_trial,
    "federated": rounds_trial,
    "probe": probe_trial,
    "validation": validation_trial,
}
_MOST_CANARIES, _FEWEST_CANARIES, _GRADIENTS_A_RUN = 2000, 10, 45_000


@dataclass(frozen=True)
class Verdict:
    """What an audit found, beside what the config claims."""

    canaries: int
    claimed: float
    #: Lower bounds on epsilon, at 95% and at 99.9% confidence.
    bound: float
    sure_bound: float

    @property
    def passed(self) -> bool:
        return self.sure_bound <= self.claimed


def audit(
    config: StudyConfig, canaries: int | None = None, progress: Progress = no_progress
) -> Verdict:
    """It opens none of the config's files, and its ledgers are thrown away."""
    if config.method not in _TRIALS:
        raise MedprivError(
            f"method: {config.method} claims no privacy, so there is nothing to audit."
        )
    count, delta = canaries or _affordable(config), config.privacy.delta
    if not _FEWEST_CANARIES <= count <= min(_MOST_CANARIES, 0.45 / delta):
        raise MedprivError(
            f"An audit takes {_FEWEST_CANARIES} to {_MOST_CANARIES} canaries, and under 0.45/delta."
        )
    first, scores, claims = torch.arange(count) % 2 == 0, [], [config.privacy.epsilon]
    for done, present in enumerate((first, ~first)):
        progress("Audit runs", done, 2)
        with tempfile.TemporaryDirectory() as folder, global_streams_kept(torch.device("cpu")):
            reseed(0)  # As seed_everything would. It must not reach the noise.
            score, statement = _TRIALS[config.method](config, present, Path(folder))
        scores.append(score.double())
        claims.append(statement.epsilon)
    progress("Audit runs", 2, 2)
    gaps = torch.where(first, scores[0] - scores[1], scores[1] - scores[0]).numpy()
    bounds = (epsilon_lower_bound(gaps, delta, confidence) for confidence in (0.95, 0.999))
    return Verdict(count, min(claims), *bounds)


def _affordable(config: StudyConfig) -> int:
    most = min(_MOST_CANARIES, int(0.45 / config.privacy.delta))
    if config.method in ("pate", "probe", "validation"):
        return most
    rate = (config.dpsgd if config.method == "dpsgd" else config.federated).sampling_rate
    return min(most, max(100, int(_GRADIENTS_A_RUN / rate / config.model.training.steps)))
