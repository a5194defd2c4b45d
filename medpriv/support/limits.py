"""The limits on what a study may ask for. Each is far above real use; docs/limits.md lists them."""

from math import inf

from medpriv.support.errors import MedprivError

MOST_STEPS = 10_000_000
MOST_PATIENTS = 100_000_000
MOST_WORKERS = 1024
MOST_MODELS = 8  # In one validation.
LEAST_EPSILON, MOST_EPSILON = 1e-6, 10**9


def require_within(what: str, value: float, most: float = inf, least: float = -inf) -> None:
    if value > most:
        raise MedprivError(f"{what} is too large: the limit is {_plainly(most)}")
    if value < least:
        raise MedprivError(f"{what} is too small: the limit is {_plainly(least)}")


def _plainly(number: float) -> str:
    return f"{number:,.0f}" if 1 <= abs(number) < 1e12 else f"{number:g}"
