"""How often label clustering finds the number of styles, with raters SIMULATED from real masks.

    python benchmarks/clustering_raters.py data/lgg/cases.csv data/acdc/cases.csv --seeds 60

Each seed draws a cohort, 1 to 3 styles, 4 to 40 raters, a kind of error, and full or double
reading. Raters differ in care, and one is sloppy. One mask in twenty is flipped, shifted or empty.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

from medpriv import LabelClustering
from medpriv.volumes.formats import read_volume
from medpriv.volumes.manifest import read_manifest

#: Each takes the depth below the real outline, in voxels, and says what the style draws.
STYLES = {
    "exact": lambda depth: depth > 0,
    "generous": lambda depth: depth > -2,
    "tight": lambda depth: depth > min(1.5, depth.max() / 2),
    "core": lambda depth: depth > depth.max() / 2,
    "shifted": lambda depth: np.roll(depth, 3, 0) > 0,
    "rounded": lambda depth: rounded(depth > 0),
}
#: The width of the errors' bumps, in voxels. ``margin`` adds one offset to the whole outline, and
#: ``specks`` can reach any voxel.
ERRORS = {"rough": 0.7, "wavy": 2.5, "smooth": 6, "margin": 2.5, "specks": 0}


def rounded(mask: np.ndarray) -> np.ndarray:
    """The ellipsoid with the mask's centre, axes and volume."""
    points, inside = np.argwhere(np.ones_like(mask)), np.argwhere(mask)
    points = points - inside.mean(0)
    radii = (points @ np.linalg.inv(np.cov(inside.T) + np.eye(mask.ndim)) * points).sum(1)
    return (radii <= np.sort(radii)[len(inside)]).reshape(mask.shape)


def depth_of(mask: np.ndarray) -> np.ndarray:
    distance = ndimage.distance_transform_edt
    return np.where(mask, distance(mask) - 0.5, 0.5 - distance(~mask)).astype(np.float32)


def real_masks(cases: Path, split: str, *, flat: bool) -> Iterator[np.ndarray]:
    for case in read_manifest(cases).split(split)[:40]:
        mask = read_volume(case.mask)[0][..., 0] > 0
        if flat:
            axis = int(np.argmin(mask.shape))
            mask = max(np.moveaxis(mask, axis, 0), key=np.sum)
        if mask.sum() > 50:
            yield np.pad(mask[ndimage.find_objects(np.uint8(mask))[0]], [(4, 9)] * mask.ndim)


def simulate(masks: list[np.ndarray], seed: int) -> tuple[dict, list, list, np.ndarray, list]:
    """Return the setting, the true styles, the reports, who reads what, and the blunders."""
    rng = np.random.default_rng(seed)
    count, reading = seed % 3 + 1, ("full", "double")[seed // 3 % 2]
    raters, kind = rng.choice([4, 6, 12, 40]), rng.choice(list(ERRORS))
    styles = rng.choice(list(STYLES), count, replace=False)
    care, loyalty = rng.uniform(0.3, rng.choice([0.8, 1.5]), raters), rng.choice([1, 1, 0.85])
    care[rng.integers(raters)] = rng.uniform(2, 3)
    bias = rng.normal(0, 0.1, raters)
    present = np.ones((12, raters), bool)
    if reading == "double":
        present = rng.random((max(40, 4 * raters), raters)).argsort(1) < 2
    truths, reports, blunders = [], [], []
    for case, readers in enumerate(present):
        depth = depth_of(masks[(seed + case) % len(masks)])
        fields = [depth_of(STYLES[style](depth)) for style in styles]
        noise = ndimage.gaussian_filter(rng.normal(size=np.add(depth.shape, 30)), ERRORS[kind])
        drawn: list = [None] * raters
        for rater in np.flatnonzero(readers):
            style = rater % count if rng.random() < loyalty else rng.integers(count)
            noise = np.roll(noise, rng.integers(100, size=depth.ndim), range(depth.ndim))
            error = rng.choice([-1, 1]) * noise[tuple(map(slice, depth.shape))] / noise.std()
            error = 0.5 * error + 0.87 * rng.normal() if kind == "margin" else error
            field = fields[style].clip(-4, 4) if kind == "specks" else fields[style]
            mask = field + care[rater] * (error + bias[rater]) > 0
            if rng.random() < 0.05:
                mask = [np.flip(mask), np.roll(mask, 9, 1), mask & False][rng.integers(3)]
                blunders.append((case, rater))
            drawn[rater] = mask
        truths.append([field > 0 for field in fields])
        reports.append(drawn)
    setting = {"styles": count, "reading": reading, "raters": raters, "errors": kind}
    return setting | {"names": styles, "loyalty": loyalty}, truths, reports, present, blunders


def dice(first: np.ndarray, second: np.ndarray) -> float:
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--split", default="train")
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--volumes", action="store_true", help="not only the fullest slice")
    options = parser.parse_args()
    cohorts = [list(real_masks(c, options.split, flat=not options.volumes)) for c in options.cases]
    scores = defaultdict(list)
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        cohort = cohorts[seed // 6 % len(cohorts)]
        setting, truths, reports, present, blunders = simulate(cohort, seed)
        model = LabelClustering("auto", "bernoulli").fit(reports, present=present)
        right = model.distinct_styles_ == setting["styles"]
        for key in ("all", *(f"{k} {setting[k]}" for k in list(setting)[:4])):
            scores[f"Right number, {key}"].append(right)
        if not right:
            print(f"Seed {seed} found {model.distinct_styles_}:", *setting.values(), flush=True)
        usual = np.arange(setting["raters"]) % setting["styles"]
        meant = (model.preferences_.T @ np.eye(setting["styles"])[usual]).argmax(1)
        for case in range(6):
            (result,) = model.review([reports[case]], present[[case]])
            drawn = [mask.any() for mask in reports[case] if mask is not None]
            masks = result.labels > 0.5
            for mask, origin, style in zip(masks, result.origins, meant, strict=True):
                if np.mean(drawn) > 0.5:
                    scores["Empty, though most drew"].append(not mask.any())
                truth = truths[case][style]
                scores[f"Dice, {setting['reading']} reading, {origin}"].append(dice(mask, truth))
                if origin == "derived":
                    copy = masks[result.origins.index("drawn")]
                    scores["Dice, had derived masks been copies"].append(dice(copy, truth))
            for rater in np.flatnonzero(present[case]):
                what = "Blunders" if (case, rater) in blunders else "Sound masks"
                scores[f"{what} named"].append(rater in result.blunders or rater in result.disputed)
    for name, values in sorted(scores.items()):
        print(f"| {name} | {np.mean(values):.3f} | of {len(values)} |")


if __name__ == "__main__":
    main()
