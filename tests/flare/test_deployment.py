"""A provisioned NVFlare deployment. A server named localhost listens on loopback only."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from medpriv.privacy.ledger import Ledger
from tests.helpers import medpriv, read_rows, read_statement, write_rows

flare_api = pytest.importorskip("nvflare.fuel.flare_api.flare_api")
pytestmark = pytest.mark.slow
ADMIN, ROUNDS = "admin@example.org", 20
KITS = Path("provisioned/study/prod_00")


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def provision(sites, server="localhost"):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    builders = ["workspace.Workspace", "static_file.StaticFile", "cert.Cert", "signature.Signature"]
    project = {
        "api_version": 3,
        "name": "study",
        "description": "A test",
        "participants": [
            {"name": server, "type": "server", "org": "hub", "fed_learn_port": port},
            {"name": ADMIN, "type": "admin", "org": "hub", "role": "project_admin"},
            *({"name": name, "type": "client", "org": name} for name in sites),
        ],
        "builders": [{"path": f"nvflare.lighter.impl.{name}Builder"} for name in builders],
    }
    Path("project.yml").write_text(yaml.safe_dump(project))
    command = [
        sys.executable,
        "-m",
        "nvflare.lighter.provision",
        "-p",
        "project.yml",
        "-w",
        "provisioned",
    ]
    subprocess.run(command, check=True, capture_output=True)


@pytest.fixture
def start(tmp_path):
    started = []

    def run(name, *prefix):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with Path(f"{name}.out").open("w") as log:
            command = [*prefix, "bash", KITS / name / "startup/sub_start.sh", "--once"]
            variables = os.environ | {"PATH": path, "HOME": str(tmp_path)}
            started.append(psutil.Popen(command, env=variables, stdout=log, stderr=log))
        return started[-1]

    yield run
    for process in started:
        kill(process)


def family(process):
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def kill(process):
    for member in family(process):
        with suppress(psutil.Error):
            member.send_signal(signal.SIGKILL)


def charged(site):
    path = Path(f"sites/{site}/site.ledger")
    return sum(e.count for run in Ledger(path).runs() for e in run.events) if path.exists() else 0


def connect():
    with suppress(Exception):
        return flare_api.new_secure_session(ADMIN, str((KITS / ADMIN).absolute()))


def test_a_study_survives_a_killed_site_and_a_broken_one(apart, cohort, start, tmp_path):
    rows = read_rows(cohort)
    broken = rows[0] | {"patient": "p", "site": "SiteC", "image": "SECRET_NAME.nii"}
    cases = write_rows(tmp_path / "all.csv", [*rows, broken])
    sites = apart(
        **{"method": "federated", "model.training.steps": ROUNDS, "data.cases": cases}
    ).sites
    provision(sites)
    assert medpriv("flare", "lock", KITS / "localhost") == 0
    for name in sites:
        assert medpriv("flare", "lock", KITS / name, "--config", f"sites/{name}/site.yaml") == 0
    assert medpriv("flare", "job", "--config", "coordinator.yaml", "--patience", 20) == 0
    processes = {"localhost": start("localhost")}
    session = wait_for(connect)
    try:
        processes |= {name: start(name) for name in sites}
        wait_for(lambda: len(session.get_system_info().client_info) == len(sites))
        session.submit_job(str(Path("run/job").absolute()))
        wait_for(lambda: charged("SiteB") >= 3)
        members = [member for process in processes.values() for member in family(process)]
        listening = {
            c.laddr.ip for m in members for c in m.net_connections() if c.status == "LISTEN"
        }
        kill(processes["SiteB"])
        wait_for(Path("run/release").exists)
        with pytest.raises(Exception, match="(?i)authoriz"):
            session.ls_target("SiteA")
    finally:
        session.close()
    assert listening == {"127.0.0.1"}
    startup = json.loads((KITS / "SiteA/startup/fed_client.json").read_text())
    assert startup["client"]["connection_security"] == "mtls"
    statement = read_statement(Path("run"))
    assert (
        statement["missing_sites"] == ["SiteC"] and statement["sites"]["SiteA"]["rounds"] == ROUNDS
    )
    assert 2 <= statement["sites"]["SiteB"]["rounds"] <= charged("SiteB") < ROUNDS
    assert "SECRET_NAME" in Path("sites/SiteC/site.log").read_text()
    outside = [*KITS.rglob("*"), *Path("run").rglob("*"), *Path().glob("*.out")]
    assert not [path for path in outside if path.is_file() and b"SECRET_NAME" in path.read_bytes()]
