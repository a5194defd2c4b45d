"""From a noisy mean code to the public scans' labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from medpriv.coordinator.public import PublicScan, PublicStudy
from medpriv.methods.pate.codecs.base import Codec
from medpriv.methods.pate.evidence import label_fit, vote_fit, weigh
from medpriv.models.inference import largest_component
from medpriv.models.model import Segmenter
from medpriv.models.snapping import snap_to_scan, strongest_lesion
from medpriv.rounds.halves import NoisySum
from medpriv.volumes.geometry import Array
from medpriv.volumes.preparing import nearest_labels, one_hot, prepare_mask, restore_mask
from medpriv.volumes.scans import read_image
from medpriv.volumes.store import StoredScan


@dataclass(frozen=True)
class Labels:
    """Writes a label for each public scan."""

    study: PublicStudy
    codec: Codec
    #: The scans that were voted on.
    chosen: Sequence[int]

    def of_the_rest(self, model: Segmenter | None, folder: Path) -> None:
        """Give the scans that got no vote the released model's labels, which cost nothing."""
        for index in sorted(set(range(len(self.study.label_names))) - set(self.chosen)):
            public, path = self.study.scans[index], "labels" / self.study.label_names[index]
            self.study.task.write_mask(folder / path, _drawn_by(model, public), public.grid)

    def of_the_voted(
        self, votes: NoisySum, folder: Path, start: Segmenter | None, *, trained: bool
    ) -> tuple[list[StoredScan], bool]:
        """Label each scan by its vote or by the start. Return what a student should learn from,
        and whether the votes had anything to teach.
        """
        study, task, codec, noise = self.study, self.study.task, self.codec, votes.noise_on_mean
        publics = [study.scans[index] for index in self.chosen]
        drawn = [one_hot(prepare_mask(_drawn_by(start, p), p.grid, task), task) for p in publics]
        pairs = [
            (code[: codec.size(own.shape)], own)
            for code, own in zip(votes.mean, drawn, strict=True)
        ]
        by_vote = torch.stack([vote_fit(codec, code, masks.shape, noise) for code, masks in pairs])
        by_start = torch.stack([label_fit(codec, code, masks) for code, masks in pairs])
        verdict, labelled = weigh(by_vote, by_start, noise, trained=trained), []
        for at, (public, (code, masks)) in enumerate(zip(publics, pairs, strict=True)):
            masks = masks * verdict.from_start[at].view(-1, 1, 1, 1)
            if (voted := verdict.from_vote[at]).any():
                maps = codec.decode(code, masks.shape, noise)
                masks[voted] = one_hot(self._decoded(maps, public.scan), task)[voted]
            mask, scan = nearest_labels(masks, task), public.scan
            native = restore_mask(one_hot(mask, task), public.grid, task)
            task.write_mask(
                folder / "labels" / study.label_names[self.chosen[at]], native, public.grid
            )
            # Random weights would draw at random. Empty labels teach them to draw nothing.
            if verdict.teaches or start is None:
                labelled.append(StoredScan.create(study.scratch, scan.image(), mask, scan.spacing))
        return labelled, verdict.teaches

    def _decoded(self, maps: torch.Tensor, scan: StoredScan) -> torch.Tensor:
        recipe, task = self.study.recipe, self.study.task
        single = recipe.model.largest_component
        maps = strongest_lesion(maps) if single else maps
        # A code's blur widens a small inner region far more than the lesion around it.
        maps[[at for at, parent in enumerate(task.parents) if parent is not None]] **= 2
        if recipe.own.votes.snap:
            labels = snap_to_scan(maps, scan.image(), scan.spacing, task)
        else:
            labels = nearest_labels(maps, task).numpy()
        return torch.from_numpy(largest_component(labels) if single else labels)


def _drawn_by(model: Segmenter | None, public: PublicScan) -> Array:
    if model is None:
        return np.zeros(public.grid.shape, np.uint8)
    return model.segment(*read_image(public.images))
