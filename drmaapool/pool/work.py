"""What the engine sees of a map, or of a pool's single calls."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from drmaapool.errors import Error
from drmaapool.needs import Resources
from drmaapool.pool.edits import Sources
from drmaapool.pool.sizing import Sizer
from drmaapool.pool.spans import Backlog, Span

PackedFunction = tuple[bytes, bytes]


@dataclass(frozen=True)
class Settings:
    """How one call of a map method, or a pool's single calls, are to run."""

    retries: int
    timeout: float | None
    progress: bool | None
    chunksize: int | None = None
    return_errors: bool = False


@dataclass(eq=False)
class Tally:
    """The counts behind one progress bar."""

    label: str
    total: int | None = None
    done: int = 0
    failed: int = 0
    restored: int = 0
    began: float = field(default_factory=time.monotonic)
    sources: Sources = field(default_factory=Sources)


class Work:
    """Items that want running. All but `over` belongs to the engine's thread.

    Attributes:
        backlogs: The items that wait, by the shape of job that they need.
        function: The function of all its items, if they have the same.
        over: Whether nothing more is wanted of it.
    """

    style: Literal["item", "star", "call"]
    function: PackedFunction | None = None

    def __init__(self, label: str, settings: Settings) -> None:
        self.settings = settings
        self.tally = Tally(label)
        self.sizer = Sizer(settings.chunksize)
        self.backlogs: defaultdict[Resources, Backlog] = defaultdict(Backlog)
        self.over = False

    @property
    def idle(self) -> bool:
        """Whether it has nothing to do, and will not unless the user asks for more."""
        return self.over

    def collect(self, workers: int, starving: bool) -> None:
        """Move new items to `backlogs`. ``starving``: a worker has found nothing to do."""

    def claim(self, span: Span) -> Span:
        """The items are about to be sent. Return those that are still wanted."""
        return span

    def put_back(self, shape: Resources, span: Span) -> None:
        self.backlogs[shape].add(span)

    def cargo(self, span: Span) -> tuple[list[PackedFunction], Sequence[Any]]:
        """The functions and the items to send."""
        raise NotImplementedError

    def item(self, span: Span, position: int) -> Any:
        """An item as the user gave it."""
        return span.items[position]

    def unwanted(self, span: Span) -> bool:
        """Whether a running batch should be stopped."""
        return self.over

    def deliver(self, indices: Sequence[int], values: list[Any]) -> None:
        raise NotImplementedError

    def fail(self, index: int, error: BaseException) -> None:
        raise NotImplementedError

    def depends_on(self, shape: Resources) -> bool:
        """Whether it makes no sense to go on without jobs of this shape."""
        return False

    def stop(self, error: Error) -> None:
        """End it early. Whoever waits for it gets ``error``."""
        raise NotImplementedError

    def hurry(self) -> None:
        """The pool is being joined: finish without waiting for results to be read."""


def label_of(function: object) -> str:
    while hasattr(function, "func") and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
