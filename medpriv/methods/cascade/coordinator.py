"""The coordinator's side of a cascade: survey, find, outline, teach, correct and choose."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from medpriv.coordinator.heads import HeadMaker
from medpriv.coordinator.maker import ModelMaker
from medpriv.coordinator.method import Product, RoundsCoordinator
from medpriv.features.backbone import Backbone, load_backbone
from medpriv.features.directions import stands_out
from medpriv.features.tokens import Features
from medpriv.methods.cascade.request import (
    CANDIDATES,
    CHOOSE,
    CORRECT,
    CORRECT_AGAIN,
    FIND,
    OUTLINE,
    SHARES,
    SURVEY,
    CascadeRequest,
    packed,
    spec_in,
)
from medpriv.methods.cascade.survey import Survey
from medpriv.methods.cascade.teaching import public_builder, with_taught_student
from medpriv.models.cascade import building, sizing
from medpriv.models.cascade.fitting import Fitting
from medpriv.models.cascade.layers import correction_sizes, outline_sizes
from medpriv.models.model import HeadModel, new_network
from medpriv.models.networks.head import directions_of, point
from medpriv.rounds.choosing import CLAMP
from medpriv.rounds.halves import NoisySum
from medpriv.rounds.messages import Tensors, below, prefixed, weights_for
from medpriv.rounds.plan import Stage
from medpriv.support.errors import MedprivError
from medpriv.support.spec import digest

_WORDS = {
    SURVEY: "Survey the number of pieces and the best sequences",
    FIND: "Find the structure among a backbone's tokens",
    OUTLINE: "Outline it in a window",
    CORRECT: "Teach a U-Net on the public scans, and correct it",
    CORRECT_AGAIN: "Teach and correct it again",
    CHOOSE: "Choose the finder, the outline or the corrected student",
}
_RATES = {OUTLINE: 3.0, CORRECT: 2.5, CORRECT_AGAIN: 2.5}
# Patients' votes are averaged until the noise on their mean is this short. Later rounds refine it.
_CLEAR = 0.8
# What a later candidate is expected to gain before it is measured, and how unsure that is.
_EXPECTED_GAIN, _UNSURE = 0.01, 0.04
_NEVER = -20.0  # As log-odds, on a head's first map, which is 1 everywhere.


class _Unfitted(ModelMaker):
    """Nothing can be fitted until the survey has chosen the sequences."""

    starting_weights: Any = {}  # noqa: RUF012

    def notes(self) -> list[str]:
        return []


class _FinderMaker(HeadMaker):
    """Its number of components follows from the noise alone."""

    @property
    def components(self) -> int:
        return self._settings.components

    _most_components = components


class Cascade(RoundsCoordinator[CascadeRequest]):
    """Its state holds the model so far, and the survey's and the finder's noisy sums."""

    _fitting: tuple[str, Fitting] | None = None
    _finder_maker: HeadMaker | None = None

    @cached_property
    def maker(self) -> ModelMaker:
        return _Unfitted(self.study)

    @cached_property
    def _backbone(self) -> Backbone:
        assert self.recipe.model.backbone
        return load_backbone(self.recipe.model.backbone.name).on(self.recipe.accelerator)

    @cached_property
    def _builder(self) -> building.Builder:
        return public_builder(self.study)

    def settings(self) -> dict[str, Any]:
        assert self.recipe.model.backbone
        noise, classes = self.recipe.noise_on_mean(self.study.sizes), len(self.study.task.classes)
        most = min(self.recipe.model.backbone.components, self._backbone.width)
        return {
            "backbone_sha256": self.study.backbone_sha256,
            "slice_mm": self.recipe.model.backbone.slice_mm,
            "components": sizing.components_for(noise, classes, most),
        }

    def stages(self) -> list[str]:
        _ = self.maker.painter  # Its settings must be refused before the survey is paid for.
        if not self._backbone.shows_squares(cells=8):
            raise MedprivError(
                f"{self._backbone.name}: a cascade's backbone must take pictures of any size."
            )
        HeadMaker(self.study).require_enough_tissue(self.request.components)
        return [
            f"{_WORDS[name]}: {rounds} round(s), for {share:.0%} of the budget"
            for name, (share, rounds) in SHARES.items()
        ] + [f"In each round, {self.study.who_adds_noise}"]

    def pins(self) -> dict[str, str]:
        scans = " ".join(public.identity.sha256 for public in self.study.scans)
        own = {
            "the public scans or the model's settings": digest([scans, self.recipe.model.digest()])
        }
        return super().pins() | self.maker.training_pin() | own

    def begin(self, stage: Stage, state: Tensors) -> tuple[Tensors, Tensors]:
        if stage.name == SURVEY:
            return state, {}
        if stage.name == FIND:
            model = self._finder(state).new_model()
        elif not (self._is_taught(state) or self.study.labelled):
            return state, {}
        elif stage.name == CHOOSE:
            model = self._model(state)
        else:
            model = self._next_model(stage, state)
        return state | (setup := packed(model)), setup

    def ask(self, stage: Stage, step: int, state: Tensors) -> Tensors:
        if stage.name == FIND:
            directions = directions_of(self._model(state).head, self.study.task)
            return {"directions": directions * self._is_clear(state)}
        if stage.name not in _RATES or "model/outline" not in state:
            return {}
        weights = state[_trained_in(stage)]
        return {"weights": weights, "basis": self._fitting_of(stage, state).basis(weights)}

    def update(self, stage: Stage, step: int, state: Tensors, answer: NoisySum) -> Tensors:
        # As if the whole budget bought one round. It grows when a site is lost.
        state = state | {"noise": torch.tensor(answer.noise_sd / answer.count / stage.noise[step])}
        if stage.name in (SURVEY, CHOOSE):
            return state | prefixed(**{stage.name: replace(answer, by_site={}).as_state()})
        if stage.name == FIND:
            return self._found_better(state, answer, step / (stage.rounds - 1))
        if "model/outline" not in state or not self._is_taught(state):
            return state
        fitting, name = self._fitting_of(stage, state), _trained_in(stage)
        weights = fitting.stepped(state[name], answer.sent["basis"], answer.mean, step)
        return state | {name: self._without_absent(weights, self._model(state))}

    def finish(self, state: Tensors) -> Product:
        model, choice = self._model(state), 0
        if model.spec.cascade:
            choice = self._choice(state)
            model = building.candidates(model)[choice]
        if (snap := self.recipe.model.snap) is not None:
            model.spec = model.spec.model_copy(update={"snap": snap})
        stages = {name: share for name, (share, _) in SHARES.items()}
        stated = {"taught": self._is_taught(state), "stages": stages, "chosen": CANDIDATES[choice]}
        return Product(model, stated=stated)

    def _survey(self, state: Tensors) -> Survey:
        if own := below(SURVEY, state):
            return Survey.of(NoisySum.from_state(own))
        return Survey(False, True, list(range(len(self.study.task.channels))))

    def _finder(self, state: Tensors) -> HeadMaker:
        if not self._finder_maker:
            survey, own = self._survey(state), self.recipe.model
            assert own.backbone
            channels = own.backbone.channels or tuple(
                self.study.task.channels[at] for at in survey.channels
            )
            backbone = own.backbone.model_copy(
                update={"channels": channels, "components": self.request.components}
            )
            single = own.largest_component or survey.is_one_piece
            model = own.model_copy(
                update={"backbone": backbone, "largest_component": single, "snap": True}
            )
            self._finder_maker = _FinderMaker(self.study.with_model(model))
        return self._finder_maker

    def _model(self, state: Tensors) -> HeadModel:
        spec, tensors = spec_in(state)
        features = Features.checked(self.request.require_own(spec), self._backbone, tensors)
        (network := new_network(spec, features)).load_state_dict(weights_for(network, tensors))
        return HeadModel(spec, network, features)

    def _found_better(self, state: Tensors, answer: NoisySum, done: float) -> Tensors:
        if self._is_clear(state):
            model, noise = self._model(state), _length(answer)
            directions = directions_of(model.head, self.study.task)
            means = answer.mean.view_as(directions)
            # Noise alone must not give a direction to a class that no patient has.
            moves = directions.any(1) | stands_out(means, answer.noise_on_mean)
            rate = (1.2 - 0.6 * done) / (1 + (noise / _CLEAR) ** 2)
            point(model.head, directions + rate * moves[:, None] * means)
            return state | packed(model)
        if earlier := below("votes", state):
            own = NoisySum.from_state(earlier)
            noise = math.hypot(own.noise_sd, answer.noise_sd)
            answer = NoisySum(own.total + answer.total, noise, own.count + answer.count)
        model, taught = self._finder(state).taught_by(answer)
        votes = prefixed(votes=replace(answer, by_site={}).as_state())
        return state | packed(model) | votes | {"taught": torch.tensor(taught)}

    def _is_taught(self, state: Tensors) -> bool:
        return bool(state.get("taught", False))

    def _is_clear(self, state: Tensors) -> bool:
        return (
            self._is_taught(state) and _length(NoisySum.from_state(below("votes", state))) < _CLEAR
        )

    def _next_model(self, stage: Stage, state: Tensors) -> HeadModel:
        if stage.name == OUTLINE:
            is_absent = self._is_taught(state) and self._survey(state).is_sometimes_absent
            model = self._builder.with_window(self._model(state), is_sometimes_absent=is_absent)
        else:
            model = with_taught_student(
                self._model(state), self._builder, self.maker, f"Student to {stage.name}"
            )
        state, masks = state | packed(model), [labels for _, labels in self._builder.views(model)]
        name = _trained_in(stage)
        weights = self._fitting_of(stage, state).on_masks(state[name], masks)
        return self._model(state | {name: self._without_absent(weights, model)})

    def _without_absent(self, weights: torch.Tensor, model: HeadModel) -> torch.Tensor:
        """A class for which the finder has no direction is not drawn by a later head either."""
        never = functional.pad(torch.tensor([_NEVER]), (0, weights.shape[1] - 1))
        return weights.where(directions_of(model.head, self.study.task).any(1, True), never)

    def _fitting_of(self, stage: Stage, state: Tensors) -> Fitting:
        whole = float(state.get("noise", self.recipe.noise_on_mean(self.study.sizes)))
        noise = whole / math.sqrt(SHARES[stage.name][0])
        if not self._fitting or self._fitting[0] != stage.name:
            model, task = self._model(state), self.study.task
            public = [
                [maps.half() for maps in model.describe(view)]
                for view, _ in self._builder.views(model)
            ]
            sizes = outline_sizes(task) if stage.name == OUTLINE else correction_sizes(task)
            self._fitting = (
                stage.name,
                Fitting(
                    public,
                    sizes,
                    task,
                    model.layers.spec.window,
                    stage.rounds,
                    _RATES[stage.name],
                    noise,
                ),
            )
        return replace(self._fitting[1], noise=noise)

    def _choice(self, state: Tensors) -> int:
        """Take the candidate that is likely the best, given how noisy the patients' answers are."""
        if not (self._is_taught(state) and (own := below(CHOOSE, state))):
            return len(CANDIDATES) - 1
        answer = NoisySum.from_state(own)
        unit = CLAMP * math.sqrt(answer.mean.numel())
        trusted = _UNSURE**2 / (_UNSURE**2 + (unit * answer.noise_on_mean) ** 2)
        gains = trusted * unit * answer.mean[0] + (1 - trusted) * _EXPECTED_GAIN
        return int(functional.pad(gains, (1, 0)).cumsum(0).argmax())


def _trained_in(stage: Stage) -> str:
    return "model/outline" if stage.name == OUTLINE else "model/correction"


def _length(answer: NoisySum) -> float:
    """Return the length of the noise on a mean."""
    return answer.noise_on_mean * math.sqrt(answer.total.numel())
