"""Calls that outlast a job: how often one starts again, and how much time its job must have."""

from __future__ import annotations

from drmaapool.dispatch.spans import History, Span
from drmaapool.errors import Error, ItemTimeout
from drmaapool.jobs.events import TimeLimit

# A call starts again this many times, and `retries` more.
_RESTARTS = 20
# A resumable call starts in a job that has a quarter of its walltime left, or this many seconds.
_ENOUGH_TO_START = 600.0


def least_time(history: History, limit: TimeLimit) -> float:
    """The seconds that a job must have left for a resumable or restarted call, unless it is new."""
    return history.least_time or min((limit.walltime or 0) / 4, _ENOUGH_TO_START)


def more_time(limit: TimeLimit, now: float) -> float:
    """The same for a call that has just found this job's time too short."""
    return max(limit.walltime / 2, 2 * (limit.deadline - now)) if limit.walltime else 0.0


def restarted(span: Span, retries: int) -> Span | None:
    """The item as it goes back in line, or ``None`` if it has used up its restarts."""
    count = span.history.restarts
    return span.marked(restarts=count + 1, cap=1) if count < _RESTARTS + retries else None


def too_many_restarts(span: Span, last_start: str) -> ItemTimeout:
    index = span.indices[0]
    return ItemTimeout(
        f"Item {index} is not done after {span.history.restarts} restarts. Its last start "
        f"{last_start}. Check that the call goes on from the state that it saved. If it does, "
        "raise `walltime`, or raise `retries`: each allows one more restart.",
        index,
    )


def requeue_outside_call() -> Error:
    return Error(
        "Requeue was raised outside a call, where there is no item to hand back. "
        "Raise it in the function that the pool calls."
    )
