"""A learning-rate schedule runs its course, or is refused before a step."""

import math

import pytest
import torch
from monai.optimizers import WarmupCosineSchedule
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader

from medpriv import MedprivError
from tests.dpsgd.support import Follower, nothing_was_charged, privacy, trainer

EPOCHS = 4


class Own(lr.LRScheduler):
    def __init__(self, optimizer, steps):
        self.steps = steps
        super().__init__(optimizer)

    def get_lr(self):
        return [1 - self.last_epoch / self.steps]


def warmed_up(optimizer, epoch, steps):
    parts = (
        lr.LinearLR(optimizer, total_iters=epoch),
        lr.CosineAnnealingLR(optimizer, steps - epoch),
    )
    return lr.SequentialLR(optimizer, parts, [epoch])


def chained(optimizer, epoch, steps):
    return lr.ChainedScheduler(
        [lr.ConstantLR(optimizer, 0.5, 2), lr.PolynomialLR(optimizer, steps)]
    )


#: Each is given the optimizer, and the steps in an epoch and in the run.
SCHEDULES = {
    "one cycle": lambda o, e, n: lr.OneCycleLR(o, 1, epochs=EPOCHS, steps_per_epoch=e),
    "cosine": lambda o, e, n: lr.CosineAnnealingLR(o, n),
    "linear": lambda o, e, n: lr.LinearLR(o, 1, 0, n),
    "polynomial": lambda o, e, n: lr.PolynomialLR(o, n - 1),
    "warmed up": warmed_up,
    "chained": chained,
    "steps": lambda o, e, n: lr.StepLR(o, e),
    "milestones": lambda o, e, n: lr.MultiStepLR(o, [n // 2, 3 * n // 4]),
    "restarts": lambda o, e, n: lr.CosineAnnealingWarmRestarts(o, e),
    "cyclic": lambda o, e, n: lr.CyclicLR(o, 0.1, 1, e),
    "lambda cosine": lambda o, e, n: lr.LambdaLR(o, lambda s: 1 + math.cos(math.pi * s / n)),
    "lambda power": lambda o, e, n: lr.LambdaLR(o, lambda s: (1 - s / n) ** 0.9),
    "lambda stairs": lambda o, e, n: lr.LambdaLR(o, lambda s: 0.5 ** (s // e)),
    "MONAI's": lambda o, e, n: WarmupCosineSchedule(o, 2, n),
    "own class": lambda o, e, n: Own(o, n),
}


class Scheduled(Follower):
    def __init__(self, make, epoch=None, interval="step"):
        super().__init__()
        self.make, self.epoch, self.interval, self.rates = make, epoch, interval, []

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        epoch = self.epoch or self.trainer.estimated_stepping_batches // EPOCHS
        scheduler = self.make(optimizer, epoch, epoch * EPOCHS)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]

    def on_train_batch_start(self, *_):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])


def fit(module, batches, epoch, **options):
    """Train on a loader of this many batches, with this many private steps in an epoch."""
    ids = [index % 6 for index in range(2 * batches)]
    callback = privacy(seed=0, patient_ids=ids, sampling_rate=1 / epoch, ledger="site.ledger")
    fitter = trainer(callback, **{"max_steps": -1, "max_epochs": EPOCHS} | options)
    fitter.fit(module, DataLoader(torch.ones(2 * batches, 12), batch_size=2))
    return module.rates


def rates_without_privacy(make, epoch):
    plain = trainer(max_steps=-1, max_epochs=EPOCHS)
    plain.fit(module := Scheduled(make, epoch), DataLoader(torch.ones(epoch, 12)))
    return module.rates


@pytest.mark.parametrize(("batches", "epoch"), [(24, 3), (7, 3), (3, 11)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_sized_by_the_loader_is_refused_before_any_charge(name, batches, epoch):
    with pytest.raises(MedprivError, match="estimated_stepping_batches"):
        fit(Scheduled(SCHEDULES[name], batches), batches, epoch)
    assert nothing_was_charged()


@pytest.mark.parametrize(("batches", "asked"), [(24, True), (3, True), (12, False), (3, False)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_sized_by_the_run_takes_its_course(name, batches, asked):
    rates = fit(Scheduled(SCHEDULES[name], None if asked else 6), batches, 6)
    assert rates == rates_without_privacy(SCHEDULES[name], 6)


@pytest.mark.parametrize(("batches", "refused"), [(24, True), (5, False)])
def test_a_warm_up_sized_by_the_loader_must_end_within_the_run(batches, refused):
    module = Scheduled(lambda o, e, n: lr.LambdaLR(o, lambda s: min(1, (s + 1) / e)), batches)
    if refused:
        with pytest.raises(MedprivError, match="estimated_stepping_batches"):
            fit(module, batches, 3)
    else:
        assert fit(module, batches, 3)[-1] == 1


@pytest.mark.parametrize(("name", "steps"), [("cosine", 6), ("one cycle", 6), ("one cycle", 97)])
def test_max_steps_that_differs_from_the_schedule_is_refused(name, steps):
    with pytest.raises(MedprivError, match="estimated_stepping_batches"):
        fit(Scheduled(SCHEDULES[name], 24), 24, 3, max_steps=steps, max_epochs=-1)
    assert nothing_was_charged()


def test_max_steps_may_be_the_schedules_length():
    rates = fit(Scheduled(SCHEDULES["one cycle"], 5), 5, 3, max_steps=20, max_epochs=-1)
    assert rates == rates_without_privacy(SCHEDULES["one cycle"], 5)


def test_a_schedule_by_epochs_is_left_alone():
    module = Scheduled(lambda o, e, n: lr.LinearLR(o, 1, 0, EPOCHS), 24, "epoch")
    assert fit(module, 24, 1) == pytest.approx([1, 0.75, 0.5, 0.25])


def test_a_module_that_asked_for_the_runs_length_is_not_suspected_for_a_round_number():
    def make(optimizer, epoch, steps):
        return lr.StepLR(optimizer, steps - 10)  # Twice the loader's length, by chance.

    assert fit(Scheduled(make), 7, 6) == pytest.approx([1] * 14 + [0.1] * 10)
