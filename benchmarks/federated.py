"""Studies across sites.

    python benchmarks/federated.py files --cases data/lgg/cases.csv
    python benchmarks/federated.py compression --cases data/lgg/cases.csv
    python benchmarks/federated.py allocation

``files`` runs PATE by files, each site in its own process and folder. ``compression`` trains with
and without compressed updates on the same seeded noise, which is not private. ``allocation``
compares dynamic and constant noise on a lasso problem.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from shared import add_study_arguments, dice_in, overrides_in, seeded_noise, throwaway

from medpriv import run_study
from medpriv.methods.federated.proximal import ProximalStep
from medpriv.methods.federated.settings import RoundSettings, StepSettings
from medpriv.models.network import count_weights
from medpriv.models.settings import NetworkSpec
from medpriv.rounds.plan import Plan, Request, Stage
from medpriv.study.config_file import STOCK, load_config
from medpriv.study.split import split_study
from medpriv.volumes.scans import Task

SITES, PATIENTS, FEATURES, L1, STEP = 2, 200, 8, 0.05, 0.1


def medpriv(*arguments: object) -> None:
    command = [sys.executable, "-m", "medpriv", *map(str, arguments)]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def by_files(given: dict[str, Any], folder: Path, run: int) -> dict[str, float]:
    config = load_config(STOCK / "lgg_pate.yaml", given | {"output": folder / "run"})
    sites = [folder / "sites" / name for name in split_study(config, folder).sites]
    medpriv(*(coordinate := ["coordinate", "--config", folder / "coordinator.yaml"]))
    request, answers = folder / "run/request.medpriv", [site / "answer.medpriv" for site in sites]

    def answer(path: Path) -> None:
        medpriv("site", request, "--config", path.with_name("site.yaml"), "--output", path)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(answer, answers))
    medpriv(*coordinate, "--answers", *answers)
    large = count_weights(NetworkSpec(), config.data.task(config.data.channels))
    size = max(path.stat().st_size for path in answers)
    return {
        **{f"{name} Dice": dice for name, dice in dice_in(folder / "run").items()},
        "request bytes": request.stat().st_size,
        "answer bytes": size,
        "200 large uploads / answer": 200 * 4 * large / size,
    }


def compression(given: dict[str, Any], folder: Path, run: int) -> dict[str, float]:
    results = {}
    for name, compress in (("compressed", True), ("float32", False)):
        overrides = given | {"seed": run, "federated.compress": compress}
        with throwaway(), seeded_noise(run):
            release = run_study("lgg_federated", folder / name, overrides)
        sites = release.statement["sites"].values()
        results[f"{name} Dice"] = dice_in(folder / name)["test"]
        results[f"{name} bytes a site"] = max(site["bytes_sent"] for site in sites)
    return results


def allocation(given: dict[str, Any], folder: Path, run: int) -> dict[str, float]:
    """Least squares with an l1 term, on full batches. A round leaves about 0.8 of the error."""
    torch.manual_seed(run)
    rows = torch.randn(SITES, PATIENTS, FEATURES)
    true = torch.tensor([0.6, -0.6, 0.3] + [0] * (FEATURES - 3))
    targets = rows @ true + 0.1 * torch.randn(SITES, PATIENTS)
    task = Task(channels=["any"], classes=["any"])
    request = Request(study="", task=task, epsilon=2, delta=1e-5, trust="site")

    def solve(rounds: int, plan: Plan | None = None) -> torch.Tensor:
        settings = StepSettings(optimiser="sgd", l1=L1, max_weight=1)
        step = ProximalStep(settings, STEP, rounds, torch.zeros(3, FEATURES))
        for number in range(rounds):
            gradients = (rows * (rows @ step.weights - targets)[..., None]).view(-1, 1, FEATURES)
            total = gradients.sum(0)
            if plan:
                stage = (round_ := plan.rounds[number]).stage
                noise = plan.noise_on_sum(round_, [PATIENTS] * SITES) * torch.randn(stage.shape)
                total = plan.bound(stage, PATIENTS).total([gradients], stage.shape).float() + noise
            step.take(total[0] / len(gradients), number + 1)
        return step.weights

    best, results = solve(2000), {}
    for kind in ("dynamic", "constant"):
        own = RoundSettings(sampling_rate=1, allocation=kind, contraction=0.85, max_noise_ratio=30)
        for rounds in (20, 60, 200, 600, 2000):
            plan = Plan(request, [Stage("train", (1, FEATURES), own.noise(rounds), radius=2)])
            error = (solve(rounds, plan) - best).square().sum()
            results[f"{kind}, {rounds} rounds, squared error"] = float(error)
    return results


def main() -> None:
    measures = {"files": by_files, "compression": compression, "allocation": allocation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    add_study_arguments(parser)
    parser.add_argument("--runs", type=int, default=3)
    options, results = parser.parse_args(), []
    for run in range(options.runs):
        with throwaway() as folder:
            results.append(measures[options.measure](overrides_in(options), folder, run))
    for name in results[0]:
        values = [result[name] for result in results]
        print(f"{name}: {fmean(values):.6g} ({', '.join(f'{value:.4g}' for value in values)})")


if __name__ == "__main__":
    main()
