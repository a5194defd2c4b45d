"""The dataset.json of a Medical Segmentation Decathlon or nnU-Net folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medpriv.support.errors import MedprivError
from medpriv.support.files import parse_json

FILE_NAME = "dataset.json"
_IGNORE = "ignore"


@dataclass(frozen=True)
class Listed:
    """A scan that a dataset.json lists, as one file or one for each channel, and its mask."""

    images: tuple[Path, ...]
    mask: Path | None
    #: nnU-Net names the cases that it lists. The Decathlon does not.
    name: str = ""


@dataclass(frozen=True)
class DatasetJson:
    """What a dataset.json says of its folder."""

    channels: tuple[str, ...]
    #: The label numbers of each name. Those of nnU-Net's regions overlap.
    labels: dict[str, list[int]]
    listed: tuple[Listed, ...]

    def settings(self) -> dict[str, Any]:
        """Return the keys of a config's ``data`` that mean what the file's labels do."""
        named = {name: own for name, own in self.labels.items() if name != _IGNORE and own != [0]}
        numbers = [number for own in named.values() for number in own]
        kind = "regions" if len(set(numbers)) < len(numbers) else "classes"
        return {kind: named, "ignore": next(iter(self.labels.get(_IGNORE, ())), None)}


def read_dataset_json(path: Path) -> DatasetJson:
    content = _load(path)
    try:
        return DatasetJson(
            _channels(content), _labels(content["labels"]), _listed(content, path.parent)
        )
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise MedprivError(
            f"{path}: it needs labels with their numbers, and channel_names or modality. Each "
            "case that it lists needs an image."
        ) from error


def read_channel_names(path: Path) -> tuple[str, ...] | None:
    """Return ``None`` for a file of this name that is about something else."""
    content = _load(path)
    try:
        return _channels(content)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _load(path: Path) -> Any:
    try:
        return parse_json(path.read_bytes())
    except OSError as error:
        raise MedprivError(f"{path}: cannot read the file ({error.strerror}).") from error
    except UnicodeDecodeError as error:
        raise MedprivError(f"{path}: the encoding is not UTF-8. Save it as UTF-8.") from error
    except ValueError as error:
        raise MedprivError(f"{path}: not valid JSON ({error}).") from error


def _channels(content: dict[str, Any]) -> tuple[str, ...]:
    named = content.get("channel_names") or content["modality"]
    if isinstance(named, dict):
        named = [named[index] for index in sorted(named, key=int)]
    return (named,) if isinstance(named, str) else tuple(name.strip() for name in named)


def _labels(labels: dict[str, Any]) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    is_by_number = all(key.isdigit() for key in labels)  # As in the Decathlon.
    for key, value in labels.items():
        name, held = (value, key) if is_by_number else (key, value)
        numbers.setdefault(name, []).extend(map(int, _as_list(held)))
    return numbers


def _listed(content: dict[str, Any], folder: Path) -> tuple[Listed, ...]:
    def locate(cell: str) -> Path:
        return folder / cell.replace("\\", "/")

    def listed(entry: Any, name: str = "") -> Listed:
        entry = entry if isinstance(entry, dict) else {"image": entry}
        images = _as_list(entry.get("images") or entry["image"])
        mask = locate(entry["label"]) if entry.get("label") else None
        return Listed(tuple(map(locate, images)), mask, name)

    parts = (content.get(part) for part in ("training", "validation", "test", "testing"))
    unnamed = [listed(entry) for part in parts if isinstance(part, list) for entry in part]
    named = cases if isinstance(cases := content.get("dataset"), dict) else {}
    return (*unnamed, *(listed(entry, name) for name, entry in named.items()))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
