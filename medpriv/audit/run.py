"""Two runs on generated cohorts. Each canary is present in one, and empty in the other."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from medpriv.audit.bounds import epsilon_lower_bound
from medpriv.audit.rounds import TARGET, rounds_trial
from medpriv.dpsgd.seeding import global_streams_kept, reseed
from medpriv.models.cost import ScanSizes
from medpriv.planning.method import Forecast, forecast_of
from medpriv.planning.sizes import SizedStudy
from medpriv.study.config import StudyConfig
from medpriv.support.errors import MedprivError
from medpriv.support.progress import Progress, no_progress

_MOST_CANARIES, _FEWEST_CANARIES, _GRADIENTS_A_RUN = 2000, 10, 45_000
_USUAL_SITES = 4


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
    config: StudyConfig,
    canaries: int | None = None,
    progress: Progress = no_progress,
    *,
    loses_site: bool = False,
    of_callback_validation: bool = False,
) -> Verdict:
    """It opens none of the config's files, and its ledgers are thrown away."""
    if not (method := config.record).is_private:
        raise MedprivError(
            f"method: {method.name} claims no privacy, so there is nothing to audit."
        )
    trial, forecast = method.load("audit", rounds_trial), _forecast(config)
    if of_callback_validation:
        from medpriv.audit.callback_validation import CANARIES, validation_trial  # Loads Lightning.

        trial = validation_trial
        canaries = canaries or min(CANARIES, int(0.45 / config.privacy.delta))
    elif loses_site:
        parties = forecast.request.parties
        if not (parties and parties.honest > 1 and len(forecast.plan.rounds) > 2):
            raise MedprivError(
                "Losing a site changes the noise only in a secure sum of three rounds or more, "
                "with at least two sites that do not collude."
            )
        trial = partial(rounds_trial, loses_site=True)
    count, delta = canaries or _affordable(forecast), config.privacy.delta
    if not _FEWEST_CANARIES <= count <= min(_MOST_CANARIES, 0.45 / delta):
        raise MedprivError(
            f"An audit takes {_FEWEST_CANARIES} to {_MOST_CANARIES} canaries, and under 0.45/delta."
        )
    first, scores, claims = torch.arange(count) % 2 == 0, [], [config.privacy.epsilon]
    for done, present in enumerate((first, ~first)):
        progress("Audit runs", done, 2)
        with tempfile.TemporaryDirectory() as folder, global_streams_kept(torch.device("cpu")):
            reseed(0)  # As seed_everything would. It must not reach the noise.
            score, statement = trial(forecast, present, Path(folder))
        scores.append(score.double())
        claims.append(statement.epsilon)
    progress("Audit runs", 2, 2)
    gaps = torch.where(first, scores[0] - scores[1], scores[1] - scores[0]).numpy()
    bounds = (epsilon_lower_bound(gaps, delta, confidence) for confidence in (0.95, 0.999))
    return Verdict(count, min(claims), *bounds)


def _forecast(config: StudyConfig) -> Forecast:
    """Under ``secure_sum`` there are as many sites as the config names."""
    privacy, others = config.privacy, list[str]()
    if privacy.trust == "secure_sum":
        count = max(len(config.sites) or _USUAL_SITES, privacy.colluders + 1)
        others += (f"site {number}" for number in range(1, count))
    sites = {TARGET: _MOST_CANARIES} | dict.fromkeys(others, 1)
    scans, task = ScanSizes(10, (32, 32, 32), (240, 240, 155)), config.data.task(("any",))
    return forecast_of(SizedStudy(config.recipe(), task, sites, scans, scans, scans))


def _affordable(forecast: Forecast) -> int:
    draws = sum(stage.rate * stage.rounds for stage in forecast.request.stages())
    most = min(_MOST_CANARIES, int(0.45 / forecast.request.delta))
    return min(most, max(100, int(_GRADIENTS_A_RUN / draws)))
