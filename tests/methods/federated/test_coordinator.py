from pathlib import Path

import pytest
import torch
from sklearn.linear_model import Lasso

from medpriv.methods.federated.proximal import ProximalStep
from medpriv.methods.federated.settings import StepSettings
from medpriv.protocol.links import MemoryLink
from medpriv.study.run import run_setup
from medpriv.study.setups import Coordinated
from tests.helpers import read_statement
from tests.rounds.support import charged, coordinate, service, site, spent

UNSAMPLED = {"method": "federated", "federated.sampling_rate": 1}


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_the_proximal_step_finds_the_lasso_solution(optimiser):
    torch.manual_seed(0)
    rows = torch.randn(50, 5)
    targets = rows @ torch.tensor([1, -1, 0.05, 0, 0])
    step = ProximalStep(StepSettings(optimiser=optimiser, l1=0.2), 0.1, 400, torch.zeros(3, 5))
    for number in range(1, 401):
        step.take(rows.T @ (rows @ step.weights - targets) / 50, number)
    expected = Lasso(0.2, fit_intercept=False, tol=1e-8).fit(rows, targets).coef_
    assert step.weights.tolist() == pytest.approx(expected, abs=1e-3) and step.weights[4] == 0


def test_a_study_goes_on_without_a_site_and_resumes_after_its_own_crash(apart):
    config, asked = apart(**UNSAMPLED), []
    sites = {name: service(name).respond for name in config.sites}

    def failing(request):
        asked.append(answer := sites["SiteB"](request))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return answer

    with pytest.raises(KeyboardInterrupt):
        run_setup(Coordinated(config, MemoryLink(sites | {"SiteB": failing})))
    statement = run_setup(Coordinated(config, MemoryLink({"SiteA": sites["SiteA"]}))).statement
    assert [own["rounds"] for own in statement["sites"].values()] == [4, 1]
    assert charged(spent("SiteA") + spent("SiteB")) == [4, 2] and statement["epsilon"] == 8


def test_a_resumed_study_cannot_become_another_request(apart):
    """These settings decide whether the last round compares the model with its start."""
    apart(**UNSAMPLED, **{"painting.pretraining_steps": 1, "model.training.steps": 1})
    assert coordinate() == site("SiteA") == site("SiteB") == 0
    assert coordinate("--answers", "answers", "--model.keep_better", False) == 2
    assert coordinate("--answers", "answers") == site("SiteA") == site("SiteB") == 0
    assert coordinate("--answers", "answers") == 0
    assert charged(spent("SiteA")) == [2] and read_statement(Path("run"))["epsilon"] == 8
