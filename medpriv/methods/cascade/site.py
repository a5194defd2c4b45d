"""A hospital's side of a cascade. A contribution reads one patient's scans and public values."""

import io
import logging
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

from medpriv.methods.cascade import finding, survey
from medpriv.methods.cascade.costs import stage_cost
from medpriv.methods.cascade.request import (
    CANDIDATES,
    CHOOSE,
    FIND,
    OUTLINE,
    SURVEY,
    CascadeRequest,
    spec_in,
)
from medpriv.models.cascade import linear, redrawing
from medpriv.models.cascade.redrawing import View
from medpriv.models.cascade.windows import Window
from medpriv.models.inference import largest_component
from medpriv.models.metrics import dice_by_patient
from medpriv.models.model import HeadModel, new_network
from medpriv.models.weights import tensor_bytes, tensors_sha256
from medpriv.rounds.choosing import CLAMP
from medpriv.rounds.halves import Drawn, SiteHalf
from medpriv.rounds.messages import Tensors, below, prefixed, take, weights_for
from medpriv.rounds.plan import Stage
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.spec import digest
from medpriv.volumes.geometry import Array
from medpriv.volumes.manifest import Case
from medpriv.volumes.preparing import BACKGROUND, one_hot, to_labels
from medpriv.volumes.scans import IGNORED
from medpriv.volumes.store import prepare_case

_VIEW = "image", "tokens", "guide", "heights"
_FAILED = "Warning: patient %r adds nothing to this round of %s, because their scans gave %r."


class CascadeSite(SiteHalf[CascadeRequest]):
    """Keeps each scan's tokens and views on disk, so the backbone sees it once for each zoom."""

    cost = staticmethod(stage_cost)

    def check(self, stage: Stage, setup: Tensors) -> None:
        if stage.name == SURVEY:
            self.data.backbone(self.request.backbone_sha256)
        elif setup:
            self._model_in(stage, setup)

    def prepare(self, stage: Stage, setup: Tensors, cache: Path) -> None:
        """A later stage with no setup has nothing to learn, and gets nothing."""
        self._cache, self._is_idle = cache, not setup and stage.name != SURVEY
        if setup and stage.name != SURVEY:
            self._model, self._setup = self._model_in(stage, setup), tensors_sha256(setup)
            self._viewing = self._model.viewing_digest()
            self._require_same("whitening", self._model.features.spec.digest())
            if self._model.spec.cascade:
                self._require_same("finder or window", self._viewing)
            self._require_same(f"setup for the stage {stage.name}", self._setup)

    def contribute(self, stage: Stage, sent: Tensors, lot: list[Drawn]) -> Iterator[torch.Tensor]:
        """The coordinator chooses the model, so a refusal that a scan caused would be a leak."""
        if self._is_idle:
            return
        give = self._giving(stage, sent)
        for patient in self.data.counting(lot, len(lot)):
            try:
                given = give(patient)
            except MedprivError:  # A fault in the site's own files.
                raise
            except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
                logging.getLogger("medpriv").warning(_FAILED, patient.name, stage.name, error)
            else:
                yield given

    def _giving(self, stage: Stage, sent: Tensors) -> Callable[[Drawn], torch.Tensor]:
        """Check what a round brings, even for an empty lot. Return how one patient answers it."""
        task, classes = self.request.task, len(self.request.task.classes)
        size = stage.shape[1] // classes
        if stage.name == SURVEY:
            return lambda own: survey.answer((prepare_case(case, task) for case in own.cases), task)
        if stage.name == CHOOSE:
            return self._gains
        if stage.name == FIND:
            return partial(self._vote, take(sent, "directions", (classes, size)))
        weights = take(sent, "weights", (classes, size))
        return partial(self._gradient, weights, take(sent, "basis", (classes, size, size)))

    def _vote(self, directions: torch.Tensor, patient: Drawn) -> torch.Tensor:
        scans = (self._tokens(patient.name, case) for case in patient.cases)
        return finding.vote(scans, directions).flatten()

    def _gradient(self, weights: torch.Tensor, basis: torch.Tensor, patient: Drawn) -> torch.Tensor:
        total = torch.zeros_like(weights)
        for case in patient.cases:
            for own in _numbered(self._described(patient.name, case)):
                labels, maps = own.pop("labels"), [own[key] for key in sorted(own)]
                total += linear.gradient(weights, maps, labels, self.request.task)
        return (total[:, None] @ basis).flatten()

    def _model_in(self, stage: Stage, setup: Tensors) -> HeadModel:
        spec, tensors = spec_in(setup)
        features = self.data.features(self.request.require_own(spec), tensors)
        is_corrected = spec.cascade and spec.cascade.is_corrected
        if is_corrected != {FIND: None, OUTLINE: False}.get(stage.name, True):
            raise MedprivError("its setup is for another stage")
        (network := new_network(spec, features)).load_state_dict(weights_for(network, tensors))
        return HeadModel(spec, network, features)

    def _require_same(self, what: str, sha256: str) -> None:
        """The cost that the site agreed to has each of these worked through only once."""
        if not (path := self._cache / "shown" / digest(what)[:16]).exists():
            write_atomically(path, sha256)
        if path.read_text() != sha256:
            raise MedprivError(f"its {what} is not the one that an earlier round brought")

    def _tokens(self, patient: str, case: Case) -> Tensors:
        task, features = self.request.task, self._model.features

        def make() -> Tensors:
            image, mask, spacing = prepare_case(case, task)
            assert mask is not None
            frame = features.reader.frame(image, spacing)
            masks = frame.cut(torch.cat([one_hot(mask, task), (mask == IGNORED)[None]]))
            shares = functional.adaptive_avg_pool2d(masks, features.reader.backbone.cells)
            tokens = features.tokens(frame.cut(image, BACKGROUND)).half()
            return {"tokens": tokens, "shares": shares[:-1], "ignored": shares[-1:]}

        return self._kept(patient, case, "tokens", features.spec.digest(), make)

    def _views(self, patient: str, case: Case) -> tuple[list[View], torch.Tensor, torch.Tensor]:
        """Return a scan's views, the finder's labels and the true ones."""

        def make() -> Tensors:
            image, mask, spacing = prepare_case(case, self.request.task)
            found = self._model.find(image, spacing, self._tokens(patient, case)["tokens"].float())
            assert mask is not None
            tensors = {"found": _deflated(found.labels), "mask": _deflated(mask)}
            for number, view in enumerate(self._model.look(found)):
                box = torch.tensor([(part.start, part.stop) for part in view.window.box])
                own = {name: getattr(view, name).half() for name in _VIEW} | {"box": box}
                tensors |= prefixed(**{str(number): own})
            return tensors

        kept, views = self._kept(patient, case, "views", self._viewing, make), []
        for own in _numbered(kept):
            box = tuple(slice(*ends) for ends in own.pop("box").tolist())
            views.append(View(Window(box, own["image"].shape[1:]), **own))
        return views, _inflated(kept["found"]), _inflated(kept["mask"])

    def _described(self, patient: str, case: Case) -> Tensors:
        def make() -> Tensors:
            views, _, mask = self._views(patient, case)
            described = {}
            for number, view in enumerate(views):
                own = {
                    f"maps {at}": maps.half() for at, maps in enumerate(self._model.describe(view))
                }
                described[str(number)] = own | {
                    "labels": view.window.labels(mask, self.request.task)
                }
            return prefixed(**described)

        return self._kept(patient, case, "described", self._setup, make)

    def _gains(self, patient: Drawn) -> torch.Tensor:
        """Return how much Dice each candidate gains on the one before it."""
        dice = dice_by_patient(self._candidates(patient), self.request.task)
        gains = torch.tensor(list(dice.values())).diff()
        return (gains / CLAMP).clamp(-1, 1) / len(gains) ** 0.5

    def _candidates(self, patient: Drawn) -> Iterator[tuple[str, Array, Array]]:
        """Yield each candidate's labels for each scan, with the true ones."""
        task, spec, corrected = self.request.task, self._model.spec, self._model.parts
        is_flat = self._model.layers.spec.window.is_flat
        for case in patient.cases:
            views, found, mask = self._views(patient.name, case)
            both = replace(corrected, correction=None), corrected
            redrawn = (
                to_labels(redrawing.redraw(found, views, own, is_flat, task), task) for own in both
            )
            for name, labels in zip(CANDIDATES, [found, *redrawn], strict=True):
                own = labels.numpy()
                yield name, largest_component(own) if spec.largest_component else own, mask.numpy()

    def _kept(
        self, patient: str, case: Case, what: str, made_by: str, make: Callable[[], Tensors]
    ) -> Tensors:
        """Return what ``make`` gives for a case. Only the latest of each kind stays on disk."""
        folder = (
            self.data.patient_cache(self._cache, patient) / digest([what, case.fingerprint()])[:16]
        )
        if not (path := folder / made_by[:16]).exists():
            content = tensor_bytes(make())
            shutil.rmtree(folder, ignore_errors=True)
            write_atomically(path, content)
        return load_file(path)


def _deflated(labels: torch.Tensor) -> torch.Tensor:
    """A large scan's labels would take more room than all else that is kept of it."""
    np.savez_compressed(content := io.BytesIO(), labels=labels.numpy())
    return torch.frombuffer(bytearray(content.getvalue()), dtype=torch.uint8)


def _inflated(content: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.load(io.BytesIO(content.numpy().tobytes()))["labels"])


def _numbered(tensors: Tensors) -> Iterator[Tensors]:
    for number in sorted({name.partition("/")[0] for name in tensors if "/" in name}):
        yield below(number, tensors)
