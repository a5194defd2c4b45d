"""The user's way from a batch to its loss, followed on copies of their objects."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.utilities.model_helpers import is_overridden

from medpriv.dpsgd.cohort import Cohort, datasets_in
from medpriv.dpsgd.known_networks import layers_of
from medpriv.dpsgd.lightning.blanks import BLANKS
from medpriv.dpsgd.lightning.code_copies import Uncopyable
from medpriv.dpsgd.lightning.copies import Copier, Surroundings
from medpriv.dpsgd.own_code import package
from medpriv.dpsgd.seeding import find_generators, is_users, reseed
from medpriv.support.errors import MedprivError

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
#: Parts of the names of a process group's methods that exchange values.
_EXCHANGES = ("reduce", "gather", "scatter", "broadcast", "alltoall", "to_all", "send", "recv")


class Pipeline:
    """The batch hooks of the module or DataModule, and then ``training_step``."""

    def __init__(self, trainer: Trainer, module: LightningModule, muted: set[str]) -> None:
        """The names of the metrics that a step tries to log are added to ``muted``."""
        self.module, self.trainer, self._muted = module, trainer, muted
        data = vars(trainer).get("datamodule")
        self._owners = [data if is_overridden(hook, data) else module for hook in _BATCH_HOOKS]
        self._takes_index = len(inspect.signature(module.training_step).parameters) > 1
        # A library's global generators are not copied, so they are reseeded.
        self._generators = find_generators([module, *self._owners])
        bases = (base for owner in (module, *self._owners) for base in type(owner).__mro__)
        homes = {base.__module__ for base in bases if issubclass(base, DataHooks)}
        packages = {package(home) for home in homes if is_users(home)}
        self.around = Surroundings(BLANKS, packages)
        self.batch_index = 0
        #: Is given all the weights that a rehearsal reached, wherever they are kept.
        self.check_weights: Callable[[list[torch.Tensor]], None] = lambda weights: None
        self._cohorts: list[Cohort] = []

    def keep_from(self, cohort: Cohort) -> None:
        """Let no step read the patients' dataset, or what loading them leaves behind."""
        self._cohorts.append(cohort)
        datasets = (part for each in self._cohorts for part in datasets_in(each.loader.dataset))
        self.around.cohort = set(map(id, datasets))
        self.around.changed_by_loading = {
            key: name for each in self._cohorts for key, name in each.changed_by_loading.items()
        }

    def versions(self) -> list[tuple[int, int]]:
        """Return what changes when a tensor of the real module does."""
        tables = (own for at in layers_of(self.module) for own in (at._parameters, at._buffers))
        return [(id(t), t._version) for table in tables for t in table.values() if t is not None]

    def optimized(self) -> list[torch.Tensor]:
        """Return the weights that the optimizer holds now. Others would waste the clip norm."""
        groups = (group for each in self.trainer.optimizers for group in each.param_groups)
        held = {id(weight): weight for group in groups for weight in group["params"]}
        own = [held.pop(id(weight)) for weight in self.module.parameters() if id(weight) in held]
        if not any(weight.requires_grad for weight in own):
            raise MedprivError(
                "The module has no trainable parameters that its optimizer holds. Make the "
                "optimizer from self.parameters() in configure_optimizers."
            )
        return [*own, *held.values()]

    def reseed(self, seed: int) -> None:
        reseed(seed, self._generators, self.module.device)

    @contextmanager
    def copies(self, seed: int, stand_ins: Mapping[int, Any] | None = None) -> Iterator[Copier]:
        self.reseed(seed)
        muted = {id(vars(self.module)["log"]): lambda name, *_, **__: self._muted.add(name)}
        copier = Copier(seed, self.around, {**muted, **(stand_ins or {})})
        try:
            with copier, torch.enable_grad(), _without_exchanges(self.trainer.world_size):
                yield copier
                if self.around.every_branch:
                    self.check_weights([real for real, _ in copier.parameters])
        except Uncopyable as error:
            raise MedprivError(
                f"DifferentialPrivacy runs each patient's step on copies of the module and of the "
                f"global variables that it uses, but {error} cannot be copied. Keep it out of "
                "training_step, the batch hooks and the layers."
            ) from error

    def transferred(self, copier: Copier, batches: list[Any]) -> Iterator[Any]:
        """Yield a patient's batches as a step gets them."""
        before, transfer, after = (
            getattr(copier.named("datamodule", owner), hook)
            for owner, hook in zip(self._owners, _BATCH_HOOKS, strict=True)
        )
        for batch in batches:
            # The batch is copied too: it may share objects with the dataset or other patients.
            batch = before(self.trainer.precision_plugin.convert_input(copier.batch(batch)), 0)
            yield after(transfer(batch, self.module.device, 0), 0)

    def losses(self, copier: Copier, batches: list[Any]) -> Iterator[torch.Tensor]:
        """Yield the parts of a patient's mean loss over their batches."""
        module, precision = copier.named("self", self.module), self.trainer.precision_plugin
        index = (self.batch_index,) if self._takes_index else ()
        for batch in self.transferred(copier, batches):
            with precision.train_step_context():
                output = module.training_step(batch, *index)
            loss = output["loss"] if isinstance(output, Mapping) else output
            if loss is not None and loss.requires_grad:
                yield loss if len(batches) == 1 else loss / len(batches)


@contextmanager
def _without_exchanges(processes: int) -> Iterator[None]:
    """Each process has another patient at hand. Any spelling of an exchange ends in these."""
    if processes == 1:
        yield
        return
    group = torch.distributed.ProcessGroup
    real = {n: own for n, own in vars(group).items() if any(x in n for x in _EXCHANGES)}
    for name in real:
        setattr(group, name, _refuse_exchange)
    try:
        yield
    finally:
        for name, own in real.items():
            setattr(group, name, own)


def _refuse_exchange(*_: Any, **__: Any) -> NoReturn:
    raise MedprivError(
        "training_step or a hook exchanges values through torch.distributed, which would mix the "
        "patients of several processes. Remove that: the callback adds up over the processes."
    )
