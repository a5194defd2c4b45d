"""Dice of the cascade on four cohorts, from the plain configs, beside its baselines.

    python benchmarks/cascade.py --data data --work runs/cascade

``--data`` holds acdc/, hippocampus/, cheng/ and lgg/. Every run is a whole study with fresh noise
and a throwaway record. Finished runs and the tokens of whole slices are kept in ``--work``, so the
command can be stopped and repeated. ``--only heart-8:0 lgg-8:alone`` measures single cells.
Each cohort's first model stays in ``--work``/models, for adapt.py and review.py.

"Alone" is the largest site without privacy: its patients' own masks teach the finder, the heads and
the student, and no other site takes part.

``--only heart-8:lost12`` has the largest site fall silent for good in round 12 of the 24.
"""

import argparse
import csv
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
from backbone import clear_slabs, computed_once, without_noise
from shared import dice_in, kept, throwaway

from medpriv import run_study
from medpriv.models.model import Segmenter
from medpriv.protocol.links import Asking, MemoryLink, Reply
from medpriv.study.config_file import STOCK, load_config
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.scans import read_image

ROWS = "heart-8", "heart-2", "hippocampus-8", "cheng-8", "lgg-8"
KINDS = "0", "1", "2", "site", "no noise", "control", "alone"
LEFT_VENTRICLE = 3


def alone(config: str, cases: Path) -> dict[str, Any]:
    """Declare the largest site's patients public, with their masks, and empty all the others."""
    public = load_config(STOCK / f"{config}.yaml").data.public_patients
    rows = read_manifest(cases).split("train")
    sites = {case.patient: case.site for case in rows if case.patient not in public}
    ((largest, _),) = Counter(sites.values()).most_common(1)
    own = {"data.public_patients": [name for name, site in sites.items() if site == largest]}
    own |= {"model.backbone.channels": ["flair"]} if config == "lgg" else {}
    return own | {
        "control": True,
        "data.public_masks_are_usable": True,
        "model.largest_component": True,
    }


def without_public_masks(source: Path, target: Path) -> Path:
    with source.open() as stream:
        rows = list(csv.DictReader(stream))
    with target.open("w", newline="") as stream:
        (writer := csv.DictWriter(stream, list(rows[0]))).writeheader()
        for row in rows:
            mask = "" if row["split"] == "public" else source.parent / row["mask"]
            writer.writerow(row | {"image": source.parent / row["image"], "mask": mask})
    return target


@contextmanager
def losing(cases: Path, first_missed: int) -> Iterator[None]:
    sites, exchange = read_manifest(cases).sites(), MemoryLink.exchange
    largest = max(sites, key=lambda name: len(sites[name]))

    def lossy(link: MemoryLink, asking: Asking) -> list[Reply]:
        heard = {*asking.sites} - {largest} if asking.round >= first_missed else asking.sites
        return exchange(link, asking._replace(sites=heard))

    with mock.patch.object(MemoryLink, "exchange", lossy):
        yield


def ejection_error(model: Segmenter, cases: Path) -> float:
    """Return the mean absolute error in the left ventricle's ejection fraction, in points."""
    volumes = defaultdict(list)
    for case in read_manifest(cases).split("test"):
        values, grid = read_image(case.images)
        masks = model.segment(values, grid), model.spec.task.read_mask(case.mask, grid)
        volumes[case.patient].append([(mask == LEFT_VENTRICLE).sum() for mask in masks])
    fractions = [1 - np.divide(systole, diastole) for diastole, systole in volumes.values()]
    return 100 * fmean(abs(found - true) for found, true in fractions)


def cohort_of(config: str) -> str:
    return "acdc" if config == "heart" else config


def measured(row: str, kind: str, options: argparse.Namespace) -> dict[str, Any]:
    return kept(options.work / "runs" / f"{row} {kind}", partial(run_once, row, kind, options))


def run_once(row: str, kind: str, options: argparse.Namespace) -> dict[str, Any]:
    config, epsilon = row.split("-")
    source = options.data.absolute() / cohort_of(config) / "cases.csv"
    with throwaway() as folder, without_noise() if kind == "no noise" else nullcontext():
        cases = without_public_masks(source, folder / "cases.csv")
        settings = {"data.cases": cases, "privacy.epsilon": float(epsilon)}
        settings |= {"site": {"privacy.trust": "site"}, "control": {"control": True}}.get(kind, {})
        settings |= alone(config, cases) if kind == "alone" else {}
        with losing(cases, int(kind[4:])) if kind.startswith("lost") else nullcontext():
            release = run_study(config, folder / "run", settings)
        result = {"dice": dice_in(folder / "run")["test"], "chosen": release.statement["chosen"]}
        if (epsilon, kind) == ("8", "0"):
            model = options.work / "models" / cohort_of(config)
            shutil.copytree(release.folder / "model", model, dirs_exist_ok=True)
        if lost := release.statement.get("lost_sites"):
            result["lost"] = lost
        if config == "heart" and kind.isdigit():
            result["error in ejection fraction"] = ejection_error(release.model, cases)
        if (config, kind) == ("lgg", "0"):
            slabs = clear_slabs(release.folder / "model", cases)
            result |= {name: f"{sum(own)} of {len(own)}" for name, own in slabs.items()}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("runs/cascade"))
    parser.add_argument("--only", nargs="+", default=[f"{r}:{k}" for k in KINDS for r in ROWS])
    options = parser.parse_args()
    with computed_once(options.work):
        for cell in options.only:
            print(cell, measured(*cell.split(":"), options), flush=True)


if __name__ == "__main__":
    main()
