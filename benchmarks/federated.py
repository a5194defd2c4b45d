"""Studies across sites.

    python benchmarks/federated.py files --cases data/lgg/cases.csv
    python benchmarks/federated.py compression --cases data/lgg/cases.csv
    python benchmarks/federated.py allocation

``files`` runs PATE by files, each site in its own process and folder. ``compression`` trains with
and without compressed updates on the same seeded noise, which is not private. ``allocation``
compares dynamic and constant noise on a lasso problem.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch
from torch.utils.data import DataLoader

from medpriv import run_study
from medpriv.coordinator.proximal import ProximalStep
from medpriv.coordinator.settings import StepSettings
from medpriv.dpsgd.cohort import find_cohort
from medpriv.dpsgd.ranks import Ranks
from medpriv.dpsgd.run import PrivateRun
from medpriv.dpsgd.schedules import Fixed
from medpriv.dpsgd.settings import RoundSettings
from medpriv.models.network import build_network
from medpriv.models.settings import NetworkSpec
from medpriv.privacy.ledger import Ledger
from medpriv.privacy.randomness import Randomness
from medpriv.site.premises import Premises
from medpriv.study.config_file import STOCK, load_config
from medpriv.study.split import split_study
from medpriv.study.wiring import Wiring

SITES, PATIENTS, FEATURES, L1, STEP = 2, 200, 8, 0.05, 0.1


def medpriv(*arguments: object) -> None:
    command = [sys.executable, "-m", "medpriv", *map(str, arguments)]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def by_files(cases: Path, folder: Path, run: int) -> dict[str, float]:
    config = load_config(STOCK / "lgg_pate.yaml", {"data.cases": cases, "output": folder / "run"})
    sites = [folder / "sites" / name for name in split_study(config, folder).sites]
    medpriv(*(coordinate := ["coordinate", "--config", folder / "coordinator.yaml"]))
    request, answers = folder / "run/request.medpriv", [site / "answer.medpriv" for site in sites]

    def answer(path: Path) -> None:
        medpriv("site", request, "--config", path.with_name("site.yaml"), "--output", path)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(answer, answers))
    medpriv(*coordinate, "--answers", *answers)
    scores = json.loads((folder / "run/private/scores.json").read_text())
    large = build_network(NetworkSpec(), config.data.task(config.data.channels))
    size = max(path.stat().st_size for path in answers)
    return {
        "test Dice": scores["test"]["dice"],
        "labels Dice": scores["labels"]["dice"],
        "request bytes": request.stat().st_size,
        "answer bytes": size,
        "200 large uploads / answer": 200 * 4 * sum(p.numel() for p in large.parameters()) / size,
    }


def compression(cases: Path, folder: Path, run: int) -> dict[str, float]:
    results, premises = {}, Wiring.premises

    def seeded(wiring: Wiring, site: str, *rest: object) -> Premises:
        seed = 100 * run + list(wiring.manifest.sites()).index(site)
        return replace(premises(wiring, site, *rest), randomness=Randomness(insecure_seed=seed))

    for name, compress in (("compressed", True), ("float32", False)):
        overrides = {"data.cases": cases, "seed": run, "federated.compress": compress}
        with mock.patch.object(Wiring, "premises", seeded):
            release = run_study("lgg_federated", folder / name, overrides)
        sites = release.statement["sites"].values()
        results[f"{name} Dice"] = release.scores["test"]
        results[f"{name} bytes a site"] = max(site["bytes_sent"] for site in sites)
    return results


def allocation(cases: Path, folder: Path, run: int) -> dict[str, float]:
    """Least squares with an l1 term, on full batches. A round leaves about 0.8 of the error."""
    torch.manual_seed(run)
    rows = torch.randn(SITES, PATIENTS, FEATURES)
    targets = rows @ torch.tensor([0.6, -0.6, 0.3] + [0] * (FEATURES - 3)) + 0.1 * torch.randn(
        SITES, PATIENTS
    )
    alone, cohort = Ranks(torch.device("cpu")), find_cohort(DataLoader(rows[0]), None)

    def solve(rounds: int, runs: list[PrivateRun]) -> torch.Tensor:
        settings = StepSettings(optimiser="sgd", l1=L1, max_weight=1)
        step = ProximalStep(settings, STEP, rounds, torch.zeros(3, FEATURES))
        for number in range(1, rounds + 1):
            gradients = rows * (rows @ step.weights - targets)[..., None]
            means = gradients.mean(1)
            for site, private in enumerate(runs):
                private.plan_next(FEATURES)
                means[site] = private.noisy_gradient(iter([gradients[site]]), FEATURES)
            step.take(means.mean(0), number)
        return step.weights

    best, results = solve(2000, []), {}
    for kind in ("dynamic", "constant"):
        settings = RoundSettings(
            sampling_rate=1,
            clipping="flat",
            max_grad_norm=2,
            allocation=kind,
            contraction=0.85,
            max_noise_ratio=30,
        )
        for rounds in (20, 60, 200, 600, 2000):
            schedule = Fixed(settings.plan(2, 1e-5, rounds, PATIENTS))
            ledgers = (
                Ledger.open_or_create(folder / f"{kind}{rounds}_{site}") for site in range(SITES)
            )
            runs = [
                PrivateRun(
                    schedule, cohort, each.account("run", schedule.budget, ""), alone, Randomness()
                )
                for each in ledgers
            ]
            results[f"{kind}, {rounds} rounds, squared error"] = float(
                (solve(rounds, runs) - best).square().sum()
            )
    return results


def main() -> None:
    measures = {"files": by_files, "compression": compression, "allocation": allocation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--cases", type=Path, default=Path("data/lgg/cases.csv"))
    parser.add_argument("--runs", type=int, default=3)
    options, results = parser.parse_args(), []
    for run in range(options.runs):
        with tempfile.TemporaryDirectory() as folder:
            results.append(measures[options.measure](options.cases, Path(folder), run))
    for name in results[0]:
        values = [result[name] for result in results]
        print(f"{name}: {fmean(values):.6g} ({', '.join(f'{value:.4g}' for value in values)})")


if __name__ == "__main__":
    main()
