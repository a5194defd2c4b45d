"""A frozen, pretrained vision transformer that describes each small square of a slice."""

import copy
import hashlib
import inspect
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from medpriv.support.errors import MedprivError

#: The side of the pictures that a backbone is shown, in pixels.
SIZE = 224
_LAYERS, _PICTURES_A_PASS = 4, 8
_ANY_SIZE = "interpolate_pos_encoding"
# The colour statistics of ImageNet, which such models expect.
_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
_DEVIATION = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
_SAFELY: dict[str, Any] = {
    "use_safetensors": True,
    "trust_remote_code": False,
    "dtype": torch.float32,
}


@dataclass(frozen=True, eq=False)
class Backbone:
    """A model from the transformers library whose hidden states hold one token for each square."""

    name: str
    network: Any
    #: Its round-off moves outlines, so a stored model and its exports label without it.
    in_bfloat16: bool = False

    @property
    def cells(self) -> int:
        """The number of tokens along each side of a picture."""
        return int(SIZE // self.network.config.patch_size)

    @property
    def width(self) -> int:
        """The length of a token."""
        return int(_LAYERS * self.network.config.hidden_size)

    @cached_property
    def sha256(self) -> str:
        """Identify the weights by their shapes and values. The library may rename them."""
        config = self.network.config
        whole = hashlib.sha256(f"{config.model_type} {config.num_attention_heads}".encode())
        parts = (
            hashlib.sha256(repr(tuple(weight.shape)).encode() + weight.cpu().numpy().tobytes())
            for weight in self.network.state_dict().values()
        )
        whole.update(b"".join(sorted(part.digest() for part in parts)))
        return whole.hexdigest()

    @torch.no_grad()
    def tokens(self, pictures: torch.Tensor) -> torch.Tensor:
        """Map (n, side, side) greys between 0 and 1 to (n, cells, cells, width) tokens.

        A token joins four evenly spaced layers: early ones know texture, and late ones meaning.
        """
        config, is_quick = (
            self.network.config,
            self.in_bfloat16 and self.network.device.type == "cpu",
        )
        depth, cells = config.num_hidden_layers, pictures.shape[-1] // config.patch_size
        network = self._in_bfloat16 if is_quick else self.network
        options = {"output_hidden_states": True}
        # DINOv2 takes any size. A plain ViT must be told to.
        if (
            pictures.shape[-1] != SIZE
            and _ANY_SIZE in inspect.signature(network.forward).parameters
        ):
            options[_ANY_SIZE] = True
        layers = [round(depth * (n + 1) / _LAYERS) for n in range(_LAYERS)]
        tokens = torch.empty(len(pictures), cells, cells, self.width, dtype=torch.float16)
        for start in range(0, len(pictures), _PICTURES_A_PASS):
            batch = (pictures[start : start + _PICTURES_A_PASS, None] - _MEAN) / _DEVIATION
            with torch.autocast("cpu", enabled=is_quick):
                states = network(batch.to(self.network.device), **options)
            # Any tokens that describe the whole picture come first.
            squares = (states.hidden_states[layer][:, -(cells**2) :] for layer in layers)
            joined = torch.cat([functional.layer_norm(s, s.shape[-1:]) for s in squares], -1)
            tokens[start : start + len(batch)] = joined.unflatten(1, (cells, cells))
        return tokens

    def on(self, accelerator: str) -> "Backbone":
        """Return the backbone as a study uses it: on this device, and as fast as it can be."""
        from medpriv.support import devices  # Exports run without Lightning.

        self.network.to(devices.pick_device(accelerator))
        return self._fastest if devices.has_quick_bfloat16() else self

    @cached_property
    def _fastest(self) -> "Backbone":
        return replace(self, in_bfloat16=True)

    @cached_property
    def _in_bfloat16(self) -> Any:
        network = copy.deepcopy(self.network)
        network.set_attn_implementation("eager")  # The fused kind is slow in bfloat16 on a CPU.
        for layer in network.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.bfloat16()
        return network

    def save(self, folder: Path) -> None:
        """Write a folder that ``load_backbone`` and the transformers library can both read."""
        self.network.save_pretrained(folder)
        for weights in folder.glob("*.safetensors"):  # They are written for their owner alone.
            shutil.copymode(folder / "config.json", weights)


@lru_cache(maxsize=2)
def _load(name: str, stamp: object) -> Backbone:
    from transformers import AutoModel
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # For an unused pooler, which a file may lack.
            network, loading = AutoModel.from_pretrained(name, output_loading_info=True, **_SAFELY)
    except Exception as error:  # A damaged config.json can raise nearly anything.
        raise MedprivError(
            f"{name}: this backbone cannot be loaded. Name a model on huggingface.co or, without "
            f"a network, a folder with its config.json and model.safetensors. ({error})"
        ) from error
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler")):
        raise MedprivError(f"{name}: this backbone lacks weights, such as {missing[0]}.")
    if not isinstance(getattr(network.config, "patch_size", None), int):
        raise MedprivError(f"{name}: a backbone must be a vision transformer, such as DINOv2.")
    # A folder's path is nobody else's business.
    return Backbone(Path(name).name if stamp else name, network.eval().requires_grad_(False))


def load_backbone(name: str) -> Backbone:
    """Load from a folder, or else by name from huggingface.co."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return _load(name, None)
    files = sorted((file.name, file.stat().st_mtime_ns) for file in folder.iterdir())
    return _load(str(folder.resolve()), (True, *files))


def find_backbone(allowed: Iterable[str], sha256: str) -> Backbone:
    """Return the allowed backbone with this hash. Nothing else is ever loaded or downloaded."""
    for name in allowed:
        if (backbone := load_backbone(name)).sha256 == sha256:
            return backbone
    raise MedprivError(f"its backbone ({sha256[:12]}) is not among those in policy.backbones")
