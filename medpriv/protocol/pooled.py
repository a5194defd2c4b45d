"""The messages that have one site train a whole model: starting weights out, trained ones back."""

import torch

from medpriv.dpsgd.settings import DpsgdSpec
from medpriv.protocol.messages import Answer, Stated, TrainingRequest
from medpriv.protocol.wire import Message
from medpriv.support.spec import Positive

MODEL_REQUEST, MODEL = "model request", "model"


class ModelRequest(TrainingRequest):
    """Asks for a model trained by DP-SGD or, without ``dpsgd``, with no privacy at all."""

    method = "pooled"

    dpsgd: DpsgdSpec | None
    epsilon: Positive
    delta: Positive
    seed: int
    #: Identifies the starting weights and the training, so that no other resumes its checkpoint.
    recipe: str


class ModelAnswer(Answer):
    """Comes with the trained weights. A model without privacy has no statement."""

    statement: Stated | None = None


def weights_in(message: Message, network: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: message.tensor(name, own.shape) for name, own in network.state_dict().items()}
