"""Getting a study's codec: from a file, or by fitting it on shapes that are not private."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from medpriv.coordinator.public import PublicStudy
from medpriv.methods.pate.codecs.base import Codec
from medpriv.methods.pate.codecs.catalogue import fit_codec, load_codec, make_codec
from medpriv.methods.pate.codecs.settings import AutoencoderSettings, PcaSettings
from medpriv.methods.pate.settings import CODEC_FILE
from medpriv.support.errors import MedprivError
from medpriv.volumes.formats import read_volume
from medpriv.volumes.preparing import one_hot
from medpriv.volumes.scans import Task


def obtain_codec(study: PublicStudy, noise: float) -> Codec:
    settings = study.recipe.own.codec
    if not isinstance(settings, AutoencoderSettings | PcaSettings):
        return make_codec(settings)
    if study.is_resumed:
        with suppress(MedprivError):  # If it is lost, the run's pins notice a different one.
            return load_codec(study.folder / CODEC_FILE)
    if settings.file:
        codec = load_codec(settings.file)
        if (kind := codec.settings.kind) != settings.kind:
            raise MedprivError(f"{settings.file} holds a {kind} codec: set codec.kind.")
        return codec
    return fit_codec(
        settings.model_copy(update={"masks": None}),
        noise,
        len(study.task.classes),
        (_read(path, study.task) for path in study.other_masks),
        accelerator=study.recipe.accelerator,
        on_step=partial(study.progress, "Codec"),
    )


def _read(path: Path, task: Task) -> torch.Tensor:
    _, grid = read_volume(path)
    labels = grid.to_ras(task.read_mask(path, grid))
    return one_hot(torch.from_numpy(labels.copy()), task)
