from pathlib import Path

import pytest
import torch
from sklearn.linear_model import Lasso

from medpriv import BudgetError
from medpriv.coordinator.links import MemoryLink
from medpriv.coordinator.proximal import ProximalStep
from medpriv.coordinator.settings import StepSettings
from medpriv.site.config import SiteConfig
from medpriv.site.service import SiteService
from medpriv.study.run import run_setup
from medpriv.study.setups import Coordinated
from tests.helpers import independent_epsilon, read_statement, train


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


@pytest.mark.slow
def test_a_one_machine_study_states_what_an_accountant_finds(config, tmp_path):
    assert train(config, tmp_path, "--method", "federated") == 0
    for site in read_statement(tmp_path)["sites"].values():
        assert 7.8 < independent_epsilon(site["events"], 1e-5) <= 8.01
        assert site["rounds"] == 4 and site["bytes_sent"] > 0


def test_a_study_goes_on_without_a_site_and_resumes_after_its_own_crash(apart):
    config = apart(method="federated")
    services = {n: SiteService(SiteConfig.load(Path(f"sites/{n}/site.yaml"))) for n in config.sites}

    def failing(name, calls, error):
        left = iter(range(calls))

        def respond(request):
            answer = services[name].respond(request)
            if next(left, None) is None:
                raise error
            return answer

        return respond

    sites = {
        "SiteA": failing("SiteA", 3, KeyboardInterrupt),
        "SiteB": failing("SiteB", 2, BudgetError),
    }
    with pytest.raises(KeyboardInterrupt):
        run_setup(Coordinated(config, MemoryLink(sites)))
    statement = run_setup(
        Coordinated(config, MemoryLink({"SiteA": services["SiteA"].respond}))
    ).statement
    assert [site["rounds"] for site in statement["sites"].values()] == [4, 1]
    charged = [sum(e.count for e in s.ledger.open().runs()[0].events) for s in services.values()]
    assert charged == [4, 2]
