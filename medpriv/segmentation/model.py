"""A trained model and its folder: ``weights.safetensors`` and ``model.json``."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from medpriv._errors import MedprivError
from medpriv._files import read_json, write_atomically, write_json
from medpriv._spec import Spec
from medpriv.segmentation.inference import largest_component, predict
from medpriv.segmentation.network import NetworkSpec, build_network
from medpriv.volumes.geometry import Array, Grid
from medpriv.volumes.scans import Task, prepare_image, restore_mask

FORMAT = 1


class ModelSpec(Spec):
    task: Task
    network: NetworkSpec
    largest_component: bool = False


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    network: torch.nn.Module

    def probabilities(self, values: Array, grid: Grid) -> torch.Tensor:
        image = prepare_image(values, grid, self.spec.task)
        return predict(self.network, image, self.spec.network.patch)

    def segment(self, values: Array, grid: Grid) -> Array:
        """Return the labels of a raw scan, on its own grid."""
        labels = restore_mask(self.probabilities(values, grid), grid)
        return largest_component(labels) if self.spec.largest_component else labels

    def save(self, folder: Path, statement: Mapping[str, Any]) -> None:
        if not all(weight.isfinite().all() for weight in self.network.parameters()):
            raise MedprivError("Training diverged. Lower model.training.learning_rate.")
        save_weights(self.network, folder / "weights.safetensors")
        description = {
            "format": FORMAT,
            **self.spec.model_dump(mode="json"),
            "monai_unet": self.spec.network.monai_arguments(self.spec.task),
            # The folder often travels without privacy.json.
            "privacy": {key: statement[key] for key in ("private", "epsilon", "delta")},
        }
        write_json(folder / "model.json", description)

    @classmethod
    def load(cls, folder: Path, device: torch.device | str = "cpu") -> "Model":
        path = folder / "model.json"
        if not path.is_file():
            raise MedprivError(f"{folder}: no model.json here. Name a run's release/model folder.")
        content = read_json(path, version=FORMAT)
        try:
            spec = ModelSpec(**{key: content.get(key) for key in ModelSpec.model_fields})
        except ValidationError as error:
            raise MedprivError(f"{path}: the file is damaged. Copy it again.") from error
        network = build_network(spec.network, spec.task)
        load_weights(network, folder / "weights.safetensors")
        return cls(spec, network.to(device))


def save_weights(network: torch.nn.Module, path: Path) -> None:
    weights = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    write_atomically(path, save(weights))


def load_weights(network: torch.nn.Module, path: Path) -> None:
    try:
        network.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise MedprivError(
            f"{path}: the weights are missing, damaged or another network's."
        ) from error
