"""What the benchmarks share: a record that is thrown away, and work that is done only once."""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import psutil
import torch

from medpriv import run_study
from medpriv.methods.pate import codec_source
from medpriv.methods.pate.codecs.catalogue import load_codec, save_codec
from medpriv.methods.pate.teachers import Teacher
from medpriv.study.wiring import Wiring


@contextmanager
def throwaway() -> Iterator[Path]:
    """Give a folder that also holds the standing record. So use only public data sets."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MEDPRIV_HOME=str(Path(folder, "home"))),
    ):
        yield Path(folder)


def add_study_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", type=Path, default=Path("data/lgg/cases.csv"))
    parser.add_argument("--set", type=json.loads, default={}, help="further overrides, as JSON")


def overrides_in(options: argparse.Namespace) -> dict[str, Any]:
    return {"data.cases": options.cases, **options.set}


def dice_of(config: str, overrides: Mapping[str, Any]) -> dict[str, float]:
    """Run a study on patients who have spent nothing, and return its mean Dice by kind."""
    with throwaway() as folder:
        run_study(config, folder / "run", overrides)
        return dice_in(folder / "run")


def dice_in(run: Path) -> dict[str, float]:
    scores = json.loads((run / "private/scores.json").read_text())
    return {name: score["dice"] for name, score in scores.items() if name != "format"}


def watched_training(words: Sequence[object], watch: Callable[[], None] = lambda: None) -> int:
    """Run ``medpriv train``, and return the peak of all its processes' memory."""
    command, peak = [sys.executable, "-m", "medpriv", "train", *map(str, words)], 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        watch()
        time.sleep(0.2)
    if process.returncode:
        raise SystemExit(process.returncode)
    return peak


def seeded_noise(seed: int) -> Any:
    """Two runs under the same seed draw the same noise and lots. That is not private."""
    keys = SimpleNamespace(randbits=random.Random(seed).getrandbits)
    return mock.patch("medpriv.privacy.randomness.secrets", keys)


def kept(path: Path, compute: Callable[[], Any], read: Callable[[Path], Any] = torch.load) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), partial := path.with_suffix(f".{os.getpid()}.partial"))
        partial.replace(path)
    return read(path)


def hashed(*parts: Any) -> str:
    content = (p.numpy().tobytes() if torch.is_tensor(p) else repr(p).encode() for p in parts)
    return hashlib.sha256(b"".join(content)).hexdigest()[:32]


@contextmanager
def kept_teachers(folder: Path, codecs: Path) -> Iterator[None]:
    """Train PATE's teachers, run each on a scan and fit a codec only once. It needs one worker."""
    site_data, predict, fit_codec = Wiring.site_data, Teacher.predict, codec_source.fit_codec

    def kept_site(wiring: Wiring, *which: Any) -> Any:
        data = site_data(wiring, *which)
        return replace(data, folder=folder / hashed(data.name, [*data.patients]))

    def kept_maps(teacher: Teacher, scans: Sequence[Any]) -> Iterator[torch.Tensor]:
        for scan in scans:
            path = teacher.weights.with_suffix("") / hashed(scan.image())
            yield kept(path, lambda scan=scan: next(predict(teacher, [scan])).half()).float()

    def kept_codec(settings: Any, noise: float, *rest: Any, **options: Any) -> Any:
        if not (path := codecs / hashed(settings, f"{noise:.5f}")).exists():
            save_codec(fit_codec(settings, noise, *rest, **options), path)
        return load_codec(path)

    with (
        mock.patch.object(Wiring, "site_data", kept_site),
        mock.patch.object(Teacher, "predict", kept_maps),
        mock.patch.object(codec_source, "fit_codec", kept_codec),
    ):
        yield


#: Settings under which a PATE study's labels come from its votes alone, and its student is quick.
LABELS_ONLY = {"painting": None, "model.network.channels": [2, 4], "model.training.steps": 1}
