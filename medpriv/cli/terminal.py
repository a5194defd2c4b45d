"""Progress bars and tables."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from rich import box, progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from medpriv.support.names import printable
from medpriv.support.progress import Progress, ProgressLines

# Markup is off because site and file names may hold brackets.
console = Console(markup=False, highlight=False, emoji=False)


def _make_printable(record: logging.LogRecord) -> bool:
    if (text := record.getMessage()) != printable(text):
        record.msg, record.args = printable(text), ()
    return True


logging.getLogger("medpriv").addFilter(_make_printable)


def say(text: str = "", style: str | None = None) -> None:
    """Print a paragraph. The terminal wraps it, so that paths and logs stay whole."""
    console.print(printable(text), style=style, soft_wrap=True)


def show_table(rows: Sequence[Mapping[str, str]]) -> None:
    """No word is cut short. A table that cannot fit runs past the terminal's edge."""
    if rows:
        table = Table(box=box.SIMPLE_HEAD)
        for cells in zip(rows[0], *(row.values() for row in rows), strict=False):
            words = printable(" ".join(cells)).split()
            table.add_column(printable(cells[0]), min_width=max(map(cell_len, words), default=0))
        for row in rows:
            table.add_row(*map(printable, row.values()))
        console.print(table, crop=False)


def working(what: str) -> AbstractContextManager[object]:
    """Show a spinner in a terminal, for work that has no units to count."""
    return console.status(Text(what)) if console.is_interactive else nullcontext()


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Show a line for each finished stage. Unfinished ones get a bar, or in a log a few lines."""
    lines = ProgressLines(partial(say, style="dim"), ends_only=console.is_interactive)
    if not console.is_interactive:
        yield lines
        return
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
    )
    tasks: dict[str, progress.TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(printable(stage), total=total, left="")
        if done >= total:
            bars.remove_task(tasks.pop(stage))
        lines(stage, done, total)
        if done < total:
            left = lines.left(stage, done, total)
            bars.update(tasks[stage], completed=done, total=total, left=left)

    with bars:
        yield report
