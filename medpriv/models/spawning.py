"""Training in new processes, one for each device, while this one shows the progress."""

import multiprocessing
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from medpriv.support.errors import MedprivError
from medpriv.support.threads import without_main_script


class Reports:
    """Carries the steps done from a training process to its parent."""

    def __init__(self) -> None:
        self.queue = multiprocessing.get_context("spawn").SimpleQueue()
        self.reached = 0

    def __call__(self, done: int, steps: int) -> None:
        self.queue.put((done, steps))


@contextmanager
def spawned(on_step: Callable[[int, int], None] | None) -> Iterator[Reports]:
    reports = Reports()

    def listen() -> None:
        for done, steps in iter(reports.queue.get, None):
            reports.reached = done
            if on_step:
                on_step(done, steps)

    (listener := threading.Thread(target=listen, daemon=True)).start()
    try:
        with without_main_script():
            yield reports
    except ProcessExitedException as error:
        raise MedprivError(
            "A training process died, perhaps for lack of memory. Run the command again to resume."
        ) from error
    except ProcessRaisedException as error:
        # Only the text of the child's traceback arrives.
        _, is_ours, cause = str(error).rpartition(f"\n{MedprivError.__module__}.")
        if not is_ours:
            raise
        raise MedprivError(cause.partition(": ")[2].strip()) from error
    finally:
        reports.queue.put(None)
        listener.join()
