"""A probe's request: one round, with the whitening as its setup."""

from medpriv.features.settings import FeatureSpec
from medpriv.rounds.plan import Request, Stage


class ProbeRequest(Request):
    """Asks a site for the sum of the directions in which its patients' lesions lie."""

    says_all = True

    features: FeatureSpec

    def stages(self) -> list[Stage]:
        return [Stage("probe", (1, len(self.task.classes) * self.features.components))]
