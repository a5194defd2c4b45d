"""Reading a config from YAML and command-line overrides, with errors that name the key."""

import copy
import difflib
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from medpriv.rounds.method import register_methods
from medpriv.study.config import StudyConfig, config_class
from medpriv.study.run_folder import began_early
from medpriv.support.errors import MedprivError
from medpriv.support.files import read_json
from medpriv.support.floods import MOST_SHOWN, summarised
from medpriv.support.spec import Location, faults_of
from medpriv.support.yaml_files import parse_yaml, read_yaml

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the stock configs inside the package; a checkout holds them beside it.
STOCK = next((p for p in [_PACKAGE / "configs"] if p.is_dir()), _PACKAGE.parent / "configs")
_PLUGINS = TypeAdapter(tuple[Location, ...])
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200
_SHORT.maxlevel = 2
_PATH_KEYS = (
    "output",
    "data.cases",
    "privacy.ledgers",
    "codec.file",
    "codec.masks",
    "model.weights",
    "teachers.weights",
    "runtime.scratch",
    "roster",
    "keys",
)


def find_config(name: Path) -> Path:
    """Return the file itself, or the stock config that ``demo`` or ``configs/demo.yaml`` names."""
    if name.is_file():
        return name
    stock = STOCK / f"{name.name.removesuffix('.yaml')}.yaml"
    if name.parent in (Path(), Path("configs")) and stock.is_file():
        return stock
    names = ", ".join(sorted(path.stem for path in STOCK.glob("*.yaml")))
    raise MedprivError(f"{name}: no such config file. The stock configs are: {names}.")


def load_config(path: Path, overrides: Mapping[str, Any] | None = None) -> StudyConfig:
    """Read a config. ``overrides`` maps dotted keys to values; text is read as YAML."""
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise MedprivError(f"{path}: a config is a YAML mapping, such as 'method: pate'.")
    content.setdefault("data", {})
    if "privacy.ledgers" not in (overrides or {}):
        _anchor_ledgers(content.get("privacy"), path)
    for key, value in (overrides or {}).items():
        is_text = key in (*_PATH_KEYS, "study.name", "study.purpose") and value != "null"
        is_yaml = isinstance(value, str) and not is_text
        _override(content, key, parse_yaml(value, f"--{key}") if is_yaml else value)
    written = copy.deepcopy(content)
    for group in content.values():
        _adopt_network(group)
    try:
        register_methods(_PLUGINS.validate_python(content.get("plugins", ())))
        content, kind = _with_defaults(content, config_class()), config_class()
        config = kind.model_validate(content)
        # A run that an earlier release began keeps the defaults that it began with.
        is_old = (path.name == "config.yaml" and began_early(path.parent)) or began_early(
            config.output / "private"
        )
        return kind.stored(_with_defaults(written, kind)) if is_old else config
    except ValidationError as error:
        suggest = error.error_count() <= MOST_SHOWN  # Finding a close name takes a while.
        faults = [f"{path}: {_explain(fault, suggest=suggest)}" for fault in faults_of(error)]
        raise MedprivError("\n".join(summarised(faults))) from error


def dump_config(config: StudyConfig) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _override(content: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        # A copy, since a YAML anchor may share this group with another key.
        content[parent] = dict(group) if isinstance(group := content.get(parent), dict) else {}
        content = content[parent]
    if name == "kind" and content.get(name, value) != value:
        content.clear()  # The file's other keys belong to the kind that it named.
    content[name] = value


def _anchor_ledgers(privacy: Any, config: Path) -> None:
    """Start at the config's folder, so that a run from any other finds the same ledgers."""
    if isinstance(privacy, dict) and isinstance(given := privacy.get("ledgers"), str):
        here = Path(given.replace("\\", "/")).expanduser()
        privacy["ledgers"] = there = config.resolve().parent / here
        if any(here.glob("*.ledger")) and not any(there.glob("*.ledger")):
            raise MedprivError(
                f"{config}: privacy.ledgers starts at the config's folder, and so means {there}. "
                f"But there are ledgers in {here.absolute()}. Move them, or give their whole path."
            )


def _adopt_network(group: Any) -> None:
    """A group that starts from a model folder, and names no network, gets that folder's."""
    if isinstance(group, dict) and isinstance(weights := group.get("weights"), str | Path):
        places = (Path(weights, below).expanduser() for below in ("", "model", "release/model"))
        for file in (place / "model.json" for place in places):
            if "network" not in group and file.is_file():
                group["network"] = read_json(file, version=range(1, 3)).get("network")


def _with_defaults(content: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Fill a partly given group from that group's own default, not from its class's."""
    filled = dict(content)
    for name, field in model.model_fields.items():
        given, default = content.get(name), field.default
        if isinstance(given, dict) and isinstance(default, BaseModel):
            chosen = default.model_dump(exclude_unset=True)
            if chosen.get("kind") == given.get("kind", chosen.get("kind")):
                filled[name] = _with_defaults(chosen | given, type(default))
    return filled


def _explain(error: ErrorDetails, *, suggest: bool) -> str:
    location = error["loc"]
    if location[:1] == ("codec",):
        location = (location[0], *location[2:])  # pydantic inserts the kind.
    key = ".".join(str(part) for part in location)
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, set(config_keys()) - {key}, 1) if suggest else []
        return f"unknown setting {key}." + (f" Did you mean {close[0]}?" if close else "")
    message = error["msg"].removeprefix("Value error, ")
    given = "" if isinstance(error["input"], dict) else f" (got {_SHORT.repr(error['input'])})"
    return f"{key or 'config'}: {message}{given}."


def config_keys(annotation: Any = None, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every setting and group."""
    annotation = annotation if prefix else config_class()
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from config_keys(field.annotation, f"{prefix}{name}.")
    for part in get_args(annotation):
        yield from config_keys(part, prefix)
