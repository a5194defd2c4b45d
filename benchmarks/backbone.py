"""Dice of every method on the frozen backbone, beside its control and the same without noise.

    python benchmarks/backbone.py --data data --work runs/backbone

``--data`` holds the cohorts lgg/, cheng/ and hippocampus/. Every run is a whole study with fresh
noise and a throwaway record. What does not depend on the noise is kept in ``--work`` and computed
once: the backbone's tokens, the whitening, and PATE's codec, teachers and their masks. Finished
runs are kept there too, so the command can be stopped and repeated. It prints the table and draws
``dice.png``. With ``--held-out`` it scores a third of the train patients, for choosing settings.
"""

import argparse
import csv
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats
from shared import dice_in, hashed, kept, kept_teachers, throwaway

from medpriv import run_study
from medpriv.features.backbone import SIZE, Backbone
from medpriv.features.tokens import Reader
from medpriv.models.loading import load_model
from medpriv.privacy.randomness import Randomness
from medpriv.rounds.halves import NoisySum
from medpriv.study.config_file import STOCK, load_config
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.scans import read_image

CLEAR_MM, THINNEST_SLAB = 8, 3


@dataclass(frozen=True)
class Row:
    """A line of the table."""

    config: str
    epsilon: float
    runs: int
    #: Train on this site alone.
    site: str = ""
    trust: str = "site"

    @property
    def name(self) -> str:
        trust = "" if self.trust == "site" else self.trust
        return "-".join(filter(None, [self.config, f"{self.epsilon:g}", self.site, trust]))

    @property
    def settings(self) -> dict[str, Any]:
        own = {"privacy.epsilon": self.epsilon, "privacy.trust": self.trust}
        if self.trust == "aggregator" and "federated" in self.config:  # This has the same noise.
            own |= {"privacy.trust": "secure_sum", "privacy.colluders": 0}
        return own


HEADS = ("lgg_dpsgd_backbone", "lgg_federated_backbone", "lgg_pate_backbone")
TRUSTS = ("secure_sum", "aggregator")
ROWS = [
    *(Row("lgg_probe", epsilon, 5) for epsilon in (8, 2, 1)),
    Row("lgg_probe", 8, 5, site="CS"),
    Row("cheng_probe", 8, 5),
    *(Row(config, 8, 3) for config in HEADS),
    *(Row(config, 2, 3) for config in HEADS),
    *(Row("lgg_probe", 1, 5, trust=trust) for trust in TRUSTS),
    *(Row(config, 2, 3, trust=trust) for config in HEADS[1:] for trust in TRUSTS),
    Row("hippocampus_probe", 8, 1),
]


read = cache(torch.load)  # The tokens of all cohorts take about 5 GB.


@contextmanager
def computed_once(work: Path) -> Iterator[None]:
    tokens, whitening = Backbone.tokens, Reader.whitening

    def kept_tokens(own: Backbone, pictures: torch.Tensor, skips_air: bool = False) -> torch.Tensor:
        compute = partial(tokens, own, skips_air=skips_air)
        if pictures.shape[-1] != SIZE:  # A cascade's windows follow the noise.
            return compute(pictures)
        folder = work / "tokens" / hashed(own.sha256, own.in_bfloat16, skips_air)
        each = (kept(folder / hashed(p), partial(compute, p[None]), read) for p in pictures)
        return torch.cat(list(each))

    def kept_whitening(own: Reader, scans: Any, components: int, progress: Any) -> Any:
        made_of = own.backbone.sha256, own.channels, own.slice_mm, own.skips_air, components
        path = work / "whitening" / hashed(*made_of, *(scan.image() for scan in scans))
        return kept(path, lambda: whitening(own, scans, components, progress))

    with (
        mock.patch.object(Backbone, "tokens", kept_tokens),
        mock.patch.object(Reader, "whitening", kept_whitening),
        kept_teachers(work / "teachers", work / "codecs"),
    ):
        yield


@contextmanager
def without_noise() -> Iterator[None]:
    zeros = lambda _, shape: torch.zeros(shape, dtype=torch.float64)  # noqa: E731
    # An answer would be shrunk for noise that is not there.
    with (
        mock.patch.object(Randomness, "normal", zeros),
        mock.patch.object(NoisySum, "noise_on_mean", 1e-9),
    ):
        yield


def write_cohort(source: Path, target: Path, row: Row, held_out: bool) -> dict[str, str]:
    """Write the manifest that a row trains on. Return the site of each patient who is scored."""
    with source.open() as stream:
        rows = list(csv.DictReader(stream))
    if held_out:
        public = load_config(STOCK / f"{row.config}.yaml").data.public_patients
        aside = sorted({r["patient"] for r in rows if r["split"] == "train"} - {*public})[::3]
        rows = [r for r in rows if r["split"] != "test"]
        rows = [r | {"split": "test"} if r["patient"] in aside else r for r in rows]
    rows = [r for r in rows if r["split"] != "train" or row.site in ("", r["site"])]
    with target.open("w", newline="") as stream:
        (writer := csv.DictWriter(stream, list(rows[0]))).writeheader()
        writer.writerows(r | {k: source.parent / r[k] for k in ("image", "mask")} for r in rows)
    return {r["patient"]: r["site"] for r in rows if r["split"] == "test"}


def clear_slabs(folder: Path, manifest: Path) -> dict[str, list[bool]]:
    """Tell which tumours are found, and which slabs above or below a tumour get an empty mask."""
    model, found, empty = load_model(folder), [], []
    for case in read_manifest(manifest).split("test"):
        values, grid = read_image(case.images)
        truth = model.spec.task.read_mask(case.mask, grid) > 0
        found.append(bool(model.segment(values, grid)[truth].any()))
        held, gap = np.flatnonzero(truth.any((0, 1))), 1 + int(CLEAR_MM / grid.ras_spacing[2])
        for slab in (values[:, :, : max(0, held[0] - gap)], values[:, :, held[-1] + gap + 1 :]):
            if slab.shape[2] >= THINNEST_SLAB:
                empty.append(not model.segment(slab, replace(grid, shape=slab.shape[:3])).any())
    return {"found": found, "empty": empty}


def run_once(row: Row, kind: str, options: argparse.Namespace) -> dict[str, Any]:
    """``kind`` is ``control``, ``no noise`` or the number of a noise draw."""
    with throwaway() as folder, ExitStack() as stack:
        source = options.data.absolute() / row.config.partition("_")[0]
        sites = write_cohort(source / "cases.csv", folder / "cases.csv", row, options.held_out)
        settings = {"data.cases": folder / "cases.csv", **row.settings}
        settings |= {"control": kind == "control", "seed": 0, "runtime.workers": 1}
        if kind == "no noise":
            stack.enter_context(without_noise())
        release = run_study(row.config, folder / "run", settings | json.loads(options.set))
        scores = json.loads((folder / "run/private/scores.json").read_text())["test"]["patients"]
        result: dict[str, Any] = {"patients": scores, "sites": sites}
        result["labels"] = dice_in(folder / "run").get("labels")
        result["bytes"] = max(site.bytes_sent or 0 for site in release.guarantee.sites.values())
        if (row, kind) == (ROWS[0], "0"):
            result |= clear_slabs(release.folder / "model", folder / "cases.csv")
    return result


def measure(row: Row, options: argparse.Namespace) -> dict[str, float]:
    def result(kind: str) -> dict[str, Any]:
        path = options.work / "runs" / hashed(row.name, kind, options.held_out, options.set)
        return kept(path, lambda: run_once(row, kind, options))

    runs = [result(str(number)) for number in range(options.runs or row.runs)]
    dice = {kind: fmean(result(kind)["patients"].values()) for kind in ("control", "no noise")}
    patients = {p: fmean(run["patients"][p] for run in runs) for p in runs[0]["patients"]}
    by_site = defaultdict(list)
    for patient, score in patients.items():
        by_site[runs[0]["sites"][patient]].append(score)
    scores = list(patients.values())
    low, high = stats.t.interval(0.95, len(scores) - 1, fmean(scores), stats.sem(scores))
    draws = [fmean(run["patients"].values()) for run in runs]
    cells = [
        f"`{row.config}`" + (f", site {row.site} alone" if row.site else ""),
        f"{row.epsilon:g}" + ("" if row.trust == "site" else f", `{row.trust}`"),
        f"{fmean(scores):.3f} ({min(draws):.3f} to {max(draws):.3f}, {len(runs)} runs)",
        f"{low:.2f} to {high:.2f}",
        *(f"{value:.3f}" for value in dice.values()),
        ", ".join(f"{site} {fmean(own):.2f}" for site, own in sorted(by_site.items())),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    if runs[0].get("labels") is not None:
        labels = fmean(run["labels"] for run in runs)
        print(f"Released labels: {labels:.3f} (control {result('control')['labels']:.3f}).")
    if first := "found" in runs[0] and runs[0]:
        counts = {name: f"{sum(first[name])} of {len(first[name])}" for name in ("found", "empty")}
        print(f"Tumours found: {counts['found']}. Clear slabs left empty: {counts['empty']}.")
        print(f"Largest answer: {first['bytes']:,} bytes.")
    return {"dice": fmean(scores), **dice}


def plot(results: dict[Row, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axis = figure.subplots()
    for config in ("lgg_probe", *HEADS):
        own = sorted(
            (r.epsilon, d) for r, d in results.items() if r == Row(config, r.epsilon, r.runs)
        )
        if own:
            epsilons, label = [e for e, _ in own], config.split("_")[1]
            (line,) = axis.plot(epsilons, [d["dice"] for _, d in own], "o-", label=label)
            controls = [d["control"] for _, d in own]
            axis.plot(epsilons, controls, "x:", color=line.get_color(), alpha=0.6)
    axis.plot([], [], "x:", color="grey", label="control: no patient")
    axis.set(xscale="log", xlabel="Epsilon per patient", ylabel="Dice on the LGG test patients")
    axis.set_xticks([1, 2, 4, 8], ["1", "2", "4", "8"])
    axis.minorticks_off()
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=Path("data"))
    add("--work", type=Path, default=Path("runs/backbone"))
    add("--rows", nargs="+", choices=[row.name for row in ROWS], help="by default all")
    add("--runs", type=int, help="in place of each row's own number")
    add("--held-out", action="store_true")
    add("--set", default="{}", help="further overrides, as JSON")
    options = parser.parse_args()
    print("| Config | Epsilon | Dice | 95% interval | Control | No noise | By site |")
    with computed_once(options.work):
        rows = [row for row in ROWS if not options.rows or row.name in options.rows]
        plot({row: measure(row, options) for row in rows}, options.work / "dice.png")


if __name__ == "__main__":
    main()
