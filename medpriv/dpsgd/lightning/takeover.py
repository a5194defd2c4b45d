"""Every use of Lightning's private attributes.

Lightning's loop is fed empty ``Step`` markers, so hooks and other callbacks never see a lot. Its
training step is replaced by the private one, which loads the patients itself. So is its
validation step, if validation is private.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import reduce
from pathlib import Path
from typing import Any, NoReturn

import lightning
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader

from medpriv.dpsgd.patching import patched
from medpriv.support.errors import MedprivError

_TRAINER_METHODS = {
    "fit_loop._data_source.dataloader": [],
    "strategy.training_step": ["args", "kwargs"],
    "strategy.validation_step": ["args", "kwargs"],
    "fit_loop.epoch_loop.val_loop._data_source.dataloader": [],
    "strategy.batch_to_device": ["batch", "device", "dataloader_idx"],
    "lightning_module._on_before_batch_transfer": ["batch", "dataloader_idx"],
}
_TRAINER_ATTRIBUTES = (
    "fit_loop.min_epochs",
    "fit_loop.epoch_loop.min_steps",
    "fit_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "_checkpoint_connector.dump_checkpoint",
)
#: The module's hooks that read what ``validation_step`` got or gave.
PATIENT_HOOKS = ("on_validation_batch_start", "on_validation_batch_end", "on_validation_epoch_end")


class Step:
    """What hooks get in place of a batch."""

    def __getitem__(self, key: object) -> NoReturn:
        raise MedprivError(
            "Under DifferentialPrivacy only training_step sees the batch, or validation_step. A "
            "hook or callback tried to read it; remove that."
        )


class _Epoch:
    """Stands for the user's loader. Hooks can read its settings, but get no batch from it."""

    def __init__(self, steps: int, loader: DataLoader[Any], *, was_asked: bool) -> None:
        self._steps, self._loader = steps, loader
        #: It was made before the optimizers were, so its length may have sized a schedule.
        self.was_asked = was_asked

    def __getattr__(self, name: str) -> Any:
        # Lightning would save the state of a loader that offers one.
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Step]:
        return (Step() for _ in range(self._steps))


class Takeover:
    """Holds the training loop from ``setup`` until ``close``."""

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        *,
        epoch: Callable[[], tuple[int, DataLoader[Any]]],
        private_step: Callable[[int], Any],
        validate: bool,
    ) -> None:
        """``epoch`` returns the steps in an epoch, and the user's loader."""
        _check_internals(trainer)
        self._trainer, self._module, self._is_validation_public = trainer, module, validate
        self.log = module.log
        #: The names of the metrics that the module tried to log from private data.
        self.muted: set[str] = set()
        source = trainer.fit_loop._data_source
        self.their_loader = source.dataloader
        trainer.fit_loop._combined_loader = None  # Drop a loader that was set up before us.
        self._patches = ExitStack()
        earlier = trainer.optimizers
        self._patch(
            source, "dataloader", lambda: _Epoch(*epoch(), was_asked=trainer.optimizers is earlier)
        )
        self._patch(trainer.strategy, "training_step", lambda *_: private_step(self._batch_index))
        transfers = (trainer.strategy, "batch_to_device"), (module, "_on_before_batch_transfer")
        for owner, name in transfers:
            self._patch(owner, name, _skipping_steps(getattr(owner, name)))
        # A bound method would drag this object into every deep copy of the module.
        self._patch(module, "log", lambda *words, **options: self._log_if_public(*words, **options))
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self.their_validation_loader = self._loop._data_source.dataloader
        if not validate:
            self._patch(trainer, "limit_val_batches", 0)

    def validate_privately(
        self,
        loader: DataLoader[Any],
        has_room: Callable[[], bool],
        means: Callable[[], dict[str, float]],
    ) -> None:
        """Make each validation one step, which logs ``means``. The sanity check always runs."""
        trainer, loop, their_run = self._trainer, self._loop, self._loop.run

        def step(*_: Any) -> None:
            for name, mean in means().items():
                self.log(name, mean, prog_bar=True, batch_size=1, sync_dist=True)

        def run() -> Any:
            with ExitStack() as hooks:  # They run on each patient's copy instead.
                for name in PATIENT_HOOKS:
                    hooks.enter_context(patched(self._module, name, _nothing))
                return their_run() if has_room() else []

        loop._combined_loader = None
        self._patch(loop, "run", run)
        self._patch(loop._data_source, "dataloader", lambda: _Epoch(1, loader, was_asked=False))
        self._patch(trainer.strategy, "validation_step", step)
        self._patch(trainer, "limit_val_batches", 1)
        self._patch(trainer, "num_sanity_val_steps", 1)

    def close(self) -> None:
        self._patches.close()

    def save_checkpoint(self, path: Path) -> None:
        """Unlike the Trainer's own, this waits for no other process: they may have died."""
        checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        self._trainer.strategy.save_checkpoint(checkpoint, path)

    def stop(self) -> None:
        """End the fit now, whatever minimum length was asked for."""
        self._trainer.should_stop = True
        self._patch(self._trainer.fit_loop, "min_epochs", None)
        self._patch(self._trainer.fit_loop.epoch_loop, "min_steps", None)

    @property
    def _batch_index(self) -> int:
        return self._trainer.fit_loop.epoch_loop.batch_idx

    def _patch(self, owner: object, name: str, replacement: object) -> None:
        self._patches.enter_context(patched(owner, name, replacement))

    def _log_if_public(self, name: str, *arguments: Any, **options: Any) -> None:
        trainer = self._trainer
        if self._is_validation_public and (trainer.validating or trainer.sanity_checking):
            self.log(name, *arguments, **options)
        else:
            self.muted.add(name)


def callbacks_of(trainer: Trainer) -> list[Any]:
    return list(vars(trainer)["callbacks"])


def _nothing(*_: Any) -> None:
    """Takes the place of a hook."""


def _skipping_steps(transfer: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(batch: Any, *arguments: Any, **options: Any) -> Any:
        return batch if isinstance(batch, Step) else transfer(batch, *arguments, **options)

    return wrapper


def _check_internals(trainer: Trainer) -> None:
    for path in (*_TRAINER_METHODS, *_TRAINER_ATTRIBUTES):
        with suppress(AttributeError, TypeError):
            found: Any = reduce(getattr, path.split("."), trainer)
            if path in _TRAINER_ATTRIBUTES:
                continue
            if list(inspect.signature(found).parameters) == _TRAINER_METHODS[path]:
                continue
        raise MedprivError(
            f"Trainer.{path} is not as medpriv expects in Lightning {lightning.__version__}, so "
            "training could not be made private. Install Lightning 2.6."
        )
