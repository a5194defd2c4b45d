"""A model as a MONAI bundle, which does every step of labelling."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from medpriv import __version__
from medpriv.export import wording
from medpriv.export.runner import called_members, network_of
from medpriv.export.scripts import write_scripts
from medpriv.models.model import Segmenter
from medpriv.models.network import kind_of
from medpriv.support.files import write_atomically, write_json
from medpriv.volumes.preparing import BACKGROUND, BRIGHTEST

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
    write_atomically(folder / "LICENSE", wording.licence(model.spec))


def _metadata(
    model: Segmenter, statement: Mapping[str, Any], versions: dict[str, str]
) -> dict[str, Any]:
    task = model.spec.task
    named = list(zip(task.classes, task.members, strict=True))
    values = {
        numbers[0]: " and ".join(name for name, own in named if label in own)
        for label, numbers in enumerate(task.label_map[1:], 1)
    }
    dtype = "uint8" if max(values) < 256 else "uint16"
    mask = _tensor("segmentation", {0: "background"} | values, ["*"] * 3, dtype)
    mask |= {"num_channels": 1, "value_range": [0, max(values)]}
    tensors = _network_tensors(model) | {"post_processed_outputs": {"pred": mask}}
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
        "network_data_format": tensors,
    }


def _network_tensors(model: Segmenter) -> dict[str, Any]:
    """Describe what ``network_def`` takes and gives. MONAI looks for these two names."""
    members = called_members(model)
    spec, task = members[0].spec, model.spec.task
    if spec.features:
        count = kind_of(spec.network).inputs(spec.network, task)
        components = {at: f"component {at} of the whitened tokens" for at in range(count)}
        given = _tensor("latent", components, ["*", "*"])
    else:
        given = _tensor("magnitude", dict(enumerate(task.channels)), spec.network.patch)
        given["value_range"] = [BACKGROUND, BRIGHTEST]
    names = [*([] if task.uses_sigmoid else ["background"]), *task.classes]
    if len(model.networks()) > 1:
        names = [f"{name} (network {at})" for at in members for name in names]
    logits = _tensor("logits", dict(enumerate(names)), given["spatial_shape"])
    return {"inputs": {"image": given}, "outputs": {"pred": logits}}


def _tensor(
    kind: str, names: Mapping[int, str], shape: Sequence[int | str], dtype: str = "float32"
) -> dict[str, Any]:
    return {
        "type": "image",
        "format": kind,
        "modality": "MR",
        "num_channels": len(names),
        "spatial_shape": list(shape),
        "dtype": dtype,
        "value_range": [],
        "is_patch_data": "*" not in shape,
        "channel_def": {str(index): _inert(name) for index, name in names.items()},
    }


def _inert(text: str) -> str:
    """MONAI takes these signs for code, references and macros, even in a class's name."""
    return re.sub("[$@%]", "_", text)
