"""Check a request against this site's policy and ledger, show its cost, train, and write one
answer.
"""

import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv.cli.ledger import show_ledger
from medpriv.cli.terminal import progress_bars, say
from medpriv.cli.train import DRY_RUN_HELP
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.names import file_name

if TYPE_CHECKING:
    from medpriv.rounds.messages import Question
    from medpriv.rounds.site import SiteRun
    from medpriv.site.service import SiteService


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("request", type=Path, help="the coordinator's file")
    add("--config", type=Path, required=True, help="this site's own config")
    add("--output", type=Path, help="the answer; by default SITE.medpriv beside the request")
    add("--dry-run", action="store_true", help=DRY_RUN_HELP)
    add("--yes", action="store_true", help="do not ask at the terminal before spending")


def run(options: Namespace) -> int:
    from medpriv.site.config import SiteConfig

    config = SiteConfig.load(options.config)
    from medpriv.protocol.wire import read_at_most
    from medpriv.site.service import SiteService

    service = SiteService(config)
    content = read_at_most(options.request, config.policy.max_bytes)
    with service.running(), _naming(options.request):
        with progress_bars() as service.progress:
            run = service.admit(question := service.read(content))
            run.check(question)
        numbered = f"-{question.round:03}" * (len(run.plan.rounds) > 1)
        name = f"{file_name(config.name, numbered + '.medpriv')}{numbered}.medpriv"
        output = options.output or options.request.with_name(name)
        is_agreed = run.account.is_begun()
        show_ledger(run.account.ledger.path)
        _show_quote(service, question, run)
        if shutil.disk_usage(service.cache).free < service.cost.disk:
            say(f"Warning: {service.cache} may be too full. scratch names another disk.", "bold")
        if options.dry_run:
            say("Dry run: nothing was trained or spent.", "bold")
            return 0
        if output.exists() and not (is_agreed and _is_own(output, run)):
            raise MedprivError(f"{output} exists. Name another --output")
        output.parent.mkdir(parents=True, exist_ok=True)
        if sys.stdin.isatty() and not (options.yes or is_agreed or _agreed()):
            return 1
        # Other sites may be writing here too.
        writer = f"{config.name} {config.folder.resolve()}"
        with progress_bars() as service.progress:
            write_atomically(output, service.answer(question, run), mode=0o600, writer=writer)
    size = output.stat().st_size
    say(f"Send {output} ({size:,} bytes) to the coordinator, and nothing else.", "bold")
    return 0


def _is_own(file: Path, run: "SiteRun") -> bool:
    from medpriv.protocol.wire import peek

    heading = peek(file)
    return (heading.get("request"), heading.get("site")) == (run.id, run.data.name)


def _agreed() -> bool:
    try:
        return input("Spend it? [y/N] ").lower().startswith("y")
    except EOFError:
        return False


def _show_quote(service: "SiteService", question: "Question", run: "SiteRun") -> None:
    from medpriv.privacy.budget import SharedPlan

    account, budget, parties = run.account, run.account.budget, run.request.parties
    say(
        f"Request {run.id[:8]}: {account.run.purpose}, at epsilon {budget.epsilon:g} "
        f"and delta {budget.delta:g} for each of your {run.patients} patients.",
        "bold",
    )
    say(f"It will take about {service.cost}, in {len(run.plan.rounds)} round(s).")
    if parties and isinstance(budget, SharedPlan):
        say(
            f"It is a secure sum of {', '.join(parties.sites)}, so you add only a share of "
            f"the noise. That epsilon holds if at most {budget.colluders} of them collude with the "
            f"coordinator. With one more it is {budget.epsilon_if_one_more_colludes:g}, and with "
            f"all the others {budget.epsilon_if_all_others_collude:g}."
        )
    total = max(history.spent for history in account.histories)
    say(f"With it, they will have spent up to epsilon {total.epsilon:g} in all.")
    if run.is_paid(question):
        say("It is already paid for: the stored answer costs nothing more.")
    if run.request.trust == "aggregator":
        say("The answer will hold your votes WITHOUT NOISE. Guard it as patient data.", "bold red")
    say("The answer names this site, its number of patients and their runs so far.")


@contextmanager
def _naming(request: Path) -> Iterator[None]:
    try:
        yield
    except MedprivError as error:
        raise MedprivError(f"{request} is refused: {str(error).rstrip('.')}.") from error
