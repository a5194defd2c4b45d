import pytest
import torch

from medpriv.methods.validation import METHOD
from medpriv.methods.validation.request import Candidate, ValidationRequest
from medpriv.methods.validation.site import ValidationSite
from medpriv.models.cost import ScanSizes, SiteSizes
from medpriv.models.loading import load_model
from medpriv.privacy.randomness import Randomness
from medpriv.site.config import Policy
from medpriv.site.policy import check_request
from medpriv.support.errors import MedprivError
from medpriv.volumes.phantoms import PhantomSpec, write_phantoms
from tests.fixtures.write_cascade import STATEMENT
from tests.helpers import medpriv
from tests.methods.validation.test_validation import true_dice, validation_of
from tests.models.cascades import FLAT, PROBE, THIN, cascade
from tests.rounds.support import TERMS


def request_for(*models):
    terms = TERMS | {"task": models[0].spec.task}
    return ValidationRequest(**terms, sites=["A"], candidates=list(map(Candidate.of, models)))


def test_without_noise_cascades_get_their_true_scores(config, tmp_path, monkeypatch):
    monkeypatch.setattr(Randomness, "normal", lambda _, shape: torch.zeros(shape).double())
    # Round-off would move these intricate outlines.
    monkeypatch.setattr("medpriv.support.devices.has_quick_bfloat16", lambda: False)
    spec = PhantomSpec(sites=1, patients_per_site=1, public=0, test=0, size=24, validation=2)
    cases, models = write_phantoms(spec, tmp_path / "cohort"), [tmp_path / "a", tmp_path / "b"]
    cascade(FLAT).save(models[0], STATEMENT)
    cascade(THIN, is_corrected=False, seed=2).save(models[1], STATEMENT)
    places = ["--config", config, "--data.cases", cases, "--output", tmp_path / "scores"]
    assert medpriv("validate", *places, "--model", *models) == 0
    found = [score["dice"] for score in validation_of(tmp_path / "scores")["models"]]
    assert found == pytest.approx([true_dice(m, cases) for m in models], abs=1e-5) and all(found)


def test_a_policy_counts_every_layer():
    models = cascade(FLAT), cascade(THIN), cascade(THIN, is_corrected=False)
    weights = sum(own.numel() for model in models for own in model.network.parameters())
    request = request_for(*models)
    check_request(METHOD, request, Policy(methods=["validation"], max_parameters=weights), None)
    strict = Policy(methods=["validation"], max_parameters=weights - 1)
    with pytest.raises(MedprivError, match="max_parameters"):
        check_request(METHOD, request, strict, None)


@pytest.mark.parametrize("window", [FLAT, THIN])
def test_each_layer_adds_to_the_forecast(window):
    models = load_model(PROBE), cascade(window, is_corrected=False), cascade(window)
    scans = ScanSizes(10, (24, 24, 24), (200, 200, 200))
    site = SiteSizes(10, scans, lambda _: models[0].features.reader.backbone)
    costs = [ValidationSite.cost(r, r.stages()[0], site)[1] for r in map(request_for, models)]
    assert costs[0].seconds < costs[1].seconds < costs[2].seconds
    assert costs[0].memory < costs[2].memory and not costs[2].disk
