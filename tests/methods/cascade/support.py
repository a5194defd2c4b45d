"""Cascades on phantoms. At this epsilon, a few patients stand out from the noise."""

from contextlib import contextmanager

import numpy as np
import pytest

from medpriv.methods.cascade.coordinator import Cascade
from medpriv.methods.cascade.request import CANDIDATES
from medpriv.rounds.site import SiteRun
from medpriv.volumes.formats import read_volume
from medpriv.volumes.formats.nifti import write_nifti
from medpriv.volumes.geometry import Grid
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.fixtures.write_released import seeded_noise
from tests.helpers import read_rows, train
from tests.rounds.support import words

EPSILON = 50


def settings(backbone, **more):
    own = {"method": "cascade", "model.backbone.name": str(backbone), "seed": 1}
    own["model.outline.least_score"] = 0  # An untrained backbone gives low scores.
    return own | {"privacy.epsilon": EPSILON, "privacy.trust": "aggregator"} | more


def phantoms(folder, change=None, **sizes):
    """``change`` maps a row's number, its image, mask and affine to new ones."""
    usual = {"sites": 1, "patients_per_site": 5, "public": 2, "test": 2, "size": 24}
    manifest = write_phantoms(PhantomSpec(**usual | sizes), folder / "cohort")
    for number, row in enumerate(read_rows(manifest) if change else ()):
        paths = [manifest.parent / row[kind] for kind in ("image", "mask")]
        (image, grid), (mask, _) = map(read_volume, paths)
        write_scan(*paths, *change(number, image, mask[..., 0], grid.affine))
    return manifest


def write_scan(image_path, mask_path, image, mask, affine):
    grid = Grid(mask.shape, affine)
    write_nifti(image_path, np.asarray(image, np.float32), grid)
    write_nifti(mask_path, np.asarray(mask, np.uint8), grid)


@contextmanager
def recording():
    """Give the question of each round that a site answers meanwhile, by its number."""
    questions, answer = {}, SiteRun.answer

    def noting(site, question):
        questions.setdefault(question.round, question)
        return answer(site, question)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SiteRun, "answer", noting)
        yield questions


def run_cascade(config, output, given, choice=None):
    """Release the candidate with this number, by default the last. Return the questions."""
    with seeded_noise(), recording() as questions, pytest.MonkeyPatch.context() as patch:
        chosen = len(CANDIDATES) - 1 if choice is None else choice
        patch.setattr(Cascade, "_choice", lambda *_: chosen)
        assert train(config, output, *words(given)) == 0
    return list(questions.values())
