"""The scans, studies, models and ledgers that features.py times its rows on."""

import subprocess
import sys
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import plain
import yaml
from full_size import seconds
from labelling import plain_monai

import medpriv
from medpriv.volumes.manifest import read_manifest
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms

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


class Inputs:
    """One size's inputs. Each is made when first needed, and that is timed too.

    The large scans are labelled with the models of ``small``, so that only the input differs.
    """

    def __init__(self, folder: Path, size: Size, small: "Inputs | None") -> None:
        self.folder, self.size, self.small = folder, size, small or self
        folder.mkdir()

    @cache  # noqa: B019
    def exported(self, model: Path, kind: str) -> tuple[Path, float]:
        folder = self.folder / f"{model.parents[1].name}_{kind}"
        return folder, command("export", "--model", model, "--format", kind, "--output", folder)

    @cached_property
    def cases(self) -> Path:
        spec = PhantomSpec(sites=1, size=self.size.voxels, seed=self.size.voxels, **PATIENTS)
        return write_phantoms(spec, self.folder / "scans")

    @cached_property
    def crowd(self) -> Path:
        spec = PhantomSpec(sites=1, patients_per_site=self.size.crowd, public=0, test=0, size=16)
        return write_phantoms(spec, self.folder / "crowd")

    def scans(self, split: str) -> Path:
        return self.cases.parent / "images" / split

    def rows(self, name: str, *splits: str) -> str:
        """Write a manifest of these splits, under IDs that the other size does not have."""
        header, *lines = self.cases.read_text().splitlines()
        kept = (self.folder.name + line for line in lines if line.split(",")[2] in splits)
        (path := self.cases.with_name(f"{name}.csv")).write_text("\n".join([header, *kept]))
        return str(path)

    def config(self, name: str, *splits: str, **settings: Any) -> Path:
        data = {"cases": self.rows(name, *splits), "channels": CHANNELS, "classes": ["lesion"]}
        model = {"network": NETWORK, "training": {"steps": self.size.steps, "batch_size": 8}}
        study = {"data": data, "model": model, "privacy": {"epsilon": 8, "delta": 1e-5}}
        return written(self.folder / f"{name}.yaml", study | settings)

    def site_config(self, name: str, cases: object) -> Path:
        site = {"name": "SiteA", "cases": str(cases), "ledger": f"{name}.ledger", "folder": name}
        policy = {"methods": ["probe"], "backbones": [BACKBONE], "unsigned": True}
        rest = {"policy": policy, "lifetime_epsilon": None, "lifetime_delta": None}
        return written(self.folder / f"{name}.yaml", site | rest)

    @cached_property
    def trained(self) -> float:
        teachers = {"network": TEACHER, "training": {"steps": self.size.steps, "batch_size": 8}}
        pate = {"method": "pate", "teachers": teachers, "codec": {"kind": "lowpass"}}
        config = self.config("pate", "train", "public", **pate)
        return command("train", "--config", config, "--output", self.folder / "pate")

    @cached_property
    def probed(self) -> dict[str, float]:
        model, run = {"backbone": {"name": BACKBONE, "channels": ["flair"]}}, self.folder / "probe"
        probe = {"method": "probe", "model": model, "sites": {"SiteA": 4}}
        config = self.config("probe", "public", "test", **probe)
        site = self.site_config("site", self.rows("site", "train"))
        coordinate = "coordinate", "--config", config, "--output", run
        return {
            "request": command(*coordinate),
            "answer": command("site", run / "request.medpriv", "--config", site, "--yes"),
            "merge": command(*coordinate, "--answers", run / "sitea.medpriv"),
        }

    @property
    def unet(self) -> Path:
        return self.small.trained and self.small.folder / "pate/release/model"

    @property
    def head(self) -> Path:
        return self.small.probed and self.small.folder / "probe/release/model"

    @cached_property
    def slices(self) -> Any:
        return plain.slices(read_manifest(self.crowd).cases)

    @cached_property
    def fitted(self) -> float:
        """Train on the crowd with the callback, which charges the hospital's ledger."""
        ids = [case.patient for case in read_manifest(self.crowd).cases]
        options = {"patient_ids": ids, "ledger": self.folder / "hospital.ledger"}
        rate = plain.BATCH / len(ids)
        private = medpriv.DifferentialPrivacy(8, 1e-5, sampling_rate=rate, **options)
        slices = self.slices
        return seconds(lambda: plain.fit(NETWORK, slices, self.size.steps, private))

    @cached_property
    def hospital(self) -> Path:
        return self.fitted and self.site_config("hospital", self.crowd)

    @cached_property
    def plain_training(self) -> float:
        cases = read_manifest(self.cases).split("train")
        return seconds(lambda: plain.fit(NETWORK, plain.slices(cases), self.size.steps, batch=8))

    def plain_labels(self, split: str, network: dict[str, Any] = NETWORK) -> float:
        model, scans = plain.saved_unet(network, self.folder / "plain"), self.scans(split)
        return seconds(lambda: plain_monai(model, scans, self.folder / "plain_masks"))

    @cache  # noqa: B019
    def plain_tokens(self, split: str) -> float:
        scans = self.scans(split)
        return seconds(lambda: plain.tokens(BACKBONE, scans.iterdir()))

    def plain_ledger(self) -> tuple[str, float]:
        reading = seconds(lambda: plain.read_tables(self.hospital.with_suffix(".ledger")))
        return "SQLite reads the ledger", start("sqlite3") + reading
