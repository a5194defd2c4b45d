"""The built-in codecs: their settings, fitting them, and the file that holds a fitted one."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from medpriv.methods.pate.codecs.autoencoder import AutoencoderCodec
from medpriv.methods.pate.codecs.base import Codec, Weights
from medpriv.methods.pate.codecs.lowpass import LowPassCodec
from medpriv.methods.pate.codecs.pca import PcaCodec
from medpriv.methods.pate.codecs.settings import CodecSettings, CodecSpec, Fittable, PcaSettings
from medpriv.methods.pate.codecs.shapes import Shapes
from medpriv.methods.pate.codecs.voxel import VoxelCodec
from medpriv.support.errors import MedprivError
from medpriv.support.files import parse_json, write_atomically
from medpriv.support.spec import STORED
from medpriv.volumes.preparing import resize

FORMAT = 1
_SETTINGS = TypeAdapter[CodecSettings](CodecSpec)
_KINDS: dict[str, type[Codec]] = {
    "autoencoder": AutoencoderCodec,
    "lowpass": LowPassCodec,
    "pca": PcaCodec,
    "voxel": VoxelCodec,
}


def make_codec(settings: CodecSettings, weights: Weights | None = None) -> Codec:
    return _KINDS[settings.kind](settings, weights or {})


def fit_codec(
    settings: Fittable,
    noise: float,
    classes: int,
    masks: Iterable[torch.Tensor] = (),
    **options: Any,
) -> Codec:
    """Fit for the planned noise, on public (classes, x, y, z) ``masks`` or generated shapes.

    The seed is fixed, so a dry run and the run itself see the same codec.
    """
    examples = [layer for mask in masks for layer in resize(mask, settings.grid) if layer.any()]
    shapes = Shapes(settings.grid, torch.stack(examples) if examples else None)
    noise_per_class = noise * classes**0.5
    if isinstance(settings, PcaSettings):
        return PcaCodec.fit(settings, shapes, noise_per_class, seed=0)
    return AutoencoderCodec.fit(settings, shapes, noise_per_class, seed=0, **options)


def save_codec(codec: Codec, path: Path) -> None:
    settings = codec.settings.model_dump(mode="json")
    description = {"format": FORMAT, "settings": settings, "sha256": codec.sha256()}
    write_atomically(path, save(codec.weights, {"medpriv": json.dumps(description)}))


def load_codec(path: Path) -> Codec:
    try:
        with safe_open(path, "pt") as file:
            description = parse_json(file.metadata()["medpriv"])
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if known := description["format"] == FORMAT:
            settings = _SETTINGS.validate_python(description["settings"], context=STORED)
            if (codec := make_codec(settings, weights)).sha256() == description["sha256"]:
                return codec
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise MedprivError(f"{path}: not a readable codec file ({error}).") from error
    cause = "does not match its hash; copy it again" if known else "is too new; upgrade medpriv"
    raise MedprivError(f"{path}: the codec {cause}.")
