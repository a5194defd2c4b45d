"""PUR with its defaults against constant noise levels at equal epsilon.

    python benchmarks/dpsgd_schedules.py logistic
    python benchmarks/dpsgd_schedules.py lgg --cases data/lgg/cases.csv

Each constant level runs for as many steps as the budget allows. The best is picked in hindsight,
which a private study could not do for free. That also picks the run's length, which matters more
than the noise's course. In `logistic`, PUR gets its length from public numbers: patients x mu /
√weights steps, where mu is the budget in Gaussian DP. Other columns show what length alone does.
"""

import argparse
import logging
import math
import warnings
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial
from itertools import product
from multiprocessing import get_context
from statistics import fmean

import numpy as np
import torch
from shared import add_study_arguments, dice_of, overrides_in
from sklearn import datasets
from torch.nn import functional

from medpriv.dpsgd.schedules import make_schedule
from medpriv.dpsgd.settings import Plan, Settings
from medpriv.privacy.accounting import gaussian_mu, plan_epsilon
from medpriv.privacy.events import Event
from medpriv.privacy.mechanism import Bound, Gaussian
from medpriv.privacy.randomness import Randomness
from medpriv.privacy.records import Position
from medpriv.site.workers import Workers
from medpriv.study.config_file import STOCK, load_config
from medpriv.support.errors import BudgetError

DELTA = 1e-5
RIDGE, SMOOTHNESS = 0.01, 0.26  # Rows have length 1, so the loss's curvature is at most 1/4.
STEP_SIZE = 1 / (2 * SMOOTHNESS)
LEVELS = {1: (4, 8, 16, 32), 8: (0.7, 1.4, 2.8, 5.6)}
SHORT = 20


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


def signed_rows(name: str) -> torch.Tensor:
    """Up to 200 standardised rows of length 1, each multiplied by its label's sign."""
    features, target = getattr(datasets, f"load_{name}")(return_X_y=True)
    features = (features - features.mean(0)) / (features.std(0) + 1e-9)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    signs = np.where(target > (target.max() - 1) / 2 + 0.25, 1, -1)
    return torch.tensor(
        np.random.default_rng(0).permutation(features * signs[:, None])[:200]
    ).float()


def loss_of(rows: torch.Tensor, weight: torch.Tensor) -> float:
    """Logistic regression with a ridge term, which makes its loss strongly convex."""
    return (functional.softplus(-rows @ weight).mean() + RIDGE / 2 * weight.square().sum()).item()


def gradients_of(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return RIDGE * weight - rows * torch.sigmoid(-rows @ weight)[:, None]


def loss_without_noise(rows: torch.Tensor, steps: int) -> float:
    weight = torch.zeros(rows.shape[1])
    for _ in range(steps):
        weight -= STEP_SIZE * gradients_of(rows, weight).mean(0)
    return loss_of(rows, weight)


def private_losses(rows: torch.Tensor, seeds: range, plan: Plan) -> list[float]:
    """Take the callback's steps, with its schedules and mechanism, but all rows at once."""
    first, losses, size = make_schedule(plan), [], rows.shape[1]
    for seed in seeds:
        schedule, weight, position = deepcopy(first), torch.zeros(size), Position()
        noise = Gaussian(Randomness(insecure_seed=seed), schedule.norm_share)
        while multiplier := schedule.multiplier(position, size):
            if not schedule.budget.admits(event := Event(1.0, multiplier), *position):
                raise BudgetError(f"{plan} overspends.")
            gradients = [gradients_of(rows, weight)[:, None]]
            (sums,) = noise.add(gradients, (1, size), Bound(), multiplier)
            schedule.observe(position.released, float(sums[-1]), multiplier)
            position = Position(position.released + 1, position.used + schedule.budget.share(event))
            weight -= STEP_SIZE * sums[:size] / len(rows)
        losses.append(loss_of(rows, weight))
    return losses


def logistic_row(seeds: range, name: str, epsilon: float) -> str:
    rows = signed_rows(name)
    (patients, size), least = rows.shape, loss_without_noise(rows, 500)

    def excess(steps: int, **options: object) -> np.ndarray:
        plan = Plan(Settings(epsilon=epsilon, delta=DELTA, **options), 1.0, steps, patients)
        return np.array(private_losses(rows, seeds, plan)) - least

    # What is left to descend falls as 1 / steps, and the noise's harm grows as steps / balance².
    balance = round(patients * gaussian_mu(epsilon, DELTA) / math.sqrt(size))
    lengths = [affordable_steps(1, level, epsilon) for level in LEVELS[epsilon]]
    constants = {steps: excess(steps, schedule="constant") for steps in lengths}
    best = min(constants, key=lambda steps: constants[steps].mean())
    pur = excess(balance)
    ratio = pur.mean() / constants[best].mean()
    error = np.std(pur - ratio * constants[best], ddof=1) / constants[best].mean()
    cells = (
        f"{constants[best].mean():.4f} ({best})",
        f"{pur.mean():.4f} ({balance})",
        f"{ratio:.2f} ± {error / math.sqrt(len(seeds)):.2f}",
        f"{excess(balance, schedule='constant').mean():.4f}",
        f"{excess(SHORT).mean():.4f}",
        f"{loss_without_noise(rows, SHORT) - least:.4f}",
        f"{excess(100, schedule='pur_literal', smoothness=SMOOTHNESS).mean():.4f}",
    )
    return f"| {name} | {epsilon} | {' | '.join(cells)} |"


def logistic(pool: ProcessPoolExecutor, seeds: range) -> None:
    print(
        "Mean excess loss (steps). The ratio has its standard error.\n"
        "| Set | Epsilon | Best constant | pur | Ratio | Constant, pur's steps | "
        f"pur, {SHORT} steps | No noise, {SHORT} steps | pur_literal |"
    )
    settings = product(("breast_cancer", "wine", "iris", "digits"), LEVELS)
    for row in pool.map(partial(logistic_row, seeds), *zip(*settings, strict=True)):
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["lgg", "logistic"])
    add_study_arguments(parser)
    parser.add_argument("--runs", type=int, help="by default 3 for lgg, and 40 for logistic")
    parser.add_argument("--first-seed", type=int, default=1000, help="of the noise in logistic")
    options = parser.parse_args()
    with ProcessPoolExecutor(Workers().count, get_context("spawn"), quiet) as pool:
        if options.problem == "lgg":
            lgg(pool, overrides_in(options), options.runs or 3)
        else:
            logistic(pool, range(options.first_seed, options.first_seed + (options.runs or 40)))


if __name__ == "__main__":
    main()
