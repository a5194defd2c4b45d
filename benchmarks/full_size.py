"""Requests, scratch files, checks, votes, a probe and labelling on scans of 240 x 240 x 155.

    python benchmarks/full_size.py [--baseline COMMIT] [--parts request vote ...]

Each figure is taken in a process of its own, from this checkout and from any baseline commit. The
scans are generated and skull-stripped, unless ``--noisy-air`` keeps noise around the head.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import yaml
from scipy import ndimage

SHAPE = (240, 240, 155)
CHANNELS = ["t1", "flair", "t1c"]
STUDY = {
    "data": {"cases": "public.csv", "channels": CHANNELS, "classes": ["tumour"]},
    "sites": {"North": 100},
    "codec": {"kind": "lowpass"},
    "votes": {"scans": 10},
}
FEW_SPLITS = ["public"] * 2 + ["train"] * 8
Figures = dict[str, float]


def write_scans(folder: Path, count: int, *, noisy_air: bool) -> None:
    """Write heads with tumours 5 cm wide, and a manifest of the first ten as public rows."""
    rng, (x, y, z) = np.random.default_rng(0), np.ogrid[-120:120, -120:120, -77:78]
    brain = (x / 70) ** 2 + (y / 87) ** 2 + (z / 68) ** 2 < 1
    coarse = rng.standard_normal((3, 20, 20, 20), np.float32)
    texture = np.stack([ndimage.zoom(each, np.array(SHAPE) / 20, order=1) for each in coarse], -1)
    noise = 20 * rng.standard_normal(texture.shape, np.float32)
    for number in range(count):
        a, b, c = rng.integers(-25, 25, 3)
        mask = (x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < 25**2
        tissue = brain[..., None] * (600 + 400 * mask[..., None] + 150 * texture)
        image = np.abs(tissue + np.roll(noise, number, 0) * (noisy_air | brain)[..., None])
        for name, values in {"image": image.astype(np.int16), "mask": mask.view(np.uint8)}.items():
            nib.Nifti1Image(values, np.eye(4)).to_filename(folder / f"{name}{number}.nii.gz")
    write_manifest(folder / "public.csv", range(10), "public")


def write_manifest(path: Path, numbers: range, split: str) -> None:
    rows = (f"P{n},North,{split},image{n}.nii.gz,mask{n}.nii.gz\n" for n in numbers)
    path.write_text("patient,site,split,image,mask\n" + "".join(rows))


def command(*arguments: object) -> Figures:
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "medpriv", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return {"seconds": time.perf_counter() - started, "peak GB": usage.ru_maxrss / 1e6}


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def request() -> Figures:
    Path("study.yaml").write_text(yaml.safe_dump(STUDY))
    figures = command("coordinate", "--config", "study.yaml", "--output", "run")
    return {"MB": Path("run/request.medpriv").stat().st_size / 1e6, **figures}


def first_scan() -> tuple[Any, Any, Any]:
    from medpriv.volumes.manifest import Case
    from medpriv.volumes.scans import Task
    from medpriv.volumes.store import store_case

    task = Task(channels=CHANNELS, classes=("tumour",))
    case = Case("P0", "North", "train", (Path("image0.nii.gz"),), Path("mask0.nii.gz"))
    return task, case, store_case(case, task, Path("run"))


def scratch() -> Figures:
    first_scan()
    return {"MB a scan": sum(file.stat().st_size for file in Path("run").iterdir()) / 1e6}


def check() -> Figures:
    from medpriv.volumes.checks import survey_cases
    from medpriv.volumes.manifest import read_manifest

    cases = read_manifest(Path("public.csv")).cases
    return {f"seconds, {n}": seconds(lambda: survey_cases(cases)) for n in ("first", "second")}


def vote() -> Figures:
    """Time one teacher of the default size on one scan, as it arrives in a request."""
    import torch

    from medpriv.methods.pate.codecs.catalogue import make_codec
    from medpriv.methods.pate.codecs.settings import LowPassSettings
    from medpriv.methods.pate.request import voted_slices
    from medpriv.methods.pate.settings import TeacherSpec
    from medpriv.methods.pate.teachers import Teacher
    from medpriv.volumes.store import StoredScan

    task, case, scan = first_scan()
    own = {"task": task, "cases": (case,), "seed": 0, "folder": Path("run"), "scratch": Path("run")}
    codec = make_codec(LowPassSettings(kind="lowpass"))
    image = voted_slices(scan.image(), TeacherSpec().network, codec.settings)
    scan, size = StoredScan.create(Path("run"), image), (5, codec.size((1, *SHAPE)))
    (teacher := Teacher(spec=TeacherSpec(), **own)).train()
    torch.set_num_threads(1)  # As in a worker process.
    return {"seconds": seconds(lambda: teacher.vote([scan] * 5, codec, size)) / 5}


def probe() -> Figures:
    """Time one site's answer, with its check of the files, for a tenth and for all patients."""
    figures, backbone = {}, {"name": "facebook/dinov2-small", "channels": ["flair"]}
    patients = len(list(Path().glob("image*"))) - 10
    for count in (max(1, patients // 10), patients):
        shutil.rmtree("run", ignore_errors=True)  # Each count needs an unspent ledger.
        study = {"method": "probe", "model": {"backbone": backbone}, "sites": {"North": count}}
        write_manifest(Path("few.csv"), range(2), "public")
        write_manifest(Path("site.csv"), range(10, 10 + count), "train")
        data = STUDY["data"] | {"cases": "few.csv"}
        Path("study.yaml").write_text(yaml.safe_dump(study | {"data": data}))
        site = {"name": "North", "cases": "site.csv", "lifetime_epsilon": 8, "lifetime_delta": 1e-5}
        site |= {"ledger": f"run/{count}.ledger", "folder": f"run/site{count}"}
        site["policy"] = {"methods": ["probe"], "backbones": [backbone["name"]]}
        if find_spec("medpriv.rounds"):  # A baseline from before that package lacks this key.
            site["policy"]["unsigned"] = True
        Path("site.yaml").write_text(yaml.safe_dump(site))
        command("coordinate", "--config", "study.yaml", "--output", f"run/{count}")
        answer = command("site", f"run/{count}/request.medpriv", "--config", "site.yaml", "--yes")
        figures |= {f"{name}, {count} patients": value for name, value in answer.items()}
    return figures


def label() -> Figures:
    """Time the command on one scan and on ten, with a head that ``lgg_probe`` makes from others."""
    rows = (f"P{n},North,{s},image{n}.nii.gz,mask{n}.nii.gz\n" for n, s in enumerate(FEW_SPLITS))
    Path("head.csv").write_text("patient,site,split,image,mask\n" + "".join(rows))
    command("train", "--config", "lgg_probe", "--data.cases", "head.csv", "--output", "run/head")
    figures, model = {}, next(Path("run/head").rglob("model.json")).parent
    for count in (1, 10):
        (scans := Path(f"run/scans{count}")).mkdir()
        for number in range(count):
            shutil.copy(f"image{number}.nii.gz", scans)
        own = command("label", "--model", model, "--input", scans, "--output", f"run/{count}")
        figures |= {f"{name}, {count} scans": value for name, value in own.items()}
    return figures | {
        "seconds a further scan": (figures["seconds, 10 scans"] - figures["seconds, 1 scans"]) / 9
    }


PARTS = {part.__name__: part for part in (request, scratch, check, vote, probe, label)}


def measure(part: str, code: Path, folder: Path) -> Figures:
    settings = {
        "MEDPRIV_HOME": str(folder / "run/home"),
        "MEDPRIV_CACHE": str(folder / "run/cache"),
    }
    settings["PYTHONPATH"] = str(code)
    own = [sys.executable, Path(__file__).absolute(), "--inside", part]
    printed = subprocess.check_output(own, cwd=folder, env=os.environ | settings)
    shutil.rmtree(folder / "run", ignore_errors=True)
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="a commit")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--patients", type=int, default=100, help="in the probe")
    parser.add_argument("--noisy-air", action="store_true")
    parser.add_argument("--inside", choices=PARTS, help=argparse.SUPPRESS)
    options, root = parser.parse_args(), Path(__file__).absolute().parents[1]
    if options.inside:
        print(json.dumps(PARTS[options.inside]()))
        return
    with tempfile.TemporaryDirectory() as name:
        folder, baseline = Path(name), Path(name, "baseline")
        if options.baseline:
            archive = ["git", "archive", options.baseline, "--output", folder / "baseline.tar"]
            subprocess.run(archive, cwd=root, check=True)
            shutil.unpack_archive(folder / "baseline.tar", baseline)
        write_scans(
            folder, 10 + options.patients * ("probe" in options.parts), noisy_air=options.noisy_air
        )
        for part in options.parts:
            before = measure(part, baseline, folder) if options.baseline else {}
            for figure, now in measure(part, root, folder).items():
                then = before.get(figure)
                beside = f" (baseline {then:.3g}, ratio {then / now:.3g})" if then else ""
                print(f"{part}, {figure}: {now:.3g}{beside}", flush=True)


if __name__ == "__main__":
    main()
