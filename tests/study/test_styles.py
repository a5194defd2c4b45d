import json

import pytest
import torch

from medpriv.coordinator.site_styles import means_by_style
from medpriv.models.loading import load_model
from medpriv.rounds.halves import NoisySum
from tests.helpers import DPSGD, files_below, read_statement, train


def test_sites_are_grouped_through_noise_far_longer_than_their_codes():
    torch.manual_seed(0)
    codes = torch.zeros(6, 4, 9000)
    codes[:, :2, :40], codes[:, 2:, :8] = 40**-0.5, 8**-0.5
    noisy = codes + 0.06 * torch.randn_like(codes)
    sites = {
        name: NoisySum(own, 0.06, 1) for name, own in zip("ABCD", noisy.unbind(1), strict=True)
    }
    model, means = means_by_style(NoisySum(noisy.sum(1), 0.12, 4, sites), 2)
    own = means[model.preferences_[0].argmax()]
    weights = torch.linalg.lstsq(noisy[0].T, own.mean[0]).solution
    assert weights.tolist() == pytest.approx([0.5, 0.5, 0, 0], abs=0.1)
    assert own.noise_on_mean == pytest.approx(0.06 * weights.norm().item(), rel=0.01)


@pytest.mark.parametrize("method", [[], [*DPSGD, "--dpsgd.per_site"]])
def test_styles_give_labels_and_students_at_no_further_cost(config, tmp_path, method):
    assert train(config, tmp_path, "--styles", 2, *method) == 0
    for site in read_statement(tmp_path)["sites"].values():
        assert site["epsilon"] == 8 and "runs" not in site
    for site in json.loads((tmp_path / "release/styles/sites.json").read_text())["sites"].values():
        folder = tmp_path / "release/styles" / site["style"]
        assert load_model(folder / "model") and len(files_below(folder / "labels")) == 2


@pytest.mark.parametrize("change", [["--privacy.trust", "aggregator"], ["--method", "dpsgd"]])
def test_raw_or_pooled_results_are_not_clustered(config, tmp_path, refused, change):
    assert "styles" in refused(train, config, tmp_path, "--styles", 2, *change)
