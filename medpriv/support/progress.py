"""How slow work reports its progress to a terminal, if there is one."""

from collections.abc import Callable

#: Called with a stage's name, the units done and the units in all.
Progress = Callable[[str, int, int], None]


def no_progress(stage: str, done: int, total: int) -> None:
    """Show nothing."""
