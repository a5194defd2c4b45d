"""A model's networks as one ONNX graph, whose metadata says how to use it."""

import base64
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from medpriv import __version__
from medpriv.export import wording
from medpriv.export.onnx_runner import BRANCHES
from medpriv.export.scripts import write_scripts
from medpriv.models.inference import class_probabilities
from medpriv.models.model import HeadModel, ModelSpec, Segmenter
from medpriv.models.networks.head import directions_of
from medpriv.support.errors import MedprivError

FORMAT = 1
OPSET = 18  # The first whose Resize can smooth before it shrinks.
_MOST_BYTES = 2e9  # Protocol buffers end at 2 GiB.
_RUN = '''"""Label scans with the ONNX model. Try --help."""

from pathlib import Path

from scripts.export.onnx_runner import main

main(Path(__file__).resolve().parent / {graph!r})
'''


class _Windows(torch.nn.Module):
    """Maps a batch of windows to the weighted mean of the networks' class probabilities."""

    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.members = torch.nn.ModuleList(member.network for member, _ in model.networks())
        self.task = model.spec.task
        self.shares = [share for _, share in model.networks()]

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        pairs = zip(self.members, self.shares, strict=True)
        return torch.stack(
            [w * class_probabilities(net(windows), self.task) for net, w in pairs]
        ).sum(0)


class _Heads(torch.nn.Module):
    """Heads on one backbone. Each input has a branch of its own, and each output a row a head."""

    def __init__(self, heads: Sequence[HeadModel]) -> None:
        super().__init__()
        self.heads, self.features = heads, heads[0].features
        # The exporter stores a weight once, however many branches use it, if a module holds it.
        self.backbone = self.features.reader.backbone.network
        self.layers = torch.nn.ModuleList(head.layers for head in heads if head.spec.cascade)
        self.directions = torch.stack([directions_of(h.head, h.spec.task) for h in heads])

    def forward(
        self,
        image: torch.Tensor,
        window_slice: torch.Tensor | None = None,
        patches: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        description = self.features.reader.tokens(image[:, None])[0].float()
        tokens = self.features.whitened(description)
        outputs = [(self.directions @ tokens.flatten(0, 1).T).unflatten(2, tokens.shape[:2])]
        outputs.append(description)
        parts = [head.parts for head in self.heads if head.spec.cascade]
        if window_slice is not None:
            outputs.append(torch.stack([own.tokens(window_slice[:, None])[0] for own in parts]))
        if patches is not None:
            each = [own.student(patches) for own in parts if own.student]
            outputs += [torch.stack(own) for own in zip(*each, strict=True)]
        return outputs


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript") if not find_spec(name)]:
        raise MedprivError(f"ONNX export needs {missing[0]}. Run: pip install 'medpriv[export]'")


def write_onnx(model: Segmenter, statement: Mapping[str, Any], file: Path) -> None:
    import onnx

    if any(member.spec != model.spec for member, _ in model.networks()):
        raise MedprivError(
            "This model averages networks with different settings, which do not fit one ONNX "
            "graph. Export each member's folder, or use --format bundle."
        )
    try:
        graph = _trace(model)
    except torch.onnx.OnnxExporterError as error:
        raise MedprivError(
            "PyTorch cannot write this model's network as an ONNX graph. Use --format bundle. "
            f"({error.__cause__ or error})"
        ) from error
    for node in graph.graph.node:
        del node.metadata_props[:]  # They hold stack traces, with this machine's paths.
    graph.producer_name, graph.producer_version = "medpriv", __version__
    graph.doc_string = wording.summary(model.spec, statement)
    given, returned = wording.tensors(model.spec)
    for tensor in (*graph.graph.input, *graph.graph.output):
        tensor.doc_string = (given | returned)[tensor.name]
    before, after = wording.steps_outside(model.spec)
    properties: dict[str, Any] = {
        "format": FORMAT,
        "privacy": statement,
        "model": model.spec.model_dump(mode="json"),
        "shares": [share for _, share in model.networks()],
        "known": model.known and base64.b64encode(model.known.to_bytes()).decode(),
        "input": "\n".join(given.values()),
        "output": "\n".join(returned.values()),
        "not_in_graph": {"before": before, "after": after, "remedy": wording.REMEDY},
    }
    if model.spec.cascade:
        # The maps that these weigh are made outside the graph.
        properties["heads"] = [
            {name: weights.tolist() for name, weights in own.layers.named_parameters(recurse=False)}
            for own in _heads_of(model)
        ]
    onnx.helper.set_model_props(graph, {k: json.dumps(v) for k, v in properties.items()})
    file.write_bytes(graph.SerializeToString())


def write_runner(model: Segmenter, statement: Mapping[str, Any], folder: Path, graph: str) -> None:
    """Write what labels whole scans with the ONNX file, which lies at ``graph`` from here."""
    write_scripts(folder, "medpriv.export.onnx_runner", backbone=False)
    (folder / "run.py").write_text(_RUN.format(graph=graph), "utf-8")
    (folder / "README.md").write_text(wording.onnx_readme(model.spec, statement), "utf-8")


def _heads_of(model: Segmenter) -> list[HeadModel]:
    return [member for member, _ in model.networks() if isinstance(member, HeadModel)]


def _examples(spec: ModelSpec) -> dict[str, tuple[torch.Tensor, dict[int, str]]]:
    """Return an example of each input, and names for the axes whose lengths are free."""
    channels = len(spec.task.channels)
    if not spec.features:
        return {"windows": (torch.zeros(2, channels, *spec.network.patch), {0: "batch"})}
    inputs = {"slice": (torch.zeros(channels, 96, 80), {1: "x", 2: "y"})}
    if cascade := spec.cascade:
        inputs["window_slice"] = torch.zeros(channels, *cascade.window.shape[:2]), {}
        if cascade.is_corrected:
            inputs["patches"] = torch.zeros(2, channels, *cascade.window.patch), {0: "batch"}
    return inputs


def _trace(model: Segmenter) -> Any:
    module = _Heads(_heads_of(model)) if model.features else _Windows(model)
    inputs = _examples(model.spec)
    examples, free = zip(*inputs.values(), strict=True)
    if sum(weight.nbytes for weight in module.parameters()) > _MOST_BYTES:
        raise MedprivError("This model is too large for one ONNX file. Use --format bundle.")
    with _quiet_exporter():
        program = torch.onnx.export(
            module.eval(),
            examples,
            input_names=list(inputs),
            output_names=[output for name in inputs for output in BRANCHES[name]],
            dynamic_shapes=free,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    return program.model_proto


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns of its own workings, such as that torchvision is absent."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
