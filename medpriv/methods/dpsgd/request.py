"""What a site is told to train by DP-SGD. It is never sent anywhere."""

from medpriv.dpsgd.settings import Plan, Settings
from medpriv.methods.dpsgd.settings import DpsgdSpec
from medpriv.rounds.plan import Stage, TrainingRequest


class DpsgdRequest(TrainingRequest):
    """Its one stage only serves forecasts. The noise follows from ``plan``."""

    dpsgd: DpsgdSpec

    def stages(self) -> list[Stage]:
        return [Stage("train", (1, 1), (1.0,) * self.training.steps, rate=self.dpsgd.sampling_rate)]

    def plan(self, patients: int) -> Plan:
        chosen = self.dpsgd.model_dump(include=set(Settings.model_fields))
        settings = Settings(epsilon=self.epsilon, delta=self.delta, **chosen)
        steps, rate = self.training.steps, self.dpsgd.sampling_rate
        return Plan(settings, rate, steps, patients, self.choice_share)
