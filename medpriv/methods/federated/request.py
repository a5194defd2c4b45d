"""The request for federated training: rounds of gradients, and perhaps one of comparison."""

from medpriv.methods.federated.settings import RoundSettings
from medpriv.models.network import count_weights
from medpriv.privacy.accounting import noise_with_a_last_sum
from medpriv.privacy.events import Event
from medpriv.rounds.plan import Stage, TrainingRequest

TRAIN, CHOOSE = "train", "choose"


class FederatedRequest(TrainingRequest):
    """Asks a site for noisy gradients at the weights that each round sends."""

    rounds: RoundSettings

    def stages(self) -> list[Stage]:
        own, weights = self.rounds, count_weights(self.network, self.task, self.training.freeze)
        train = Stage(
            TRAIN,
            (1, weights),
            own.noise(self.training.steps),
            own.max_grad_norm,
            normalise=own.clipping == "normalised",
            rate=own.sampling_rate,
            compress=own.compress,
        )
        if not self.choice_share:
            return [train]
        shape = [Event(train.rate, noise) for noise in train.noise]
        last = noise_with_a_last_sum(shape, self.choice_share, self.epsilon, self.delta)
        return [train, Stage(CHOOSE, (1, 1), (last,))]
