"""The coordinator's side of a probe: it points a head along the mean vote."""

from typing import Any

from medpriv.coordinator.heads import HeadMaker
from medpriv.coordinator.method import Product, RoundsCoordinator
from medpriv.coordinator.site_styles import means_by_style
from medpriv.coordinator.styles import Styles, style_folder, styles_of, styles_stage
from medpriv.methods.probe.request import ProbeRequest
from medpriv.rounds.halves import NoisySum
from medpriv.rounds.messages import Tensors
from medpriv.rounds.plan import Stage
from medpriv.volumes.scans import read_image


class Probe(RoundsCoordinator[ProbeRequest]):
    """Asks each site once."""

    maker: HeadMaker

    def settings(self) -> dict[str, Any]:
        return {"features": self.maker.features.spec}

    def stages(self) -> list[str]:
        size, noise = self.maker.components, self.study.who_adds_noise
        return [
            *self.maker.pretraining_stage(),
            f"Each site sums one vote a patient, of {size} numbers a class; {noise}",
            "Point the head along the mean vote",
            *styles_stage(self.study),
        ]

    def begin(self, stage: Stage, state: Tensors) -> tuple[Tensors, Tensors]:
        _ = self.maker.prior  # Public work goes first, so that its failure costs nothing.
        return state, self.maker.tensors

    def finish(self, state: Tensors) -> Product:
        head, taught = self.maker.taught_by(votes := NoisySum.from_state(state))
        return Product(head, self._styles(votes), stated={"taught": taught})

    def _styles(self, votes: NoisySum) -> Styles:
        if (count := self.recipe.styles) is None:
            return Styles()
        study, (clustering, means) = self.study, means_by_style(votes, count)
        heads, start = list(map(self.maker.taught_by, means)), self.maker.new_model(trusted=0)
        for images, name in zip(study.images, study.label_names, strict=True):
            values, grid = read_image(images)
            for style, (head, taught) in enumerate(heads):
                path = style_folder(study, style) / "labels" / name
                study.task.write_mask(path, (head if taught else start).segment(values, grid), grid)
        return styles_of(study, clustering, [head for head, _ in heads])
