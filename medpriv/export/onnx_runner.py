"""The steps around an ONNX graph. This module is copied into every ONNX export."""

import hashlib
import json
from argparse import ArgumentParser
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from medpriv.export.runner import label_scans
from medpriv.features.frames import Frame
from medpriv.models.inference import slide
from medpriv.models.model import Model, ModelSpec, Segmenter, Spacing
from medpriv.models.outlines import lesion_maps
from medpriv.models.settings import OutlineSpec
from medpriv.volumes.preparing import BACKGROUND


class OnnxModel(Segmenter):
    """A model whose networks are one graph under onnxruntime, with its settings as metadata."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        self.path = path
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.spec = ModelSpec.model_validate_json(metadata["model"])
        self.shares: list[float] = json.loads(metadata["shares"])

    def probabilities(self, image: torch.Tensor, spacing: Spacing = (1, 1, 1)) -> torch.Tensor:
        if not self.spec.features:
            return slide(self._run, image, self.spec.network.patch)
        frame = Frame.of(image, spacing, self.spec.features.slice_mm)
        scores = torch.stack([self._run(one) for one in frame.cut(image, BACKGROUND).unbind(1)], 2)
        outline, single = self.spec.outline or OutlineSpec(), self.spec.largest_component
        maps = [
            share * lesion_maps(frame.spread(own), outline, self.spec.task, single=single)
            for own, share in zip(scores, self.shares, strict=True)
        ]
        return torch.stack(maps).sum(0)

    def _run(self, values: torch.Tensor) -> torch.Tensor:
        inputs = {self.session.get_inputs()[0].name: values.contiguous().numpy()}
        return torch.from_numpy(self.session.run(None, inputs)[0])

    def digest(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    def to(self, device: torch.device | str) -> None:
        """Do nothing: the session chose its device."""

    def save(self, folder: Path, statement: Mapping[str, Any]) -> None:
        raise TypeError("An ONNX graph cannot be saved as a model folder.")

    def networks(self) -> list[tuple[Model, float]]:
        raise TypeError("An ONNX graph holds no PyTorch networks.")


def main(graph: Path) -> None:
    parser = ArgumentParser(description="Write a NIfTI mask for each scan, on its own grid.")
    add = parser.add_argument
    add("--input", nargs="+", required=True, help="scans, folders of scans or a manifest")
    add("--output", required=True, help="the folder for the masks")
    add("--model", type=Path, default=graph, help="the ONNX file, if it was moved")
    add("--overwrite", action="store_true", help="replace masks that exist")
    add("--probabilities", action="store_true", help="also write probability maps")
    options = parser.parse_args()
    if not options.model.is_file():
        parser.error(f"{options.model} is missing. Name the ONNX file with --model.")
    label_scans(
        OnnxModel(options.model),
        options.input,
        options.output,
        overwrite=options.overwrite,
        probabilities=options.probabilities,
    )
