"""Run a config several times, as a user would, and report Dice, time and peak memory.

    python benchmarks/study.py --runs 3 --config lgg_pate --data.cases data/lgg/cases.csv

Every other argument goes to ``medpriv train``. Each run gets a throwaway folder and record, so
use this on public data sets only.
"""

import argparse
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from shared import dice_in, throwaway, watched_training


def run_once(arguments: Sequence[str], keep: Path | None) -> dict[str, float]:
    with throwaway() as folder:
        started = time.perf_counter()
        peak = watched_training([*arguments, "--output", run := folder / "run"])
        minutes = (time.perf_counter() - started) / 60
        if keep:
            shutil.copytree(run / "release", keep, dirs_exist_ok=True)
        dice = {f"{name} Dice": value for name, value in dice_in(run).items()}
    return dice | {"minutes": minutes, "GB": peak / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="copy the last run's release here")
    options, arguments = parser.parse_known_args()
    runs = [run_once(arguments, options.keep) for _ in range(options.runs)]
    print(" ".join(arguments))
    for name in runs[0]:
        values = [run[name] for run in runs]
        print(f"  {name}: {fmean(values):.3f} ({', '.join(f'{v:.3f}' for v in values)})")


if __name__ == "__main__":
    main()
