"""What a request tells a site's operator, and how the operator says no. It needs no PyTorch."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from medpriv.support.spec import Count, Spec

REFUSAL = "refusal"
_Text = Annotated[str, Field(max_length=2000)]
_Texts = Annotated[
    tuple[_Text, ...],
    Field(max_length=100),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class About(Spec):
    """Why a study is run. Each site's operator and the report show it as it is written."""

    name: _Text = ""
    purpose: _Text = ""
    #: The number under which an ethics board approved it.
    approval: _Text = ""
    #: Who will get the model.
    recipients: _Texts = ()


class Cover(Spec):
    """Goes with every round's request, under its signature. No sum depends on it."""

    study: About = About()
    #: Those of the coordinator's forecast.
    warnings: _Texts = ()


class Refusal(Spec):
    """A site's word that it takes no part in a request."""

    #: The request's digest.
    request: str
    site: str
    round: Count = 1
    reason: _Text = ""
