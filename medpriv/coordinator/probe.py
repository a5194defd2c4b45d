"""The probe: one noisy vector from each site says which direction of a backbone means lesion."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch

from medpriv.coordinator.heads import HeadWorkshop
from medpriv.coordinator.merging import Consensus, collect_votes, merge_answers, merge_by_style
from medpriv.coordinator.method import Method, Preview, Product
from medpriv.coordinator.styles import Styles, style_folder, styles_of, styles_stage
from medpriv.models.model import Model
from medpriv.protocol.probe import PROBE, ProbeRequest, probe_plan
from medpriv.protocol.sums import VoteAnswer
from medpriv.protocol.wire import pack
from medpriv.volumes.scans import read_image

# Patients' votes agree only in part: their mean is about this long along the painted direction.
_EXPECTED_AGREEMENT = 0.3


class Probe(Method):
    """Asks each site once, and points a head along the mean vote."""

    workshop: HeadWorkshop

    @cached_property
    def request(self) -> ProbeRequest:
        recipe = self.recipe
        return ProbeRequest(
            study=self.brief.study,
            task=self.brief.task,
            features=self.workshop.features.spec,
            epsilon=recipe.epsilon,
            delta=recipe.delta,
            trust=recipe.trust,
            parties=self.brief.parties,
            inherited=self.brief.inherited,
        )

    def preview(self) -> Preview:
        brief, recipe = self.brief, self.recipe
        plan, size = probe_plan(1, recipe.epsilon, recipe.delta), self.workshop.components
        noise = {"Sensitivity": "1", "Noise multiplier": f"{plan.event.noise_multiplier:.3g}"}
        stages = [
            *self.workshop.pretraining_stage(),
            f"Each site sums one vote a patient, of {size} numbers a class; {brief.who_adds_noise}",
            "Point the head along the mean vote",
            *styles_stage(brief),
        ]
        rows = [self.row(site, patients, noise) for site, patients in brief.sizes.items()]
        note = f"Noise on each number of the mean vote: {self.workshop.noise:.3g} (length 1)."
        run = self.request.digest() if brief.is_resumed else brief.study
        return Preview(stages, rows, [note], (run, plan.budget))

    def pins(self) -> dict[str, str]:
        return {"the request to the sites": self.request.digest()}

    def run(self) -> Product:
        brief, request, workshop = self.brief, self.request, self.workshop
        _ = workshop.prior  # Public work goes first, so that its failure costs nothing.
        packed = pack(PROBE, request, workshop.tensors)
        answers = collect_votes(brief.link, request, packed, brief.sizes)
        ledger = brief.aggregator if request.trust == "aggregator" else None
        consensus = merge_answers(request, answers, ledger)
        return Product(self._head(consensus), consensus.statement, self._styles(consensus, answers))

    def _head(self, consensus: Consensus) -> Model:
        means, prior = consensus.codes.view(len(self.brief.task.classes), -1), self.workshop.prior
        if prior is None:
            return self.workshop.pointed(means)
        trusted = float(_kept_share(means, prior, consensus.noise).mean())
        return self.workshop.pointed(towards_prior(means, prior, consensus.noise), trusted)

    def _styles(self, consensus: Consensus, answers: Sequence[VoteAnswer]) -> Styles:
        if (count := self.recipe.styles) is None:
            return Styles()
        brief, (clustering, votes) = self.brief, merge_by_style(consensus, answers, count)
        heads = list(map(self._head, votes))
        for images, name in zip(brief.images, brief.label_names, strict=True):
            values, grid = read_image(images)
            for style, head in enumerate(heads):
                path = style_folder(brief, style) / "labels" / name
                brief.task.write_mask(path, head.segment(values, grid), grid)
        return styles_of(brief, clustering, heads)


def towards_prior(means: torch.Tensor, prior: torch.Tensor, noise: float) -> torch.Tensor:
    """Keep only as much of each class's mean vote, beside the prior, as stands out from noise.

    This is James-Stein shrinkage of the part at right angles to the prior. With no signal that
    part vanishes, and the prior is what is left.
    """
    along = (means * prior).sum(1, keepdim=True)
    # Noise must not turn the prior round. Under light noise, this floor is negligible.
    least = min(_EXPECTED_AGREEMENT / math.sqrt(len(means)), 4 * noise)
    return along.clamp(min=least) * prior + _kept_share(means, prior, noise) * (
        means - along * prior
    )


def _kept_share(means: torch.Tensor, prior: torch.Tensor, noise: float) -> torch.Tensor:
    beside = means.square().sum(1, keepdim=True) - (means * prior).sum(1, keepdim=True) ** 2
    # The squared length of noise alone, plus its standard deviation.
    by_chance = noise**2 * (means.shape[1] - 1 + math.sqrt(2 * means.shape[1]))
    return (1 - by_chance / beside.clamp(min=1e-12)).clamp(min=0)
