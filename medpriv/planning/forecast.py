"""A study's forecast in words, and beside that of every other method and trust setting."""

from collections.abc import Iterable
from dataclasses import replace

from medpriv.coordinator.settings import Recipe
from medpriv.models.cost import in_bytes, in_time
from medpriv.planning.method import Forecast, forecast_of
from medpriv.planning.sizes import SizedStudy
from medpriv.planning.work import Needs, needs_of
from medpriv.support.errors import MedprivError

# Below 4, no U-Net and no codec passed Dice 0.2. At 9, a head was hardly better than its control.
_HOPELESS, _HOPELESS_FOR_A_HEAD = 4, 8
_Table = list[dict[str, str]]
_WARNING = (
    "Warning: this study looks hopeless. Below a ratio of {}, expect the patients to add little "
    "to what the public scans teach. More patients, a larger epsilon or less noise from each site "
    "would raise it; medpriv plan compares the methods and trust settings."
)


def describe(forecast: Forecast, here: Needs) -> list[str]:
    """``here`` is what this machine's own part needs."""
    study, notes = forecast.study, [f"On a typical processor, expect {_in_words(here)}."]
    if forecast.method.by_rounds:
        if study.train.count:
            largest = max(study.sites, key=study.sites.__getitem__)
            alone = needs_of(forecast, [largest], coordinating=False)
            notes.append(f"The largest site alone: {_in_words(alone)}.")
        notes.append(
            f"In {len(forecast.plan.rounds)} exchange(s), each site receives about "
            f"{in_bytes(forecast.sent())} and sends {in_bytes(forecast.received())}."
        )
    if forecast.method.is_private:
        notes.append(f"Signal to noise: {_in_ratio(forecast.noise().ratio)}.")
    return notes + doubts(forecast)


def doubts(forecast: Forecast) -> list[str]:
    is_trained = forecast.method.is_private and forecast.method.split == "train"
    if is_trained and forecast.noise().ratio < (least := _least_ratio(forecast)):
        return [_WARNING.format(least)]
    return []


def compare(study: SizedStudy, choices: Iterable[Recipe]) -> tuple[_Table, _Table, list[str]]:
    """Return tables of noise and of needs with a row for each choice, and why any has none."""
    noises, rooms, left_out = [], [], []
    for recipe in choices:
        method, forecast = recipe.method, forecast_of(replace(study, recipe=recipe))
        where = "pooled" if recipe.is_pooled else "per_site"
        row = {"Method": method.name, "Trust": recipe.trust if method.by_rounds else where}
        try:
            forecast.study.require_possible()
            noise, needs = forecast.noise(), needs_of(forecast, study.sites)
        except MedprivError as error:
            left_out.append(f"{method.name} with {row['Trust']} is left out: {error}")
            continue
        ratio = _in_ratio(noise.ratio) + " hopeless" * (noise.ratio < _least_ratio(forecast))
        noises.append(
            row
            | {"Noise multiplier": f"{noise.multiplier:.3g}", "Signal to noise": ratio}
            | {"To a site": in_bytes(forecast.sent()) if method.by_rounds else "-"}
            | {"From it": in_bytes(forecast.received()) if method.by_rounds else "-"}
        )
        room = {"Memory": in_bytes(needs.memory), "Disk": in_bytes(needs.scratch + needs.kept)}
        rooms.append(row | {"Time": in_time(needs.seconds)} | room)
    return noises, rooms, left_out


def _in_ratio(ratio: float) -> str:
    return f"{ratio:.2g}" if ratio < 10 else f"{ratio:,.0f}"


def _least_ratio(forecast: Forecast) -> float:
    is_head = forecast.study.features and forecast.method.noises_heads
    return _HOPELESS_FOR_A_HEAD if is_head else _HOPELESS


def _in_words(needs: Needs) -> str:
    return (
        f"about {in_time(needs.seconds)}, {in_bytes(needs.memory)} of memory and "
        f"{in_bytes(needs.scratch + needs.kept)} of disk ({in_bytes(needs.scratch)} is scratch)"
    )
