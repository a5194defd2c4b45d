"""Refusing a learning-rate schedule that was sized by the loader's length.

Under the callback an epoch has ``round(1 / sampling_rate)`` steps. A schedule is not stretched to
fit, since its shape would then follow from the number of items, which is private.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lightning import Trainer
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

from medpriv.support.errors import MedprivError

_MOST_STEPS_TRIED = 10**6
_SHARES = (1 / 2, 1 / 3, 1 / 4, 1 / 5, 1 / 10)
#: An ``end`` finishes a decay, a ``drop`` happens once and a ``period`` repeats. A ``turn`` is any
#: other change of course, and a ``guess`` is a setting of a scheduler that we do not know.
_Kind = Literal["end", "turn", "drop", "period", "guess"]


class _Landmark(NamedTuple):
    """A step at which a schedule does something. Its part of the schedule begins at ``start``."""

    kind: _Kind
    length: int
    start: int = 0

    @property
    def step(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class _Lengths:
    """The steps of the private run, and those that the same Trainer would take without privacy."""

    run: int
    epoch: int
    #: A loader's length as users work it out, with the plain run's length for each.
    plain: dict[int, int]
    #: The module asked the Trainer for the run's length while it made its schedule.
    was_asked: bool

    def misfit(self, marks: list[_Landmark]) -> _Landmark | None:
        for mark in marks:
            fits = any(abs(steps - self.run) <= 1 for steps in (mark.step, mark.length))
            if not fits and any(self._follows(mark, marks, *pair) for pair in self.plain.items()):
                return mark
        return None

    def _follows(self, mark: _Landmark, marks: list[_Landmark], epoch: int, run: int) -> bool:
        """Tell whether a landmark suits a plain ``epoch`` and ``run``, and not the private ones."""
        is_late = mark.step > self.run
        at_the_end = run != self.run and abs(mark.step - run) <= (mark.kind != "guess")
        is_end = mark.kind in ("end", "guess")
        if at_the_end and (is_late or (is_end and not self.was_asked)):
            return True
        if self.was_asked or epoch == self.epoch or mark.kind == "guess":
            return False
        in_epochs = epoch > 1 and mark.length % epoch == 0
        if is_late:
            return mark.step <= run or (is_end and in_epochs and mark.step > 2 * self.run)
        # An early landmark is reached, so only the roundness of its number gives it away.
        if run == self.run or mark.step > run or mark.kind == "turn":
            return False
        if mark.kind == "drop":
            drops = [other.length for other in marks if other.kind == "drop"]
            is_cut_short = max(drops) < run < self.run and 2 * max(drops) < self.run
            shares = {int(run * share) for share in (*_SHARES, 2 / 3, 0.6, 0.7, 0.75, 0.8, 0.9)}
            suits_plain = all(drop % epoch == 0 or drop in shares for drop in drops)
            return is_cut_short and suits_plain and not all(self._is_round(d, epoch) for d in drops)
        return in_epochs and not self._is_round(mark.length, epoch)

    def _is_round(self, steps: int, plain_epoch: int) -> bool:
        """Tell whether these steps could as well have been worked out from the private run."""
        in_private_epochs = steps % self.epoch == 0 and plain_epoch % self.epoch != 0
        return in_private_epochs or any(steps == int(self.run * share) for share in _SHARES)


def check_schedules(
    trainer: Trainer, loader: DataLoader[Any], copy: Callable[[Any], Any], *, was_asked: bool
) -> None:
    """``copy`` gives a throwaway copy of a function of the user's, which may then be called."""
    run, epoch = int(trainer.estimated_stepping_batches), int(trainer.num_training_batches)
    lengths = _Lengths(run, epoch, _plain_lengths(trainer, loader), was_asked)
    horizon = min(max(run, *lengths.plain.values()) + 2, _MOST_STEPS_TRIED)
    for config in trainer.lr_scheduler_configs:
        if config.interval != "step" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            continue
        scheduler, every = config.scheduler, config.frequency
        marks = [
            _Landmark(kind, length * every, start * every)
            for kind, length, start in _landmarks(scheduler, copy, horizon)
        ]
        misfit = lengths.misfit(marks)
        # This one raises an error when it is stepped past its end, whatever it was sized by.
        if isinstance(scheduler, schedulers.OneCycleLR):
            left = (run - trainer.global_step) // every
            misfit = marks[0] if scheduler.last_epoch + left > scheduler.total_steps else misfit
        if misfit:
            raise MedprivError(
                f"The learning-rate schedule ({type(scheduler).__name__}) is laid out for other "
                f"steps than this run's {run}: it changes course at step {misfit.step}. Under "
                f"DifferentialPrivacy an epoch has {epoch} step(s), whatever len(loader) is. Size "
                "the schedule by self.trainer.estimated_stepping_batches in configure_optimizers."
            )


def _plain_lengths(trainer: Trainer, loader: DataLoader[Any]) -> dict[int, int]:
    items, limit = len(loader.dataset), trainer.limit_train_batches  # type: ignore[arg-type]
    wholes = {len(loader), math.ceil(len(loader) / trainer.world_size)}
    if (size := loader.batch_size) and math.ceil(items / size) == len(loader):
        wholes.add(items // size or 1)
    most, epochs = trainer.max_steps, -1 if trainer.max_epochs is None else trainer.max_epochs
    lengths = {}
    for whole in wholes:
        epoch = min(whole, limit) if isinstance(limit, int) else int(whole * limit)
        lengths[whole] = min(n * each for n, each in ((most, 1), (epochs, epoch)) if n >= 0)
    return lengths


def _landmarks(scheduler: Any, copy: Callable[[Any], Any], horizon: int) -> Iterator[_Landmark]:
    match scheduler:
        case schedulers.SequentialLR():
            starts, ends = [0, *scheduler._milestones], [*scheduler._milestones, math.inf]
            yield from (_Landmark("turn", start) for start in starts[1:])
            for part, start, end in zip(scheduler._schedulers, starts, ends, strict=True):
                marks = (m._replace(start=start + m.start) for m in _landmarks(part, copy, horizon))
                yield from (mark for mark in marks if mark.step <= end)
        case schedulers.ChainedScheduler():
            for part in scheduler._schedulers:
                yield from _landmarks(part, copy, horizon)
        case schedulers.OneCycleLR():
            yield _Landmark("end", scheduler.total_steps)
        case schedulers.CosineAnnealingLR():
            yield _Landmark("end", scheduler.T_max)
        case schedulers.PolynomialLR():
            yield _Landmark("end", scheduler.total_iters)
        case schedulers.LinearLR():
            falls = scheduler.end_factor < scheduler.start_factor
            yield _Landmark("end" if falls else "turn", scheduler.total_iters)
        case schedulers.ConstantLR():
            yield _Landmark("turn", scheduler.total_iters)
        case schedulers.MultiStepLR():
            yield from (_Landmark("drop", step) for step in scheduler.milestones)
        case schedulers.StepLR():
            yield _Landmark("period", scheduler.step_size)
        case schedulers.CosineAnnealingWarmRestarts():
            yield _Landmark("period", scheduler.T_0)
        case schedulers.CyclicLR():
            yield _Landmark("period", round(scheduler.total_size))
        case schedulers.LambdaLR():
            for share in dict.fromkeys(scheduler.lr_lambdas):
                with suppress(Exception):  # It need not be defined beyond its end.
                    yield from _traced(copy(share), horizon)
        case _:  # Any whole number among its settings may be its length.
            settings = {n: v for n, v in vars(scheduler).items() if type(v) is int}
            counters = ("last_epoch", "_step_count")
            yield from (_Landmark("guess", v) for n, v in settings.items() if n not in counters)


def _traced(share: Callable[[int], float], horizon: int) -> Iterator[_Landmark]:
    """Follow a curve past its warm-up, to its first drop or the end of its decay."""
    now, rises, falls = share(0), 0, 0
    for step in range(horizon):
        before, now = now, share(step + 1)
        if rises and now <= before:
            yield _Landmark("turn", step)
        if falls and now >= before:
            yield _Landmark("end" if falls > 1 else "period", step)
            return
        if now <= 0 < before:
            yield _Landmark("end", step + 1)
            return
        rises, falls = (rises + 1) * (now > before), (falls + 1) * (now < before)
