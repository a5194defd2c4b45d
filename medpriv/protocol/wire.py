"""A message as bytes: a version line, a checksum, one line of JSON, and safetensors.

Nothing in it is unpickled or run. The checksum finds damage, and a signature finds forgery. Only
public scans are compressed, so the length of an answer says nothing about its values.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load

from medpriv.models.weights import tensor_bytes
from medpriv.support.errors import MedprivError
from medpriv.support.spec import explain

FORMAT = 1
_START = b"medpriv message "
#: Format 2 wraps a message of format 1 in a signature.
SIGNED = _START + b"2\n"
#: Format 3 is format 1 with public scans that are cropped and deflated.
COMPACT_SCANS = 3
_Body = TypeVar("_Body", bound=BaseModel)


class Message(NamedTuple):
    """A message that has arrived whole. Its content is checked as it is read."""

    kind: str
    body: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    #: Of all its bytes.
    checksum: str

    def read(self, kind: str, model: type[_Body]) -> _Body:
        if self.kind != kind:
            raise MedprivError(f"this is a message of kind {self.kind[:40]!r}, not {kind!r}")
        try:
            return model.model_validate(self.body)
        except ValidationError as error:
            raise MedprivError(
                f"it holds a key or value that medpriv does not accept: {explain(error)}"
            ) from None

    def tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        values = self.tensors.get(name)
        if values is None or values.shape != shape or values.is_complex():
            raise MedprivError(f"its {name} are missing or have the wrong size")
        if not (values := values.float()).isfinite().all():
            raise MedprivError(f"its {name} are not finite")
        return values

    def masked(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        values = self.tensors.get(name)
        if values is None or values.shape != shape or values.dtype != torch.int64:
            raise MedprivError(f"its masked {name} are missing or have the wrong size")
        return values


def pack(
    kind: str,
    body: BaseModel,
    tensors: dict[str, torch.Tensor] | None = None,
    version: int = FORMAT,
) -> bytes:
    # Defaults are left out, so that a key added in a later version changes only the messages
    # that use it.
    content = body.model_dump(mode="json", exclude_defaults=True)
    line = json.dumps([kind, content], separators=(",", ":")).encode()
    rest = line + b"\n" + tensor_bytes(tensors or {})
    return b"\n".join([_START + str(version).encode(), checksum(rest).encode(), rest])


def unpack(content: bytes) -> Message:
    if not content.startswith(_START):
        raise MedprivError("this is not a medpriv message")
    if content.startswith(SIGNED):
        raise MedprivError("it is signed, but this config names no roster to check it against")
    try:
        version, stated, rest = content.removeprefix(_START).split(b"\n", 2)
        if known := int(version) in (FORMAT, COMPACT_SCANS):
            line, _, tensors = rest.partition(b"\n")
            if stated.decode() == checksum(rest):
                kind, body = json.loads(line)
                return Message(str(kind), dict(body), load(tensors), checksum(content))
    except (ValueError, TypeError, KeyError, RecursionError, RuntimeError, SafetensorError):
        known = True
    cause = "damaged. Copy it again" if known else "too new. Upgrade medpriv"
    raise MedprivError(f"it is {cause}")


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def read_at_most(path: Path, limit: int) -> bytes:
    """Read no more than one byte past the limit, which is enough to show a file to be too large."""
    with path.open("rb") as stream:
        return stream.read(min(limit, path.stat().st_size) + 1)


def require_size(content: bytes, limit: int) -> None:
    if len(content) > limit:
        raise MedprivError(f"it is oversized: at most {limit:,} bytes are accepted")
