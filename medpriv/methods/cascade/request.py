"""A cascade's request, and its model as the setup of a stage."""

import torch
from pydantic import Field, ValidationError

from medpriv.features.settings import FeatureSpec
from medpriv.models.cascade.layers import correction_sizes, outline_sizes
from medpriv.models.model import HeadModel, ModelSpec
from medpriv.rounds.messages import Tensors, below, prefixed
from medpriv.rounds.plan import Request, Stage
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Count, Millimetres, explain

SURVEY, FIND, OUTLINE, CORRECT, CORRECT_AGAIN, CHOOSE = (
    "survey",
    "find",
    "outline",
    "correct",
    "correct again",
    "choose",
)
#: Each stage's share of the budget, and its rounds. Stored requests depend on these.
SHARES = {
    SURVEY: (0.03, 1),
    FIND: (0.28, 5),
    OUTLINE: (0.32, 10),
    CORRECT: (0.18, 4),
    CORRECT_AGAIN: (0.16, 3),
    CHOOSE: (0.03, 1),
}
#: The models among which the patients choose. Each holds the one before it.
CANDIDATES = "the finder", "the outline", "the corrected student"
_MOST_CLASSES = 32


class CascadeRequest(Request):
    """Names only what is fixed beforehand. Each stage's setup holds the model so far."""

    backbone_sha256: str
    slice_mm: Millimetres
    #: Of the tokens among which the finder's directions lie.
    components: Count = Field(le=1024)

    def stages(self) -> list[Stage]:
        task, classes = self.task, len(self.task.classes)
        if classes > _MOST_CLASSES:
            raise MedprivError(f"a cascade draws at most {_MOST_CLASSES} classes")
        corrections = classes * sum(correction_sizes(task).values())
        numbers = {
            SURVEY: 2 + len(task.channels),
            FIND: classes * self.components,
            OUTLINE: classes * sum(outline_sizes(task).values()),
            CORRECT: corrections,
            CORRECT_AGAIN: corrections,
            CHOOSE: len(CANDIDATES) - 1,
        }
        return [
            Stage(
                name,
                (1, numbers[name]),
                ((rounds / share) ** 0.5,) * rounds,
                normalise=name not in (SURVEY, CHOOSE),
            )
            for name, (share, rounds) in SHARES.items()
        ]

    def require_own(self, spec: ModelSpec) -> FeatureSpec:
        """Refuse a model that would cost more than the request did. Return its features."""
        own = spec.features
        if not own or spec.task != self.task or spec.network.kind != "head":
            raise MedprivError("its setup is not a cascade for its task")
        given = own.backbone_sha256, own.slice_mm, own.components, spec.network.channels[0]
        if given != (self.backbone_sha256, self.slice_mm, self.components, self.components):
            raise MedprivError("its setup has other features than it names")
        own.require_channels(len(self.task.channels))
        return own


def packed(model: HeadModel) -> Tensors:
    text = torch.tensor(list(model.spec.model_dump_json().encode()), dtype=torch.uint8)
    weights = {name: own.detach().clone() for name, own in model.network.state_dict().items()}
    return prefixed(model={"spec": text, **weights, **model.features.whitening})


def spec_in(tensors: Tensors) -> tuple[ModelSpec, Tensors]:
    """Return what ``packed`` holds."""
    own = below("model", tensors)
    try:
        return ModelSpec.model_validate_json(
            own.get("spec", torch.zeros(0)).byte().numpy().tobytes()
        ), own
    except ValidationError as error:
        raise MedprivError(f"its setup is not a cascade ({explain(error)})") from error
