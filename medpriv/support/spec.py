"""The base of every group of settings, and the kinds of value that they hold."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from medpriv.support.errors import MedprivError
from medpriv.support.files import RESTORE, read_json
from medpriv.support.limits import (
    LEAST_EPSILON,
    MOST_EPSILON,
    MOST_PATIENTS,
    MOST_STEPS,
    MOST_WORKERS,
    require_within,
)

_MOST_EXPLAINED = 10


def _refuse_boolean(value: object) -> object:
    # YAML reads "yes" and "on" as true, which would pass for the number 1.
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _refuse_repeats(names: tuple[str, ...]) -> tuple[str, ...]:
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError("each name may appear only once")
    return names


def within(most: float, least: float = float("-inf")) -> AfterValidator:
    """A limit that no real study comes near, as opposed to a bound on what a value can mean."""

    def check(value: float) -> float:
        require_within("this", value, most, least)
        return value

    return AfterValidator(check)


Names = Annotated[tuple[str, ...], AfterValidator(_refuse_repeats)]
Place = Annotated[
    Path, AfterValidator(lambda path: Path(str(path).replace("\\", "/")).expanduser())
]
Location = Annotated[Place, AfterValidator(Path.absolute)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_refuse_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_refuse_boolean)]
Steps = Annotated[Count, within(MOST_STEPS)]
Patients = Annotated[Count, within(MOST_PATIENTS)]
Processes = Annotated[Count, within(MOST_WORKERS)]
Epsilon = Annotated[Positive, within(MOST_EPSILON, LEAST_EPSILON)]
Millimetres = Annotated[Positive, within(10_000, 0.001)]
#: A size or a factor, whose square must still fit a 32-bit float.
Scale = Annotated[Positive, within(1e12, 1e-12)]


def later(default: Any, **limits: Any) -> Any:
    """A field that is stored only when it is set, so that a file without it stays in its format."""
    return Field(default, exclude_if=lambda value: value == default, **limits)


class Spec(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def checked(cls, content: Any, source: str) -> Self:
        """Validate a user's settings. ``source`` begins the message if they are refused."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise MedprivError(f"{source}: {explain(error)}.") from None

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any], function: str) -> Self:
        """Pick this group's settings out of a function's ``locals()``, and validate them."""
        return cls.checked({name: arguments[name] for name in cls.model_fields}, function)

    def digest(self) -> str:
        """Identify these settings. Defaults are left out so that a new key changes no digest."""
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()


class Stored(Spec):
    """The content of a JSON file that medpriv wrote."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=False)

    @classmethod
    def read(cls, path: Path, version: int) -> Self:
        try:
            return cls.model_validate(read_json(path, version=version))
        except ValidationError as error:
            raise MedprivError(
                f"{path}: the file is damaged ({explain(error)}). {RESTORE}"
            ) from None


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def faults_of(error: ValidationError) -> list[ErrorDetails]:
    """pydantic drops a list's faulty items, and then also calls the list too short."""
    faults = error.errors()
    holders = {fault["loc"][:-1] for fault in faults}
    return [f for f in faults if f["type"] != "too_short" or f["loc"] not in holders]


def explain(error: ValidationError) -> str:
    """Name each faulty setting and its fault, without its value."""
    found = faults_of(error)
    faults = [
        f"{'.'.join(map(str, e['loc']))} {re.sub('^Value error, (this )?', '', e['msg'])}".strip()
        for e in found[:_MOST_EXPLAINED]
    ]
    more = len(found) - len(faults)
    return "; ".join(faults) + (f"; and {more:,} more" if more else "")
