"""The steps around an ONNX graph. This module is copied into every ONNX export."""

import base64
import hashlib
import json
from argparse import ArgumentParser
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from medpriv.export.runner import label_scans
from medpriv.features.frames import Frame
from medpriv.models.cascade.layers import Parts
from medpriv.models.drawing import Drawing, some_tokens
from medpriv.models.inference import slide
from medpriv.models.known import Known
from medpriv.models.model import Model, ModelSpec, Segmenter, Spacing, outlined
from medpriv.volumes.preparing import BACKGROUND

#: Each input that a graph may have, with the outputs that depend on it alone.
BRANCHES = {
    "windows": ["probabilities"],
    "slice": ["scores", "description"],
    "window_slice": ["tokens"],
    "patches": ["odds", "features"],
}


class OnnxModel(Segmenter):
    """A model whose networks are one graph under onnxruntime, with its settings as metadata."""

    def __init__(self, path: Path) -> None:
        import onnx
        import onnxruntime

        self.path, whole = path, onnx.load(path, "protobuf")
        metadata = {entry.key: entry.value for entry in whole.metadata_props}
        self.spec = ModelSpec.model_validate_json(metadata["model"])
        self.shares: list[float] = json.loads(metadata["shares"])
        self.heads: list[dict[str, Any]] = json.loads(metadata.get("heads", "[]"))
        if known := json.loads(metadata["known"]):
            self.known = Known.from_bytes(base64.b64decode(known), len(self.spec.task.channels))
        # onnxruntime runs all of a graph, so each branch is cut out to run by itself.
        cut = onnx.utils.Extractor(whole).extract_model
        self.sessions = {
            given.name: onnxruntime.InferenceSession(
                cut([given.name], BRANCHES[given.name]).SerializeToString(),
                providers=["CPUExecutionProvider"],
            )
            for given in whole.graph.input
        }

    def probabilities(self, image: torch.Tensor, spacing: Spacing = (1, 1, 1)) -> torch.Tensor:
        return self.draw(image, spacing).probabilities

    def draw(self, image: torch.Tensor, spacing: Spacing) -> Drawing:
        spec = self.spec
        if not spec.features:
            patch = spec.network.patch
            return Drawing(slide(lambda batch: self._run("windows", batch)[0], image, patch))
        frame = Frame.of(image, spacing, spec.features.slice_mm)
        slices = frame.cut(image, BACKGROUND).unbind(1)
        scores, tokens = zip(*(self._run("slice", one) for one in slices), strict=True)
        tissue = frame.tissue(image, len(tokens[0]))
        seen = some_tokens(torch.stack(tokens), tissue, len(spec.features.channels))
        drawings = (
            Drawing(outlined(spec, image, spacing, own, self._parts(at)), own, seen)
            for at, own in enumerate(map(frame.spread, torch.stack(scores, 2)))
        )
        return Drawing.mean_of(drawings, self.shares)

    def _parts(self, head: int) -> Parts | None:
        if not (cascade := self.spec.cascade):
            return None

        def tokens(slices: torch.Tensor) -> torch.Tensor:
            return torch.stack([self._run("window_slice", s)[0][head] for s in slices.unbind(1)])

        def student(patches: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            odds, features = self._run("patches", patches)
            return odds[head], features[head]

        weights = {name: torch.tensor(rows) for name, rows in self.heads[head].items()}
        return Parts(tokens, student=student if cascade.is_corrected else None, **weights)

    def _run(self, name: str, values: torch.Tensor) -> list[torch.Tensor]:
        outputs = self.sessions[name].run(BRANCHES[name], {name: values.contiguous().numpy()})
        return [torch.from_numpy(output) for output in outputs]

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
    add("--anyway", action="store_true", help="also label scans of another kind")
    options = parser.parse_args()
    if not options.model.is_file():
        parser.error(f"{options.model} is missing. Name the ONNX file with --model.")
    label_scans(
        OnnxModel(options.model),
        options.input,
        options.output,
        overwrite=options.overwrite,
        probabilities=options.probabilities,
        anyway=options.anyway,
    )
