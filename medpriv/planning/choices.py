"""The same study under every method and trust setting."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from medpriv.coordinator.settings import Recipe
from medpriv.models.cost import in_bytes, in_time
from medpriv.models.settings import BackboneSpec
from medpriv.planning.noise import noise_of
from medpriv.planning.outline import Outline
from medpriv.planning.references import in_ratio, least_useful_ratio
from medpriv.planning.traffic import traffic_of
from medpriv.planning.work import needs_of
from medpriv.support.errors import MedprivError

_TRUSTS = {
    "probe": ("site", "secure_sum", "aggregator"),
    "pate": ("site", "secure_sum", "aggregator"),
    "federated": ("site", "secure_sum"),
    "dpsgd": ("per_site", "pooled"),
}


class Comparison(NamedTuple):
    """Two tables with a row for each choice, and why any choice has none."""

    noise: list[dict[str, str]]
    needs: list[dict[str, str]]
    left_out: list[str]


def compare(study: Outline) -> Comparison:
    result = Comparison([], [], [])
    for choice in _choices(study):
        method, trust = _name_of(choice.recipe)
        try:
            choice.require_possible()
            noise, needs = _noise_columns(choice), _needs_columns(choice)
        except MedprivError as error:
            result.left_out.append(f"{method} with {trust} is left out: {error}")
        else:
            result.noise.append({"Method": method, "Trust": trust, **noise})
            result.needs.append({"Method": method, "Trust": trust, **needs})
    return result


def _choices(study: Outline) -> Iterator[Outline]:
    """Keep every other setting. A probe gets the default backbone if the config has none."""
    recipe = study.recipe
    for method, trusts in _TRUSTS.items():
        backbone = recipe.model.backbone or (BackboneSpec() if method == "probe" else None)
        for trust in trusts:
            by_site = trust == "per_site" or (trust == "site" and method != "federated")
            changes = {
                "method": method,
                "trust": "site" if method == "dpsgd" else trust,
                "dpsgd": recipe.dpsgd.model_copy(update={"per_site": trust == "per_site"}),
                "model": recipe.model.model_copy(update={"backbone": backbone}),
                "styles": recipe.styles if by_site else None,
            }
            yield replace(study, recipe=recipe.model_copy(update=changes))


def _name_of(recipe: Recipe) -> tuple[str, str]:
    if recipe.method in ("dpsgd", "nonprivate"):
        return recipe.method, "pooled" if recipe.is_pooled else "per_site"
    return recipe.method, recipe.trust


def _noise_columns(study: Outline) -> dict[str, str]:
    noise, traffic = noise_of(study), traffic_of(study)
    is_hopeless = noise.ratio < least_useful_ratio(study.recipe)
    return {
        "Noise multiplier": f"{noise.multiplier:.3g}",
        "Signal to noise": in_ratio(noise.ratio) + " hopeless" * is_hopeless,
        "To a site": in_bytes(traffic.to_site) if traffic else "-",
        "From it": in_bytes(traffic.from_site) if traffic else "-",
    }


def _needs_columns(study: Outline) -> dict[str, str]:
    needs = needs_of(study, study.sites)
    return {
        "Time": in_time(needs.seconds),
        "Memory": in_bytes(needs.memory),
        "Disk": in_bytes(needs.scratch + needs.kept),
    }
