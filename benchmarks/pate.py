"""Released labels' Dice by codec, epsilon, number of teachers and trust, with headline students.

    python benchmarks/pate.py --cases data/lgg/cases.csv --output runs/pate_benchmark

It prints tables and writes labels.png. Teachers are trained once per repeat and their predictions
kept; every cell then runs the product's own vote, noise and decoding with a throwaway ledger.
Use it on public data sets only. An interrupted benchmark goes on from its output folder.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
import numpy as np
import torch
from safetensors.torch import load_file

from medpriv.coordinator.brief import Public
from medpriv.coordinator.links import MemoryLink
from medpriv.coordinator.method import Product
from medpriv.coordinator.pate import Pate
from medpriv.coordinator.pooled import NonPrivate
from medpriv.coordinator.workshop import Workshop
from medpriv.methods.pate.codecs.base import Codec
from medpriv.methods.pate.codecs.catalogue import load_codec, save_codec
from medpriv.models.metrics import dice_by_patient
from medpriv.models.weights import save_weights
from medpriv.privacy.statement import Statement
from medpriv.protocol.pate import VOTE, VoteRequest
from medpriv.protocol.wire import unpack
from medpriv.site.pate import Voter
from medpriv.site.teachers import Teacher
from medpriv.site.workers import Workers
from medpriv.study.config_file import STOCK, load_config
from medpriv.study.run_folder import RunFolder
from medpriv.study.scores import _released_labels, write_scores
from medpriv.study.setups import OneMachine
from medpriv.study.wiring import Wiring
from medpriv.support.files import write_atomically
from medpriv.support.progress import no_progress
from medpriv.support.spec import digest
from medpriv.volumes.manifest import Manifest
from medpriv.volumes.scans import Task
from medpriv.volumes.store import StoredScan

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


class KeptVoter(Voter):
    """A site that encodes its teachers' stored predictions, instead of running the teachers."""

    def _votes(
        self, teachers: list[Teacher], scans: list[StoredScan], codec: Codec
    ) -> Iterator[torch.Tensor]:
        for teacher in (teacher for teacher in teachers if teacher.cases):
            with np.load(teacher.weights.with_suffix(".npz")) as kept:
                maps = [torch.from_numpy(kept[scan.sha256]) for scan in self.request.scans]
            codes = [codec.encode(each.float()) for each in maps]
            yield torch.nn.utils.rnn.pad_sequence(codes, batch_first=True)[None]


@dataclass(frozen=True)
class Bench:
    """A checked cohort, and the folder that keeps teachers, codecs and results between cells."""

    manifest: Manifest
    task: Task
    public: list[Public]
    folder: Path

    def wiring(self, cell: Cell, scratch: str) -> Wiring:
        overrides = {
            "codec.kind": cell.codec,
            "privacy.epsilon": cell.epsilon,
            "privacy.trust": cell.trust,
            "teachers.per_site": cell.per_site,
            "votes.scans": len(self.public) if cell.stage == "labels" else None,
            "control": cell.control,
        }
        name = "lgg_nonprivate" if cell.stage == "nonprivate" else "lgg_pate"
        config, run = load_config(STOCK / f"{name}.yaml", overrides), RunFolder(Path(scratch))
        wiring = Wiring(config, self.manifest, self.task, run, run, run.scratch, no_progress)
        vars(wiring.brief)["public"] = self.public
        return wiring

    def voter(self, cell: Cell, wiring: Wiring, site: str, request: VoteRequest) -> Voter:
        kept = self.folder / f"repeat{cell.repeat}" / f"per_site_{cell.per_site}" / site
        return KeptVoter(replace(wiring.premises(site, Workers(1), request), folder=kept), request)

    def pate(self, cell: Cell, wiring: Wiring) -> Pate:
        """Return the product's coordinator, with a kept codec and linked to kept teachers."""

        def respond(site: str, content: bytes) -> bytes:
            message = unpack(content)
            return self.voter(cell, wiring, site, message.read(VOTE, VoteRequest)).respond(message)

        link = MemoryLink({site: partial(respond, site) for site in wiring.brief.sizes})
        vars(wiring.brief)["link"] = link
        method = Pate(wiring.brief)
        path = self.folder / "codecs" / f"{cell.codec}_{method.noise:.5f}.safetensors"
        if not path.exists():
            save_codec(method.codec, path)
        method.codec = load_codec(path)
        return method

    def teachers(self, cell: Cell) -> list[Teacher]:
        with tempfile.TemporaryDirectory() as scratch:
            wiring = self.wiring(cell := replace(cell, codec="lowpass"), scratch)
            request = Pate(wiring.brief).request
            voters = [self.voter(cell, wiring, site, request) for site in wiring.brief.sizes]
            return [teacher for voter in voters for teacher in voter.teachers()]

    def predict(self, teacher: Teacher) -> None:
        if (path := teacher.weights.with_suffix(".npz")).exists():
            return
        with tempfile.TemporaryDirectory() as scratch:
            replace(teacher, scratch=Path(scratch)).train()
        maps = teacher.predict([public.scan for public in self.public])
        kept = {p.identity.sha256: each.half() for p, each in zip(self.public, maps, strict=True)}
        np.savez(path.with_suffix(".part.npz"), **kept)
        path.with_suffix(".part.npz").rename(path)

    def prepare(self, cell: Cell) -> None:
        """Fit the cell's codec, or pretrain its repeat's network."""
        with tempfile.TemporaryDirectory() as scratch:
            wiring = self.wiring(cell, scratch)
            if cell.stage != "pretrained":
                self.pate(cell, wiring)
            elif not self.pretrained(cell).exists():
                save_weights(Workshop(wiring.brief).new_model().network, self.pretrained(cell))

    def pretrained(self, cell: Cell) -> Path:
        return self.folder / f"repeat{cell.repeat}" / "pretrained.safetensors"

    def measure(self, cell: Cell) -> dict[str, float]:
        if not (path := self.folder / "cells" / f"{digest(repr(cell))[:16]}.json").exists():
            with tempfile.TemporaryDirectory() as scratch:
                write_atomically(path, json.dumps(self._scores(cell, self.wiring(cell, scratch))))
        return json.loads(path.read_text())

    def _scores(self, cell: Cell, wiring: Wiring) -> dict[str, float]:
        if cell.stage == "labels":
            self.pate(cell, wiring).vote()
            dice = dice_by_patient(_released_labels(wiring), self.task)
            return {"labels": fmean(dice.values())}
        method = self.pate(cell, wiring) if cell.stage == "student" else NonPrivate(wiring.brief)
        vars(method.workshop)["starting_weights"] = load_file(self.pretrained(cell))
        untrained = cell.stage == "pretrained"
        product = Product(method.workshop.new_model(), Statement({})) if untrained else method.run()
        return {name: score.dice for name, score in write_scores(wiring, product).items()}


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
            "pretraining alone": [Cell("pretrained")],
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
    parser.add_argument("--cases", type=Path, default=Path("data/lgg/cases.csv"))
    parser.add_argument("--output", type=Path, default=Path("runs/pate_benchmark"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workers", type=int, default=Workers().count)
    options = parser.parse_args()
    config = load_config(STOCK / "lgg_pate.yaml", {"data.cases": options.cases})
    repeats, tables = range(options.repeats), cells_by_table(config.codec.kind)
    cells = list(dict.fromkeys(c for rows in tables.values() for row in rows.values() for c in row))
    # Unlike the product's workers, this pool's processes import this script, and so can run it.
    pool = ProcessPoolExecutor(options.workers, get_context("spawn"), torch.set_num_threads, (1,))
    with tempfile.TemporaryDirectory() as scratch, pool as workers:
        base, _ = OneMachine(config).prepare(RunFolder(Path(scratch)), Path(scratch), no_progress)
        bench = Bench(base.manifest, base.task, base.brief.public, options.output)
        ensembles = [bench.teachers(Cell(per_site=n, repeat=r)) for r in repeats for n in PER_SITE]
        list(workers.map(bench.predict, [teacher for group in ensembles for teacher in group]))
        fitted = [c for c in cells if c.stage in ("labels", "student") and not c.control]
        list(
            workers.map(bench.prepare, [*(Cell("pretrained", repeat=r) for r in repeats), *fitted])
        )
        runs = [replace(cell, repeat=repeat) for cell in reversed(cells) for repeat in repeats]
        results = dict(zip(runs, workers.map(bench.measure, runs), strict=True))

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
    plot(
        curves, [len(group) for group in ensembles[: len(PER_SITE)]], options.output / "labels.png"
    )


if __name__ == "__main__":
    main()
