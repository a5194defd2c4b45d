"""A network's weights as bytes and as files."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically


def tensor_bytes(
    tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None
) -> bytes:
    """A DynUNet lists each weight under two names, and safetensors takes only separate copies."""
    layout = torch.contiguous_format
    return save(
        {name: t.to("cpu", copy=True, memory_format=layout) for name, t in tensors.items()},
        metadata,
    )


def tensors_sha256(tensors: Mapping[str, torch.Tensor]) -> str:
    return hashlib.sha256(tensor_bytes(tensors)).hexdigest()


def save_weights(
    network: torch.nn.Module, path: Path, metadata: dict[str, str] | None = None
) -> None:
    write_atomically(path, tensor_bytes(network.state_dict(), metadata))


def load_weights(network: torch.nn.Module, path: Path) -> None:
    try:
        network.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise MedprivError(
            f"{path}: the weights are missing, damaged or another network's."
        ) from error
