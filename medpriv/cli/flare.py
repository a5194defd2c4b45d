"""Run a study live on NVFlare. See docs/nvflare.md."""

import json
import os
import shutil
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from medpriv.cli.terminal import say
from medpriv.cli.train import add_config_arguments, read_config
from medpriv.flare import kits
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically

_PATIENCE = 3600


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_subparsers(required=True, metavar="STEP").add_parser
    step = add("simulate", help="rehearse a whole study on this machine", allow_abbrev=False)
    add_config_arguments(step)
    step.set_defaults(run=simulate)
    step = add("lock", help="restrict a provisioned startup kit to medpriv", allow_abbrev=False)
    step.add_argument("kit", type=Path, help="the folder that holds startup/ and local/")
    step.add_argument("--config", type=Path, help="the site's config; leave it out for the server")
    step.set_defaults(run=lock)
    step = add("job", help="on the server, write the job to submit", allow_abbrev=False)
    add_config_arguments(step)
    waiting = "seconds to wait for other sites once one has answered"
    step.add_argument("--patience", type=int, default=_PATIENCE, help=waiting)
    step.set_defaults(run=job)


def lock(options: Namespace) -> None:
    if options.config:
        from medpriv.site.config import SiteConfig

        SiteConfig.load(options.config)
    kits.lock_down(options.kit, options.config)
    say(f"{options.kit} now runs medpriv's jobs and no others. Start it with startup/start.sh.")


def job(options: Namespace) -> None:
    config = read_config(options)
    kits.require_client_names(config.site_names)
    from medpriv.cli.studies import execute
    from medpriv.protocol.links import MemoryLink
    from medpriv.study.config_file import dump_config
    from medpriv.study.setups import Coordinated

    config = config.model_copy(update={"output": config.output.absolute()})
    execute(Coordinated(config, MemoryLink({})), dry_run=True)
    if not options.dry_run:
        write_atomically(path := config.output / "coordinator.yaml", dump_config(config))
        kits.write_job(config.output / "job", path, config.site_names, options.patience)
        say(f"Submit {config.output / 'job'} from the NVFlare admin console: submit_job FOLDER")


def simulate(options: Namespace) -> None:
    config = read_config(options)
    from medpriv.cli.studies import execute
    from medpriv.study.run_folder import RunFolder
    from medpriv.study.setups import OneMachine, require_coordinated
    from medpriv.study.split import split_study

    if not find_spec("nvflare"):
        raise MedprivError('NVFlare is not installed. In a clone, run: pip install ".[federated]"')
    run, home = RunFolder(config.output), config.output.absolute() / "private/simulation"
    if options.dry_run or not run.started:
        execute(OneMachine(config), dry_run=True)
    if options.dry_run:
        return
    run.private.mkdir(mode=0o700, parents=True, exist_ok=True)
    is_real = config.data.cases is not None
    require_coordinated(config := split_study(config, home))
    kits.write_job(home / "job", home / "coordinator.yaml", config.site_names, _PATIENCE)
    shutil.rmtree(home / "nvflare", ignore_errors=True)
    kits.allow_in_simulator(home / "nvflare")
    names, configs = config.site_names, home / "sites"
    threads = str(max(1, (os.cpu_count() or 1) // len(names)))
    command = [sys.executable, "-um", "nvflare.private.fed.app.simulator.simulator", f"{home}/job"]
    command += ["-w", f"{home}/nvflare", "-c", ",".join(names), "-t", str(len(names))]
    variables = {"OMP_NUM_THREADS": threads, **os.environ, kits.SITE_CONFIGS: str(configs)}
    if not is_real:  # Phantoms leave no record.
        variables["MEDPRIV_HOME"] = str(home / "record")
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as simulator:
        for line in simulator.stdout or ():
            if "Finished one task run" not in line:
                say(line.rstrip(), "dim")
    if not run.release.exists():
        raise MedprivError(f"The simulation did not finish. Each site's log is in {configs}.")
    say(_sentence_of(run.release), "green")
    say(f"Release: {run.release}")


def _sentence_of(release: Path) -> str:
    from medpriv.privacy.provenance import Origin
    from medpriv.privacy.site_statement import SiteStatement
    from medpriv.privacy.statement import Statement

    content = json.loads((release / "privacy.json").read_text())
    sites, validation = (
        {name: SiteStatement.from_json(site) for name, site in content.get(key, {}).items()}
        for key in ("sites", "validation")
    )
    return Statement(
        sites,
        validation=validation,
        run_budget=(content["run_epsilon"], content["run_delta"]),
        taught=content.get("taught"),
        origins=tuple(Origin(**each) for each in content.get("started_from", ())),
    ).sentence()
