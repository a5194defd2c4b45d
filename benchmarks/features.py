"""Every feature through each of its interfaces, on a small and a large input, beside a baseline.

    python benchmarks/features.py [--only label cluster] [--sizes small]

A command is timed as a whole process. A baseline is the plain way to do the bare job, as in
plain.py; beside a command it also pays for a process that imports its libraries. The Python rows
and their baselines are timed after their imports. Whatever a chosen row needs is made first.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
import plain
from feature_inputs import (
    BACKBONE,
    NETWORK,
    PATIENTS,
    SIZES,
    TEACHER,
    Inputs,
    command,
    process,
    start,
)
from full_size import seconds
from scipy import ndimage
from shared import throwaway

import medpriv
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.phantoms import smooth_noise
from medpriv.volumes.table import write_table

#: An interface, its seconds, and the baseline's name and seconds.
Rows = Iterator[tuple[str, float, str, float]]


class Bench(Inputs):
    """Each public method here is a feature."""

    def manifest(self) -> Rows:
        for case in read_manifest(self.crowd).cases:
            (own := self.folder / "brats" / case.images[0].name[:-7]).mkdir(parents=True)
            for name, file in {"flair": case.mask, "t1": case.mask, "seg": case.mask}.items():
                shutil.copy(file, own / f"{own.name}_{name}.nii.gz")
        headers = seconds(lambda: [*map(nib.load, (self.folder / "brats").rglob("*.nii.gz"))])
        ours = command("manifest", self.folder / "brats")
        yield "command", ours, "nibabel reads the headers", start("nibabel") + headers

    def check(self) -> Rows:
        copy = shutil.copytree(self.cases.parent, self.folder / "unchecked")
        reading = start("nibabel") + seconds(lambda: plain.read(copy.rglob("*.nii.gz")))
        yield "command", command("check", copy / "cases.csv"), "nibabel reads the files", reading

    def plan(self) -> Rows:
        sites, shape = f"{{North: {self.size.crowd}, South: 20}}", [self.size.voxels] * 3
        ours = command("plan", "--config", "lgg", "--sites", sites, "--shape", *shape)
        calibrating = start("opacus") + seconds(lambda: plain.calibrate(self.size.crowd))
        yield "command", ours, "Opacus finds one noise level", calibrating

    def train(self) -> Rows:
        name, loop = "Lightning trains one U-Net", self.plain_training
        yield "command, PATE", self.trained, name, start("lightning, monai") + loop
        pooled = {"method": "dpsgd", "model.training.batch_size": 2}
        config, run = self.config("pooled", "train"), self.folder / "pooled"
        medpriv.DifferentialPrivacy  # noqa: B018  # Its imports are not timed.
        yield "Python, DP-SGD", seconds(lambda: medpriv.run_study(config, run, pooled)), name, loop

    def coordinate(self) -> Rows:
        tokens = self.plain_tokens("public") + self.plain_tokens("test")
        ours = self.probed["request"] + self.probed["merge"]
        yield "two commands, probe", ours, plain.TOKENS, 2 * start(plain.DINO) + tokens

    def site(self) -> Rows:
        tokens = start(plain.DINO) + self.plain_tokens("train")
        yield "command, probe", self.probed["answer"], plain.TOKENS, tokens

    def validate(self) -> Rows:
        config, run = self.config("validate", "validation"), self.folder / "validated"
        ours = command("validate", "--config", config, "--model", self.unet, "--output", run)
        yield "command", ours, "MONAI labels", start("monai") + self.plain_labels("validation")

    def vote(self) -> Rows:
        _, scans, run = self.trained, self.scans("public"), self.folder / "pate"
        words = "--run", run, "--input", scans, "--output", f"{run}2", "--epsilon", 8
        ours = command("vote", *words)
        # Each teacher and the student see each scan.
        passes = (PATIENTS["patients_per_site"] + 1) * self.plain_labels("public", TEACHER)
        yield "command", ours, "MONAI labels, for each network", start("monai") + passes

    def label_unet(self) -> Rows:
        yield from self._label(self.unet, "MONAI labels", "monai", self.plain_labels("test"))

    def label_head(self) -> Rows:
        yield from self._label(self.head, plain.TOKENS, plain.DINO, self.plain_tokens("test"))

    def adapt(self) -> Rows:
        words = "--model", self.head, "--cases", self.cases, "--output", self.folder / "adapted"
        tokens = start(plain.DINO) + self.plain_tokens("train")
        yield "command, head", command("adapt", *words), plain.TOKENS, tokens

    def evaluate(self) -> Rows:
        (drawn := self.folder / "drawn").mkdir()
        pairs = [(drawn / c.mask.name, c.mask) for c in read_manifest(self.cases).cases]
        for copy, mask in pairs:
            true = nib.load(mask)
            nib.Nifti1Image(np.roll(true.dataobj, 2, 0), true.affine).to_filename(copy)
        ours = command("evaluate", "--predictions", drawn, "--cases", self.cases, "--split", "all")
        scoring = start("monai") + seconds(lambda: plain.score(pairs))
        yield "command", ours, "MONAI's Dice and distances", scoring

    def export(self) -> Rows:
        """The small input is the U-Net, and the large one the head with its backbone."""
        is_small = self.small is self
        model = self.unet if is_small else self.head
        network = plain.unet(NETWORK) if is_small else plain.backbone(BACKBONE)
        inputs = (1, 2, 48, 48) if is_small else (1, 3, 224, 224)
        begun = start("monai" if is_small else plain.DINO)
        for kind, (name, save) in plain.SAVERS.items():
            saving = seconds(lambda save=save: save(network, inputs, self.folder / "saved"))
            yield f"command, {kind}", self.small.exported(model, kind)[1], name, begun + saving

    def cluster(self) -> Rows:
        rng, rows, masks = np.random.default_rng(0), [["case", "rater", "mask"]], []
        for case in read_manifest(self.cases).cases[:6]:
            true, own = nib.load(case.mask), []
            field = ndimage.gaussian_filter(true.get_fdata(), self.size.voxels / 48)
            for rater, level in enumerate((0.3, 0.6) * 2):
                error = 1 + 0.1 * smooth_noise(field.shape, 12, rng)
                own.append(np.uint8(field * error > level * field.max()))
                rows.append([case.patient, f"R{rater}", name := f"{case.patient}_{rater}.nii.gz"])
                nib.Nifti1Image(own[-1], true.affine).to_filename(self.folder / name)
            masks.append(own)
        write_table(table := self.folder / "raters.csv", rows, for_people=False)
        fusing = seconds(lambda: [*map(plain.staple, masks)])
        reading = seconds(lambda: plain.read(self.folder.glob("phantom*.nii.gz")))
        ours = command("cluster", table, "--styles", 2, "--output", self.folder / "styles")
        yield "command", ours, "STAPLE", start("nibabel, SimpleITK") + reading + fusing
        model = medpriv.LabelClustering(2, "bernoulli")
        yield "Python", seconds(lambda: model.fit(masks).predict(masks)), "STAPLE", fusing

    def ledger(self) -> Rows:
        yield "command", command("ledger", self.hospital), *self.plain_ledger()

    def withdraw(self) -> Rows:
        ours = command("withdraw", "--config", self.hospital, "--patient", "phantom0003")
        yield "command", ours, *self.plain_ledger()

    def desk(self) -> Rows:
        words = [sys.executable, "-m", "medpriv", "desk", "--config", self.hospital]
        (name, reading), begun = self.plain_ledger(), time.perf_counter()
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as desk:
            try:
                address = next(line for line in desk.stdout if line.startswith(b"http")).decode()
                for page in ("/?", "/spending?", "/patients?"):
                    plain.OPENER.open(address.strip().replace("/?", page)).read()
                ours = time.perf_counter() - begun
            finally:
                desk.send_signal(signal.SIGINT)
        yield "command, three pages", ours, name, reading + start("uvicorn, starlette.applications")

    def audit(self) -> Rows:
        ours = command("audit", "--config", "lgg_probe", "--canaries", self.size.crowd)
        summing = start("torch") + seconds(lambda: plain.noisy_sums(self.size.crowd))
        yield "command, probe", ours, "PyTorch clips and sums", summing

    def callback(self) -> Rows:
        plain.fit(NETWORK, self.slices, 1)  # PyTorch's first step is slow.
        loop = seconds(lambda: plain.fit(NETWORK, self.slices, self.size.steps))
        yield "callback", self.fitted, "Lightning without it", loop

    def _label(self, model: Path, name: str, libraries: str, loop: float) -> Rows:
        scans, whole = self.scans("test"), start(libraries) + loop
        masks = (self.folder / f"{libraries}{number}" for number in range(3))
        # So brief a study's model may refuse scans of another size.
        words = "--input", scans, "--anyway", "--output"
        yield "command", command("label", "--model", model, *words, next(masks)), name, whole

        def label() -> None:
            loaded = medpriv.load_model(model)
            for scan in scans.iterdir():
                loaded.label(scan, anyway=True)

        yield "Python", seconds(label), name, loop
        runner = self.small.exported(model, "onnx")[0] / "run.py"
        yield "ONNX", process(runner, *words, next(masks)), name, whole
        config = self.small.exported(model, "bundle")[0] / "configs/inference.json"
        words = "--config_file", config, "--dataset_dir", scans, "--anyway", True, "--output_dir"
        yield "bundle", process("-m", "monai.bundle", "run", *words, next(masks)), name, whole


FEATURES = [name for name in vars(Bench) if not name.startswith("_")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=FEATURES, metavar="NAME")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    columns = "".join(f" {size.title()}, s | Baseline, s | Ratio |" for size in options.sizes)
    print(f"| Feature | Interface | Baseline |{columns}")
    print("|---" * (3 + 3 * len(options.sizes)) + "|")
    with throwaway() as folder:
        os.environ["MEDPRIV_CACHE"] = str(folder / "cache")
        benches = {"small": (small := Bench(folder / "small", SIZES["small"], None))}
        benches["large"] = Bench(folder / "large", SIZES["large"], small)
        for feature in options.only:
            for rows in zip(*(getattr(benches[s], feature)() for s in options.sizes), strict=True):
                cells = (f"{r[1]:.2f} | {r[3]:.2f} | {r[1] / r[3]:.2f}" for r in rows)
                names = feature.replace("_", ", "), rows[0][0], rows[0][2]
                print(f"| {' | '.join([*names, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
