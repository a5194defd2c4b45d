"""``medpriv label`` beside a plain MONAI load, infer and save loop with the same network.

    python benchmarks/labelling.py

The scans are generated: 240 x 240 x 155 x 4, skull-stripped as in BraTS or, with --noisy-air, not.
Each contender runs in a process of its own, and is timed from after its imports. With --model, that
model labels scans with its own number of channels, and the baseline stays the U-Net.
"""

import argparse
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai import transforms
from monai.inferers import SliceInferer, SlidingWindowInferer

from medpriv.labelling.inputs import find_scans
from medpriv.labelling.labeller import Labeller
from medpriv.models.loading import load_model
from medpriv.models.model import Model, ModelSpec
from medpriv.models.network import build_network
from medpriv.models.settings import NetworkSpec
from medpriv.volumes.phantoms import smooth_noise
from medpriv.volumes.scans import Task

SHAPE = (240, 240, 155)


def write_scan(path: Path, channels: int, *, noisy_air: bool) -> None:
    rng, (x, y, z) = np.random.default_rng(0), np.ogrid[-120:120, -120:120, -77:78]
    brain = (x / 70) ** 2 + (y / 87) ** 2 + (z / 68) ** 2 < 1
    level = 600 + 400 * ((x - 25) ** 2 + y**2 + z**2 < 25**2)
    each = (brain * (level + 90 * smooth_noise(SHAPE, 20, rng)) for _ in range(channels))
    tissue = np.stack(list(each), -1)
    noise = 20 * rng.standard_normal(tissue.shape, np.float32) * (noisy_air | brain)[..., None]
    nib.Nifti1Image(np.abs(tissue + noise).astype(np.int16), np.diag([-1, -1, 1, 1])).to_filename(
        path
    )


def ours(model: Path, scans: Path, masks: Path) -> None:
    loaded = load_model(model)
    outcomes = Labeller(loaded, masks).run(find_scans([scans], masks, loaded.spec.task.channels))
    assert all(outcome.status == "labelled" for outcome in outcomes)


@torch.no_grad()
def plain_monai(model: Path, scans: Path, masks: Path) -> None:
    loaded = load_model(model)
    patch = loaded.spec.network.patch
    load = transforms.LoadImage(ensure_channel_first=True)
    normalise = transforms.NormalizeIntensity(channel_wise=True)
    save = transforms.SaveImage(masks, output_dtype=np.uint8, resample=False, print_log=False)
    if len(patch) == 2:
        infer = SliceInferer(roi_size=patch, sw_batch_size=28, spatial_dim=2, mode="gaussian")
    else:
        infer = SlidingWindowInferer(patch, mode="gaussian")
    for path in sorted(scans.iterdir()):
        save((infer(normalise(load(path))[None], loaded.network.eval())[0] > 0).float())


def measure(contender: Callable[..., None], model: Path, scans: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as masks:
        started = time.perf_counter()
        contender(model, scans, Path(masks))
        seconds = (time.perf_counter() - started) / len(list(scans.iterdir()))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=4)
    parser.add_argument("--patch", type=int, nargs="+", default=[96, 96])
    parser.add_argument("--noisy-air", action="store_true")
    parser.add_argument("--memory", action="store_true", help="also label ten times the files")
    parser.add_argument("--model", type=Path, help="a released model, such as a head")
    options = parser.parse_args()
    channels = load_model(options.model).spec.task.channels if options.model else tuple("abcd")
    task = Task(channels=channels, classes=("x",))
    spec = ModelSpec(task=task, network=NetworkSpec(patch=options.patch))
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, pool:
        model, scan, scans = (Path(scratch, name) for name in ("model", "scan.nii.gz", "scans"))
        untrained = Model(spec, build_network(spec.network, spec.task))
        untrained.save(model, {"private": False, "epsilon": None, "delta": None})
        pool.submit(write_scan, scan, len(channels), noisy_air=options.noisy_air).result()
        scans.mkdir()
        baseline = 0.0
        for contender, count in [(plain_monai, 1), (ours, 1), *[(ours, 10)] * options.memory]:
            for index in range(count * options.scans):
                shutil.copy(scan, scans / f"{index}.nii.gz")
            used = options.model if options.model and contender is ours else model
            seconds, peak = pool.submit(measure, contender, used, scans).result()
            baseline = baseline or seconds
            print(
                f"{contender.__name__}, {count * options.scans} scans: {seconds:.2f} s a scan, "
                f"{baseline / seconds:.2f} times the throughput, {peak:.2f} GB"
            )


if __name__ == "__main__":
    main()
