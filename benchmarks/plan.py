"""Forecast studies of different sizes, run them, and print forecast over measured.

    python benchmarks/plan.py [small] [medium] [large] [probe]

The scans are generated. Memory is summed over all processes, and disk is the peak of the run's
folder with its scratch files. On a busy machine, add --one-core to compare processor time.
"""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from nibabel.affines import from_matvec
from shared import throwaway, watched_training
from torch.nn import functional

from medpriv.planning.method import forecast_of
from medpriv.planning.work import Needs, needs_of
from medpriv.study.config_file import find_config, load_config
from medpriv.study.sizing import stated_sizes
from medpriv.volumes.formats import read_volume
from medpriv.volumes.formats.nifti import write_nifti
from medpriv.volumes.geometry import Grid
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms

FULL_SIZE = (240, 240, 155)
LARGE = PhantomSpec(sites=2, patients_per_site=3, public=2, test=2)
STUDIES = {
    "small": ("demo_federated", {"model.training.steps": "60"}),
    "medium": (
        "lgg_dpsgd",
        {
            "data": "{phantoms: {sites: 4, patients_per_site: 20, public: 0, size: 96}}",
            "model.training.steps": "250",
        },
    ),
    "large": (
        "lgg_pate",
        {
            "data": "{channels: [t1, flair, post]}",
            "codec.kind": "lowpass",
            "painting.pretraining_steps": "50",
            "model.training.steps": "100",
        },
    ),
    "probe": ("lgg_probe", {"data": "{channels: [t1, flair, post]}"}),
}


def write_full_size(folder: Path) -> Path:
    """Enlarge phantoms to 1 mm, with three sequences and no signal outside the head."""
    manifest, rng = write_phantoms(LARGE, folder), np.random.default_rng(0)
    grid = Grid(FULL_SIZE, from_matvec(np.eye(3), np.zeros(3)))

    def enlarged(values: np.ndarray) -> np.ndarray:
        channels = torch.from_numpy(values.astype(np.float32)).movedim(3, 0)[None]
        head = functional.interpolate(channels, (200, 200, 135), mode="trilinear")[0]
        return functional.pad(head, (10, 10, 20, 20, 20, 20)).movedim(0, 3).numpy()

    for case in read_manifest(manifest).cases:
        image = enlarged(read_volume(case.images[0])[0][..., [0, 1, 0]])
        image *= image > 0.15 * image.max()
        image *= 1 + 0.04 * rng.standard_normal(image.shape, np.float32)
        write_nifti(case.images[0], image.astype(np.int16), grid)
        mask = enlarged(read_volume(case.mask)[0].reshape(*read_volume(case.mask)[1].shape, 1))
        write_nifti(case.mask, (mask[..., 0] > 0.5).astype(np.uint8), grid)
    return manifest


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # The run removes files meanwhile.
                total += Path(parent, name).stat().st_size
    return total


def measure(words: list[str], output: Path, *, one_core: bool) -> tuple[float, int, int]:
    """Return a run's seconds, and its peaks of memory and disk."""
    started, before, disk = time.perf_counter(), os.times(), [0]
    with throwaway():
        words = [*words, "--output", str(output)]
        memory = watched_training(words, lambda: disk.append(folder_bytes(output)))
    after = os.times()
    used = sum(after[2:4]) - sum(before[2:4])
    return used if one_core else time.perf_counter() - started, memory, max(disk)


def prepare(name: str, scans: Path) -> tuple[list[str], Needs]:
    """Return a study's command line, and what ``medpriv plan`` says of it."""
    (stock, overrides), shape = STUDIES[name], None
    if name in ("large", "probe"):
        manifest = scans / "cases.csv" if scans.exists() else write_full_size(scans)
        overrides, shape = overrides | {"data.cases": str(manifest)}, FULL_SIZE
    config = load_config(find_config(Path(stock)), overrides)
    study = stated_sizes(config, shape)
    words = ["--config", stock, *(f"--{key}={value}" for key, value in overrides.items())]
    return words, needs_of(forecast_of(study), study.sites)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--one-core", action="store_true")
    options = parser.parse_args()
    if options.one_core:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    units = {"seconds": 1, "GB of memory": 1e9, "MB of disk": 1e6}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.studies:
            os.environ["MEDPRIV_CACHE"] = str(Path(folder, f"{name} cache"))
            words, told = prepare(name, Path(folder, "scans"))
            found = measure(words, Path(folder, name), one_core=options.one_core)
            foreseen = told.seconds, told.memory, told.scratch + told.kept
            parts = (
                f"{mine / size:.3g} / {real / size:.3g} {unit} = {mine / real:.2f}"
                for mine, real, (unit, size) in zip(foreseen, found, units.items(), strict=True)
            )
            print(f"{name}: {'; '.join(parts)}", flush=True)


if __name__ == "__main__":
    main()
