"""Which scans a model refuses or remarks on, and how well ``review`` ranks its masks.

    python benchmarks/review.py --data data --models models

``--data`` holds acdc/, hippocampus/, cheng/ and lgg/, and ``--models`` a cascade's model folder
under each of those names. A cohort without one is judged by its scans and tokens alone.
"Without backbone" is what a U-Net knows; nothing is drawn for it. The baseline refuses a scan
whose histogram is further from the public ones than any of the cohort's own scans is, which it
could not know in practice.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import review_scans as spoil
import torch
from backbone import computed_once
from review_scans import Scan
from scipy import stats

from medpriv.features.backbone import load_backbone
from medpriv.features.tokens import Reader
from medpriv.models.drawing import Drawing, some_tokens
from medpriv.models.known import Known, worth_knowing
from medpriv.models.loading import load_model
from medpriv.models.model import HeadModel
from medpriv.models.review import Review, review
from medpriv.study.config_file import STOCK, load_config
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.preparing import BACKGROUND, BRIGHTEST, to_labels

#: The cohorts of another body part. A crop of the hippocampus is not a head.
FOREIGN = {
    "acdc": ("cheng", "lgg", "hippocampus"),
    "cheng": ("acdc", "hippocampus"),
    "lgg": ("acdc", "hippocampus"),
    "hippocampus": ("acdc", "cheng", "lgg"),
}
CHANGES = {
    spoil.noise: FOREIGN,
    spoil.motion: FOREIGN,
    spoil.cut_off: FOREIGN,
    spoil.swapped: ("lgg",),
    spoil.other_scanner: FOREIGN,
    spoil.other_resolution: FOREIGN,
    spoil.stripped: ("cheng", "lgg"),
    spoil.slab: ("acdc", "lgg", "hippocampus"),
}
BLANK = Drawing(torch.zeros(1, 2, 2, 2))


@dataclass
class Cohort:
    public: list[Scan]
    scans: list[Scan]
    reader: Reader
    model: HeadModel | None

    @classmethod
    def read(cls, name: str, data: Path, models: Path, split: str, reader: Reader) -> "Cohort":
        manifest, model = read_manifest(data / name / "cases.csv"), None
        if name == "hippocampus":
            manifest = load_config(STOCK / "hippocampus.yaml").data.declared(manifest)
        if (models / name).is_dir():
            model = load_model(models / name)
            own = replace(model.features.reader, backbone=reader.backbone)
            model.features = replace(model.features, reader=own)
        public, scans = ([*map(Scan.read, manifest.split(part))] for part in ("public", split))
        chosen = worth_knowing(len(public), public[0].mask.shape[2])
        return cls([public[at] for at in chosen], scans, reader, model)

    def image(self, scan: Scan) -> torch.Tensor:
        return scan.image(self.public[0].values.shape[3])

    def look(self, scan: Scan) -> Drawing:
        """Only show the backbone the middle channel, which is all that a refusal needs."""
        frame = self.reader.frame(image := scan.image(), scan.spacing)
        tokens = self.reader.tokens(frame.cut(image[len(image) // 2, None], BACKGROUND))
        return replace(BLANK, tokens=some_tokens(tokens, frame.tissue(image, tokens.shape[1]), 1))

    def draw(self, scan: Scan) -> Drawing:
        return self.model.draw(self.image(scan), scan.spacing) if self.model else self.look(scan)

    @cached_property
    def known(self) -> Known:
        return Known.of((scan.image(), scan.spacing, self.draw(scan)) for scan in self.public)

    @cached_property
    def known_without_backbone(self) -> Known:
        return Known.of((scan.image(), scan.spacing, BLANK) for scan in self.public)

    def review(self, scan: Scan, drawing: Drawing) -> Review:
        known = self.known_without_backbone if drawing is BLANK else self.known
        return review(self.image(scan), scan.spacing, drawing, known, "abc")

    def histogram_distances(self, scans: Sequence[Scan]) -> np.ndarray:
        def histograms(scans: Sequence[Scan]) -> torch.Tensor:
            counts = (self.image(scan).histc(32, BACKGROUND, BRIGHTEST) for scan in scans)
            return torch.stack([(own / own.sum()).sqrt() for own in counts])

        return torch.cdist(histograms(scans), histograms(self.public)).amin(1).numpy()


def tally(reviews: Sequence[Review]) -> str:
    refused = sum(bool(own.refusal) for own in reviews)
    told = sum(bool(own.refusal or own.signs) for own in reviews)
    return f"{refused} refused, {told} with a message, of {len(reviews)}"


def compare(
    title: str, cohort: Cohort, scans: Sequence[Scan], draw: Callable, most: int | None = None
) -> None:
    chosen = scans[:: -(-len(scans) // (most or len(scans)))]
    full = tally([cohort.review(scan, draw(scan)) for scan in chosen])
    plain = tally([cohort.review(scan, BLANK) for scan in scans])
    limit = cohort.histogram_distances(cohort.scans).max()
    baseline = (cohort.histogram_distances(scans) > limit).sum()
    print(f"  {title:17} {full} | without backbone {plain} | histogram {baseline}", flush=True)


def dice(scan: Scan, drawing: Drawing, model: HeadModel) -> float:
    found, task = to_labels(drawing.probabilities, model.spec.task).numpy(), model.spec.task
    pairs = [(found == label, scan.mask == label) for label in range(1, len(task.classes) + 1)]
    return float(np.mean([2 * (a & b).sum() / max(a.sum() + b.sum(), 1) for a, b in pairs]))


def ranking(cohort: Cohort) -> None:
    assert cohort.known  # So that it is not timed.
    reviews, errors, seconds = [], [], 0.0
    for scan in cohort.scans:
        drawing, image = cohort.draw(scan), cohort.image(scan)
        start = time.process_time()
        reviews.append(review(image, scan.spacing, drawing, cohort.known, "abc"))
        seconds += time.process_time() - start
        errors += [1 - dice(scan, drawing, cohort.model)] if cohort.model else []
    plain = tally([cohort.review(scan, BLANK) for scan in cohort.scans])
    print(f"  {'clean':17} {tally(reviews)} | without backbone {plain}")
    print(f"  {1000 * seconds / len(reviews):.0f} ms a review")
    if errors:
        scores = [own.score for own in reviews], cohort.histogram_distances(cohort.scans)
        ours, baseline = (stats.spearmanr(own, errors).statistic for own in scores)
        print(f"  rank correlation with 1 - Dice {ours:.2f} | histogram {baseline:.2f}")


def measure(name: str, cohorts: dict[str, Cohort], slices: int) -> None:
    print(name)
    ranking(cohort := cohorts[name])
    for other in FOREIGN[name]:
        compare(other, cohort, cohorts[other].scans, cohort.look)
    for change in (change for change, names in CHANGES.items() if name in names):
        rng = np.random.default_rng(0)
        scans = [change(scan, rng) for scan in cohort.scans[:: -(-len(cohort.scans) // 40)]]
        most = max(3, slices // scans[0].mask.shape[2])
        compare(change.__name__, cohort, scans, cohort.draw, 3 if change is spoil.noise else most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--models", type=Path, default=Path("models"))
    parser.add_argument("--work", type=Path, default=Path("runs/review"))
    parser.add_argument("--split", default="test")
    parser.add_argument("--slices", type=int, default=50, help="to draw on, for each change")
    options = parser.parse_args()
    reader = Reader(load_backbone("facebook/dinov2-small").on("cpu"), [0], 5)
    places = options.data, options.models, options.split, reader
    with computed_once(options.work):
        cohorts = {name: Cohort.read(name, *places) for name in FOREIGN}
        for name in cohorts:
            measure(name, cohorts, options.slices)


if __name__ == "__main__":
    main()
