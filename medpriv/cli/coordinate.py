"""Write the request in the run's folder. With --answers, merge them and write the next round's
request, or make the model. With --watch, do so until the model is made. Settings are overridden as
in medpriv train.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv.cli.terminal import say
from medpriv.cli.train import add_config_arguments, read_config
from medpriv.support.errors import MedprivError

if TYPE_CHECKING:
    from medpriv.protocol.links import Asking
    from medpriv.study.config import StudyConfig


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--answers", type=Path, nargs="+", default=[], help="files, or a folder of them")
    skipping = "in a plan of several rounds, do not wait for these sites"
    add("--without", nargs="+", default=[], metavar="SITE", help=skipping)
    add("--watch", action="store_true", help="post requests in the --answers folder, and wait")
    waiting = "how long --watch waits for the other sites once one has answered; by default a day"
    add("--patience", type=float, metavar="SECONDS", help=f"{waiting}, and in round 1 for ever")


def run(options: Namespace) -> None:
    by_files(read_config(options), options)


def by_files(config: "StudyConfig", options: Namespace) -> None:
    from medpriv.cli.studies import execute
    from medpriv.protocol.links import AwaitingAnswers, FileLink, Link
    from medpriv.protocol.mailbox import WatchLink
    from medpriv.study.setups import Coordinated

    if validates_later := config.record.split == "train" and config.validation.sites:
        # A validation is a second exchange of files, and so a run of its own.
        config = config.model_copy(update={"validation": type(config.validation)()})
    if options.watch and (len(options.answers) != 1 or options.answers[0].is_file()):
        raise MedprivError("--watch needs --answers with the one folder that the sites watch too.")
    if options.patience is not None and not (options.watch and options.patience >= 0):
        raise MedprivError("--patience goes with --watch, and takes zero seconds or more.")
    request = config.output / "request.medpriv"
    if options.answers and not (options.watch or request.exists()):
        raise MedprivError(f"{request} is missing. Give the --output in which it was written.")
    if unknown := {*options.without} - {*config.site_names}:
        raise MedprivError(f"--without names {min(unknown)}, which is no site of this study.")
    try:
        link: Link = FileLink(config.output, options.answers, options.without)
        if options.watch:
            link = WatchLink(options.answers[0], options.patience, options.without, _tell)
            if not options.dry_run:
                say(f"Watching {options.answers[0].absolute()}. Press Ctrl+C to stop.", "bold")
        execute(Coordinated(config, link), dry_run=options.dry_run)
    except AwaitingAnswers as waiting:
        request, asking = waiting.request, waiting.asking
        which = f"Round {asking.round} of {asking.rounds}. " * (asking.rounds > 1)
        megabytes = len(asking.content) / 1e6
        say(f"{which}Send {request} ({megabytes:.1f} MB) to: {', '.join(waiting.sites)}", "bold")
        say(f"Each runs: medpriv site {request.name} --config site.yaml")
        say("Then run this command again with --answers and their files.")
    else:
        if validates_later and not options.dry_run:
            say(f"To score it at the sites: medpriv validate --model {config.output}/release/model")


def _tell(asking: "Asking", sites: list[str]) -> None:
    say(f"Round {asking.round} of {asking.rounds} waits for: {', '.join(sites)}", "dim")
