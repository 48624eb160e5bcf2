"""A map as work: reading its input, and passing its outcomes to the checkpoint and the caller."""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, Protocol

from drmaapool.errors import Error
from drmaapool.needs import Resources
from drmaapool.pool.spans import History, Span
from drmaapool.pool.work import PackedFunction, Settings, Work

if TYPE_CHECKING:
    from drmaapool.pool.checkpoint import Store

Route = tuple[Resources, History]
"""The shape of job that an item needs, and its declared duration."""


class Sink(Protocol):
    """Where a map's outcomes go. It is called from one thread at a time."""

    stops_at_failure: bool

    def put(self, indices: Sequence[int], values: list[Any]) -> None: ...

    def put_error(self, index: int, error: BaseException) -> None: ...

    def end(self, error: BaseException | None) -> None: ...


class MapWork(Work):
    """One call of a map method, whose input is all there."""

    def __init__(
        self,
        label: str,
        settings: Settings,
        *,
        function: PackedFunction,
        star: bool,
        route: Route,
        route_of: Callable[[Any], Route] | None,
        store: Store | None,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(label, settings)
        self.style = "star" if star else "item"
        self.function: PackedFunction = function
        self._route = route
        self._route_of = route_of
        self._store = store
        self._wake = wake
        self._keys: dict[int, bytes] = {}
        self._lock = threading.RLock()
        self._count: int | None = None
        self._sink: Sink

    def start(self, items: Iterable[Any], sink: Sink) -> None:
        """Take in the whole input."""
        self._sink = sink
        items = items if isinstance(items, range) else list(items)
        self.tally.total = len(items)
        if self._store is None and self._route_of is None:
            self.backlogs[self._route[0]].add(Span(range(len(items)), items, self._route[1]))
        else:
            self._queue(filter(None, itertools.starmap(self._sort, enumerate(items))))
        self._input_ended(len(items))

    def cargo(self, span: Span) -> tuple[list[PackedFunction], Sequence[Any]]:
        return [self.function], span.items

    def deliver(self, indices: Sequence[int], values: list[Any]) -> None:
        with self._lock:
            if not self.over:
                if self._store is not None:
                    self._store.add([self._keys.pop(index) for index in indices], values)
                self._sink.put(indices, values)
                self._advance(len(values))

    def fail(self, index: int, error: BaseException) -> None:
        with self._lock:
            if self.over:
                return
            self._keys.pop(index, None)
            self.tally.failed += 1
            if self.settings.return_errors:
                self._sink.put([index], [error])
            elif self._sink.stops_at_failure:
                self.stop(error)
            else:
                self._sink.put_error(index, error)
            self._advance(1)

    def depends_on(self, shape: Resources) -> bool:
        return self._route_of is None and shape == self._route[0]

    def stop(self, error: BaseException | None) -> None:
        """End the map, from any thread."""
        with self._lock:
            if self.over:
                return
            self.over = True
            try:
                if self._store is not None:
                    self._store.close()
            finally:
                self._sink.end(error)
        self._wake()

    def cancel(self) -> None:
        self.stop(Error("The map was cancelled."))

    def _sort(self, index: int, item: Any) -> tuple[Route, int, Any] | None:
        """Say where an item runs, or deliver its stored result."""
        if self._store is not None:
            key = self._store.key(item)
            with self._lock, contextlib.suppress(KeyError):
                if not self.over and key in self._store:
                    self._sink.put([index], [self._store.load(key)])
                    self.tally.restored += 1
                    self._advance(1)
                    return None
            self._keys[index] = key
        return self._route_of(item) if self._route_of else self._route, index, item

    def _queue(self, entries: Iterable[tuple[Route, int, Any]]) -> None:
        for (shape, history), run in itertools.groupby(entries, operator.itemgetter(0)):
            _, indices, items = zip(*run, strict=True)
            unbroken = range(indices[0], indices[-1] + 1)
            span = Span(unbroken if len(unbroken) == len(indices) else indices, items, history)
            self.backlogs[shape].add(span)

    def _input_ended(self, count: int) -> None:
        with self._lock:
            self._count = self.tally.total = count
            self._advance(0)

    def _advance(self, count: int) -> None:
        self.tally.done += count
        if self.tally.done == self._count:
            self.stop(None)


class Reader(Sink, Protocol):
    """A sink that knows how its consumer is getting on."""

    consumed: int
    waiting: bool


class StreamWork(MapWork):
    """A map whose input a thread reads, never far ahead of whoever takes the results."""

    def stream(self, items: Iterable[Any], reader: Reader, least: int, most: int | None) -> None:
        """Start reading, between ``least`` and ``most`` items ahead of the consumer."""
        self._sink = self._reader = reader
        self._plain = self._store is None and self._route_of is None
        self._fresh: list[Any] = []
        self._collected = 0
        self._least = self._window = least
        self._most = most
        self._unbounded = False
        self._hungry = False
        self._room = threading.Event()
        self._paused = threading.Event()
        self.tally.total = len(items) if isinstance(items, Sized) else None
        feeder = threading.Thread(
            target=self._feed, args=(iter(items),), name="drmaapool-input", daemon=True
        )
        feeder.start()
        # So that the first submission can be sized for the work.
        self._paused.wait(0.1)

    def collect(self, workers: int, starving: bool) -> None:
        self._hungry = True
        fresh = self._fresh[:]
        del self._fresh[: len(fresh)]
        if self._plain:
            indices = range(self._collected, self._collected + len(fresh))
            self.backlogs[self._route[0]].add(Span(indices, fresh, self._route[1]))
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
            self._least, min(max(window, self._window), self._most or self.sizer.most_held())
        )
        if window != self._window:
            self._window = window
            self.make_room()

    def make_room(self) -> None:
        self._room.set()

    def hurry(self) -> None:
        self._unbounded = True
        self.make_room()

    def stop(self, error: BaseException | None) -> None:
        super().stop(error)
        self.make_room()

    def _feed(self, items: Iterator[Any]) -> None:
        count = 0
        append, plain = self._fresh.append, self._plain
        try:
            while room := self._wait_for_room(count):
                goal = count + room
                for item in itertools.islice(items, room):
                    if plain:
                        append(item)
                    elif entry := self._sort(count, item):
                        append(entry)
                    count += 1
                    if self._hungry:
                        self._hungry = False
                        self._wake()
                    if self.over:
                        return
                if count < goal:
                    break
        except BaseException as error:
            # As in multiprocessing, the input's own error is raised in the next item's place.
            with self._lock:
                self._sink.put_error(count, error)
                self.tally.done += 1
            count += 1
        self._input_ended(count)
        self._paused.set()
        self._wake()

    def _wait_for_room(self, count: int) -> int:
        while not self.over:
            self._room.clear()
            behind = self.tally.done if self._unbounded else self._reader.consumed
            if (room := behind + self._window - count) > 0:
                self._paused.clear()
                return room
            self._paused.set()
            self._wake()
            self._room.wait(0.01 if self._unbounded else None)
        return 0
