"""A study's model knows the public scans, or the release says that it cannot tell."""

import torch

from medpriv.coordinator.release import CANNOT_TELL
from medpriv.models.loading import load_model
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.helpers import train


def test_a_model_knows_its_public_scans(config, tmp_path):
    spec = PhantomSpec(sites=2, patients_per_site=2, public=5, test=0, size=24)
    cases, release = write_phantoms(spec, tmp_path / "cohort"), tmp_path / "run/release"
    assert train(config, tmp_path / "run", "--method", "dpsgd", "--data.cases", cases) == 0
    model = load_model(release / "model")
    assert len(model.known.hazes) == 5
    noise = torch.randn(2, 24, 24, 24, generator=torch.Generator().manual_seed(0))
    assert model.examine(noise, (8, 8, 8))[0] is None
    assert CANNOT_TELL not in (release / "report.html").read_text()


def test_with_too_few_public_scans_the_report_says_so(finished):
    assert load_model(finished / "release/model").known is None
    assert CANNOT_TELL in (finished / "release/report.html").read_text()
