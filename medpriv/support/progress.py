"""How slow work reports its progress, and how that is told where there is no terminal."""

import time
from collections.abc import Callable
from dataclasses import dataclass

#: Called with a stage's name, the units done and the units in all.
Progress = Callable[[str, int, int], None]
#: The same for one stage.
OnStep = Callable[[int, int], None]

_FIRST_LINE_SECONDS, _LONGEST_SILENCE_SECONDS = 10, 300


def no_progress(stage: str, done: int, total: int) -> None:
    """Show nothing."""


@dataclass
class Pace:
    """Foretells a stage's end from its mean speed since ``done`` units were done."""

    done: int
    since: float

    def left(self, done: int, total: int, now: float) -> str:
        """Return a phrase such as "about 3 min left", or nothing while the speed is unknown."""
        if not self.done < done < total:
            return ""
        seconds = (now - self.since) / (done - self.done) * (total - done)
        if seconds < 90:
            return f"about {max(1, round(seconds))} s left"
        hours, minutes = divmod(round(seconds / 60), 60)
        return f"about {f'{hours} h ' * bool(hours)}{minutes} min left"


class ProgressLines:
    """A ``Progress`` for a log: a line when a stage ends, and ever rarer ones while it lasts.

    A stage that comes again, as in each round of a plan, gets a line only if it is slow.
    ``tell`` is given the lines. With ``ends_only``, something else shows unfinished stages.
    """

    def __init__(
        self,
        tell: Callable[[str], None],
        *,
        ends_only: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._tell, self._ends_only, self._clock = tell, ends_only, clock
        self._paces: dict[str, Pace] = {}
        self._told: dict[str, float] = {}
        self._ended: set[str] = set()

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = self._clock()
        if stage not in self._paces or done <= self._paces[stage].done:
            self._paces[stage], self._told[stage] = Pace(done, now), now
        since = self._paces[stage].since
        if done >= total:
            del self._paces[stage]
            if stage not in self._ended or now - since >= _FIRST_LINE_SECONDS:
                self._tell(f"{stage}: {done}/{total}")
            self._ended.add(stage)
            return
        told = self._told[stage]
        silence = min(max(told - since, _FIRST_LINE_SECONDS), _LONGEST_SILENCE_SECONDS)
        if now - told >= silence and not self._ends_only:
            self._told[stage] = now
            self._tell(f"{stage}: {done}/{total}, {self.left(stage, done, total)}")

    def left(self, stage: str, done: int, total: int) -> str:
        return self._paces[stage].left(done, total, self._clock())
