from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from medpriv import MedprivError
from medpriv.coordinator.links import MemoryLink
from medpriv.models.network import build_network
from medpriv.protocol.federated import PLAN
from medpriv.protocol.pooled import MODEL_REQUEST, ModelRequest
from medpriv.protocol.wire import pack
from medpriv.site import service
from medpriv.site.config import SiteConfig
from medpriv.site.service import SiteService
from medpriv.study.run import run_setup
from medpriv.study.setups import Coordinated
from tests.helpers import medpriv
from tests.site.support import training_plan


def test_a_sites_answers_leave_at_a_steady_pace(apart, monkeypatch):
    apart()
    config = SiteConfig.load(Path("sites/SiteA/site.yaml")).model_copy(update={"round_seconds": 2})
    clock = SimpleNamespace(
        monotonic=iter([10, 10.3, 10.3, 20, 22.5, 22.5]).__next__, sleep=(naps := []).append
    )
    monkeypatch.setattr(service, "time", clock)
    for _ in range(2):
        SiteService(config).respond(pack(PLAN, training_plan()))
    assert naps == pytest.approx([1.7, 1.5])


def test_a_site_logs_each_round_that_overruns_its_pace(apart, monkeypatch, caplog):
    config = apart(method="federated")
    own = SiteConfig.load(Path("sites/SiteA/site.yaml")).model_copy(update={"round_seconds": 2})
    # The plan's acceptance samples nobody, so its time does not matter.
    ticks = (tick for taken in (9, 1, 2.5, 1.9, 7) for tick in (0, taken, taken))
    clock = SimpleNamespace(monotonic=ticks.__next__, sleep=lambda seconds: None)
    monkeypatch.setattr(service, "time", clock)
    run_setup(Coordinated(config, MemoryLink({"SiteA": SiteService(own).respond})))
    overruns = [record.args[0] for record in caplog.records if "round_seconds" in record.message]
    assert overruns == [2.5, 7]


@pytest.mark.parametrize("dpsgd", [None, {}])
def test_a_site_with_its_own_config_trains_no_whole_model(apart, capsys, dpsgd):
    apart()
    asked = training_plan().model_dump(exclude={"rounds"})
    request = ModelRequest(**asked, dpsgd=dpsgd, seed=0, recipe="")
    weights = build_network(request.network, request.task).state_dict()
    Path("request.medpriv").write_bytes(content := pack(MODEL_REQUEST, request, weights))
    path = Path("sites/SiteA/site.yaml")
    # NVFlare asks for the answer without a quote.
    with pytest.raises(MedprivError, match="does not allow pooled"):
        SiteService(SiteConfig.load(path)).respond(content)
    assert medpriv("site", "request.medpriv", "--config", path) == 2
    assert "does not allow pooled" in capsys.readouterr().err
    assert not Path("sitea.medpriv").exists() and not list(Path().rglob("*.ckpt"))
    allowing = yaml.safe_load(path.read_text()) | {"policy": {"methods": ["pooled"]}}
    path.write_text(yaml.safe_dump(allowing))
    with pytest.raises(MedprivError, match="policy.methods"):
        SiteConfig.load(path)
