"""Weights that a network starts from, and what is known of where they came from."""

import os
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from medpriv.models.loading import load_spec, provenance_of
from medpriv.models.model import ModelSpec
from medpriv.models.settings import NetworkSpec
from medpriv.privacy.provenance import Origin, Provenance, distinct, weight_marks
from medpriv.privacy.register import Register
from medpriv.support.errors import MedprivError
from medpriv.support.files import file_sha256, read_json
from medpriv.volumes.scans import Task

#: Where a model folder, a release and a MONAI bundle keep their weights.
_PLACES = ("weights.safetensors", "model/weights.safetensors", "models/model.pt")
_WRAPPERS = ("state_dict", "model_state_dict", "network_weights", "model", "net")
_UNTELLING = ("model", "models", "release", "weights.safetensors", "model.pt")


@dataclass(frozen=True)
class StartingWeights:
    """A file of weights. Nothing in it is run."""

    file: Path
    #: One for each study that made a part of them, or one if they are not medpriv's.
    origins: list[Origin]
    tensors: Mapping[str, torch.Tensor]
    made_by: list[Provenance]
    #: Known for a model folder.
    spec: ModelSpec | None

    @classmethod
    def read(cls, path: Path, of: str, register: Register) -> Self:
        places = [path, *(base / name for base in (path, path / "release") for name in _PLACES)]
        if not (file := next((place.absolute() for place in places if place.is_file()), None)):
            raise MedprivError(
                f"{path}: no weights here. {of}.weights names the folder of a model with one "
                "network, a MONAI bundle, or a .safetensors or .pt file."
            )
        around = [*file.parents, *file.resolve().parents]
        if any((up / mark).is_file() for up in around for mark in ("run.json", "site.json")):
            raise MedprivError(f"{file}: this lies in a private folder. Start from a release.")
        sha256 = file_sha256(file)
        name = next(
            part for part in reversed(Path(os.path.normpath(file)).parts) if part not in _UNTELLING
        )
        (tensors, carried), (spec, stated) = _tensors(file), _described(file)
        made_by = distinct([*stated, *carried, *register.recognise(weight_marks(tensors.values()))])
        origins = [each.origin(of, name, sha256) for each in made_by] or [Origin(of, name, sha256)]
        return cls(file, origins, tensors, made_by, spec)

    @property
    def origin(self) -> Origin:
        return self.origins[0]

    def load_into(self, network: torch.nn.Module, spec: NetworkSpec, task: Task) -> list[str]:
        """Copy in the weights that fit. Return notes on what did not."""
        group, own, notes = self.origin.of, network.state_dict(), []
        if theirs := self.spec:
            if theirs.network.model_copy(update={"patch": spec.patch}) != spec:
                wanted = theirs.network.model_dump(mode="json")
                raise MedprivError(
                    f"{self.file} is another network's. Set {group}.network: {wanted}"
                )
            for part in ("channels", "classes"):
                if (then := getattr(theirs.task, part)) != (now := getattr(task, part)):
                    notes.append(
                        f"Warning: {group}.weights was trained with the {part} {', '.join(then)}, "
                        f"and this study has {', '.join(now)}."
                    )
        # A wrapper, such as a LightningModule, puts its own name before each weight's.
        last = next(reversed(own))
        prefixes = (name.removesuffix(last) for name in self.tensors if name.endswith(last))
        prefix = min(prefixes, key=len, default="")
        given = {n.removeprefix(prefix): t for n, t in self.tensors.items() if n.startswith(prefix)}
        fitting = {n: t for n, t in given.items() if n in own and t.shape == own[n].shape}
        if (odd := given.keys() ^ own.keys()) or 2 * len(fitting) < len(own):
            raise MedprivError(
                f"{self.file} does not fit {group}.network: {min(odd or own.keys() - fitting)} is "
                "missing from one of them, or has another shape. Set the network's kind, channels "
                "and norm, and the number of lengths in its patch, to those of these weights."
            )
        network.load_state_dict(fitting, strict=False)
        if unfit := [name for name in own if name not in fitting]:
            notes.append(
                f"These have another shape in {group}.weights, so they start at random: "
                f"{', '.join(unfit)}."
            )
        return notes


def stated_beside(folders: Iterable[Path]) -> list[Provenance]:
    """Read what a model folder, a release or an exported bundle says of itself."""
    found = []
    for folder in folders:
        if (folder / "model.json").is_file():
            found.append(provenance_of(folder))
        elif (path := folder / "privacy.json").is_file():
            found.append(Provenance.stated_in(read_json(path, version=1), path))
    return found


def _described(file: Path) -> tuple[ModelSpec | None, list[Provenance]]:
    """Look beside the file, beside what it links to, and in a bundle's top folder."""
    homes, spec = [file.parent, file.resolve().parent], None
    for path in (home / "model.json" for home in homes if (home / "model.json").is_file()):
        spec = load_spec(path.parent)[0]
    return spec, stated_beside([*homes, *(home.parent for home in homes if home.name == "models")])


def _tensors(file: Path) -> tuple[dict[str, torch.Tensor], list[Provenance]]:
    """Return the weights, and what the file itself says of their making."""
    content: Any
    try:
        if ".safetensors" in (file.suffix, file.resolve().suffix):
            with safe_open(file, "pt") as opened:
                content, carried = load_file(file), Provenance.in_metadata(opened.metadata(), file)
        else:
            content, carried = torch.load(file, "cpu", weights_only=True), []
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError) as error:
        raise MedprivError(
            f"{file}: this is damaged, or holds more than weights. Save only the state_dict."
        ) from error
    if isinstance(content, dict) and "medpriv" in content:
        raise MedprivError(f"{file}: a private fit's checkpoint. Use its write_release folder.")
    if isinstance(content, dict):
        content = next((content[k] for k in _WRAPPERS if isinstance(content.get(k), dict)), content)
    if not (isinstance(content, dict) and content and all(map(torch.is_tensor, content.values()))):
        raise MedprivError(f"{file}: this holds no state_dict.")
    if not all(tensor.isfinite().all() for tensor in content.values()):
        raise MedprivError(f"{file}: some of its weights are not finite.")
    return {str(name): tensor for name, tensor in content.items()}, carried
