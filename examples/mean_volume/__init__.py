"""A whole method in one folder: the patients' mean volume of each class, in millilitres.

    medpriv train --config demo --plugins '[examples/mean_volume]' --method mean_volume

To answer it by files, a hospital lists its own copy of this folder under ``plugins`` in its config.
The clipping, the noise, the ledgers, the messages and resuming are medpriv's work.
"""

import json
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import PositiveFloat

from medpriv import plugin


class Limits(plugin.Spec):
    """A larger volume counts as this one. The noise grows with it."""

    most_ml: PositiveFloat = 100.0


class Config(plugin.MethodConfig):
    """Adds ``mean_volume.most_ml`` to a study's config."""

    mean_volume: Limits = Limits()


class Request(plugin.Request):
    """Asks once for one number a class. A field with a group's name is filled from the config."""

    mean_volume: Limits

    def stages(self) -> list[plugin.Stage]:
        shape = 1, len(self.task.classes)
        return [plugin.Stage("volumes", shape, radius=self.mean_volume.most_ml)]


class Site(plugin.SiteHalf[Request]):
    """Each patient gives one contribution, however many scans they have."""

    def contribute(
        self, stage: plugin.Stage, sent: plugin.Tensors, lot: list[plugin.Drawn]
    ) -> Iterator[torch.Tensor]:
        for patient in lot:
            volumes = []
            for _, labels, grid in map(self.read, patient.cases):
                voxels = [mask.sum() for mask in self.request.task.class_masks(labels)]
                volumes.append(np.multiply(voxels, abs(np.linalg.det(grid.affine)) / 1000))
            yield torch.tensor(np.mean(volumes, axis=0))


class Coordinator(plugin.RoundsCoordinator[Request]):
    """Sees only the noisy sum. What it writes in the draft is released."""

    def finish(self, state: plugin.Tensors) -> plugin.Product:
        answer = plugin.NoisySum.from_state(state)
        means = dict(zip(self.request.task.classes, answer.mean[0].tolist(), strict=True))
        result = {"mean_ml": means, "noise_sd": answer.noise_on_mean}
        (self.study.draft / "mean_volume.json").write_text(json.dumps(result))
        return plugin.Product()


METHOD = plugin.Method(
    name="mean_volume",
    parts={"request": Request, "site": Site, "coordinator": Coordinator},
    config=Config,
)
