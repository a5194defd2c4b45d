import json

import pytest
import torch

from medpriv.ensemble.site_styles import cluster_codes
from medpriv.models.model import load_model
from tests.helpers import files_below, read_statement, train


def test_sites_are_grouped_through_noise_far_longer_than_their_codes():
    torch.manual_seed(0)
    codes = torch.zeros(6, 4, 9000)
    codes[:, :2, :40], codes[:, 2:, :8] = 40**-0.5, 8**-0.5
    model, weights = cluster_codes(codes + 0.06 * torch.randn_like(codes), [0.06] * 4, 2)
    own = weights[model.preferences_[0].argmax()]
    assert own.tolist() == pytest.approx([0.5, 0.5, 0, 0], abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", [[], ["--method", "dpsgd", "--dpsgd.per_site"]])
def test_styles_give_labels_and_students_at_no_further_cost(config, tmp_path, method):
    assert train(config, tmp_path, "--styles", 2, *method) == 0
    for site in read_statement(tmp_path)["sites"].values():
        assert site["epsilon"] == 8 and "runs" not in site
    for site in json.loads((tmp_path / "release/styles/sites.json").read_text())["sites"].values():
        folder = tmp_path / "release/styles" / site["style"]
        assert load_model(folder / "model") and len(files_below(folder / "labels")) == 2


@pytest.mark.parametrize("change", [["--privacy.trust", "aggregator"], ["--method", "dpsgd"]])
def test_raw_or_pooled_results_are_not_clustered(config, tmp_path, capsys, change):
    assert train(config, tmp_path, "--styles", 2, *change) == 2
    assert "not private" in capsys.readouterr().err
