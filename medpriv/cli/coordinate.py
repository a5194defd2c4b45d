"""Without --answers, write request.medpriv in the run's folder. With them, merge the votes and
make the model. Settings are overridden as in medpriv train.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv.cli.terminal import say
from medpriv.cli.train import add_config_arguments, read_config
from medpriv.support.errors import MedprivError

if TYPE_CHECKING:
    from medpriv.study.config import StudyConfig


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--answers", type=Path, nargs="+", default=[], help="files, or a folder of them")


def run(options: Namespace) -> None:
    by_files(read_config(options), options)


def by_files(config: "StudyConfig", options: Namespace) -> None:
    from medpriv.cli.studies import execute
    from medpriv.coordinator.links import AwaitingAnswers, FileLink
    from medpriv.study.setups import Coordinated

    if config.method not in ("probe", "pate", "validation"):
        raise MedprivError("Only probe and pate run by files. For federated, see medpriv flare.")
    sites = config.sizes("validation" if config.method == "validation" else "train")
    if validates_later := config.method != "validation" and config.validation.sites:
        # A validation is a second exchange of files, and so a run of its own.
        config = config.model_copy(update={"validation": type(config.validation)()})
    request = config.output / "request.medpriv"
    if options.answers and not request.exists():
        raise MedprivError(f"{request} is missing. Give the --output in which it was written.")
    try:
        execute(Coordinated(config, FileLink(request, options.answers)), dry_run=options.dry_run)
    except AwaitingAnswers:
        megabytes = request.stat().st_size / 1e6
        say(f"Send {request} ({megabytes:.1f} MB) to: {', '.join(sites)}", "bold")
        say("Each runs: medpriv site request.medpriv --config site.yaml --output answer.medpriv")
        say("Then run this command again with --answers and their files.")
    else:
        if validates_later and not options.dry_run:
            say(f"To score it at the sites: medpriv validate --model {config.output}/release/model")
