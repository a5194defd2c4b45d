"""A private training step, presented to Lightning as an ordinary loss."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from medpriv.dpsgd.gradients import FlatLayout, Objective
from medpriv.dpsgd.lightning.blanks import Blanks
from medpriv.dpsgd.lightning.input_guess import InputGuess
from medpriv.dpsgd.lightning.isolation import IsolatedObjective
from medpriv.dpsgd.lightning.learning_rates import check_schedules
from medpriv.dpsgd.lightning.made_up import made_up, with_fixed_lengths
from medpriv.dpsgd.lightning.pipeline import Pipeline
from medpriv.dpsgd.patching import patched
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.seeding import global_streams_kept
from medpriv.support.errors import MedprivError


class Stepper:
    """Takes the private steps of a built-in objective."""

    def __init__(self, run: PrivateRun, objective: Objective) -> None:
        self.run, self.objective = run, objective

    def prepare(self, batch_index: int) -> None:
        """Do what comes before a lot is drawn."""

    def gradients(self) -> Iterator[torch.Tensor]:
        return self.run.lot_gradients(self.objective)

    def noisy_loss(self, gradients: Iterator[torch.Tensor]) -> torch.Tensor:
        """Return a loss of zero whose gradient is the noisy one.

        Lightning's own backward pass, clipping and hooks then see noisy values only.
        """
        layout = self.objective.layout
        noisy = self.run.noisy_gradient(gradients, layout.size)
        self.run.plan_next(layout.size)
        return _GivenGradient.apply(layout.split(noisy), *layout.parameters)


class IsolatedStepper(Stepper):
    """Takes the private steps of a user's own module."""

    def __init__(self, run: PrivateRun, pipeline: Pipeline, *, fast: bool) -> None:
        self._pipeline, self._blanks = pipeline, Blanks(pipeline.module)
        self._follow = partial(IsolatedObjective, pipeline, fast=fast, guess=InputGuess())
        pipeline.keep_from(run.lots.cohort)
        self._is_rehearsed = False
        #: A made-up batch for each value that fills it, and those whose lengths are fixed by now.
        self._made_up: dict[int, Any] = {}
        self._fixed: set[int] = set()
        super().__init__(run, self._follow(FlatLayout(pipeline.optimized())))

    def prepare(self, batch_index: int) -> None:
        pipeline, layout = self._pipeline, FlatLayout(self._pipeline.optimized())
        if [*map(id, layout.parameters)] == [*map(id, self.objective.layout.parameters)]:
            layout = self.objective.layout  # It keeps its memory.
        pipeline.around.snapshots.expire()
        pipeline.batch_index, self.objective = batch_index, self._follow(layout)
        with global_streams_kept(layout.device):
            if is_first := not self._is_rehearsed:
                self._check_schedules()
                self._rehearse()
            if is_first or batch_index == 0:
                self._learn_blanks()

    def gradients(self) -> Iterator[torch.Tensor]:
        module, (afterwards,) = self._pipeline.module, self.run.randomness.seeds((1,)).tolist()
        before = self._pipeline.versions()
        try:
            yield from super().gradients()
        finally:
            with global_streams_kept(module.device):
                self._pipeline.reseed(afterwards)  # No generator may recall the last patient.
        if self._pipeline.versions() != before:
            raise MedprivError(
                "training_step changed the real module through a library's variable, so it now "
                "holds private data without noise. Discard it, and reach the network through self."
            )
        self._blanks.add()

    def _check_schedules(self) -> None:
        trainer: Any = self._pipeline.trainer
        loader, was_asked = self.run.lots.cohort.loader, trainer.train_dataloader.was_asked
        with self._pipeline.copies(seed=0) as copier:
            check_schedules(trainer, loader, copier, was_asked=was_asked)

    def _rehearse(self) -> None:
        """Run patients until one has a gradient, and discard it.

        Some faults show only when ``training_step`` runs. A lot may be empty, so they would
        otherwise be found after a charge, at a step that tells which lots were empty.
        """
        layout = self.objective.layout
        with patched(self._pipeline.around, "every_branch", True):
            for patient in self.run.lots.everyone():
                if self._follow(layout).alone(patient).rows.any():
                    break
        (batch,) = next(self.run.lots.everyone(most_items=1)).batches
        self._is_rehearsed = True
        with suppress(ValueError, TypeError):  # Not every kind of batch can be imitated.
            self._made_up = {value: made_up(batch, value) for value in (1, 0)}

    def _learn_blanks(self) -> None:
        pipeline = self._pipeline
        for value in self._made_up:
            if paths := self._blanks.unknown():
                batch = self._without_the_patients_lengths(value)
                with pipeline.copies(seed=0) as copier:
                    losses = pipeline.losses(copier, [batch])
                    if self._blanks.learn(paths, copier(pipeline.module), partial(list, losses)):
                        return

    def _without_the_patients_lengths(self, value: int) -> Any:
        if value not in self._fixed:
            self._fixed.add(value)
            usual = self._failure(batch := self._made_up[value])
            self._made_up[value] = with_fixed_lengths(
                batch, value, lambda other: self._failure(other) in ([], usual)
            )
        return self._made_up[value]

    def _failure(self, batch: Any) -> list[int]:
        """Return the lines at which the step fails on a made-up batch, if it does."""
        try:
            with self._pipeline.copies(seed=0) as copier, warnings.catch_warnings(action="ignore"):
                list(self._pipeline.losses(copier, [batch]))
        except Exception as error:
            return [line for _, line in traceback.walk_tb(error.__traceback__)]
        return []


class _GivenGradient(torch.autograd.Function):
    """A constant whose gradient is given."""

    @staticmethod
    def forward(context: Any, gradients: list[torch.Tensor], *parameters: torch.Tensor) -> Any:
        context.gradients = gradients
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(context: Any, *scale: torch.Tensor) -> Any:
        return None, *(gradient * scale[0] for gradient in context.gradients)
