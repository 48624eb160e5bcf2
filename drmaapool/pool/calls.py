"""A pool's single calls, from ``apply_async`` or ``submit``, as one unending piece of work."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from drmaapool.dispatch.sizing import HELD_BYTES
from drmaapool.dispatch.spans import Span
from drmaapool.dispatch.work import Counts, Settings, Work, label_of
from drmaapool.errors import Error
from drmaapool.needs import Resources
from drmaapool.pool.maps import Route
from drmaapool.pool.module_cache import ModuleCache
from drmaapool.pool.printer import Printer
from drmaapool.pool.slow_items import longest_running
from drmaapool.protocol.functions import PackedFunction
from drmaapool.protocol.messages import Frame, Printed
from drmaapool.protocol.packing import describe, pack
from drmaapool.protocol.snapshots import IMMUTABLE, FoundFutures, ItemSnapshot, OwnCopy, Snapshots
from drmaapool.system.forks import check_process
from drmaapool.system.threads import SerialThread

Call = tuple[Callable[..., Any], Iterable[Any] | ItemSnapshot, Mapping[str, Any]]
"""A function, its arguments and its keywords. A snapshot holds both of those."""


class Handle(Protocol):
    """The future or `AsyncResult` that the caller holds for one call."""

    def _settle(self, value: Any, error: BaseException | None) -> None: ...

    def _abandon(self) -> None: ...


class Skipped(Exception):
    """Settles a call one of whose futures has failed with ``error``, or else was cancelled."""

    def __init__(self, error: BaseException | None) -> None:
        self.error = error


def _identity(function: object) -> object:
    """What is the same for two calls of one function, though each made its own bound method."""
    if hasattr(function, "__self__") and hasattr(function, "__func__"):
        return id(function.__self__), id(function.__func__)
    return id(function)


def _is_immutable(args: Any, kwargs: Any) -> bool:
    """True if no argument can change, whatever is done to it."""
    if type(args) not in (tuple, list) or not IMMUTABLE.issuperset(map(type, args)):
        return False
    return not kwargs or (type(kwargs) is dict and IMMUTABLE.issuperset(map(type, kwargs.values())))


class _NumberedCall:
    """Unpickled, it is a function's number with the arguments and keywords of a snapshot."""

    def __init__(self, number: int, snapshot: ItemSnapshot | OwnCopy) -> None:
        self._parts = (number,), snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.add, self._parts


class CallWork(Work):
    """Calls of any functions, batched in the order that they were made.

    Attributes:
        held: The calls that wait for futures in their arguments, and so are in no backlog.
    """

    style = "call"

    def __init__(
        self,
        settings: Settings,
        pack_function: Callable[[object], PackedFunction],
        modules: ModuleCache,
        callbacks: SerialThread | None,
        storage: SerialThread,
        wake: Callable[[Work], None],
        on_new_counts: Callable[[Work], object],
    ) -> None:
        """With ``callbacks``, handles are futures, which are settled in its thread and not the
        dispatcher's, and arguments may hold futures.

        Once calls have printed, their outcomes pass through ``storage``, which shows the output.
        Calls get new counts each time that they begin after a pause.
        """
        super().__init__("<calls>", settings, time.monotonic())
        self._pack_function = pack_function
        self._module_cache = modules
        self._callbacks = callbacks
        self._storage = storage
        self._printers: set[Printer] = set()
        self._wake = wake
        self._on_new_counts = on_new_counts
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._snapshots = Snapshots(HELD_BYTES, with_futures=callbacks is not None)
        self._count = 0
        self._fresh: list[tuple[Route | None, int, Call]] = []
        self.held: dict[int, tuple[Route, Call]] = {}
        self._released: dict[int, tuple[Route, Call] | Skipped] = {}
        self._handles: dict[int, Handle] = {}
        self._sent: set[int] = set()
        self._stopped: set[int] = set()
        self._packed: dict[object, tuple[object, int, PackedFunction]] = {}

    @property
    def idle(self) -> bool:
        return not self._handles and not self._fresh

    def snapshot(self, call: Call) -> Call:
        """The call, safe from later changes to its arguments."""
        function, args, kwargs = call
        if _is_immutable(args, kwargs):
            if not kwargs:
                return call if type(args) is tuple else (function, tuple(args), kwargs)  # type: ignore[arg-type]
            return function, tuple(args), dict(kwargs)  # type: ignore[arg-type]
        taken = self._snapshots.take((args, kwargs))
        return (function, taken, {}) if type(taken) is ItemSnapshot else call

    def add(self, call: Call, route: Route, handle: Handle) -> int:
        """Queue a call, from any thread, and return its number."""
        with self._lock:
            index = self._count
            self._count += 1
            self._handles[index] = handle
            if type(call[1]) is ItemSnapshot and call[1].futures:
                self.held[index] = route, call
                self._fresh.append((None, index, call))
            else:
                self._fresh.append((route, index, call))
            first = len(self._fresh) == 1
        if first:
            self._wake(self)
        return index

    def futures_of(self, index: int) -> FoundFutures:
        """The futures in a call's arguments, as long as it is held."""
        entry = self.held.get(index)
        return entry[1][1].futures if entry else []  # type: ignore[union-attr, return-value]

    def release(self, index: int, skipped: Skipped | None = None) -> None:
        """Let a held call run, or have it skipped, from any thread.

        The dispatcher does the skipping, so a failure passes down a chain with no recursion.
        """
        with self._lock:
            if (entry := self.held.pop(index, None)) is None:
                return
            self._released[index] = skipped or entry
            first = len(self._released) == 1
        if first:
            self._wake(self)

    def is_sent(self, index: int) -> bool:
        return index in self._sent

    def cancel(self, index: int, *, even_running: bool) -> bool:
        """Give up a call, from any thread. Return whether that was still possible."""
        check_process(self._pid)
        with self._lock:
            if index not in self._handles or (index in self._sent and not even_running):
                return False
            handle = self._handles.pop(index)
            if index in self._sent:
                self._stopped.add(index)
            elif self.held.pop(index, None):
                self._released[index] = Skipped(None)  # So that it is counted.
        handle._abandon()
        self._wake(self)
        return True

    def cancel_waiting(self) -> None:
        for index in list(self._handles):
            self.cancel(index, even_running=False)

    def collect(self, workers: int, possible: int, starving: bool) -> None:
        before = self.counts
        with self._lock:
            fresh, self._fresh = self._fresh, []
            released, self._released = self._released, {}
            first = fresh[0][1] if fresh else self._count
            if (
                not self._sent
                and len(self._handles) <= len(fresh)
                and all(index >= first for index in itertools.chain(self._handles, released))
            ):
                # All earlier calls are settled; only cancelled ones can still be queued.
                for backlog in self.backlogs.values():
                    backlog.drain()
                self._stopped.clear()
                self._packed.clear()
                if fresh:
                    self.counts = Counts(label_of(fresh[0][2][0]), time.monotonic(), total=0)
        self.counts.total = (self.counts.total or 0) + len(fresh)
        if self.counts is not before:
            self._on_new_counts(self)
        for route, run in itertools.groupby(fresh, operator.itemgetter(0)):
            if route is not None:
                _, indices, calls = zip(*run, strict=True)
                span = Span(range(indices[0], indices[-1] + 1), calls, route[1])
                self.backlogs[route[0]].add(span)
        for index, entry in released.items():
            if isinstance(entry, Skipped):
                self.counts.skipped += 1
                self._resolve([index], [None], entry)
            else:
                (shape, history), call = entry
                self.backlogs[shape].add(Span(range(index, index + 1), [call], history))

    def claim(self, span: Span) -> Span:
        with self._lock:
            wanted = [at for at, index in enumerate(span.indices) if index in self._handles]
            if len(wanted) < len(span):
                self.counts.done += len(span) - len(wanted)
                self.counts.dropped += len(span) - len(wanted)
                self._stopped.difference_update(span.indices)
                span = span.pick(wanted)
            self._sent.update(span.indices)
        return span

    def put_back(self, shape: Resources, span: Span) -> None:
        with self._lock:
            self._sent.difference_update(span.indices)
        super().put_back(shape, span)

    def pack(self, span: Span, limit: float) -> tuple[list[PackedFunction], list[Frame]]:
        numbers: dict[object, int] = {}
        packed: dict[object, tuple[object, int, PackedFunction]] = {}
        items: list[object] = []
        last, number = None, 0
        for function, args, kwargs in span.items:
            if function is not last:
                last, key = function, _identity(function)
                number = numbers.setdefault(key, len(numbers))
                if key not in packed:
                    # A pickle serves only calls made before it: the function may change after.
                    known = self._packed.get(key)
                    if known is None or known[1] <= max(span.indices):
                        known = function, self._count, self._pack_function(function)
                    packed[key] = known
            if type(args) is ItemSnapshot:
                items.append(_NumberedCall(number, args))
            elif _is_immutable(args, kwargs) or len(span) == 1:
                items.append((number, args, kwargs))
            else:  # There was no room for its snapshot.
                items.append(_NumberedCall(number, OwnCopy((args, kwargs))))
        self._packed = packed
        functions = [entry[2] for entry in packed.values()]
        self.modules = self._module_cache.for_calls(functions)
        return functions, pack(items, limit)

    def item(self, span: Span, position: int) -> Any:
        args = span.items[position][1]
        return args.item[0] if type(args) is ItemSnapshot else args

    def failed_item(self, span: Span) -> Any:
        args = span.items[0][1]
        if type(args) is ItemSnapshot and args.futures:
            with contextlib.suppress(Exception):
                args.item, args.futures = args.load(), None  # With values in place of futures.
        return self.item(span, 0)

    def call_of(self, span: Span, position: int) -> tuple[Callable[..., Any], Any]:
        function, args, kwargs = span.items[position]
        return function, args if type(args) is ItemSnapshot else (args, kwargs)

    def unwanted(self) -> list[int]:
        if self.over or not self._stopped:
            return super().unwanted()
        batches = self.batches.items()
        return [key for key, batch in batches if not self._stopped.isdisjoint(batch.span.indices)]

    def deliver(self, indices: Sequence[int], values: list[Any], size: int) -> None:
        self._resolve(indices, values, None)

    def fail(self, index: int, error: BaseException) -> None:
        self.counts.failed += 1
        self._resolve([index], [None], error)

    def printed(self, span: Span, job: str, worker: int, message: Printed) -> None:
        self._printers.add(span.history.printer)
        span.history.printer.add(job, worker, message, lambda: False)

    def abandon(self, error: Error) -> None:
        running = longest_running(self)
        with self._lock:
            self.over = True
            indices = list(self._handles)
            self.held, self._released = {}, {}
        if indices:
            self.counts.dropped += len(indices)
            self.counts.reason, self.counts.running = describe(error), running
        self._packed, self._fresh = {}, []
        self.backlogs.clear()
        self._resolve(indices, [None] * len(indices), error)

    def _resolve(
        self, indices: Sequence[int], values: list[Any], error: BaseException | None
    ) -> None:
        with self._lock:
            handles = [self._handles.pop(index, None) for index in indices]
            self._sent.difference_update(indices)
            self._stopped.difference_update(indices if self._stopped else ())
        self.counts.done += len(handles)
        settle = functools.partial(_settle_all, handles, values, error)
        if self._callbacks is not None:
            settle = functools.partial(self._callbacks.run, settle)
        if not self._printers:
            settle()
            return
        while self._printers and not self._handles:
            self._storage.run(self._printers.pop().finish)
        self._storage.run(settle)


def _settle_all(
    handles: list[Handle | None], values: list[Any], error: BaseException | None
) -> None:
    for handle, value in zip(handles, values, strict=True):
        if handle is not None:
            handle._settle(value, error)
