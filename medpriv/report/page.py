"""One offline HTML page, built from released values only."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from medpriv.privacy.statement import plain_sentence

SCORE_NAMES = {
    "test": "Model on the test split",
    "labels": "Released labels against public masks",
    "styles": "Each site's own style on its test patients",
}


def render_report(statement: Mapping[str, Any], scores: Mapping[str, float]) -> str:
    templates = Environment(
        loader=PackageLoader("medpriv.report", "."), autoescape=True, undefined=StrictUndefined
    )
    return templates.get_template("page.html").render(
        statement=statement,
        sentence=plain_sentence(statement),
        scores={SCORE_NAMES[name]: dice for name, dice in scores.items()},
    )
