"""The user's own ``training_step`` as an objective. Each run of it gets copies of its own.

On the batched path the copy's network is a stand-in that can only be called. The step runs once up
to that call, which reveals the input. After the shared pass, it runs again on new copies and is
handed its own part of the output. A step that uses the network otherwise is computed alone. Where
the input can be guessed, the first run is left out.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import compress
from typing import Any, NoReturn, cast

import torch
from monai.data import MetaTensor
from torch.autograd.graph import Node

from medpriv.dpsgd.gradients import FlatLayout, Objective, plain
from medpriv.dpsgd.known_networks import batch_axes, find_known_network, layers_of, parameters_of
from medpriv.dpsgd.lightning.copies import ATOMS, Copier, DataCopier, Surroundings
from medpriv.dpsgd.lightning.input_guess import InputGuess
from medpriv.dpsgd.lightning.pipeline import Pipeline
from medpriv.dpsgd.lots import Patient
from medpriv.support.errors import MedprivError


class IsolatedObjective(Objective):
    """The module as it is at one step. Its hooks or trainable parameters may change later."""

    def __init__(
        self, pipeline: Pipeline, layout: FlatLayout, *, fast: bool, guess: InputGuess | None = None
    ) -> None:
        self._pipeline, self.layout, self._guess = pipeline, layout, guess or InputGuess()
        self._positions = {id(parameter): at for at, parameter in enumerate(layout.parameters)}
        self._checked = False
        #: Each patient in this pass, their row, and whether they must be computed alone after all.
        self._answered: list[tuple[Patient, torch.Tensor, torch.Tensor]] = []
        self._real = find_known_network(pipeline.module, layout.parameters) if fast else None
        self.network = None
        if self._real is not None:
            copier = Copier(0, Surroundings())
            with closing(copier.code):  # The network outlasts this, and runs none of their code.
                self.network = copier(self._real)
            for real, copy in copier.parameters:
                copy.requires_grad_(id(real) in self._positions)
            self.network_parameters = [copier.copy_of(p) for p in layout.parameters]
            self._parts = [*map(id, layers_of(self._real)), *map(id, parameters_of(self._real))]
            self._axes = batch_axes(self._real)

    def add_gradient(self, patient: Patient, row: torch.Tensor) -> None:
        with self._pipeline.copies(patient.seed) as copier:
            self._run(copier, patient)
            self._collect(copier, row)

    def network_input(self, patient: Patient) -> torch.Tensor | None:
        (batch,) = patient.batches
        if (guessed := self._guess.of(batch)) is not None:
            return guessed.to(self.layout.device, copy=True)  # The dataset may reuse its memory.
        seen = []

        def note(inputs: Any) -> NoReturn:
            seen.append(plain(inputs).clone())
            raise _Leave

        with self._with_stand_in(patient, note) as (copier, _):
            next(self._pipeline.losses(copier, patient.batches), None)
        if not seen:
            return None
        self._guess.learn(batch, seen[0])
        return seen[0]

    def kept(self, patient: Patient) -> Patient:
        copier = DataCopier(patient.seed, self._pipeline.around)
        with closing(copier.code):
            return replace(patient, batches=list(map(copier.batch, patient.batches)))

    def output_gradient(
        self, patient: Patient, inputs: torch.Tensor, output: torch.Tensor, row: torch.Tensor
    ) -> torch.Tensor | None:
        differs = inputs.new_zeros((), dtype=torch.bool)

        def answer(given: Any) -> Any:
            if given.shape != inputs.shape:
                return stand_in.misuse()
            differs.logical_or_((plain(given) != inputs).any())
            own = output.clone()  # The step may change it in place.
            if isinstance(given, MetaTensor):
                return own.as_subclass(MetaTensor).copy_meta_from(given, copy_attr=False)
            return own

        with self._with_stand_in(patient, answer) as (copier, stand_in):
            self._run(copier, patient)
            if not stand_in.misused and output.grad is not None:
                self._collect(copier, row)
                self._answered.append((patient, row, differs))
                return output.grad
        # Not yet: the pass still adds to this row, and a NaN in a guessed input would spoil it.
        self._answered.append((patient, row, torch.ones_like(differs)))
        return None

    def correct_pass(self) -> None:
        answered, self._answered = self._answered, []
        for patient, row, _ in compress(answered, _fetch([flag for *_, flag in answered])):
            self._guess.give_up()
            self.add_gradient(patient, row.zero_())

    @contextmanager
    def _with_stand_in(
        self, patient: Patient, call: Callable[[Any], Any]
    ) -> Iterator[tuple[Copier, "_Guard"]]:
        """A true fault in the step is passed over here, and shows when it is computed alone."""
        guard = _Guard(call, self._axes)
        stand_ins = dict.fromkeys(self._parts, _StandIn(guard, None))
        stand_ins[id(self._real)] = _StandIn(guard, self._real)
        with suppress(_Leave, Exception), self._pipeline.copies(patient.seed, stand_ins) as copier:
            yield copier, guard

    def _run(self, copier: Copier, patient: Patient) -> None:
        for loss in self._pipeline.losses(copier, patient.batches):
            self._refuse_real_parameters(loss)
            loss.backward()  # Unlike autograd.grad, this works with reentrant checkpointing.

    def _collect(self, copier: Copier, row: torch.Tensor) -> None:
        if not self._checked:  # Once a step is enough: this is about lost work, not privacy.
            _refuse_changed_parameters(copier)
            self._checked = True
        at = self._positions
        self.layout.add({at[id(p)]: own.grad for p, own in copier.parameters if id(p) in at}, row)

    def _refuse_real_parameters(self, loss: torch.Tensor) -> None:
        nodes, seen = [loss.grad_fn] if loss.grad_fn else [], {loss.grad_fn, None}
        for node in nodes:
            for following, _ in (edges := node.next_functions):
                if following not in seen:
                    seen.add(following)
                    nodes.append(cast(Node, following))
            if not edges and id(getattr(node, "variable", None)) in self._positions:
                raise MedprivError(
                    "training_step reaches the module's parameters through a library's variable, "
                    "so they cannot be kept from the patients. Reach the network through self."
                )


def _refuse_changed_parameters(copier: Copier) -> None:
    # A step may move a frozen teacher to its device.
    pairs = [(copy.detach(), real.detach().to(copy)) for real, copy in copier.parameters]
    if (
        any(copy._backward_hooks or copy.shape != real.shape for real, copy in copier.parameters)
        # NaN differs from itself, so those that differ get a closer look.
        or not all(
            torch.allclose(now, before, 0, 0, equal_nan=True)
            for now, before in compress(pairs, _fetch([(a != b).any() for a, b in pairs]))
        )
    ):
        raise MedprivError(
            "training_step changed the module's parameters or their hooks. It runs on a copy, "
            "so the change would be lost. Leave all updates to the optimizer, and update an "
            "averaged copy of the weights in on_train_batch_end."
        )


def _fetch(flags: list[torch.Tensor]) -> list[bool]:
    """Read the flags together, since each reading waits for the GPU."""
    return torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else []


class _Leave(BaseException):
    """Leaves ``training_step`` early, past any ``except Exception`` in it."""


class _Guard:
    """Passes on a call that the shared pass can answer, and notes any other use of the network."""

    def __init__(self, call: Callable[[Any], Any], axes: int | None) -> None:
        self._call, self._axes, self.misused = call, axes, False

    def call(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        if keywords or len(arguments) != 1 or type(arguments[0]) not in (torch.Tensor, MetaTensor):
            self.misuse()
        inputs = plain(arguments[0])
        usual = inputs.dtype == torch.float32 and inputs.ndim == self._axes and inputs.numel()
        special = inputs.requires_grad or torch.is_autocast_enabled(inputs.device.type)
        if self.misused or special or not usual or not torch.is_grad_enabled():
            self.misuse()
        return self._call(arguments[0])

    def misuse(self) -> NoReturn:
        self.misused = True
        raise _Leave


class _StandIn:
    """Takes the place of the network, or with ``None`` of one of its layers or parameters."""

    __slots__ = ("_guard", "_network")

    def __init__(self, guard: _Guard, network: torch.nn.Module | None) -> None:
        self._guard, self._network = guard, network

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._network is None:
            self._guard.misuse()
        return self._guard.call(arguments, keywords)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        """Settings such as ``out_channels`` may be read."""
        value = getattr(self._network, name, self)
        return value if type(value) in ATOMS else self._guard.misuse()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._guard.misuse()
