"""The files that NVFlare needs: a job without code, and a startup kit's local settings."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically, write_json

TASK = "medpriv"
#: In a site's kit, the file that holds the path of its config.
POINTER = "medpriv_site.txt"
#: In a simulation, the variable that names a folder with ``SITE/site.yaml`` for each site.
SITE_CONFIGS = "MEDPRIV_SIMULATED_SITES"
EXECUTOR = "medpriv.flare.executor.SiteExecutor"
CONTROLLER = "medpriv.flare.controller.StudyController"
_CLIENT_NAME = re.compile("[A-Za-z0-9_-]{1,64}")  # A certificate holds no longer name.
_RIGHTS = {"submit_job": "any", "manage_job": "any", "view": "any"}
_DENIED = ("byoc", "shell_commands", "operate", "clone_job", "download_job")


def require_client_names(sites: Collection[str]) -> None:
    """NVFlare provisions no other names, and a job for one would wait in vain."""
    if unfit := [name for name in sites if name == "server" or not _CLIENT_NAME.fullmatch(name)]:
        raise MedprivError(
            f"NVFlare cannot have a site named {' or '.join(map(repr, unfit))}. Use at most 64 of "
            "A-Z, a-z, 0-9, - and _, and not the name server. Or keep the name, and pass files "
            "with medpriv coordinate."
        )


def write_job(folder: Path, config: Path, sites: Collection[str], patience: int) -> None:
    """The job names two installed classes, and the path of the config on the server."""
    require_client_names(sites)
    deployment = {"coordinator": ["server"], "site": list(sites)}
    meta = {"name": "medpriv", "deploy_map": deployment, "min_clients": 1}
    arguments = {"config": str(config), "patience": patience}
    workflows = [{"id": TASK, "path": CONTROLLER, "args": arguments}]
    polling = {"task_request_interval": 0.05}
    server = {"format_version": 2, "server": polling, "workflows": workflows}
    client = {"format_version": 2, "executors": [{"tasks": [TASK], "executor": {"path": EXECUTOR}}]}
    write_json(folder / "meta.json", meta)
    write_json(folder / "coordinator/config/config_fed_server.json", server)
    write_json(folder / "site/config/config_fed_client.json", client)


def lock_down(kit: Path, site_config: Path | None) -> None:
    """Let a provisioned kit run medpriv's one class, and no code, shell command or log stream."""
    local = kit / "local"
    role = "client" if site_config else "server"
    if not (kit / f"startup/fed_{role}.json").is_file():
        raise MedprivError(f"{kit}: not a {role}'s startup kit. Only a site's kit takes --config.")
    startup = json.loads((kit / f"startup/fed_{role}.json").read_text())
    party = startup["client"] if site_config else startup["servers"][0]
    if party.get("connection_security", "mtls") != "mtls":
        raise MedprivError(f"{kit}: this kit was provisioned without mutual TLS.")
    sources = local / "resources.json", local / "resources.json.default"
    resources = json.loads(next(path for path in sources if path.exists()).read_text())
    resources["components"] = [c for c in resources["components"] if ".logging." not in c["path"]]
    resources |= {"class_list_enforcement_mode": "enforce", "allow_log_streaming": False}
    resources["class_allow_list"] = [EXECUTOR if site_config else CONTROLLER]
    # By default the server keeps jobs in the system's shared temporary folder.
    in_kit = json.dumps(str(kit.resolve()))[1:-1]
    stored_in_kit = json.dumps(resources, indent=2).replace("/tmp/nvflare", in_kit)
    write_atomically(local / "resources.json", stored_in_kit)
    if site_config:
        rights = dict.fromkeys(("project_admin", "lead"), _RIGHTS | dict.fromkeys(_DENIED, "none"))
        write_json(local / "authorization.json", {"format_version": "1.0", "permissions": rights})
        write_atomically(local / POINTER, str(site_config.resolve()))


def allow_in_simulator(workspace: Path) -> None:
    resources = {"format_version": 2, "class_allow_list": [EXECUTOR, CONTROLLER]}
    write_json(workspace / "local/resources.json", resources)
