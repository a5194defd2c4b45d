"""PUR with its defaults against constant noise levels at equal epsilon.

    python benchmarks/dpsgd_schedules.py logistic
    python benchmarks/dpsgd_schedules.py lgg --cases data/lgg/cases.csv

Each constant level runs for as many steps as the budget allows. The best is picked in hindsight,
which a private study could not do for free.
"""

import argparse
import logging
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import fmean

import numpy as np
import torch
from lightning import LightningModule
from shared import add_study_arguments, dice_of, overrides_in, throwaway
from sklearn import datasets
from torch.nn import functional
from torch.utils.data import DataLoader

from medpriv import DifferentialPrivacy
from medpriv.models.training import fit
from medpriv.privacy.accounting import plan_epsilon
from medpriv.privacy.events import Event
from medpriv.site.workers import Workers
from medpriv.study.config_file import STOCK, load_config

DELTA = 1e-5
RIDGE, SMOOTHNESS = 0.01, 0.26  # Rows have length 1, so the loss's curvature is at most 1/4.


def affordable_steps(rate: float, multiplier: float, epsilon: float) -> int:
    low, high = 0, 2**14
    while high - low > 1:
        middle = (low + high) // 2
        fits = plan_epsilon((Event(rate, multiplier, middle),), DELTA) <= epsilon
        low, high = (middle, high) if fits else (low, middle)
    return low


def quiet() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def lgg(pool: ProcessPoolExecutor, given: dict[str, object], runs: int) -> None:
    config = load_config(STOCK / "lgg_dpsgd.yaml", given)
    plans: dict[str, dict[str, object]] = {f"pur, {config.model.training.steps} steps": {}}
    for multiplier in (1.0, 1.5, 2.25, 3.4, 5.0):
        steps = affordable_steps(config.dpsgd.sampling_rate, multiplier, config.privacy.epsilon)
        plan = {"dpsgd.schedule": "constant", "model.training.steps": steps}
        plans[f"constant {multiplier}, {steps} steps"] = plan
    results = pool.map(
        partial(dice_of, "lgg_dpsgd"), [given | p for p in plans.values() for _ in range(runs)]
    )
    for name in plans:
        dice = [next(results)["test"] for _ in range(runs)]
        print(f"{name}: Dice {fmean(dice):.3f} ({', '.join(f'{d:.3f}' for d in dice)})", flush=True)


class Logistic(LightningModule):
    """Logistic regression with a ridge term, which makes its loss strongly convex."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(features))

    def training_step(self, rows: torch.Tensor, batch_index: int) -> torch.Tensor:
        return (
            functional.softplus(-rows @ self.weight).mean() + RIDGE / 2 * self.weight.square().sum()
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1 / (2 * SMOOTHNESS))


def signed_rows(name: str) -> torch.Tensor:
    """Up to 200 standardised rows of length 1, each multiplied by its label's sign."""
    features, target = getattr(datasets, f"load_{name}")(return_X_y=True)
    features = (features - features.mean(0)) / (features.std(0) + 1e-9)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    signs = np.where(target > (target.max() - 1) / 2 + 0.25, 1, -1)
    return torch.tensor(
        np.random.default_rng(0).permutation(features * signs[:, None])[:200]
    ).float()


def excess_loss(name: str, plan: tuple[float, int, dict[str, object]]) -> float:
    epsilon, steps, options = plan
    rows = signed_rows(name)
    module, best = Logistic(rows.shape[1]), Logistic(rows.shape[1])
    with throwaway():
        callback = DifferentialPrivacy(epsilon, DELTA, patient_ids=range(len(rows)), **options)
        fit(module, DataLoader(rows, len(rows)), steps, accelerator="cpu", callbacks=[callback])
    optimizer = best.configure_optimizers()
    for _ in range(500):
        optimizer.zero_grad()
        best.training_step(rows, 0).backward()
        optimizer.step()
    return (module.training_step(rows, 0) - best.training_step(rows, 0)).item()


def logistic(pool: ProcessPoolExecutor, runs: int) -> None:
    print("Excess loss. | Set | Epsilon | pur | pur_literal | Best constant | Worst constant |")
    for name in ("breast_cancer", "wine", "iris", "digits"):
        for epsilon, levels in ((1, (4, 8, 16, 32)), (8, (0.7, 1.4, 2.8, 5.6))):
            plans = [
                (epsilon, 20, {}),
                (epsilon, 100, {"schedule": "pur_literal", "smoothness": SMOOTHNESS}),
                *(
                    (epsilon, affordable_steps(1, z, epsilon), {"schedule": "constant"})
                    for z in levels
                ),
            ]
            results = pool.map(partial(excess_loss, name), [p for p in plans for _ in range(runs)])
            pur, literal, *constants = (fmean(next(results) for _ in range(runs)) for _ in plans)
            cells = (f"{loss:.4f}" for loss in (pur, literal, min(constants), max(constants)))
            print(f"| {name} | {epsilon} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["lgg", "logistic"])
    add_study_arguments(parser)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with ProcessPoolExecutor(Workers().count, get_context("spawn"), quiet) as pool:
        if options.problem == "lgg":
            lgg(pool, overrides_in(options), options.runs)
        else:
            logistic(pool, options.runs)


if __name__ == "__main__":
    main()
