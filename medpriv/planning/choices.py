"""The same study under every method and trust setting."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from medpriv.coordinator.settings import Recipe
from medpriv.models.cost import in_bytes, in_time
from medpriv.planning.forecast import in_ratio, least_ratio
from medpriv.planning.method import forecast_of
from medpriv.planning.sizes import SizedStudy
from medpriv.planning.work import needs_of
from medpriv.support.errors import MedprivError


class Comparison(NamedTuple):
    """Two tables with a row for each choice, and why any choice has none."""

    noise: list[dict[str, str]]
    needs: list[dict[str, str]]
    left_out: list[str]


def compare(study: SizedStudy, choices: Iterable[Recipe]) -> Comparison:
    result = Comparison([], [], [])
    for recipe in choices:
        method, forecast = recipe.method, forecast_of(replace(study, recipe=recipe))
        where = "pooled" if recipe.is_pooled else "per_site"
        row = {"Method": method.name, "Trust": recipe.trust if method.by_rounds else where}
        try:
            forecast.study.require_possible()
            noise, needs = forecast.noise(), needs_of(forecast, study.sites)
        except MedprivError as error:
            result.left_out.append(f"{method.name} with {row['Trust']} is left out: {error}")
            continue
        ratio = in_ratio(noise.ratio) + " hopeless" * (noise.ratio < least_ratio(forecast))
        result.noise.append(
            row
            | {"Noise multiplier": f"{noise.multiplier:.3g}", "Signal to noise": ratio}
            | {"To a site": in_bytes(forecast.sent()) if method.by_rounds else "-"}
            | {"From it": in_bytes(forecast.received()) if method.by_rounds else "-"}
        )
        room = {"Memory": in_bytes(needs.memory), "Disk": in_bytes(needs.scratch + needs.kept)}
        result.needs.append(row | {"Time": in_time(needs.seconds)} | room)
    return result
