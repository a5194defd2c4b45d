"""Codecs: how a teacher's mask becomes a short vector that takes noise well."""

from typing import Annotated

from pydantic import Field

from medpriv.ensemble.codecs.base import Codec
from medpriv.ensemble.codecs.lowpass import LowPassCodec
from medpriv.ensemble.codecs.voxel import VoxelCodec

CodecSpec = Annotated[LowPassCodec | VoxelCodec, Field(discriminator="kind")]

__all__ = ["Codec", "CodecSpec", "LowPassCodec", "VoxelCodec"]
