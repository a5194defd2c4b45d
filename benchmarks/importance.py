"""Importance sampling beside uniform sampling.

    python benchmarks/importance.py kmeans
    python benchmarks/importance.py lgg --cases data/lgg/cases.csv

``kmeans`` clusters 50,000 generated records with heavy-tailed lengths, and gives the median excess
of its cost over that of k-means without noise from the same start.
"""

import argparse
from collections.abc import Iterable, Iterator
from itertools import product
from statistics import fmean
from unittest import mock

import numpy as np
from shared import add_study_arguments, dice_of, overrides_in, throwaway
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin_min

from medpriv import private_kmeans
from medpriv.dpsgd.gradients import Block, Objective
from medpriv.dpsgd.lots import Patient
from medpriv.study.config_file import STOCK, load_config

RECORDS, SIZE, CLUSTERS, ITERATIONS = 50_000, 8, 10, 5
SAMPLERS = ("uniform", "coreset", "constrained")


def kmeans(repeats: int) -> None:
    rng = np.random.default_rng(0)
    middles = rng.normal(size=(CLUSTERS, SIZE)) * rng.lognormal(0, 0.5, (CLUSTERS, 1))
    drawn = middles[rng.integers(CLUSTERS, size=RECORDS + 1000)] + 0.5 * rng.standard_t(
        4, (RECORDS + 1000, SIZE)
    )
    public, records = np.split(drawn, [1000])
    bound = np.quantile(np.linalg.norm(public, axis=1), 0.99)
    starts = [rng.permutation(public)[:CLUSTERS] for _ in range(repeats)]

    def cost(centres: np.ndarray) -> float:
        return np.mean(pairwise_distances_argmin_min(records, centres)[1] ** 2)

    plain = [
        cost(KMeans(CLUSTERS, init=s, max_iter=ITERATIONS).fit(records).cluster_centers_)
        for s in starts
    ]
    print(f"| Epsilon | Sample | {' | '.join(SAMPLERS)} |")
    for epsilon, sample in product((0.3, 1, 3, 10), (1000, 5000, 25000)):
        cells = []
        for sampler in SAMPLERS:
            with throwaway() as folder:
                options = {
                    "sampler": sampler,
                    "sampling_rate": sample / RECORDS,
                    "public_records": public,
                }
                options |= {"epsilon": epsilon, "bound": bound, "iterations": ITERATIONS}
                costs = [
                    cost(private_kmeans(records, s, ledger=folder / "a", **options).centres)
                    for s in starts
                ]
            cells.append(f"{np.median(np.divide(costs, plain)) - 1:.1%}")
        print(f"| {epsilon} | {sample} | {' | '.join(cells)} |", flush=True)


def counted_study(overrides: dict[str, object]) -> tuple[float, int]:
    """Return a run's Dice, and how many patients' gradients it computed."""
    gradients, sizes = Objective.gradients, []

    def counting(objective: Objective, lot: Iterable[Patient]) -> Iterator[Block]:
        for block in gradients(objective, lot):
            sizes.append(len(block.rows))
            yield block

    with mock.patch.object(Objective, "gradients", counting):
        return dice_of("lgg_dpsgd", overrides)["test"], sum(sizes)


def lgg(given: dict[str, object], repeats: int, clip_norm: float) -> None:
    importance = {"dpsgd.sampling": "importance", "dpsgd.max_grad_norm": clip_norm}
    fewer = round(0.7 * load_config(STOCK / "lgg_dpsgd.yaml", given).model.training.steps)
    plans = {
        "uniform": {},
        f"uniform, {fewer} steps": {"model.training.steps": fewer},
        "importance": importance,
    }
    for name, plan in plans.items():
        runs = [counted_study(given | plan) for _ in range(repeats)]
        dice, evaluations = zip(*runs, strict=True)
        each = ", ".join(f"{value:.3f}" for value in dice)
        print(f"| {name} | {fmean(evaluations):.0f} | {fmean(dice):.3f} ({each}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["kmeans", "lgg"])
    add_study_arguments(parser)
    parser.add_argument("--repeats", type=int, help="by default 20 for kmeans and 3 for lgg")
    parser.add_argument("--clip-norm", type=float, default=0.8)
    options = parser.parse_args()
    if options.problem == "kmeans":
        kmeans(options.repeats or 20)
    else:
        lgg(overrides_in(options), options.repeats or 3, options.clip_norm)


if __name__ == "__main__":
    main()
