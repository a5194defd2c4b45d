"""Released labels' Dice by codec, epsilon, number of teachers and trust, with headline students.

    python benchmarks/pate.py --cases data/lgg/cases.csv --output runs/pate_benchmark

It prints tables and writes labels.png. Teachers are trained once per repeat and their predictions
kept; every cell is then a study with fresh noise and a throwaway record. Use it on public data sets
only. An interrupted benchmark goes on from its output folder.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import matplotlib.pyplot as plt
import torch
from shared import (
    LABELS_ONLY,
    add_study_arguments,
    dice_of,
    hashed,
    kept,
    kept_teachers,
    overrides_in,
)

from medpriv.coordinator.maker import ModelMaker
from medpriv.site.workers import Workers
from medpriv.study.config_file import STOCK, load_config
from medpriv.volumes.manifest import read_manifest

CODECS = ("voxel", "lowpass", "pca", "autoencoder")
EPSILONS = (1, 2, 4, 8)
TRUSTS = ("site", "aggregator")
PER_SITE = (1, 4, None)
COLOURS = dict(zip(CODECS, ("grey", "tab:blue", "tab:green", "tab:red"), strict=True))


@dataclass(frozen=True)
class Cell:
    """``stage`` is labels (all public scans voted on), student, pretrained or nonprivate."""

    stage: str = "labels"
    codec: str = "autoencoder"
    epsilon: float = 8
    trust: str = "site"
    per_site: int | None = None
    control: bool = False
    repeat: int = 0


def measure(folder: Path, given: dict[str, Any], cell: Cell) -> dict[str, float]:
    return kept(folder / "cells" / hashed(cell), lambda: run_cell(folder, given, cell))


def run_cell(folder: Path, given: dict[str, Any], cell: Cell) -> dict[str, float]:
    settings = given | {"control": cell.control, "seed": cell.repeat, "runtime.workers": 1}
    settings |= {"privacy.epsilon": cell.epsilon, "privacy.trust": cell.trust}
    settings |= {"codec.kind": cell.codec, "teachers.per_site": cell.per_site}
    own, pretrain = folder / f"repeat{cell.repeat}", ModelMaker.starting_weights.func
    with ExitStack() as stack:
        stack.enter_context(kept_teachers(own / f"per_site_{cell.per_site}", folder / "codecs"))
        if cell.stage == "labels":
            settings |= LABELS_ONLY | {"votes.scans": 10**6}
        else:
            start = property(lambda maker: kept(own / "pretrained", lambda: pretrain(maker)))
            stack.enter_context(mock.patch.object(ModelMaker, "starting_weights", start))
        if cell.stage == "pretrained":
            untaught = mock.patch.object(ModelMaker, "train_student", lambda m, *_: m.new_model())
            stack.enter_context(untaught)
        return dice_of("lgg_nonprivate" if cell.stage == "nonprivate" else "lgg_pate", settings)


def cells_by_table(stock_codec: str) -> dict[str, dict[str, list[Cell]]]:
    """Return each table's rows."""
    student = partial(Cell, "student", stock_codec)
    return {
        "Released labels at epsilon 1, 2, 4, 8": {
            f"{codec}, {trust}": [Cell("labels", codec, epsilon, trust) for epsilon in EPSILONS]
            for trust in TRUSTS
            for codec in CODECS
        },
        "Released labels at epsilon 8 with 1 or 4 teachers a site, or one a patient": {
            f"{codec}, {trust}": [Cell("labels", codec, 8, trust, count) for count in PER_SITE]
            for trust in TRUSTS
            for codec in CODECS
        },
        "Whole studies": {
            **{f"epsilon {epsilon}": [student(epsilon)] for epsilon in (8, 2)},
            **{f"control at epsilon {e}": [student(e, control=True)] for e in (8, 2)},
            "pretraining alone": [Cell("pretrained", "lowpass", control=True)],
            "not private": [Cell("nonprivate")],
        },
    }


def plot(curves: list[dict[str, list[float]]], teachers: list[int], path: Path) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    titles = ("Epsilon, with one teacher a patient", "Teachers, at epsilon 8")
    for axis, rows, ticks, title in zip(axes, curves, (EPSILONS, teachers), titles, strict=True):
        for name, values in rows.items():
            codec, trust = name.split(", ")
            axis.plot(
                ticks, values, "o-" if trust == "site" else "x--", c=COLOURS[codec], label=name
            )
        axis.set(xscale="log", xlabel=title, xticks=ticks, xticklabels=ticks)
        axis.minorticks_off()
    axes[0].set_ylabel("Dice of the released labels")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right", title="Codec, trust")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_study_arguments(parser)
    parser.add_argument("--output", type=Path, default=Path("runs/pate_benchmark"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workers", type=int, default=Workers().count)
    options = parser.parse_args()
    config = load_config(STOCK / "lgg_pate.yaml", given := overrides_in(options))
    repeats, tables = range(options.repeats), cells_by_table(config.codec.kind)
    cells = list(dict.fromkeys(c for rows in tables.values() for row in rows.values() for c in row))
    # Unlike the product's workers, this pool's processes import this script, and so can run it.
    pool = ProcessPoolExecutor(options.workers, get_context("spawn"), torch.set_num_threads, (1,))
    # These make the teachers and the pretrained networks, which the other cells share.
    first = [Cell("labels", "lowpass", per_site=count) for count in PER_SITE]
    first += tables["Whole studies"]["pretraining alone"]
    with pool:
        for group in (first, cells[::-1]):
            runs = [replace(cell, repeat=repeat) for cell in group for repeat in repeats]
            found = pool.map(partial(measure, options.output, given), runs)
            results = dict(zip(runs, found, strict=True))

    def values(cell: Cell, name: str) -> list[float]:
        return [results[replace(cell, repeat=repeat)][name] for repeat in repeats]

    *label_tables, (heading, studies) = tables.items()
    curves = []
    for title, rows in label_tables:
        curves.append(
            {name: [fmean(values(c, "labels")) for c in row] for name, row in rows.items()}
        )
        print(f"\n{title}")
        for name, means in curves[-1].items():
            print(f"| {name} | {' | '.join(f'{mean:.3f}' for mean in means)} |")
    print(f"\n{heading}")
    for name, (cell,) in studies.items():
        for score in results[cell]:
            each = ", ".join(f"{value:.3f}" for value in values(cell, score))
            print(f"{name}, {score} Dice: {fmean(values(cell, score)):.3f} ({each})")
    sizes = list(map(len, read_manifest(options.cases).sites().values()))
    teachers = [sum(min(count or size, size) for size in sizes) for count in PER_SITE]
    plot(curves, teachers, options.output / "labels.png")


if __name__ == "__main__":
    main()
