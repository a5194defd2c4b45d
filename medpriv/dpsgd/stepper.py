"""A private training step, presented to Lightning as an ordinary loss."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from lightning import LightningModule

from medpriv._errors import MedprivError
from medpriv.dpsgd.batched import BatchedPatients
from medpriv.dpsgd.blanks import Blanks
from medpriv.dpsgd.gradients import FlatLayout, Objective, PatientLoop
from medpriv.dpsgd.importance import Importance
from medpriv.dpsgd.known_networks import find_known_network, is_known
from medpriv.dpsgd.lots import Lots
from medpriv.dpsgd.module_state import ModuleState
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.seeding import find_generators, global_streams_kept, reseed


class Pipeline(Protocol):
    """The user's own way from a batch to its loss."""

    def transfer(self, batch: Any, /) -> Any: ...

    def training_step(self, batch: Any, index: int) -> Any: ...


class Stepper:
    def __init__(
        self,
        module: LightningModule,
        pipeline: Pipeline,
        lots: Lots,
        run: PrivateRun,
        *,
        fast: bool,
        before_release: Callable[[], None] = lambda: None,
        rehearse: bool = False,
    ) -> None:
        """``rehearse`` first runs patients until one has a gradient, which it discards.

        Some faults show only when ``training_step`` runs. A lot may be empty, so they would
        otherwise be found after a charge, at a step that tells which lots were empty.
        """
        self._module, self._pipeline, self._lots, self._run = module, pipeline, lots, run
        self._fast, self._before_release = fast, before_release
        self._rehearsal_due = rehearse
        self._generators = find_generators(module)
        settings, self._importance = run.schedule.settings, None
        if settings.sampling == "importance":
            self._importance = Importance(settings.max_grad_norm, run.randomness)
        self._blanks = Blanks()
        self._engine: PatientLoop | None = None

    @property
    def engine(self) -> PatientLoop:
        """Follows the module, whose trainable parameters, dropout or hooks may change in a run."""
        trainable = [p for p in self._module.parameters() if p.requires_grad]
        if not trainable:
            raise MedprivError("The module has no trainable parameters.")
        if not self._engine or [*map(id, self._engine.layout.parameters)] != [*map(id, trainable)]:
            network = find_known_network(self._module) if self._fast else None
            layout = FlatLayout(trainable)
            self._engine = BatchedPatients(layout, network) if network else PatientLoop(layout)
        elif isinstance(self._engine, BatchedPatients) and not is_known(self._engine.network):
            self._engine = PatientLoop(self._engine.layout)
        return self._engine

    def step(self, batch_index: int) -> torch.Tensor:
        """Return a loss of zero whose gradient is the noisy one.

        Lightning's own backward pass, clipping and hooks then see released values only.
        """
        noisy = self.noisy_gradient(batch_index)
        assert self._engine is not None
        layout = self._engine.layout
        self._run.plan_next(layout.size)
        return _Released.apply(layout.split(noisy), *layout.parameters)

    def noisy_gradient(self, batch_index: int) -> torch.Tensor:
        engine = self.engine
        return self._run.noisy_gradient(self._gradients(engine, batch_index), engine.layout.size)

    def _gradients(self, engine: PatientLoop, batch_index: int) -> Iterator[torch.Tensor]:
        state, device = ModuleState(self._module, self._blanks), self._module.device

        def reset(seed: int) -> None:
            state.restore()
            reseed(seed, self._generators, device)

        training_step = partial(self._pipeline.training_step, index=batch_index)
        objective = Objective(self._pipeline.transfer, training_step, reset)
        (afterwards,) = self._run.randomness.seeds((1,)).tolist()
        with global_streams_kept(device):
            try:
                if self._rehearsal_due:
                    self._rehearse(engine, objective)
                lot, importance = self._lots.draw(), self._importance
                for block in engine.gradients(
                    objective, importance.thin(lot) if importance else lot
                ):
                    yield importance.weigh(block) if importance else block.rows
            finally:
                reset(afterwards)  # The module's own generators must not recall the last patient.
                state.finish()
        self._before_release()

    def _rehearse(self, engine: PatientLoop, objective: Objective) -> None:
        self._rehearsal_due = False
        # The loader of lots seeds its workers from the global generator.
        with global_streams_kept(self._module.device):
            for patient in map(objective.on_device, self._lots.everyone()):
                if engine.alone(objective, patient).rows.any():
                    return


class _Released(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: list[torch.Tensor], *parameters: torch.Tensor) -> Any:
        context.gradients = gradients
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(context: Any, *scale: torch.Tensor) -> Any:
        return None, *(gradient * scale[0] for gradient in context.gradients)
