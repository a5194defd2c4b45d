"""A backbone's files: what identifies them, and passing them on with their licence.

Hashes are of what the files say. How the transformers library holds it changes between versions.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from medpriv.features.settings import BackboneSpec
from medpriv.support.errors import MedprivError

USUAL = BackboneSpec().name
USUAL_SHA256 = "0862c7f8bdb88ac3575ae56300168a620c6748b329f838093850f287bdceed72"
#: The commit on huggingface.co that a name stands for. Any other name means its main branch.
REVISIONS = {USUAL: "ed25f3a31f01632728cabb09d1542f84ab7b0056"}
_USUAL_NOTICE = (
    f"These are the weights of {USUAL}, by Meta Platforms, Inc., from https://huggingface.co/"
    f"{USUAL} at revision {REVISIONS[USUAL]}. They are under the Apache License 2.0.\n"
)
_TERMS = re.compile(r"licen[cs]e|notice|copying", re.IGNORECASE)
# What the library adds, drops or renames in saving a model, with no effect on its tokens.
# Stored hashes depend on these three.
_IDLE_SETTINGS = {
    *("architectures", "dtype", "torch_dtype", "transformers_version", "transformers_weights"),
    *("id2label", "label2id", "out_features", "out_indices", "stage_names", "apply_layernorm"),
    *("reshape_hidden_states", "use_mask_token", "encoder_stride", "pooler_act"),
    "pooler_output_size",
}
_IDLE_WEIGHTS = "pooler."
_NOT_ITS_OWN = "classifier."


@dataclass(frozen=True)
class BackboneFiles:
    """A folder's config and the hashes of its weights, as they were when it was loaded."""

    folder: Path
    config: dict[str, Any]
    hashes: dict[str, bytes]

    @classmethod
    def read(cls, folder: Path) -> Self:
        def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in settings.items() if key != "_name_or_path"}

        config = json.loads((folder / "config.json").read_bytes(), object_hook=without_paths)
        return cls(folder, config, _hashes(_weights(folder, config)))

    @property
    def sha256(self) -> str:
        config = {key: value for key, value in self.config.items() if key not in _IDLE_SETTINGS}
        prefix = f"{config.get('model_type')}."
        named = ((name.removeprefix(prefix), part.hex()) for name, part in self.hashes.items())
        weights = sorted(pair for pair in named if not pair[0].startswith(_IDLE_WEIGHTS))
        return hashlib.sha256(json.dumps([config, weights], sort_keys=True).encode()).hexdigest()

    def copy_to(self, folder: Path) -> None:
        try:
            weights = dict(_weights(self.folder, self.config))
        except (OSError, SafetensorError):
            weights = {}
        if _hashes(weights.items()) != self.hashes:
            raise MedprivError(f"{self.folder}: this backbone changed while in use. Restore it.")
        terms = {file.name: file.read_bytes() for file in licence_files(self.folder)}
        if self.sha256 == USUAL_SHA256:  # Its repository names a licence, but holds no copy.
            apache = Path(__file__).with_name("Apache-2.0.txt").read_bytes()
            terms = {"LICENSE": apache, "NOTICE": _USUAL_NOTICE.encode()} | terms
        folder.mkdir(parents=True, exist_ok=True)
        config = {key: value for key, value in self.config.items() if key != "transformers_weights"}
        for name, content in (
            terms | {"config.json": json.dumps(config, indent=2).encode()}
        ).items():
            (folder / name).write_bytes(content)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # Not owner-only.


def licence_files(folder: Path) -> list[Path]:
    """A README counts only if it is a model card that names a licence. Others may be private."""

    def states_terms(file: Path) -> bool:
        if file.name == "README.md":
            return bool(re.match(rb"---\s*\n(?:(?!---).*\n)*license:", file.read_bytes()))
        return bool(_TERMS.match(file.name))

    return [file for file in sorted(folder.iterdir()) if file.is_file() and states_terms(file)]


def weight_hash(weight: torch.Tensor) -> bytes:
    values = (weight.float() if weight.is_floating_point() else weight).cpu().numpy()
    return hashlib.sha256(repr(tuple(weight.shape)).encode() + values.tobytes()).digest()


def _hashes(weights: Iterable[tuple[str, torch.Tensor]]) -> dict[str, bytes]:
    return {name: weight_hash(weight) for name, weight in weights}


def _weights(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Read the files that the library reads: one, or else those in an index."""
    whole = "model.safetensors"
    usual = whole if (folder / whole).is_file() else f"{whole}.index.json"
    names = [config.get("transformers_weights") or usual]
    if names[0].endswith(".json"):
        names = sorted({*json.loads((folder / names[0]).read_bytes())["weight_map"].values()})
    for file in names:
        for name, weight in load_file(folder / file).items():
            if not name.startswith(_NOT_ITS_OWN):
                yield name, weight
