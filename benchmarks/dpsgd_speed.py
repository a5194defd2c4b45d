"""Time of a private step over a plain one, beside Opacus, and memory against the lot's size.

    python benchmarks/dpsgd_speed.py

One thread, a MONAI U-Net with channels 16 to 128, Adam and MONAI's DiceCELoss, in an ordinary
LightningModule. Plain and private steps run through a stock Trainer, with its logger, progress bar
and checkpoints. Private steps use the default schedule, secure noise, and a ledger in the
temporary folder. Their lots are Poisson samples of a quarter of the cohort, so time is counted for
each item loaded. Opacus runs in a bare loop with fixed batches and PyTorch's ordinary generator,
and its fastest mode counts.
"""

import argparse
import io
import logging
import math
import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import chain, islice, repeat
from statistics import geometric_mean, median

import torch
from lightning import Callback, LightningModule, Trainer
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from opacus import PrivacyEngine
from shared import throwaway
from torch.utils.data import DataLoader, Dataset

from medpriv import DifferentialPrivacy
from medpriv.dpsgd.passes import keep_freed_memory

Shape = tuple[int, ...]
Workload = tuple[int, int, Shape]
Clock = Callable[[], float]
WORKLOADS: list[Workload] = [
    (32, 1, (64, 64)),
    (8, 8, (64, 64)),
    (8, 4, (128, 128)),
    (4, 1, (64, 64, 64)),
    (4, 2, (48, 48, 48)),
]
WARM_UP, LOTS_IN_COHORT = 1, 4
#: Each timing takes whole epochs, and at least this many voxels, so quick steps are repeated more.
VOXELS_TIMED = 2**21


class Segmenter(LightningModule):
    def __init__(self, axes: int) -> None:
        super().__init__()
        self.network = UNet(axes, 3, 1, (16, 32, 64, 128), (2, 2, 2), num_res_units=1)
        self.loss = DiceCELoss(sigmoid=True)

    def training_step(self, batch: dict[str, torch.Tensor], batch_index: int) -> torch.Tensor:
        loss = self.loss(self.network(batch["image"]), batch["label"])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


class Scans(Dataset):
    """Counts the items that were loaded."""

    def __init__(self, count: int, shape: Shape) -> None:
        self.images = torch.randn(count, 3, *shape)
        self.labels = (torch.rand(count, 1, *shape) < 0.1).float()
        self.loaded = 0

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        self.loaded += 1
        return {"image": self.images[index], "label": self.labels[index]}


class Stopwatch(Callback):
    """Notes the time, and the items loaded so far, when each step ends."""

    def __init__(self, loader: DataLoader, clock: Clock) -> None:
        self.loader, self.clock = loader, clock
        self.marks: list[tuple[float, int]] = []

    def on_train_batch_end(self, *_: object) -> None:
        self.marks.append((self.clock(), self.loader.dataset.loaded))

    def seconds(self) -> float:
        """Return the time for as many items as a batch holds."""
        (start, before), (end, after) = self.marks[WARM_UP - 1], self.marks[-1]
        return (end - start) / (after - before) * self.loader.batch_size


def make(patients: int, items: int, shape: Shape, lots: int) -> tuple[Segmenter, DataLoader]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    keep_freed_memory()  # A private step does this. It helps the baselines too.
    scans = Scans(lots * patients * items, shape)
    return Segmenter(len(shape)), DataLoader(scans, patients * items, shuffle=True)


def time_lightning(
    workload: Workload, steps: int, mode: str, clock: Clock, lots: int = LOTS_IN_COHORT
) -> float:
    module, loader = make(*workload, lots)
    callbacks: list[Callback] = [watch := Stopwatch(loader, clock)]
    with throwaway() as root, redirect_stdout(io.StringIO()):
        if mode != "plain":
            ids = [index // workload[1] for index in range(len(loader.dataset))]
            options = {"patient_ids": ids, "sampling_rate": 1 / lots, "fast": mode == "fast"}
            callbacks.append(DifferentialPrivacy(8, 1e-5, **options))
        Trainer(
            max_steps=WARM_UP + steps, accelerator="cpu", callbacks=callbacks, default_root_dir=root
        ).fit(module, loader)
    return watch.seconds()


def time_opacus(workload: Workload, steps: int, mode: str, clock: Clock) -> float:
    module, loader = make(*workload, LOTS_IN_COHORT)
    watch = Stopwatch(loader, clock)
    try:
        network, optimizer, *rest = PrivacyEngine().make_private(
            module=module.network,
            optimizer=torch.optim.Adam(module.parameters(), foreach=True),
            criterion=ItemLoss(module.loss),
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        loss = rest[0] if mode == "ghost" else module.loss
        for batch in islice(chain.from_iterable(repeat(loader)), WARM_UP + steps):
            optimizer.zero_grad()
            loss(network(batch["image"]), batch["label"]).backward()
            optimizer.step()
            watch.on_train_batch_end()
    except (RuntimeError, NotImplementedError):  # Not every mode supports every layer.
        return float("inf")
    return watch.seconds()


class ItemLoss(torch.nn.Module):
    """Ghost clipping wants one loss per item."""

    reduction = "mean"

    def __init__(self, loss: torch.nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.stack(
            [self.loss(a[None], b[None]) for a, b in zip(logits, labels, strict=True)]
        )


def peak_memory(patients: int) -> int:
    time_lightning((patients, 1, (64, 64)), 1, "fast", time.perf_counter, lots=320 // patients)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="by default 4 to 16, by the workload's size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="for a busy machine; leaves out waiting for the disk",
    )
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    # First, because a child's peak starts from its parent's.
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        small, large = pool.map(peak_memory, [32, 320], chunksize=1)
    print(f"Peak memory with 320 patients a lot over 32: {large / small:.2f}\n")
    print("| Patients x items, size | Plain, ms | medpriv | `fast=False` | Opacus (best mode) |")
    ratios = []
    for workload in WORKLOADS:
        epoch = LOTS_IN_COHORT * workload[0] * workload[1] * math.prod(workload[2])
        steps = options.steps or LOTS_IN_COHORT * math.ceil(VOXELS_TIMED / epoch)
        # Modes alternate, so that other load on the machine meets them alike.
        rounds = [
            [time_lightning(workload, steps, mode, clock) for mode in ("plain", "fast", "loop")]
            for _ in range(options.rounds)
        ]
        plain, fast, loop = map(median, zip(*rounds, strict=True))
        modes = ("hooks", "functorch", "ew", "ghost")
        opacus, mode = min(
            (time_opacus(workload, max(2, steps // 4), mode, clock), mode) for mode in modes
        )
        ratios.append(fast / plain)
        name = f"{workload[0]} x {workload[1]}, {' x '.join(map(str, workload[2]))}"
        print(
            f"| {name} | {plain * 1000:.0f} | {fast / plain:.2f} | {loop / plain:.2f} | "
            f"{opacus / plain:.2f} ({mode}) |",
            flush=True,
        )
    print(f"Geometric mean: {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
