"""A map whose items are their own positions, and which checks that each ends exactly once."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from drmaapool import Resources
from drmaapool.dispatch.spans import History, Span
from drmaapool.dispatch.work import Settings, Work
from drmaapool.protocol.functions import PackedFunction

BAD_ITEMS = ("slow", "raises", "crashes", "kills its job", "endless")
SLOW_FACTOR = 50


@dataclass(frozen=True)
class MapPlan:
    """A map to simulate.

    Attributes:
        seconds: What an ordinary item takes.
        start: When the map is started.
        bad: The other items, each with one of `BAD_ITEMS`.
        declared: Whether the items' time is declared as their ``duration``.
    """

    items: int
    seconds: float
    name: str = "f"
    start: float = 0.0
    shape: Resources = field(default_factory=Resources)
    retries: int = 0
    bad: dict[int, str] = field(default_factory=dict)
    declared: bool = False


@dataclass
class Items:
    """Stands in for a frame of pickled items or results."""

    work: SimulatedMap
    indices: Sequence[int]

    def __len__(self) -> int:
        return 8 * len(self.indices)


class SimulatedMap(Work):
    """Attributes: ``errors``, by item; ``error``, which ended the map early; ``ended_at``."""

    style = "item"

    def __init__(self, plan: MapPlan) -> None:
        super().__init__(plan.name, Settings(plan.retries, None, False), plan.start)
        self.plan = plan
        self.function = PackedFunction(b"", b"")
        self.errors: dict[int, BaseException] = {}
        self.error: BaseException | None = None
        self.ended_at: float | None = None
        self._ended = bytearray(plan.items)
        self._bad = sorted(plan.bad)
        history = History(duration=plan.seconds, cap=1) if plan.declared else History()
        self.backlogs[plan.shape].add(Span(range(plan.items), range(plan.items), history))

    @property
    def unfinished(self) -> int:
        return 0 if self.over else self.plan.items - self.counts.done

    def bad_among(self, indices: Sequence[int]) -> list[tuple[int, str]]:
        """The position in ``indices`` and the kind of each bad item."""
        bad = self.plan.bad
        if not isinstance(indices, range):
            return [(at, bad[index]) for at, index in enumerate(indices) if index in bad]
        low, high = (bisect.bisect_left(self._bad, end) for end in (indices.start, indices.stop))
        return [(index - indices.start, bad[index]) for index in self._bad[low:high]]

    def pack(self, span, limit):
        return [self.function], [Items(self, span.items)]

    def unpack(self, parts, frames):
        return [(len(frame.indices), frame.indices) for frame in frames]

    def deliver(self, indices, values, size):
        if values != indices and list(values) != list(indices):
            raise AssertionError(f"Items {indices} got the results of {values}.")
        self._end(indices)

    def fail(self, index, error):
        self.errors[index] = error
        self._end([index])

    def depends_on(self, shape):
        return shape == self.plan.shape

    def abandon(self, error):
        self.error, self.over = error, True

    def _end(self, indices: Sequence[int]) -> None:
        runs = [indices] if isinstance(indices, range) else [range(i, i + 1) for i in indices]
        for run in runs:
            if self._ended.count(1, run.start, run.stop):
                raise AssertionError(f"Some of the items {run} ended twice.")
            self._ended[run.start : run.stop] = b"\1" * len(run)
        self.counts.done += len(indices)
        self.over = self.over or self.counts.done == self.plan.items
