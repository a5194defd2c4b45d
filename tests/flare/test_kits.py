import json
import pkgutil
from contextlib import nullcontext

import pytest

from medpriv.flare import kits
from medpriv.support.errors import MedprivError
from tests.helpers import medpriv

apis = pytest.importorskip("nvflare.apis.executor")
controllers = pytest.importorskip("nvflare.apis.impl.controller")

# Locked kits at hospitals allow these paths and no others.
EXECUTOR = "medpriv.flare.executor.SiteExecutor"
CONTROLLER = "medpriv.flare.controller.StudyController"


def test_a_job_names_the_classes_that_deployed_kits_allow(tmp_path):
    kits.write_job(tmp_path, tmp_path / "coordinator.yaml", ["North"], 5)
    server = json.loads((tmp_path / "coordinator/config/config_fed_server.json").read_text())
    client = json.loads((tmp_path / "site/config/config_fed_client.json").read_text())
    (workflow,) = server["workflows"]
    assert (workflow["path"], client["executors"][0]["executor"]["path"]) == (CONTROLLER, EXECUTOR)
    assert isinstance(pkgutil.resolve_name(CONTROLLER)(**workflow["args"]), controllers.Controller)
    assert isinstance(pkgutil.resolve_name(EXECUTOR)(), apis.Executor)


@pytest.mark.parametrize("name", ["St Mary", "Zürich", "a.b", "a,b", "@ALL", "server", "x" * 65])
def test_no_job_is_written_for_a_name_that_no_client_can_have(name, apart, tmp_path, capsys):
    apart()
    sites = json.dumps({"SiteA": 3, name: 3})
    assert medpriv("flare", "job", "--config", "coordinator.yaml", "--sites", sites) == 2
    assert repr(name) in (error := capsys.readouterr().err) and "SiteA" not in error
    assert not (tmp_path / "run").exists()


def test_the_characters_of_a_name_are_those_that_nvflare_provisions():
    from nvflare.apis.utils.format_check import name_check

    for name in (f"a{chr(code)}b" for code in range(256)):
        is_wrong, _ = name_check(name, "client")
        with pytest.raises(MedprivError) if is_wrong else nullcontext():
            kits.require_client_names([name])
