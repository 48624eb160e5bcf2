"""Failing the items that no job will ever run."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection

from drmaapool.errors import Error, ItemTimeout
from drmaapool.needs import Resources
from drmaapool.pool.seats import Post
from drmaapool.pool.spans import Span
from drmaapool.pool.verdicts import Verdicts
from drmaapool.pool.work import Work
from drmaapool.units import format_duration


def reject_doomed(work: Work, shape: Resources, error: Error, verdicts: Verdicts) -> None:
    """Jobs of this shape cannot be had, for the reason ``error``."""
    if work.depends_on(shape):
        work.stop(copy.copy(error))
    for span in work.backlogs.pop(shape).drain():
        _reject(work, span, lambda _: copy.copy(error), verdicts)


def reject_too_long(works: Collection[Work], post: Post, now: float, verdicts: Verdicts) -> None:
    """Fail the items that declare more time than even this new job has."""
    left = post.entry.time_left(now)

    def error_for(duration: float, index: int) -> Error:
        return ItemTimeout(
            f"Item {index} cannot fit in a job. It needs {format_duration(duration)}, and a new "
            f"job has {left:.0f} s left of its walltime of "
            f"{format_duration(post.entry.limit or 0)}. Raise `walltime`.",
            index,
        )

    for work in works:
        backlog = work.backlogs[post.shape]
        while span := backlog.take(len(backlog), lambda history: history.duration > left):
            _reject(work, span, functools.partial(error_for, span.history.duration), verdicts)
            post.too_short = False


def _reject(work: Work, span: Span, error_for: Callable[[int], Error], verdicts: Verdicts) -> None:
    for at, index in enumerate(span.indices):
        if work.over:
            return
        verdicts.reject(work, span.part(at, at + 1), error_for(index))
