"""The base of every group of settings, and the kinds of value that they hold."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, to_json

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
from medpriv.support.migration import FIRST_DEFAULTS, IMPLIED

_MOST_EXPLAINED = 10
#: The context in which stored settings are validated.
STORED = object()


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


class Spec(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    #: The keys that a digest takes last.
    last_in_digest: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def stored(cls, content: Any) -> Self:
        """Validate what a release stored. What it left out has the value that it had then."""
        return cls.model_validate(content, context=STORED)

    @model_validator(mode="before")
    @classmethod
    def _fill_stored(cls, given: Any, info: ValidationInfo) -> Any:
        if info.context is not STORED or not isinstance(given, dict):
            return given
        return {k: v for k, v in _first_defaults(cls).items() if k in cls.model_fields} | given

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
        """Identify these settings. Neither a new key nor a changed default alters it."""
        return hashlib.sha256(to_json(_essence(self, self.model_dump(mode="json")))).hexdigest()


@cache
def _first_defaults(kind: type) -> dict[str, Any]:
    return {k: v for base in kind.__mro__ for k, v in FIRST_DEFAULTS.get(base.__name__, {}).items()}


def _essence(value: Any, dumped: Any) -> Any:
    """Drop from a dump what ``Spec.stored`` would fill in again."""
    if isinstance(value, Spec):
        first, last = _first_defaults(type(value)), value.last_in_digest
        keys = [key for key in (*(k for k in dumped if k not in last), *last) if key in dumped]
        keys = [key for key in keys if key not in IMPLIED.get(type(value).__name__, ())]
        own = {key: _essence(getattr(value, key), dumped[key]) for key in keys}
        return {key: part for key, part in own.items() if key not in first or first[key] != part}
    return list(map(_essence, value, dumped)) if isinstance(value, list | tuple) else dumped


class Stored(Spec):
    """The content of a JSON file that medpriv wrote."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=False)

    @classmethod
    def read(cls, path: Path, version: int | range) -> Self:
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
