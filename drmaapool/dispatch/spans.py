"""Runs of items, and the queue in which they wait for a worker."""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# How far into the queue a worker looks for something that it may run.
_LOOK_AHEAD = 64


class History(NamedTuple):
    """What has happened to some items, as far as it bears on how they run next.

    Attributes:
        duration: The seconds that each was declared to need.
        attempts: How often each has failed.
        failed_on: The hosts that they failed on.
        deaths: How many jobs died, unexplained, while they ran.
        losses: How many jobs were lost in any way while they ran.
        cap: The most of them to put in one batch.
        singly: Whether the runner is to treat each alone, so that a fault can be told apart.
        outlived: Whether each has been running when a job reached its walltime.
        resumable: Whether each goes on from the state that it saved, when it starts again.
        restarts: How often each has been handed back, or been cut off and is resumable.
        least_time: The seconds that the job of a restart must have left, unless it is new.
        printer: What shows the output of single calls. Those of two cells share no batch.
    """

    duration: float = 0.0
    attempts: int = 0
    failed_on: frozenset[str] = frozenset()
    deaths: int = 0
    losses: int = 0
    cap: int | None = None
    singly: bool = False
    outlived: bool = False
    resumable: bool = False
    restarts: int = 0
    least_time: float = 0.0
    printer: Any = None

    @property
    def alone(self) -> bool:
        """Whether they may be what kills jobs, and so must have one to themselves."""
        return self.deaths >= 2


class Span:
    """Items with their positions in the input, and one history."""

    __slots__ = ("history", "indices", "items")

    def __init__(self, indices: Sequence[int], items: Sequence[Any], history: History) -> None:
        self.indices = indices
        self.items = items
        self.history = history

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, start: int, stop: int | None = None) -> Span:
        if not start and (stop is None or stop >= len(self.indices)):
            return self  # Copying a list touches each item, which costs as much as pickling it.
        return Span(self.indices[start:stop], self.items[start:stop], self.history)

    def pick(self, positions: Sequence[int]) -> Span:
        indices = [self.indices[position] for position in positions]
        return Span(indices, [self.items[position] for position in positions], self.history)

    def marked(self, **changes: Any) -> Span:
        return Span(self.indices, self.items, self.history._replace(**changes))


def _join(spans: list[Span]) -> Span:
    if len(spans) == 1:
        return spans[0]
    runs = [span.indices for span in spans]
    chained = itertools.chain.from_iterable
    indices: Sequence[int]
    if all(isinstance(run, range) for run in runs) and all(
        before[-1] + 1 == after[0] for before, after in itertools.pairwise(runs)
    ):
        indices = range(runs[0][0], runs[-1][-1] + 1)
    else:
        indices = list(chained(runs))
    return Span(indices, list(chained(span.items for span in spans)), spans[0].history)


class _WaitingSpan:
    """A span and how much of it is taken, which spares copying the rest at every batch."""

    __slots__ = ("span", "taken")

    def __init__(self, span: Span) -> None:
        self.span = span
        self.taken = 0

    def first(self) -> int:
        return self.span.indices[self.taken]


class WaitingItems:
    """Items that wait for a worker, earliest first."""

    def __init__(self) -> None:
        self._queue: deque[_WaitingSpan] = deque()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def first(self) -> int | None:
        """The position in the input of the earliest item."""
        return self._queue[0].first() if self._queue else None

    def add(self, span: Span) -> None:
        if span:
            self._count += len(span)
            waiting = _WaitingSpan(span)
            if self._queue and waiting.first() < self._queue[-1].first():
                bisect.insort(self._queue, waiting, key=_WaitingSpan.first)
            else:
                self._queue.append(waiting)

    def take(self, size: int, accept: Callable[[History], bool]) -> Span | None:
        """Up to ``size`` items with one history that ``accept`` agrees to."""
        queue = self._queue
        head = enumerate(itertools.islice(queue, _LOOK_AHEAD))
        at = next((at for at, waiting in head if accept(waiting.span.history)), None)
        if at is None:
            return None
        history = queue[at].span.history
        room = min(size, history.cap or size)
        spans = []
        while room and at < len(queue) and queue[at].span.history == history:
            waiting = queue[at]
            spans.append(waiting.span.part(waiting.taken, waiting.taken + room))
            count = len(spans[-1])
            waiting.taken += count
            room -= count
            self._count -= count
            if waiting.taken == len(waiting.span):
                del queue[at]
        return _join(spans)

    def drain(self) -> list[Span]:
        spans = [waiting.span.part(waiting.taken) for waiting in self._queue]
        self._queue.clear()
        self._count = 0
        return spans
