"""The messages of a probe: a public whitening out, and one noisy vector a site back."""

from medpriv.ensemble.voting import VotePlan, plan_vote
from medpriv.models.settings import FeatureSpec
from medpriv.privacy.statement import Trust
from medpriv.protocol.sums import SumRequest
from medpriv.support.spec import Positive
from medpriv.volumes.scans import Task

PROBE = "probe request"


class ProbeRequest(SumRequest):
    """Asks a site for the sum of the directions in which its patients' lesions lie."""

    method = "probe"

    study: str
    task: Task
    features: FeatureSpec
    epsilon: Positive
    delta: Positive
    trust: Trust

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.task.classes) * self.features.components

    def plan(self, patients: int) -> VotePlan:
        return probe_plan(patients, self.epsilon, self.delta)


def probe_plan(patients: int, epsilon: float, delta: float) -> VotePlan:
    """Each patient casts one vote of length at most 1, and an empty record casts zero."""
    return plan_vote(
        patients=patients,
        teachers=patients,
        scans=1,
        nonnegative=False,
        epsilon=epsilon,
        delta=delta,
    )
