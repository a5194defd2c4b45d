"""One patient's scores: the module's own validation, run on copies as if they were alone in it."""

import inspect
import io
import logging
import warnings
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NoReturn

import torch
from monai.metrics import Cumulative
from torchmetrics import Metric

from medpriv.dpsgd.lightning.pipeline import Pipeline
from medpriv.dpsgd.lightning.takeover import PATIENT_HOOKS
from medpriv.dpsgd.lots import Patient
from medpriv.dpsgd.patching import patched
from medpriv.support.errors import MedprivError


class Scorer:
    """Runs ``validation_step`` and the hooks that read its results, and notes what they log."""

    def __init__(self, pipeline: Pipeline, names: Container[str]) -> None:
        self.pipeline, self._names, module = pipeline, names, pipeline.module
        # Taken now, because the real module is without them while it validates.
        self._hooks = tuple(getattr(module, name) for name in PATIENT_HOOKS)
        self._takes_index = len(inspect.signature(module.validation_step).parameters) > 1
        #: Every name that was logged.
        self.logged: set[str] = set()

    def scores(self, patient: Patient) -> dict[str, float]:
        pipeline, log = self.pipeline, _Log(self._names, self.logged)
        stand_ins = {id(vars(pipeline.module)["log"]): log}
        with _alone(), pipeline.copies(patient.seed, stand_ins) as copier, torch.no_grad():
            module = copier.named("self", pipeline.module)
            for metric in _metrics_in(pipeline.module):  # It may hold an earlier raw validation.
                copier(metric).reset()
            before, after, at_end = map(copier, self._hooks)
            for index, batch in enumerate(pipeline.transferred(copier, patient.batches)):
                before(batch, index)
                with pipeline.trainer.precision_plugin.val_step_context():
                    output = module.validation_step(batch, *[index] * self._takes_index)
                after(output, batch, index)
            log.compute_metrics()  # The hook may reset them.
            at_end()
            log.compute_metrics()
        return log.scores


class _Log:
    """Stands for ``LightningModule.log``, and reduces one patient's values as that would."""

    def __init__(self, names: Container[str], logged: set[str]) -> None:
        self._names, self._logged = names, logged
        self._values: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._metrics: dict[str, Metric] = {}
        self.scores: dict[str, float] = {}

    def __call__(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        names = [name, f"{name}_epoch"] if options.get("on_step") else [name]
        self._logged.update(names)
        for own in filter(self._names.__contains__, names):
            if isinstance(value, Metric):
                self._metrics[own] = value
            else:
                self._values[own].append((_number(own, value), options.get("batch_size") or 1))
                self.scores[own] = _reduced(self._values[own], options.get("reduce_fx", "mean"))

    def compute_metrics(self) -> None:
        while self._metrics:
            name, metric = self._metrics.popitem()
            self.scores[name] = _number(name, metric.compute())


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise MedprivError(f"The validation metric '{name}' must be one number.") from None


def _reduced(weighted: list[tuple[float, float]], how: Any) -> float:
    values, name = [value for value, _ in weighted], getattr(how, "__name__", how)
    if name in ("min", "max", "sum"):
        return float(getattr(torch, name)(torch.tensor(values)))
    return sum(value * weight for value, weight in weighted) / sum(w for _, w in weighted)


def _metrics_in(module: torch.nn.Module) -> Iterator[Any]:
    for part in module.modules():
        for value in (part, *vars(part).values()):
            if isinstance(value, Metric | Cumulative):
                yield value


@contextmanager
def _alone() -> Iterator[None]:
    """Keep metrics from gathering other processes' patients, and scores from getting out."""
    silence, level = io.StringIO(), logging.root.manager.disable
    logging.disable()
    try:
        with (
            patched(torch.distributed, "is_initialized", lambda: False),
            patched(torch, "save", _refuse_saving),
            redirect_stdout(silence),
            redirect_stderr(silence),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(level)


def _refuse_saving(*_: Any, **__: Any) -> NoReturn:
    raise MedprivError(
        "validation_step or a hook calls torch.save, so one patient's raw score could choose the "
        "weights that are kept. Let a ModelCheckpoint monitor one of validation_metrics instead."
    )
