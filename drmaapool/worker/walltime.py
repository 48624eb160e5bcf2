"""How long a call's job has left. The job's main process works that out, on its own clock."""

from __future__ import annotations

import math
import time

from drmaapool.worker import pipe

_marks: memoryview | None = None


def time_left() -> float:
    """The seconds until the walltime ends the job of this call, less a small margin.

    It is ``math.inf`` if the job has no walltime, and outside a call of a `Pool` or `Executor`.
    In a job's first moments it may wait until the batch system has been asked for the limit.
    """
    if _marks is None:
        return math.inf
    while (deadline := _marks[pipe.DEADLINE]) == pipe.DEADLINE_UNKNOWN:
        time.sleep(0.01)
    return math.inf if deadline == pipe.NO_DEADLINE else max(0.0, deadline / 1e3 - time.monotonic())


def read_deadline_from(marks: memoryview) -> None:
    """This process is a runner, and these are its numbers in shared memory."""
    global _marks
    _marks = marks
