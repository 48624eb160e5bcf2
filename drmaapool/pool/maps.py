"""A map as work: reading its input, and passing its outcomes to the checkpoint and the caller."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, Protocol

from drmaapool.dispatch.sizing import HELD_BYTES
from drmaapool.dispatch.spans import History, Span
from drmaapool.dispatch.work import Settings, Work
from drmaapool.errors import Error, SubmitError, TooManyFailures, WorkerStartError
from drmaapool.needs import Resources
from drmaapool.pool.failed_items import (
    caused_by,
    earlier_failure,
    failure_of,
    may_hold_failures,
    with_item,
)
from drmaapool.pool.module_cache import Modules
from drmaapool.pool.printer import Printer
from drmaapool.pool.slow_items import longest_running
from drmaapool.protocol.functions import PackedFunction
from drmaapool.protocol.messages import Frame, Printed
from drmaapool.protocol.packing import describe, pack
from drmaapool.protocol.snapshots import IMMUTABLE, OwnCopy, Snapshots, original, parts_of
from drmaapool.system.threads import SerialThread

if TYPE_CHECKING:
    from drmaapool.checkpoint import Store

Route = tuple[Resources, History]
"""The shape of job that an item needs, and its declared duration."""

_Take = Callable[[Any], Any]

# A map's input is let go of in this many parts as its items end.
_PARTS = 32
# Seconds that a cancellation waits for a map's lock, whose holder may be waiting for the caller.
_CANCEL_WAIT = 2.0
_REASON_LENGTH = 4000


class Sink(Protocol):
    """Where a map's outcomes go. It is called from one thread at a time."""

    stops_at_failure: bool

    def put(self, indices: Sequence[int], values: list[Any], size: int = 0) -> None: ...

    def put_error(self, index: int, error: BaseException) -> None: ...

    def end(self, error: BaseException | None) -> None: ...


class MapWork(Work):
    """One call of a map method, whose input is all there.

    With a checkpoint, outcomes pass through the ``storage`` thread, in order. A result is delivered
    only when it has been written, and the dispatcher waits for neither. They also do so once the
    map has printed, since that thread shows the output.

    Attributes:
        waits: Whether the caller waits for the map, and so leaves its input alone.
        takes_snapshots: Whether each item is pickled before the next is read.
        apart_up_to: In a map of at most so many items, no two calls share an object.
    """

    waits = takes_snapshots = False
    apart_up_to: float = 0
    _snapshots: Snapshots | None = None

    def __init__(
        self,
        label: str,
        settings: Settings,
        *,
        function: PackedFunction,
        original_function: Callable[..., Any],
        modules: Modules,
        star: bool,
        route: Route,
        route_of: Callable[[Any], Route] | None,
        store: Store | None,
        storage: SerialThread,
        printer: Printer,
        wake: Callable[[Work], None],
    ) -> None:
        super().__init__(label, settings, time.monotonic())
        self.style = "star" if star else "item"
        self.function: PackedFunction = function
        self._original_function = original_function
        self.modules = modules.packed
        if modules.version:
            # In the same shifts, two versions would take turns and need a new runner each time.
            self.name = f"{label}.v{modules.version + 1}"
        self._route = route
        self._route_of = route_of
        self._store = store
        self._storage = storage
        self._printer = printer
        self._through_storage = store is not None
        self._wake_for = wake
        # Two threads count up one each, so that neither needs a lock.
        self._arrived_bytes = self._stored_bytes = 0
        self._keys: dict[int, bytes] = {}
        self._lock = threading.RLock()
        self._count: int | None = None
        self._failures = 0
        self._sink: Sink

    def start(self, items: Iterable[Any], sink: Sink) -> None:
        """Take in the whole input. A list is copied, unless the caller `waits` for the map."""
        self._sink = sink
        if self._store is not None and sink.stops_at_failure:
            self._store.retain()  # Such a sink hands on no result before the map ends.
        if not (type(items) in (range, tuple, list) or self.takes_snapshots):
            items = list(items)  # As multiprocessing does, before it pickles any.
        plain = self._store is None and self._route_of is None
        if plain and self.settings.return_errors:
            plain = not may_hold_failures(items, self.style == "star")
        total = self.counts.total = len(items) if isinstance(items, range | tuple | list) else None
        if plain and isinstance(items, (range, tuple, list) if self.waits else range):
            self.backlogs[self._route[0]].add(Span(range(len(items)), items, self._route[1]))
            self._input_ended(len(items))
            return
        take = self._snapshot_taker(items, HELD_BYTES) if self.takes_snapshots else None
        unread, count = iter(items), 0
        while True:
            some: Iterable[Any] = itertools.islice(unread, 16 + (total or count) // _PARTS)
            if plain:
                taken = list(map(take, some) if take else some)
                indices = range(count, count + len(taken))
                self.backlogs[self._route[0]].add(Span(indices, taken, self._route[1]))
            else:
                taken = [self._sort(index, item, take) for index, item in enumerate(some, count)]
                self._queue(filter(None, taken))
            if not taken:
                break
            count += len(taken)
        self._input_ended(count)

    def _snapshot_taker(self, items: Iterable[Any], most_bytes: float) -> _Take | None:
        """``None`` where the standard library, too, pickles a container's items together."""
        together = type(items) in (tuple, list) and (self.settings.chunksize or 1) > 1
        if together or type(items) is range:
            return None
        self._snapshots = Snapshots(most_bytes)
        return self._snapshots.take

    def waiting(self, shape: Resources) -> int:
        behind = self._arrived_bytes - self._stored_bytes > HELD_BYTES // 2
        return 0 if behind else super().waiting(shape)

    def pack(self, span: Span, limit: float) -> tuple[list[PackedFunction], list[Frame]]:
        if len(span.items) < len(span):
            raise RuntimeError("The list has become shorter since the map began.")
        items = span.items
        apart = len(items) > 1 and (self.counts.total or 0) <= self.apart_up_to > 0
        if self._snapshots and self._snapshots.ran_out and len(items) > 1:
            items = list(map(OwnCopy, items))
        elif apart and type(items) is not range and not IMMUTABLE.issuperset(map(type, items)):
            items = list(map(Snapshots(HELD_BYTES).take, items))
        return [self.function], pack(items, limit)

    def item(self, span: Span, position: int) -> Any:
        return original(span.items[position])

    def call_of(self, span: Span, position: int) -> tuple[Callable[..., Any], Any]:
        return self._original_function, span.items[position]

    @property
    def sink(self) -> Sink:
        return self._sink

    def wait_until_stored(self) -> None:
        """Wait until the outcomes so far have passed through the ``storage`` thread."""
        if self._store is not None:
            passed = threading.Event()
            self._storage.run(passed.set)
            while not (passed.wait(0.1) or self.over):  # A pool that closes ends that thread.
                pass
            with self._lock:  # A map is `over` before `stop` has closed its checkpoint.
                pass

    def deliver(self, indices: Sequence[int], values: list[Any], size: int) -> None:
        self._arrived_bytes += size
        self._in_order(self._deliver, indices, values, size)

    def fail(self, index: int, error: BaseException) -> None:
        self.counts.failed += 1
        self._in_order(self._fail, index, error)

    def printed(self, span: Span, job: str, worker: int, message: Printed) -> None:
        self._through_storage = True
        self._printer.add(job, worker, message, lambda: self.over)

    def abandon(self, error: Error) -> None:
        self._in_order(self.stop, error)

    def _wake(self) -> None:
        self._wake_for(self)

    def _in_order(self, step: Callable[..., None], *arguments: Any) -> None:
        if self._through_storage:
            self._storage.run(functools.partial(step, *arguments))
        else:
            step(*arguments)

    def _deliver(self, indices: Sequence[int], values: list[Any], size: int) -> None:
        with self._lock:
            if not self.over:
                if self._store is not None:
                    self._store.add([self._keys.pop(index) for index in indices], values)
                self._sink.put(indices, values, size)
                self._advance(len(values))
        self._stored_bytes += size
        if self._through_storage:
            self._wake()

    def _fail(self, index: int, error: BaseException) -> None:
        with self._lock:
            if self.over:
                return
            if self._store is not None:
                self._store.add_failure(self._keys.pop(index), error)
            if self.settings.return_errors:
                self._sink.put([index], [error])
            elif self._sink.stops_at_failure:
                self.stop(error)
            else:
                self._sink.put_error(index, error)
            self._failures += 1
            if self._failures == self.settings.max_failures:
                self.counts.done += 1
                self.stop(self._too_many_failures(index, error))
            else:
                self._advance(1)

    def _too_many_failures(self, index: int, last: BaseException) -> BaseException:
        text = (
            f"The map of {self.counts.label} was stopped at `max_failures`={self._failures:,}. "
            f"The last to fail was item {index}, with {describe(last)[:_REASON_LENGTH]}\n"
            "Fix the cause, or raise `max_failures`."
        )
        return caused_by(TooManyFailures(text), last)

    def depends_on(self, shape: Resources) -> bool:
        return self._route_of is None and shape == self._route[0]

    def stop(self, error: BaseException | None) -> None:
        """End the map, from any thread."""
        with self._lock:
            if self.over:
                return
            self.counts.ended = time.time()
            self.counts.reason = "" if error is None else describe(error)[:_REASON_LENGTH]
            if type(error) is Error:  # It is cut off from outside, and not by one of its items.
                self.counts.running = longest_running(self)
            self.over = True
            try:
                if self._store is not None:
                    self._store.close()
                self._printer.finish()
            finally:
                self._sink.end(error)
        self._wake()

    def cancel(self) -> None:
        """End the map, at once if that is safe, and otherwise from the ``storage`` thread.

        The garbage collector calls this for a dropped iterator, in any thread and under any lock.
        All threads of the pool and of dask are daemons, and may be in the middle of this map.
        """
        if self.over:
            return
        error = Error("The map was cancelled.")
        if not threading.current_thread().daemon and self._lock.acquire(timeout=_CANCEL_WAIT):
            try:
                self.stop(error)
            finally:
                self._lock.release()
            return
        if self._store is not None:
            self._store.close_soon()
        self._storage.run(functools.partial(self.stop, error))

    def _sort(self, index: int, item: Any, take: _Take | None) -> tuple[Route, int, Any] | None:
        """Say where an item runs, or deliver its stored result or its earlier failure."""
        if self.settings.return_errors and self._pass_failure(index, item):
            return None
        try:
            return self._restore_or_route(index, item, take)
        except Exception as error:  # From the user's `resources`, or a checkpoint's `key`.
            with_item(error, self.counts.label, index, item)
            raise

    def _restore_or_route(
        self, index: int, item: Any, take: _Take | None
    ) -> tuple[Route, int, Any] | None:
        if self._store is not None:
            key = self._store.key(item)
            with self._lock, contextlib.suppress(KeyError):
                if not self.over and key in self._store:
                    value = self._store.load(key)
                    self._sink.put([index], [value], _rough_size(value, None))
                    self.counts.restored += 1
                    self._advance(1)
                    return None
            self._keys[index] = key
        route = self._route_of(item) if self._route_of else self._route
        return route, index, take(item) if take else item

    def _pass_failure(self, index: int, item: Any) -> bool:
        """If the item failed in an earlier map, make that failure its outcome here too."""
        if (error := earlier_failure(item, self.style == "star")) is None:
            return False
        if self._store is not None:
            self._store.skip()
        with self._lock:
            if not self.over:
                self._sink.put([index], [error])
                self.counts.skipped += 1
                self._advance(1)
        return True

    def _queue(self, entries: Iterable[tuple[Route, int, Any]]) -> None:
        for (shape, history), run in itertools.groupby(entries, operator.itemgetter(0)):
            _, indices, items = zip(*run, strict=True)
            unbroken = range(indices[0], indices[-1] + 1)
            span = Span(unbroken if len(unbroken) == len(indices) else indices, items, history)
            self.backlogs[shape].add(span)

    def _input_ended(self, count: int) -> None:
        with self._lock:
            if not self.over:  # Or only the reading has ended, and not the input.
                self._count = self.counts.total = count
                self._advance(0)

    def _advance(self, count: int) -> None:
        self.counts.done += count
        if self.counts.done == self._count:
            self.stop(None)


_SMALL = frozenset({int, float, bool, type(None)})
# Among a stream's new items, this keeps the place of a failure that was passed on.
_SKIPPED = object()


def _least_window(workers: int) -> int:
    return 2 * workers + 8


def _rough_size(item: object, last: object) -> int:
    """An item's bytes, with those of its parts that it does not share with the item before it."""
    size = sys.getsizeof(item, 0)
    for part, before in itertools.zip_longest(parts_of(item), parts_of(last)):
        if part is not before:
            size += sys.getsizeof(part, 0)
    return size


class Reader(Sink, Protocol):
    """A sink that knows how its consumer is getting on."""

    consumed: int
    waiting: bool
    held_bytes: int
    next_index: int

    def mark_input_thread(self) -> None: ...


class StreamWork(MapWork):
    """A map whose input a thread reads, never far ahead of whoever takes the results.

    Attributes:
        cancel_input: Ends the map whose iterator is this one's input. The thread would otherwise
            keep that running until its next result.
    """

    cancel_input: Callable[[], None] | None = None

    def stream(self, items: Iterable[Any], reader: Reader, size: int, most: int | None) -> None:
        """Start reading for a pool of this size, at most ``most`` items ahead of the consumer."""
        self._sink = self._reader = reader
        self._plain = self._store is None and self._route_of is None
        self._fresh: list[Any] = []
        self._collected = 0
        self._least = self._window = most or _least_window(size)
        self._workers = 1
        # For each read of the input: its size in bytes, and the count of items read by its end.
        self._read: deque[tuple[int, int]] = deque()
        self._most = most
        self._unbounded = False
        self._hungry = False
        self._room = threading.Event()
        self._paused = threading.Event()
        self.counts.total = len(items) if isinstance(items, Sized) else None
        take = self._snapshot_taker(items, math.inf)
        feeder = threading.Thread(
            target=self._feed, args=(iter(items), take), name="drmaapool-input", daemon=True
        )
        feeder.start()
        # So that the first submission can be sized for the work.
        self._paused.wait(0.1)

    def collect(self, workers: int, possible: int, starving: bool) -> None:
        self._workers, self._least = max(1, workers), self._most or _least_window(possible)
        self._hungry = True
        fresh = self._fresh[:]
        del self._fresh[: len(fresh)]
        if self._plain:
            indices = range(self._collected, self._collected + len(fresh))
            span = Span(indices, fresh, self._route[1])
            if self.counts.skipped:
                span = span.pick([at for at, item in enumerate(fresh) if item is not _SKIPPED])
            self.backlogs[self._route[0]].add(span)
            self._collected += len(fresh)
        else:
            self._queue(fresh)
        waiting = any(self.backlogs.values())
        self._hungry = not waiting
        enough = 6 * self.sizer.ideal(workers) * max(1, workers)
        window = min(enough, self._least + 8 * self._reader.consumed)
        if starving and not waiting and self._reader.waiting and self._paused.is_set():
            # The consumer waits for a slow item. Let the others work ahead of it.
            window = 2 * self._window
        window = max(
            self._least, min(max(window, self._window), self._most or self.sizer.most_held(workers))
        )
        if window != self._window:
            self._window = window
            self.make_room()

    def waiting(self, shape: Resources) -> int:
        reader, count = self._reader, super().waiting(shape)
        if not count or self._unbounded or not self.is_full:
            return count
        # Only the item that the consumer needs next, without which nothing is ever taken.
        return int(reader.waiting and self.backlogs[shape].first == reader.next_index)

    @property
    def is_full(self) -> bool:
        """Whether the results that wait for the consumer take all the memory that they may."""
        reader = self._reader
        held = self.counts.done - reader.consumed
        return reader.held_bytes > HELD_BYTES * 3 // 4 and held >= 2 * self._workers

    def make_room(self) -> None:
        self._room.set()

    def hurry(self) -> None:
        self._unbounded = True
        self.make_room()

    def abandon(self, error: Error) -> None:
        if not isinstance(error, SubmitError | WorkerStartError):
            self.cancel_input = None  # That map ends with its pool, which first stores its results.
        super().abandon(error)

    def stop(self, error: BaseException | None) -> None:
        with self._lock:  # Or the input's thread could take its error for this map's.
            if cancel := self.cancel_input:
                cancel()
            super().stop(error)
        self.make_room()

    def _feed(self, items: Iterator[Any], take: _Take | None) -> None:
        self._reader.mark_input_thread()
        count = 0
        append, plain, passes = self._fresh.append, self._plain, self.settings.return_errors
        try:
            while room := self._wait_for_room(count):
                goal, size, last = count + room, 0, None
                for item in itertools.islice(items, room):
                    if plain:
                        if type(item) not in _SMALL:
                            if passes and self._pass_failure(count, item):
                                item = _SKIPPED
                            elif take:
                                item = take(item)
                        append(item)
                    elif entry := self._sort(count, item, take):
                        append(entry)
                        item = entry[2]
                    elif self._reader.held_bytes > HELD_BYTES:
                        size += HELD_BYTES // 16 + 1  # Stored results have filled the memory.
                    if type(item) not in _SMALL:
                        size, last = size + _rough_size(item, last), item
                    count += 1
                    if self._hungry:
                        self._hungry = False
                        self._wake()
                    if self.over:
                        return
                    if size > HELD_BYTES // 16:
                        goal = count
                        break
                if size:
                    self._read.append((size, count))
                if count < goal:
                    break
        except BaseException as error:
            # As in multiprocessing, the input's own error is raised in the next item's place.
            if failure_of(error) is None:
                with_item(error, self.counts.label, count, None)
            with self._lock:
                if not self.over:
                    self._sink.put_error(count, error)
                    self.counts.done += 1
            count += 1
        self._input_ended(count)
        self._paused.set()
        self._wake()

    def _wait_for_room(self, count: int) -> int:
        while not self.over:
            self._room.clear()
            behind = self.counts.done if self._unbounded else self._reader.consumed
            while self._read and self._read[0][1] <= behind:
                self._read.popleft()
            full = max(self._reader.held_bytes, sum(size for size, _ in self._read)) > HELD_BYTES
            if (room := behind + (self._least if full else self._window) - count) > 0:
                self._paused.clear()
                return room
            self._paused.set()
            self._wake()
            self._room.wait(0.01 if self._unbounded else None)
        return 0
