"""Show who asks, why and at what cost, and then answer or decline. Given a folder, do so for each
request in it. A plan of several rounds is approved once.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from medpriv.cli.ledger import show_ledger
from medpriv.cli.terminal import progress_bars, say, show_table
from medpriv.cli.train import DRY_RUN_HELP
from medpriv.support.errors import MedprivError
from medpriv.support.files import write_atomically
from medpriv.support.names import file_name

if TYPE_CHECKING:
    from medpriv.site.consent import Terms
    from medpriv.site.inbox import Inbox, Item
    from medpriv.site.quote import Quote
    from medpriv.site.service import SiteService


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("request", type=Path, help="the coordinator's file, or a folder of them")
    add("--config", type=Path, required=True, help="this site's own config")
    add("--output", type=Path, help="the reply, or the folder for replies; by default beside it")
    add("--watch", action="store_true", help="go on answering what arrives in the folder")
    add("--by", help="who decides, for the ledger; by default the user who is logged in")
    add("--reason", default="", help="why it is declined; the coordinator is told")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--yes", action="store_true", help="approve without asking; a file even if it was declined")
    add("--decline", action="store_true", help="decline the file, and write a signed refusal")
    parser.add_argument("--dry-run", action="store_true", help=DRY_RUN_HELP)


def run(options: Namespace) -> int:
    from medpriv.site.config import SiteConfig

    config = SiteConfig.load(options.config)
    if options.request.is_dir() or options.watch:
        return _run_folder(options)
    from medpriv.protocol.wire import read_at_most
    from medpriv.site.service import SiteService

    service = SiteService(config)
    content = read_at_most(options.request, config.policy.max_bytes)
    with service.running(), _naming(options.request):
        return _run_file(service, content, options)


def _run_file(service: "SiteService", content: bytes, options: Namespace) -> int:
    from medpriv.site.consent import decide, standing
    from medpriv.site.quote import quote, stated
    from medpriv.site.replies import read_terms, reply

    (question, terms), config = read_terms(service, content), service.config
    decision = standing(ledger := service.ledger.open(), terms)
    is_declined = options.decline or bool(decision and not (decision.is_approved or options.yes))
    if is_declined:  # It needs no check of the site's files, and may be one that would fail it.
        _show_quote(terms, stated(terms, config.policy))
    else:
        with progress_bars() as service.progress:
            (admitted := service.admit(service.read(content))).check(question)
        show_ledger(ledger.path)
        _show_quote(terms, quote(service, terms, question, admitted))
    if decision:
        say(f"{decision}." + " --yes approves it after all." * is_declined)
    if options.dry_run:
        say("Dry run: nothing was trained or spent.", "bold")
        return 0
    numbered = f"-{question.round:03}" * (terms.rounds > 1)
    name = f"{file_name(config.name, numbered + '.medpriv')}{numbered}.medpriv"
    output = options.output or options.request.with_name(name)
    if output.exists() and not _is_own(output, terms.id, config.name):
        raise MedprivError(f"{output} exists. Name another --output")
    output.parent.mkdir(parents=True, exist_ok=True)
    if not (decision or is_declined or options.yes) and sys.stdin.isatty():
        if (is_agreed := _asked()) is None:
            return 1
        is_declined = not is_agreed
    if not decision or decision.is_approved == is_declined:
        said = not is_declined, options.by, options.reason
        decision = decide(ledger, terms, *said, overrules=is_declined or options.yes)
        is_declined = not decision.is_approved
    with progress_bars() as service.progress:
        write_atomically(output, reply(service, content), mode=0o600, writer=config.writer)
    what = "the refusal" if is_declined else "the answer"
    size = output.stat().st_size
    say(f"Send {what}, {output} ({size:,} bytes), to the coordinator, and nothing else.", "bold")
    return int(is_declined and not options.decline)


def _run_folder(options: Namespace) -> int:
    from medpriv.site.inbox import Inbox, State
    from medpriv.site.watching import Watcher

    if options.decline or options.request.is_file():
        raise MedprivError("--decline takes one request's file, and --watch a folder.")
    inbox = Inbox(options.config, options.request, options.output)
    if options.dry_run:
        for item in (each for each in inbox.items() if each.state == State.WAITING and each.file):
            with _naming(item.file):
                _show_quote(item.terms, inbox.quote(item))
        return _show_inbox(inbox)
    watcher = Watcher(inbox, partial(_decide, inbox, options, set()), say, progress_bars)
    if options.watch:
        say(f"Watching {inbox.folder}. Press Ctrl+C to stop.", "bold")
        watcher.watch()
    watcher.work(is_unattended=False)
    _show_inbox(inbox)
    return 2 if watcher.faults or inbox.faults else 0


def _decide(inbox: "Inbox", options: Namespace, shown: set[str], item: "Item") -> None:
    """With nobody at the terminal, a request waits for --yes or for the desk."""
    if item.terms.id in shown:
        return
    # A check of the scans would put off the next answer by a time that depends on them.
    is_unattended = options.watch and (options.yes or not sys.stdin.isatty())
    _show_quote(item.terms, inbox.quote(item, reads_scans=not is_unattended))
    if (is_agreed := options.yes or (_asked() if sys.stdin.isatty() else None)) is None:
        say(f"It waits. To approve it: medpriv site {item.file} --config {options.config} --yes")
        shown.add(item.terms.id)
    else:
        inbox.decide(item, is_agreed, options.by, options.reason, reads_scans=not is_unattended)


def _asked() -> bool | None:
    """Return ``None`` if the operator leaves without deciding."""
    try:
        return input("Spend it? [y/N] ").lower().startswith("y")
    except EOFError:
        return None


def _is_own(file: Path, request: str, site: str) -> bool:
    from medpriv.protocol.wire import peek

    heading = peek(file)
    return (heading.get("request"), heading.get("site")) == (request, site)


def _show_quote(terms: "Terms", quote: "Quote") -> None:
    say(f"Request {terms.id[:8]}", "bold")
    for heading, fact in quote.facts.items():
        # A request's own text must not pass for a further line.
        say(f"  {heading + ':':19}{' '.join(fact.split())}")
    for warning in quote.warnings:
        say(" ".join(warning.split()), "bold red")


def _show_inbox(inbox: "Inbox") -> int:
    rows = [
        {"Request": each.terms.id[:8], "Study": " ".join(each.terms.cover.study.name.split())}
        | {"State": each.state, "Epsilon": f"{each.terms.epsilon:g}"}
        | {"Round": f"{each.round} of {each.terms.rounds}" * bool(each.round)}
        for each in inbox.items()
    ]
    show_table(rows) if rows else say(f"There is no request in {inbox.folder}.")
    return 0


@contextmanager
def _naming(request: Path | None) -> Iterator[None]:
    try:
        yield
    except MedprivError as error:
        raise MedprivError(f"{request} is refused: {str(error).rstrip('.')}.") from error
