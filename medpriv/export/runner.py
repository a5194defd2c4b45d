"""Labelling scans with an exported model. This module is copied into every export."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from medpriv.labelling.inputs import find_scans
from medpriv.labelling.labeller import TABLE, Labeller
from medpriv.models.loading import load_model
from medpriv.models.model import HeadModel, Model, Segmenter
from medpriv.support.errors import MedprivError
from medpriv.support.names import printable
from medpriv.support.progress import ProgressLines


def load_bundle(root: str) -> Segmenter:
    """Return a bundle's model. Its trained weights are those of ``models/model.pt``."""
    folder = Path(root) / "models"
    model = load_model(folder / "model")
    network_of(model).load_state_dict(torch.load(folder / "model.pt", "cpu", weights_only=True))
    return model


class _Networks(torch.nn.ModuleList):
    """All the weights of an average or a cascade, which can be called like one network."""

    def __init__(self, model: Segmenter) -> None:
        super().__init__(member.network for member, _ in model.networks())
        called = called_members(model).values()
        self._called = [own.head if isinstance(own, HeadModel) else own.network for own in called]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([network(inputs) for network in self._called], 1)


def called_members(model: Segmenter) -> dict[int, Model]:
    """Return, by their places, the members that take the same input as the first."""
    members = [member for member, _ in model.networks()]
    return {at: own for at, own in enumerate(members) if own.spec == members[0].spec}


def network_of(model: Segmenter) -> torch.nn.Module:
    """Return the model's trained network, or a list of them for an average or a cascade."""
    (first, _), *others = model.networks()
    return _Networks(model) if others or first.spec.cascade else first.network


def label_scans(
    model: Segmenter,
    inputs: str | Sequence[str] | None,
    output: str | None,
    *,
    overwrite: bool = False,
    probabilities: bool = False,
    anyway: bool = False,
    device: str = "cpu",
) -> None:
    """Write a NIfTI mask for each scan. If any gets none, exit with the causes."""
    if not inputs or output is None:
        raise SystemExit(
            "Error: name the scans with --dataset_dir, and a folder with --output_dir."
        )
    # MONAI's command line turns a name such as 2024 into a number.
    paths = [Path(str(name)) for name in (inputs if isinstance(inputs, list | tuple) else [inputs])]
    folder = Path(str(output))
    model.to(device)
    try:
        scans = find_scans(paths, folder, model.spec.task.channels)
        labeller = Labeller(model, folder, overwrite, probabilities, anyway=anyway)
        outcomes = labeller.run(scans, ProgressLines(partial(print, flush=True)))
    except (MedprivError, OSError) as error:
        raise SystemExit(printable(f"Error: {error}")) from None
    for outcome in outcomes:
        print(printable(f"{outcome.scan.mask}: {outcome.status}. {outcome.message}".strip()))
    if left := sum(outcome.status in ("failed", "refused") for outcome in outcomes):
        raise SystemExit(f"Error: {left} scan(s) failed or were refused. {TABLE} gives the causes.")
