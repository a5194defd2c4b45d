"""A model as a MONAI bundle, which does every step of labelling."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from medpriv import __version__
from medpriv.export import wording
from medpriv.export.runner import network_of
from medpriv.export.scripts import write_scripts
from medpriv.models.model import Segmenter
from medpriv.support.files import write_atomically, write_json

FORMAT = 1
_SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/"
    "meta_schema_20240725.json"
)
_INFERENCE = {
    "imports": ["$import pathlib", "$import scripts", "$import torch"],
    "bundle_root": "$str(pathlib.Path(scripts.__file__).parents[1])",
    "dataset_dir": None,
    "output_dir": None,
    "overwrite": False,
    "probabilities": False,
    "anyway": False,
    "device": "$'cuda' if torch.cuda.is_available() else 'cpu'",
    "model": {"_target_": "scripts.export.runner.load_bundle", "root": "@bundle_root"},
    "network_def": {"_target_": "scripts.export.runner.network_of", "model": "@model"},
    "run": {
        "_target_": "scripts.export.runner.label_scans",
        "model": "@model",
        "inputs": "@dataset_dir",
        "output": "@output_dir",
        "overwrite": "@overwrite",
        "probabilities": "@probabilities",
        "anyway": "@anyway",
        "device": "@device",
    },
}


def write_bundle(model: Segmenter, statement: Mapping[str, Any], folder: Path) -> None:
    versions = write_scripts(folder, "medpriv.export.runner", backbone=bool(model.features))
    model.save(folder / "models/model", statement)
    torch.save(network_of(model).state_dict(), folder / "models/model.pt")
    write_json(folder / "configs/inference.json", _INFERENCE)
    write_json(folder / "configs/metadata.json", _metadata(model, statement, versions))
    write_atomically(folder / "docs/README.md", wording.bundle_readme(model.spec, statement))


def _metadata(
    model: Segmenter, statement: Mapping[str, Any], versions: dict[str, str]
) -> dict[str, Any]:
    task = model.spec.task
    named = list(zip(task.classes, task.members, strict=True))
    values = {
        numbers[0]: " and ".join(name for name, own in named if label in own)
        for label, numbers in enumerate(task.label_map[1:], 1)
    }
    scan = _volume("magnitude", dict(enumerate(task.channels)), "float32", []) | {"modality": "MR"}
    mask = _volume(
        "segmentation", {0: "labels"}, "uint8" if max(values) < 256 else "uint16", [0, max(values)]
    )
    return {
        "schema": _SCHEMA,
        "format": FORMAT,
        "version": "1.0.0",
        "changelog": {"1.0.0": f"Exported by medpriv {__version__}"},
        "monai_version": versions["monai"],
        "pytorch_version": versions["torch"],
        "numpy_version": versions["numpy"],
        "required_packages_version": versions,
        "task": "MRI segmentation",
        "description": _inert(wording.summary(model.spec, statement)),
        "authors": "The study that released the model",
        "copyright": "As that study states",
        "privacy": {key: statement[key] for key in ("private", "epsilon", "delta")},
        "label_classes": {str(value): _inert(name) for value, name in values.items()},
        "network_data_format": {"inputs": {"image": scan}, "outputs": {"pred": mask}},
    }


def _volume(
    kind: str, channels: Mapping[int, str], dtype: str, extremes: Sequence[int]
) -> dict[str, Any]:
    """Describe a whole scan or mask, which is what the bundle reads and writes."""
    return {
        "type": "image",
        "format": kind,
        "num_channels": len(channels),
        "spatial_shape": ["*", "*", "*"],
        "dtype": dtype,
        "value_range": extremes,
        "is_patch_data": False,
        "channel_def": {str(index): _inert(name) for index, name in channels.items()},
    }


def _inert(text: str) -> str:
    """MONAI takes these signs for code, references and macros, even in a class's name."""
    return re.sub("[$@%]", "_", text)
