"""LGG labels from compact votes, beside those from every exact slice with overlapping windows.

    python benchmarks/compact_votes.py --cases data/lgg/cases.csv

Both have the same teachers, codec and draws of noise. Use it on public data sets only.
"""

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from shared import (
    LABELS_ONLY,
    add_study_arguments,
    dice_of,
    kept_teachers,
    overrides_in,
    seeded_noise,
)

from medpriv.methods.pate import teachers
from medpriv.methods.pate.request import VoteRequest
from medpriv.models.inference import predict


@contextmanager
def exact_scans() -> Iterator[None]:
    """Hand the sites the prepared scans themselves, past the request."""
    setup_of, exact = VoteRequest.setup_of, list[torch.Tensor]()

    def keep(request: VoteRequest, codec: Any, images: Iterable[torch.Tensor], start: Any) -> Any:
        exact[:] = images
        return setup_of(request, codec, exact, start)

    with (
        mock.patch.object(VoteRequest, "setup_of", keep),
        mock.patch.object(VoteRequest, "images_in", lambda *_: iter(exact)),
        mock.patch.object(teachers, "predict", lambda *given, overlap: predict(*given)),
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_study_arguments(parser)
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()
    settings = overrides_in(options) | LABELS_ONLY | {"votes.scans": 10, "runtime.workers": 1}
    with tempfile.TemporaryDirectory() as work, kept_teachers(Path(work), Path(work, "codecs")):
        for kind in ("compact", "exact", "control"):
            own, dice = settings | {"control": kind == "control"}, []
            for seed in range(options.draws):
                with seeded_noise(seed), exact_scans() if kind == "exact" else nullcontext():
                    dice.append(dice_of("lgg_pate", own)["labels"])
            print(f"{kind}: {fmean(dice):.3f} ({', '.join(f'{d:.3f}' for d in dice)})", flush=True)


if __name__ == "__main__":
    main()
