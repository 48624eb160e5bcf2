"""What the dispatcher sees of a map, or of a pool's single calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any, Protocol

from drmaapool.dispatch.pace import Pace
from drmaapool.dispatch.sizing import BatchSizer
from drmaapool.dispatch.spans import Span, WaitingItems
from drmaapool.errors import Error
from drmaapool.needs import Resources
from drmaapool.protocol.functions import PackedFunction, PackedModules
from drmaapool.protocol.messages import Frame, Part, Printed, Style
from drmaapool.protocol.packing import unpack_results


class SentItems(Protocol):
    """What a piece of work needs to know of a running batch."""

    span: Span
    began: float


@dataclass(frozen=True)
class Settings:
    """How one call of a map method, or a pool's single calls, are to run."""

    retries: int
    timeout: float | None
    progress: bool | None
    chunksize: int | None = None
    return_errors: bool = False
    max_failures: float | None = None
    show_output: bool = False
    driver_streams: tuple[str, ...] = ()


@dataclass(eq=False)
class Counts:
    """The counts behind one progress bar.

    Attributes:
        label: The function's name.
        restored: How many results came from a checkpoint.
        skipped: How many did not run, because what they were given had failed.
        dropped: How many single calls are done without an outcome: cancelled, or cut off.
        refusal: Why no worker could be had for some of the items.
        ended: When the map ended, in seconds since the epoch.
        reason: The error that ended it, as text.
        running: The `SlowItem`s that were running when it was cancelled or its pool ended.
        context: That of the thread which began it. By this a kernel finds the cell for a text bar.
    """

    label: str
    began: float
    total: int | None = None
    done: int = 0
    failed: int = 0
    restored: int = 0
    skipped: int = 0
    dropped: int = 0
    refusal: str = ""
    pace: Pace = field(default_factory=Pace)
    ended: float | None = None
    reason: str = ""
    running: tuple[Any, ...] = ()
    context: Context = field(default_factory=copy_context)

    @property
    def ran(self) -> int:
        """How many of those that are done were this map's to run."""
        return self.done - self.restored - self.skipped


class Work:
    """Items to run. All but `over` belongs to the dispatcher's thread.

    Attributes:
        name: Pieces of work with the same name and shape share their shifts.
        backlogs: The items that wait, by the shape of job that they need.
        batches: Those that are running.
        function: The function of all its items, if they have the same.
        modules: The user's modules, for the items that were last packed.
        over: Whether nothing more is wanted of it.
    """

    style: Style
    function: PackedFunction | None = None
    modules: PackedModules | None = None

    def __init__(self, name: str, settings: Settings, now: float) -> None:
        self.name = name
        self.settings = settings
        self.counts = Counts(name, now)
        self.sizer = BatchSizer(settings.chunksize)
        self.backlogs: defaultdict[Resources, WaitingItems] = defaultdict(WaitingItems)
        self.batches: dict[int, SentItems] = {}
        self.over = False

    @property
    def idle(self) -> bool:
        """Whether it has nothing to do, and will not unless the user asks for more."""
        return self.over

    def collect(self, workers: int, possible: int, starving: bool) -> None:
        """Move new items to `backlogs`.

        Args:
            workers: How many the pool has.
            possible: How many it could have.
            starving: Whether one of them has nothing to do.
        """

    def waiting(self, shape: Resources) -> int:
        """How many items of this shape may be handed out now."""
        return 0 if self.over or shape not in self.backlogs else len(self.backlogs[shape])

    def claim(self, span: Span) -> Span:
        """The items are about to be sent. Return those that are still wanted."""
        return span

    def put_back(self, shape: Resources, span: Span) -> None:
        self.backlogs[shape].add(span)

    def pack(self, span: Span, limit: float) -> tuple[list[PackedFunction], list[Frame]]:
        """The functions and the pickled items to send. Raises `TooLarge` past ``limit`` bytes."""
        raise NotImplementedError

    def unpack(
        self, parts: list[Part], frames: list[Frame]
    ) -> list[tuple[int, list[Any] | BaseException]]:
        return unpack_results(parts, frames)

    def item(self, span: Span, position: int) -> Any:
        """An item as the user gave it."""
        return span.items[position]

    def failed_item(self, span: Span) -> Any:
        """The span's one item, as a report is to keep it."""
        return self.item(span, 0)

    def call_of(self, span: Span, position: int) -> tuple[Callable[..., Any], Any]:
        """The user's own function for an item, and the item or its snapshot, in this `style`."""
        raise NotImplementedError

    def unwanted(self) -> list[int]:
        """The ids of the running batches that should be stopped."""
        return list(self.batches) if self.over else []

    def deliver(self, indices: Sequence[int], values: list[Any], size: int) -> None:
        """Take results, which were ``size`` bytes when pickled."""
        raise NotImplementedError

    def fail(self, index: int, error: BaseException) -> None:
        raise NotImplementedError

    def printed(self, span: Span, job: str, worker: int, message: Printed) -> None:
        """Show what some of these items have written, before their outcomes are delivered."""

    def depends_on(self, shape: Resources) -> bool:
        """Whether it makes no sense to go on without jobs of this shape."""
        return False

    def abandon(self, error: Error) -> None:
        """End it early. Whoever waits for it gets ``error``."""
        raise NotImplementedError

    def hurry(self) -> None:
        """The pool is being joined: finish without waiting for results to be read."""


def label_of(function: object) -> str:
    while hasattr(function, "func") and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
