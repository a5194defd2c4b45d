"""LGG labels from compact votes, beside those from every exact slice with overlapping windows.

    python benchmarks/compact_votes.py --cases data/lgg/cases.csv

Both have the same teachers, codec and draws of noise. Use it on public data sets only.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch

from medpriv.coordinator.pate import Pate
from medpriv.models.inference import predict
from medpriv.models.metrics import dice_by_patient
from medpriv.privacy.randomness import Randomness
from medpriv.protocol.wire import unpack
from medpriv.site.pate import Voter
from medpriv.site.workers import Workers
from medpriv.study.config_file import STOCK, load_config
from medpriv.study.run_folder import RunFolder
from medpriv.study.scores import _released_labels
from medpriv.study.setups import OneMachine
from medpriv.study.wiring import Wiring
from medpriv.support.progress import no_progress
from medpriv.volumes.store import StoredScan

Votes = dict[str, list[torch.Tensor]]


def both_votes(wiring: Wiring, method: Pate) -> dict[str, Votes]:
    request, codec, patch = method.request, method.codec, method.request.teachers.network.patch
    exact = [wiring.brief.public[index].scan.image() for index in method.chosen]
    arrived = request.images_in(unpack(request.pack(codec, exact)))
    scans = [StoredScan.create(wiring.scratch, image) for image in arrived]
    votes: dict[str, Votes] = {"compact": {}, "exact": {}, "control": {}}
    for site in wiring.brief.sizes:
        for teacher in Voter(wiring.premises(site, Workers(1), request), request).teachers():
            teacher.train()
            maps = (predict(teacher._load(), image, patch, wiring.task) for image in exact)
            own = {
                "compact": torch.from_numpy(teacher.vote(scans, codec, request.shape)),
                "exact": torch.stack(list(map(codec.encode, maps))),
                "control": torch.zeros(request.shape),
            }
            for kind, codes in own.items():
                votes[kind].setdefault(site, []).append(codes[None])
    return votes


def labels_dice(base: Wiring, fitted: Pate, votes: Votes, seed: int) -> float:
    generator = torch.Generator().manual_seed(seed)

    def normal(_: Randomness, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Randomness, "normal", normal),
        mock.patch.object(Voter, "_votes", lambda own, *_: votes[own.premises.name]),
    ):
        run = RunFolder(Path(folder))
        wiring = Wiring(base.config, base.manifest, base.task, run, run, run.scratch, no_progress)
        (method := Pate(wiring.brief)).codec = fitted.codec
        method.vote()
        return fmean(dice_by_patient(_released_labels(wiring), wiring.task).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, default=Path("data/lgg/cases.csv"))
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()
    settings = {"data.cases": options.cases, "votes.scans": 10, "runtime.workers": 1}
    config = load_config(STOCK / "lgg_pate.yaml", settings)
    with tempfile.TemporaryDirectory() as folder:
        wiring, method = OneMachine(config).prepare(
            RunFolder(Path(folder)), Path(folder), no_progress
        )
        for kind, votes in both_votes(wiring, method).items():
            dice = [labels_dice(wiring, method, votes, seed) for seed in range(options.draws)]
            print(f"{kind}: {fmean(dice):.3f} ({', '.join(f'{d:.3f}' for d in dice)})", flush=True)


if __name__ == "__main__":
    main()
