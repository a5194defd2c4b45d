"""The request for a vote: public scans and a codec out, and the sum of a site's votes back."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator

from medpriv.features.settings import FeatureSpec
from medpriv.methods.pate.codecs.base import Codec
from medpriv.methods.pate.codecs.catalogue import make_codec
from medpriv.methods.pate.codecs.settings import CodecSettings, CodecSpec
from medpriv.methods.pate.settings import TeacherSpec
from medpriv.models.network import build_network
from medpriv.models.settings import NetworkSpec, TrainingSpec
from medpriv.models.weights import tensors_sha256
from medpriv.rounds.messages import Tensors, below, take, weights_for
from medpriv.rounds.plan import Request, Stage
from medpriv.support.errors import MedprivError
from medpriv.support.spec import Count, Spec, digest
from medpriv.volumes.compact import Cropped
from medpriv.volumes.geometry import MAX_VALUES, Grid
from medpriv.volumes.store import ScanIdentity

_SLICES_A_CELL = 2
_Row = tuple[float, float, float, float]


class Original(Spec):
    """A public scan's file, on whose grid a site's own teachers have drawn their masks."""

    name: str
    shape: tuple[Count, Count, Count]
    affine: tuple[_Row, _Row, _Row]

    @property
    def grid(self) -> Grid:
        return Grid(self.shape, np.array([*self.affine, (0, 0, 0, 1)]))


class VoteRequest(Request):
    """Asks a site to vote on public scans."""

    says_all = True

    teachers: TeacherSpec
    codec: CodecSpec
    codec_sha256: str
    #: Shorter codes are padded with zeros to this length.
    code_size: Count
    scans: tuple[ScanIdentity, ...] = Field(min_length=1)
    #: Identifies the teachers' starting weights, if they come with the request.
    start_sha256: str | None = None
    #: One for each scan, if the sites have trained their teachers themselves.
    originals: tuple[Original, ...] = ()

    @model_validator(mode="after")
    def _scans_are_sound(self) -> Self:
        shapes = [each.shape for each in self.scans] + [each.shape for each in self.originals]
        if max(map(math.prod, shapes)) > MAX_VALUES:
            raise ValueError("a scan is too large")
        if len(self.originals) not in (0, len(self.scans)):
            raise ValueError("it needs one original for each scan")
        return self

    def stages(self) -> list[Stage]:
        shape, groups = (len(self.scans), self.code_size), self.teachers.per_site
        return [Stage("vote", shape, nonnegative=self.codec.nonnegative, groups=groups)]

    def networks(self) -> list[tuple[NetworkSpec, TrainingSpec | None, FeatureSpec | None]]:
        return [] if self.originals else [(self.teachers.network, self.teachers.training, None)]

    def work_name(self) -> str:
        """A study's requests share their teachers."""
        return digest([self.study, self.teachers.per_site])[:16]

    def setup_of(self, codec: Codec, images: Iterable[torch.Tensor], start: Tensors) -> Tensors:
        """The codec and the prepared public scans travel along, so a site needs nothing else."""
        tensors = {f"codec.{name}": weight for name, weight in codec.weights.items()}
        tensors |= {f"start.{name}": weight for name, weight in start.items()}
        for number, image in enumerate(images):
            values, corner = Cropped.of_image(self._voted_slices(image))
            deflated = bytearray(zlib.compress(values.T.swapaxes(2, 3).tobytes(), 1))
            tensors[f"scan{number}.bytes"] = torch.frombuffer(deflated, dtype=torch.uint8)
            tensors[f"scan{number}.box"] = torch.tensor([corner, values.shape[1:]])
        return tensors

    def codec_in(self, setup: Tensors) -> Codec:
        codec = make_codec(self.codec, below("codec", setup, "."))
        if codec.sha256() != self.codec_sha256:
            raise MedprivError("its codec is not the one that it names")
        shapes = {(len(self.task.classes), *scan.shape) for scan in self.scans}
        try:
            sizes = [len(codec.encode(torch.ones(shape))) for shape in shapes]
        except (KeyError, RuntimeError, ValueError, IndexError) as error:
            raise MedprivError("its codec's weights do not fit that codec") from error
        if max(sizes) != self.code_size:
            raise MedprivError("its code size is not that of its codec")
        return codec

    def start_in(self, setup: Tensors) -> dict[str, torch.Tensor]:
        if not self.start_sha256 or self.originals:
            return {}
        network = build_network(self.teachers.network, self.task)
        start = weights_for(network, below("start", setup, "."))
        if tensors_sha256(start) != self.start_sha256:
            raise MedprivError("its starting weights are not those that it names")
        return start

    def images_in(self, setup: Tensors) -> Iterator[torch.Tensor]:
        for index, scan in enumerate(() if self.originals else self.scans):
            if f"scan{index}" in setup:  # As format 1 carries it.
                whole = take(setup, f"scan{index}", (len(self.task.channels), *scan.shape))
                yield self._voted_slices(whole)
            else:
                shape = voted_shape(scan.shape, self.teachers.network, self.codec)
                yield _inflated(setup, f"scan{index}", len(self.task.channels), shape)

    def _voted_slices(self, image: torch.Tensor) -> torch.Tensor:
        return voted_slices(image, self.teachers.network, self.codec)


def voted_slices(image: torch.Tensor, network: NetworkSpec, codec: CodecSettings) -> torch.Tensor:
    """Take slices at the centres of equal slabs, so that they span the scan as all did."""
    length, count = image.shape[3], voted_shape(image.shape[1:], network, codec)[2]
    return image[..., (2 * torch.arange(count) + 1) * length // (2 * count)]


def voted_shape(
    shape: Sequence[int], network: NetworkSpec, codec: CodecSettings
) -> tuple[int, ...]:
    """A teacher that reads slices votes on no more of them than the codec's grid can tell apart."""
    if len(network.patch) == 3 or not (grid := getattr(codec, "grid", None)):
        return tuple(shape)
    return *shape[:2], min(shape[2], _SLICES_A_CELL * grid[2])


def _inflated(setup: Tensors, name: str, channels: int, shape: tuple[int, ...]) -> torch.Tensor:
    corner, size = take(setup, f"{name}.box", (2, 3)).long().tolist()
    fits = all(0 <= a < a + n <= whole for a, n, whole in zip(corner, size, shape, strict=True))
    deflated, wanted = setup.get(f"{name}.bytes"), channels * math.prod(size)
    if fits and deflated is not None and deflated.dtype == torch.uint8 and wanted <= MAX_VALUES:
        with suppress(zlib.error):
            content = zlib.decompressobj().decompress(deflated.numpy().tobytes(), wanted + 1)
            if len(content) == wanted:
                x, y, z = size
                values = np.frombuffer(content, np.uint8).reshape(z, y, channels, x)
                return Cropped(values.swapaxes(2, 3).T, tuple(corner)).image(shape)
    raise MedprivError(f"its {name} is missing or has the wrong size")
