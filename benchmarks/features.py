"""Every feature through each of its interfaces, on a small and a large input, beside a baseline.

    python benchmarks/features.py [--only label cluster] [--sizes small]

A command is timed as a whole process. A baseline is the plain way to do the bare job, as in
plain.py; beside a command it also pays for a process that imports its libraries. The Python rows
and their baselines are timed after their imports. Whatever a chosen row needs is made first.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
import plain
import yaml
from full_size import seconds
from labelling import plain_monai
from scipy import ndimage
from shared import throwaway

import medpriv
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.phantoms import PhantomSpec, smooth_noise, write_phantoms
from medpriv.volumes.table import write_table

BACKBONE, CHANNELS = "facebook/dinov2-small", ["t1", "flair"]
NETWORK = {"patch": [48, 48], "channels": [16, 32, 64], "norm": "group"}
TEACHER = {"patch": [48, 48], "channels": [4, 8, 16]}
#: Of each split. A sixth train patient would have two scans.
PATIENTS = {"patients_per_site": 4, "public": 2, "test": 2, "validation": 2}


class Size(NamedTuple):
    #: Voxels across a slice. A scan has a third as many slices.
    voxels: int
    steps: int
    #: The patients where their number matters: in a folder, a ledger, a forecast or an audit.
    crowd: int


SIZES = {"small": Size(48, 10, 40), "large": Size(192, 40, 1000)}
#: An interface, its seconds, and the baseline's name and seconds.
Rows = Iterator[tuple[str, float, str, float]]


def process(*words: object) -> float:
    def run() -> None:
        ended = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
        if ended.returncode:
            raise SystemExit(f"{words} failed:\n{ended.stdout}{ended.stderr}")

    return seconds(run)


def command(*words: object) -> float:
    return process("-m", "medpriv", *words)


@cache
def start(libraries: str) -> float:
    return process("-c", f"import {libraries}")


def written(path: Path, content: dict[str, Any]) -> Path:
    path.write_text(yaml.safe_dump(content))
    return path


class Bench:
    """One size's inputs, each made when first needed. A public method is a feature.

    The large scans are labelled with the models of ``small``, so that only the input differs.
    """

    def __init__(self, folder: Path, size: Size, small: "Bench | None") -> None:
        self.folder, self.size, self.small = folder, size, small or self
        folder.mkdir()

    def manifest(self) -> Rows:
        for case in read_manifest(self._crowd).cases:
            (own := self.folder / "brats" / case.images[0].name[:-7]).mkdir(parents=True)
            for name, file in {"flair": case.mask, "t1": case.mask, "seg": case.mask}.items():
                shutil.copy(file, own / f"{own.name}_{name}.nii.gz")
        headers = seconds(lambda: [*map(nib.load, (self.folder / "brats").rglob("*.nii.gz"))])
        ours = command("manifest", self.folder / "brats")
        yield "command", ours, "nibabel reads the headers", start("nibabel") + headers

    def check(self) -> Rows:
        copy = shutil.copytree(self._cases.parent, self.folder / "unchecked")
        reading = start("nibabel") + seconds(lambda: plain.read(copy.rglob("*.nii.gz")))
        yield "command", command("check", copy / "cases.csv"), "nibabel reads the files", reading

    def plan(self) -> Rows:
        sites, shape = f"{{North: {self.size.crowd}, South: 20}}", [self.size.voxels] * 3
        ours = command("plan", "--config", "lgg", "--sites", sites, "--shape", *shape)
        calibrating = start("opacus") + seconds(lambda: plain.calibrate(self.size.crowd))
        yield "command", ours, "Opacus finds one noise level", calibrating

    def train(self) -> Rows:
        name, loop = "Lightning trains one U-Net", self._plain_training
        yield "command, PATE", self._trained, name, start("lightning, monai") + loop
        pooled = {"method": "dpsgd", "model.training.batch_size": 2}
        config, run = self._config("pooled", "train"), self.folder / "pooled"
        medpriv.DifferentialPrivacy  # noqa: B018  # Its imports are not timed.
        yield "Python, DP-SGD", seconds(lambda: medpriv.run_study(config, run, pooled)), name, loop

    def coordinate(self) -> Rows:
        tokens = self._plain_tokens("public") + self._plain_tokens("test")
        ours = self._probed["request"] + self._probed["merge"]
        yield "two commands, probe", ours, plain.TOKENS, 2 * start(plain.DINO) + tokens

    def site(self) -> Rows:
        tokens = start(plain.DINO) + self._plain_tokens("train")
        yield "command, probe", self._probed["answer"], plain.TOKENS, tokens

    def validate(self) -> Rows:
        config, run = self._config("validate", "validation"), self.folder / "validated"
        ours = command("validate", "--config", config, "--model", self._unet, "--output", run)
        yield "command", ours, "MONAI labels", start("monai") + self._plain_labels("validation")

    def vote(self) -> Rows:
        _, scans, run = self._trained, self._scans("public"), self.folder / "pate"
        ours = command(
            "vote", "--run", run, "--input", scans, "--output", f"{run}2", "--epsilon", 8
        )
        # Each teacher and the student see each scan.
        passes = (PATIENTS["patients_per_site"] + 1) * self._plain_labels("public", TEACHER)
        yield "command", ours, "MONAI labels, for each network", start("monai") + passes

    def label_unet(self) -> Rows:
        yield from self._label(self._unet, "MONAI labels", "monai", self._plain_labels("test"))

    def label_head(self) -> Rows:
        yield from self._label(self._head, plain.TOKENS, plain.DINO, self._plain_tokens("test"))

    def adapt(self) -> Rows:
        words = "--model", self._head, "--cases", self._cases, "--output", self.folder / "adapted"
        tokens = start(plain.DINO) + self._plain_tokens("train")
        yield "command, head", command("adapt", *words), plain.TOKENS, tokens

    def evaluate(self) -> Rows:
        (drawn := self.folder / "drawn").mkdir()
        pairs = [(drawn / c.mask.name, c.mask) for c in read_manifest(self._cases).cases]
        for copy, mask in pairs:
            true = nib.load(mask)
            nib.Nifti1Image(np.roll(true.dataobj, 2, 0), true.affine).to_filename(copy)
        ours = command("evaluate", "--predictions", drawn, "--cases", self._cases, "--split", "all")
        scoring = start("monai") + seconds(lambda: plain.score(pairs))
        yield "command", ours, "MONAI's Dice and distances", scoring

    def export(self) -> Rows:
        """The small input is the U-Net, and the large one the head with its backbone."""
        is_small = self.small is self
        model = self._unet if is_small else self._head
        network = plain.unet(NETWORK) if is_small else plain.backbone(BACKBONE)
        inputs = (1, 2, 48, 48) if is_small else (1, 3, 224, 224)
        begun = start("monai" if is_small else plain.DINO)
        for kind, (name, save) in plain.SAVERS.items():
            saving = seconds(lambda save=save: save(network, inputs, self.folder / "saved"))
            yield f"command, {kind}", self.small._exported(model, kind)[1], name, begun + saving

    def cluster(self) -> Rows:
        rng, rows, masks = np.random.default_rng(0), [["case", "rater", "mask"]], []
        for case in read_manifest(self._cases).cases[:6]:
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
        yield "command", command("ledger", self._hospital), *self._plain_ledger()

    def withdraw(self) -> Rows:
        ours = command("withdraw", "--config", self._hospital, "--patient", "phantom0003")
        yield "command", ours, *self._plain_ledger()

    def desk(self) -> Rows:
        words = [sys.executable, "-m", "medpriv", "desk", "--config", self._hospital]
        (name, reading), begun = self._plain_ledger(), time.perf_counter()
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
        plain.fit(NETWORK, self._slices, 1)  # PyTorch's first step is slow.
        loop = seconds(lambda: plain.fit(NETWORK, self._slices, self.size.steps))
        yield "callback", self._fitted, "Lightning without it", loop

    def _label(self, model: Path, name: str, libraries: str, loop: float) -> Rows:
        scans, whole = self._scans("test"), start(libraries) + loop
        masks = (self.folder / f"{libraries}{number}" for number in range(3))
        # So brief a study's model may refuse scans of another size.
        words = "--input", scans, "--anyway", "--output"
        yield "command", command("label", "--model", model, *words, next(masks)), name, whole

        def label() -> None:
            loaded = medpriv.load_model(model)
            for scan in scans.iterdir():
                loaded.label(scan, anyway=True)

        yield "Python", seconds(label), name, loop
        runner = self.small._exported(model, "onnx")[0] / "run.py"
        yield "ONNX", process(runner, *words, next(masks)), name, whole
        config = self.small._exported(model, "bundle")[0] / "configs/inference.json"
        words = "--config_file", config, "--dataset_dir", scans, "--anyway", True, "--output_dir"
        yield "bundle", process("-m", "monai.bundle", "run", *words, next(masks)), name, whole

    @cache  # noqa: B019
    def _exported(self, model: Path, kind: str) -> tuple[Path, float]:
        folder = self.folder / f"{model.parents[1].name}_{kind}"
        return folder, command("export", "--model", model, "--format", kind, "--output", folder)

    @cached_property
    def _cases(self) -> Path:
        spec = PhantomSpec(sites=1, size=self.size.voxels, seed=self.size.voxels, **PATIENTS)
        return write_phantoms(spec, self.folder / "scans")

    @cached_property
    def _crowd(self) -> Path:
        spec = PhantomSpec(sites=1, patients_per_site=self.size.crowd, public=0, test=0, size=16)
        return write_phantoms(spec, self.folder / "crowd")

    def _scans(self, split: str) -> Path:
        return self._cases.parent / "images" / split

    def _rows(self, name: str, *splits: str) -> str:
        """Write a manifest. Each size and name has its own patients, who have spent nothing."""
        header, *lines = self._cases.read_text().splitlines()
        kept = (self.folder.name + line for line in lines if line.split(",")[2] in splits)
        (path := self._cases.with_name(f"{name}.csv")).write_text("\n".join([header, *kept]))
        return str(path)

    def _config(self, name: str, *splits: str, **settings: Any) -> Path:
        data = {"cases": self._rows(name, *splits), "channels": CHANNELS, "classes": ["lesion"]}
        model = {"network": NETWORK, "training": {"steps": self.size.steps, "batch_size": 8}}
        study = {"data": data, "model": model, "privacy": {"epsilon": 8, "delta": 1e-5}}
        return written(self.folder / f"{name}.yaml", study | settings)

    def _site(self, name: str, cases: object) -> Path:
        site = {"name": "SiteA", "cases": str(cases), "ledger": f"{name}.ledger", "folder": name}
        policy = {"methods": ["probe"], "backbones": [BACKBONE], "unsigned": True}
        rest = {"policy": policy, "lifetime_epsilon": None, "lifetime_delta": None}
        return written(self.folder / f"{name}.yaml", site | rest)

    @cached_property
    def _trained(self) -> float:
        teachers = {"network": TEACHER, "training": {"steps": self.size.steps, "batch_size": 8}}
        pate = {"method": "pate", "teachers": teachers, "codec": {"kind": "lowpass"}}
        config = self._config("pate", "train", "public", **pate)
        return command("train", "--config", config, "--output", self.folder / "pate")

    @cached_property
    def _probed(self) -> dict[str, float]:
        model, run = {"backbone": {"name": BACKBONE, "channels": ["flair"]}}, self.folder / "probe"
        probe = {"method": "probe", "model": model, "sites": {"SiteA": 4}}
        config = self._config("probe", "public", "test", **probe)
        site = self._site("site", self._rows("site", "train"))
        coordinate = "coordinate", "--config", config, "--output", run
        return {
            "request": command(*coordinate),
            "answer": command("site", run / "request.medpriv", "--config", site, "--yes"),
            "merge": command(*coordinate, "--answers", run / "SiteA.medpriv"),
        }

    @property
    def _unet(self) -> Path:
        return self.small._trained and self.small.folder / "pate/release/model"

    @property
    def _head(self) -> Path:
        return self.small._probed and self.small.folder / "probe/release/model"

    @cached_property
    def _slices(self) -> Any:
        return plain.slices(read_manifest(self._crowd).cases)

    @cached_property
    def _fitted(self) -> float:
        """Train on the crowd with the callback, which charges the hospital's ledger."""
        ids = [case.patient for case in read_manifest(self._crowd).cases]
        options = {"patient_ids": ids, "ledger": self.folder / "hospital.ledger"}
        rate = plain.BATCH / len(ids)
        private = medpriv.DifferentialPrivacy(8, 1e-5, sampling_rate=rate, **options)
        slices = self._slices
        return seconds(lambda: plain.fit(NETWORK, slices, self.size.steps, private))

    @cached_property
    def _hospital(self) -> Path:
        return self._fitted and self._site("hospital", self._crowd)

    @cached_property
    def _plain_training(self) -> float:
        cases = read_manifest(self._cases).split("train")
        return seconds(lambda: plain.fit(NETWORK, plain.slices(cases), self.size.steps, batch=8))

    def _plain_labels(self, split: str, network: dict[str, Any] = NETWORK) -> float:
        model, scans = plain.saved_unet(network, self.folder / "plain"), self._scans(split)
        return seconds(lambda: plain_monai(model, scans, self.folder / "plain_masks"))

    @cache  # noqa: B019
    def _plain_tokens(self, split: str) -> float:
        scans = self._scans(split)
        return seconds(lambda: plain.tokens(BACKBONE, scans.iterdir()))

    def _plain_ledger(self) -> tuple[str, float]:
        reading = seconds(lambda: plain.read_tables(self._hospital.with_suffix(".ledger")))
        return "SQLite reads the ledger", start("sqlite3") + reading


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
        benches = {"small": (small := Bench(folder / "small", SIZES["small"], None))}
        benches["large"] = Bench(folder / "large", SIZES["large"], small)
        for feature in options.only:
            for rows in zip(*(getattr(benches[s], feature)() for s in options.sizes), strict=True):
                cells = (f"{r[1]:.2f} | {r[3]:.2f} | {r[1] / r[3]:.2f}" for r in rows)
                names = feature.replace("_", ", "), rows[0][0], rows[0][2]
                print(f"| {' | '.join([*names, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
