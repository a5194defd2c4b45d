"""A message as bytes: a version line, a checksum, one line of JSON, and safetensors.

Nothing in it is unpickled or run. The checksum finds damage, and a signature finds forgery. Only
public scans are compressed, so the length of an answer says nothing about its values.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load

from medpriv.models.weights import tensor_bytes
from medpriv.support.errors import MedprivError
from medpriv.support.files import parse_json
from medpriv.support.spec import Spec, explain

#: Formats 1 and 3 left out every value that equalled its default.
FORMAT = 4
SUFFIX = ".medpriv"
_START = b"medpriv message "
#: Format 2 wraps a message of another format in a signature.
SIGNED = _START + b"2\n"
_LONGEST_LINE = 2**24
_Body = TypeVar("_Body", bound=Spec)


class Message(NamedTuple):
    """A message that has arrived whole. Its content is checked as it is read."""

    kind: str
    body: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    def read(self, kind: str, model: type[_Body]) -> _Body:
        if self.kind != kind:
            raise MedprivError(f"this is a message of kind {self.kind[:40]!r}, not {kind!r}")
        try:
            return model.stored(self.body)
        except ValidationError as error:
            raise MedprivError(
                f"it holds a key or value that medpriv does not accept: {explain(error)}"
            ) from None


def pack(kind: str, body: Spec, tensors: dict[str, torch.Tensor] | None = None) -> bytes:
    line = json.dumps([kind, body.model_dump(mode="json")], separators=(",", ":")).encode()
    rest = line + b"\n" + tensor_bytes(tensors or {})
    return b"\n".join([_START + str(FORMAT).encode(), checksum(rest).encode(), rest])


def peek(path: Path) -> dict[str, Any]:
    """Return a message's JSON unchecked, to sort files by. It is empty for any other file."""
    with suppress(OSError, ValueError, TypeError, LookupError), path.open("rb") as stream:
        if (first := stream.readline(len(SIGNED))).startswith(_START):
            lines = [stream.readline(_LONGEST_LINE) for _ in range(4 if first == SIGNED else 2)]
            return dict(parse_json(lines[-1])[1])
    return {}


def unpack(content: bytes) -> Message:
    if not content.startswith(_START):
        raise MedprivError("this is not a medpriv message")
    if content.startswith(SIGNED):
        raise MedprivError("it is signed, but this config names no roster to check it against")
    try:
        version, stated, rest = content.removeprefix(_START).split(b"\n", 2)
        if known := int(version) in (1, 3, FORMAT):
            line, _, tensors = rest.partition(b"\n")
            if stated.decode() == checksum(rest):
                kind, body = json.loads(line)
                return Message(str(kind), dict(body), load(tensors))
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
