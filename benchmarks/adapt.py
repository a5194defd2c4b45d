"""Dice of an adapted cascade on the test patients, beside the release and the site alone.

    python benchmarks/adapt.py --data data --work runs/cascade

``--data`` holds acdc/ and hippocampus/. The site is the largest one, with its first three patients
or with all of them. "Alone" is as in cascade.py: the same patients' masks teach a whole cascade,
and no other patient takes part. It shares ``--work`` with cascade.py, whose first run it adapts. So
the command can be stopped and repeated, and the times leave out most of the backbone's work.
``--only heart:3:adapted`` measures single cells.
"""

import argparse
import csv
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from backbone import computed_once
from cascade import alone, cohort_of, measured, without_public_masks
from shared import dice_in, kept, throwaway

from medpriv import adapt_model, load_model, run_study
from medpriv.models.metrics import dice_by_patient
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.scans import read_image

COHORTS = "heart", "hippocampus"
CELLS = [f"{c}:{n}:{kind}" for c in COHORTS for n in ("3", "all") for kind in ("adapted", "alone")]


def dice_on_test(folder: Path, cases: Path) -> float:
    model = load_model(folder)
    task, rows = model.spec.task, read_manifest(cases).split("test")
    scans = ((case, *read_image(case.images)) for case in rows)
    masks = ((c.patient, model.segment(v, g), task.read_mask(c.mask, g)) for c, v, g in scans)
    return fmean(dice_by_patient(masks, task).values())


def only(patients: list[str], source: Path, target: Path) -> Path:
    with source.open() as stream, target.open("w", newline="") as written:
        rows = csv.DictReader(stream)
        (writer := csv.DictWriter(written, rows.fieldnames or [])).writeheader()
        writer.writerows(row for row in rows if row["patient"] in patients)
    return target


def run_once(config: str, count: str, kind: str, options: argparse.Namespace) -> dict[str, Any]:
    with throwaway() as folder:
        source = options.data.absolute() / cohort_of(config) / "cases.csv"
        cases = without_public_masks(source, folder / "cases.csv")
        settings = alone(config, cases)
        patients = sorted(settings["data.public_patients"])[: None if count == "all" else 3]
        if kind == "alone":
            own = {"data.cases": cases, "data.public_patients": patients}
            run_study(config, folder / "run", settings | own)
            return {"patients": len(patients), "alone": dice_in(folder / "run")["test"]}
        released, began = measured(f"{config}-8", "0", options), time.process_time()
        own_cases = only(patients, cases, folder / "own.csv")
        model = options.work / "models" / cohort_of(config)
        result = adapt_model(model, own_cases, folder / "adapted")
        return {
            "patients": len(patients),
            "CPU seconds": round(time.process_time() - began),
            "held out": (result.dice_before, result.dice_after),
            "released": released["dice"],
            "adapted": dice_on_test(result.folder, cases),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("runs/cascade"))
    parser.add_argument("--only", nargs="+", choices=CELLS, default=CELLS)
    options = parser.parse_args()
    with computed_once(options.work):
        for cell in options.only:
            run = partial(run_once, *cell.split(":"), options)
            print(cell, kept(options.work / "runs" / cell.replace(":", " "), run), flush=True)


if __name__ == "__main__":
    main()
