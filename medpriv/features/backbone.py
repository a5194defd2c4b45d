"""A frozen, pretrained vision transformer that describes each small square of a slice."""

import hashlib
import inspect
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from medpriv.features import air
from medpriv.features.backbone_files import (
    REVISIONS,
    USUAL_SHA256,
    BackboneFiles,
    licence_files,
    weight_hash,
)
from medpriv.features.quick import has_onednn, quick_copy
from medpriv.support.cores import map_on_cores, workers_on
from medpriv.support.errors import MedprivError

#: The side of the pictures that a backbone is shown, in pixels.
SIZE = 224
_LAYERS, _PICTURES_A_PASS = 4, 8
_TERMS = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "README.md")
_UNSUITED = (
    "{}: a backbone must be a vision transformer such as DINOv2 or ViT, whose layers each give "
    "one token for every square of a picture, in order."
)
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
    #: A backbone that only has its sizes, for planning, has none.
    files: BackboneFiles | None = None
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
        """Identify the config and the weights."""
        assert self.files
        return self.files.sha256

    @cached_property
    def earlier_sha256(self) -> str:
        """What earlier releases called it, and so what their models, requests and runs do."""
        return self._earlier(map(weight_hash, self.network.state_dict().values()))

    def is_known_as(self, sha256: str) -> bool:
        assert self.files
        # Other versions of the library hold the weights just as the files do.
        as_in_files = self._earlier(self.files.hashes.values())
        return sha256 in (self.sha256, as_in_files) or sha256 == self.earlier_sha256

    def _earlier(self, weights: Iterable[bytes]) -> str:
        config = self.network.config
        kind = f"{config.model_type} {getattr(config, 'num_attention_heads', '')}"
        return hashlib.sha256(kind.encode() + b"".join(sorted(weights))).hexdigest()

    @torch.no_grad()
    def shows_squares(self, cells: int | None = None) -> bool:
        """Tell whether inverting one square of a picture changes the token that it should."""
        config = self.network.config
        patch, cells = config.patch_size, cells or self.cells
        side = patch * cells
        pair = torch.rand(side, side, generator=torch.Generator().manual_seed(0)).repeat(2, 3, 1, 1)
        pair[1, :, :patch, -patch:] = 1 - pair[1, :, :patch, -patch:]
        try:
            with torch.random.fork_rng(devices=[]):  # Some kinds shuffle their tokens.
                states = self.network(
                    pair.to(self.network.device), **self._options(side)
                ).hidden_states
            squares = torch.stack(states)[:, :, -(cells**2) :]
        except Exception:  # A model of another kind can raise nearly anything.
            return False
        if squares.shape != (config.num_hidden_layers + 1, 2, cells**2, config.hidden_size):
            return False
        change = (squares[0, 0] - squares[0, 1]).norm(dim=1)
        changed = (change > change.max() / 2).nonzero().flatten().tolist()
        return changed == [cells - 1] and bool(squares.isfinite().all())

    def _options(self, side: int) -> dict[str, bool]:
        options = {"output_hidden_states": True}
        # DINOv2 takes any size. A plain ViT must be told to.
        is_own_size = side == getattr(self.network.config, "image_size", SIZE)
        if not is_own_size and _ANY_SIZE in inspect.signature(self.network.forward).parameters:
            options[_ANY_SIZE] = True
        return options

    @property
    def can_skip_air(self) -> bool:
        return self.network.config.model_type in air.KINDS

    @torch.no_grad()
    def tokens(self, pictures: torch.Tensor, skips_air: bool = False) -> torch.Tensor:
        """Map (n, side, side) greys between 0 and 1 to (n, cells, cells, width) tokens.

        A token joins four evenly spaced layers: early ones know texture, and late ones meaning.
        With ``skips_air``, squares outside the body are not shown, and their tokens are zero.
        """
        patch, workers = self.network.config.patch_size, workers_on(self.network.device)
        cells = pictures.shape[-1] // patch
        tokens = torch.zeros(len(pictures), cells**2, self.width, dtype=torch.float16)
        step = 1 if skips_air else max(1, min(_PICTURES_A_PASS, len(pictures) // workers))

        def describe(start: int) -> None:
            batch = pictures[start : start + step]
            if not skips_air:
                tokens[start : start + step] = self._described(batch, None, cells**2)
                return
            body = air.body_squares(batch, patch).flatten()
            shown = body | (torch.arange(cells**2) == 0)  # A network needs at least one.
            places = shown.nonzero()[:, 0]
            described = self._described(batch, shown, places.shape[0])[0]
            tokens[start, places] = described * body[places, None]

        map_on_cores(describe, range(0, len(pictures), step), workers)
        return tokens.unflatten(1, (cells, cells))

    def _described(
        self, pictures: torch.Tensor, shown: torch.Tensor | None, count: int
    ) -> torch.Tensor:
        device, depth = self.network.device, self.network.config.num_hidden_layers
        is_quick = device.type == "cpu" and not torch.compiler.is_exporting() and has_onednn()
        with (
            torch.autocast("cpu", enabled=is_quick and self.in_bfloat16),
            air.showing(None if shown is None else shown.to(device)),
        ):
            states = (self._quick if is_quick else self.network)(
                ((pictures[:, None] - _MEAN) / _DEVIATION).to(device),
                **self._options(pictures.shape[-1]),
            ).hidden_states
        layers = (states[round(depth * (n + 1) / _LAYERS)] for n in range(_LAYERS))
        # Any tokens that describe the whole picture come first.
        squares = (own.narrow(1, own.shape[1] - count, count) for own in layers)
        return torch.cat([functional.layer_norm(s, s.shape[-1:]) for s in squares], -1).half().cpu()

    def on(self, accelerator: str) -> "Backbone":
        """Return the backbone as a study uses it: on this device, and as fast as it can be."""
        from medpriv.support import devices  # Exports run without Lightning.

        self.network.to(devices.pick_device(accelerator))
        return self._fastest if devices.has_quick_bfloat16() else self

    @cached_property
    def _fastest(self) -> "Backbone":
        return replace(self, in_bfloat16=True)

    @cached_property
    def _quick(self) -> Any:
        return quick_copy(self.network, in_bfloat16=self.in_bfloat16)

    def save(self, folder: Path) -> None:
        """Write a folder that ``load_backbone`` and the transformers library can both read."""
        assert self.files
        self.files.copy_to(folder)


def require_suitable(name: str, config: Any) -> None:
    """Refuse what a config alone shows to be no backbone."""
    sizes = [
        getattr(config, key, None) for key in ("patch_size", "hidden_size", "num_hidden_layers")
    ]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise MedprivError(_UNSUITED.format(name))
    if SIZE % config.patch_size or config.patch_size == SIZE:
        raise MedprivError(f"{name}: a backbone's patch_size must divide {SIZE} into equal parts.")


@lru_cache(maxsize=2)
def _load(name: str, stamp: object) -> Backbone:
    from transformers import AutoModel
    from transformers.utils import logging as their_logging

    their_logging.set_verbosity_error()
    their_logging.disable_progress_bar()
    options = _SAFELY | {"revision": REVISIONS.get(name, "main"), "output_loading_info": True}
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # For an unused pooler, which a file may lack.
            network, loading = AutoModel.from_pretrained(name, **options)
        files = BackboneFiles.read(Path(name) if stamp else _downloaded(name))
    except Exception as error:  # A damaged config.json can raise nearly anything.
        raise MedprivError(
            f"{name}: this backbone cannot be loaded. Name a model on huggingface.co or, without "
            f"a network, a folder with its config.json and model.safetensors. ({error})"
        ) from error
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler")):
        raise MedprivError(f"{name}: this backbone lacks weights, such as {missing[0]}.")
    require_suitable(name, network.config)
    air.allow_showing(network)
    # A folder's path is nobody else's business.
    backbone = Backbone(
        Path(name).name if stamp else name, network.eval().requires_grad_(False), files
    )
    if backbone.sha256 != USUAL_SHA256 and not backbone.shows_squares():
        raise MedprivError(_UNSUITED.format(name))
    return backbone


def _downloaded(name: str) -> Path:
    """Return the folder of a model that was just loaded by name, and fetch its licence there."""
    from transformers.utils.hub import cached_file

    revision = REVISIONS.get(name, "main")
    config = cached_file(name, "config.json", revision=revision, local_files_only=True)
    folder = Path(str(config)).parent
    if name not in REVISIONS and not licence_files(folder):
        for file in _TERMS:
            with suppress(OSError):  # No repository has them all.
                cached_file(name, file, revision=folder.name)
        if not licence_files(folder):
            warning = "Warning: no licence of %s could be fetched, so model folders will lack it."
            logging.getLogger("medpriv").warning(warning, name)
    return folder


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
        if (backbone := load_backbone(name)).is_known_as(sha256):
            return backbone
    raise MedprivError(f"its backbone ({sha256[:12]}) is not among those in policy.backbones")
