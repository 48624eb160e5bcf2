"""What the pool's methods return: multiprocessing's result objects."""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from drmaapool.errors import Error
from drmaapool.pool.failed_items import caused_by, failure_of, keep_results
from drmaapool.system.forks import check_process
from drmaapool.system.threads import SerialThread

T = TypeVar("T")

INTERRUPTED = "The map was stopped by Ctrl-C, before its end. Start it again."

_MISSING: Any = object()

_Run = tuple[list[Any] | BaseException, int]
"""Results in a row, or one error, and the size when pickled."""

# In a thread that reads a map's input: that map's sink.
_reading_for: ContextVar[StreamSink | None] = ContextVar("reading_for", default=None)


class AsyncResult(Generic[T]):
    """The result of `Pool.apply_async`, `Pool.map_async` or `Pool.starmap_async`."""

    def __init__(
        self,
        callbacks: SerialThread,
        callback: Callable[[T], object] | None,
        error_callback: Callable[[BaseException], object] | None,
    ) -> None:
        self._callbacks = callbacks
        self._callback = callback
        self._error_callback = error_callback
        self._event = threading.Event()
        self._pid = os.getpid()
        self._value: T
        self._error: BaseException | None = None
        self._stop: Callable[[], object] | None = None

    def ready(self) -> bool:
        """Whether the work has ended."""
        check_process(self._pid)
        return self._event.is_set()

    def successful(self) -> bool:
        """Whether it ended without an error. Raises `ValueError` if it has not ended."""
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        """Wait until it has ended, or ``timeout`` seconds have passed."""
        check_process(self._pid)
        self._event.wait(timeout)

    def get(self, timeout: float | None = None) -> T:
        """Return the result or raise its error; `multiprocessing.TimeoutError` if it is late."""
        check_process(self._pid)
        if not self._event.wait(timeout):
            raise multiprocessing.TimeoutError
        if self._error is not None:
            raise self._error
        return self._value

    def cancel(self) -> None:
        """Stop the work, even in the middle of a call. `get` then raises `drmaapool.Error`."""
        check_process(self._pid)
        if stop := self._stop:
            stop()

    def _interrupt(self, interrupt: KeyboardInterrupt) -> None:
        """Stop the work after Ctrl-C, and give that the results of a map so far."""
        self.cancel()
        if failure := failure_of(self._error):
            keep_results(interrupt, failure.results)

    def _settle(self, value: Any, error: BaseException | None) -> None:
        self._value, self._error, self._stop = value, error, None
        callback = self._callback if error is None else self._error_callback

        def call_back() -> None:
            try:
                if callback is not None:
                    callback(value if error is None else error)  # type: ignore[arg-type]
            finally:
                self._event.set()

        if callback is None:
            call_back()
        else:
            self._callbacks.run(call_back)

    def _abandon(self) -> None:
        self._settle(None, Error("The call was cancelled."))


def _by_index(runs: Iterable[tuple[int, list[Any] | BaseException]]) -> dict[int, Any]:
    """The results of runs that each come with their first index, in order."""
    lists = sorted((at, run) for at, run in runs if isinstance(run, list) and run)
    return {index: value for at, run in lists for index, value in enumerate(run, at)}


class ListSink:
    """Gathers a map's results in order, for an `AsyncResult`."""

    stops_at_failure = True

    def __init__(self, result: AsyncResult[Any]) -> None:
        self._result = result
        self._values: list[Any] = []
        # Runs of results that wait for an earlier one, by their first index.
        self._early: dict[int, list[Any]] = {}

    def put(self, indices: Sequence[int], values: list[Any], size: int = 0) -> None:
        if isinstance(indices, range):
            self._early[indices.start] = values
        else:
            self._early.update(
                (index, [value]) for index, value in zip(indices, values, strict=True)
            )
        while run := self._early.pop(len(self._values), None):
            self._values += run

    def put_error(self, index: int, error: BaseException) -> None:
        self.put([index], [error])

    def end(self, error: BaseException | None) -> None:
        values, early, self._values, self._early = self._values, self._early, [], {}
        if error is not None:
            keep_results(error, _by_index([(0, values), *early.items()]))
        self._result._settle(values if error is None else None, error)


class StreamSink:
    """Holds a map's results, in runs, until its iterator takes them.

    Attributes:
        consumed: How many the consumer has finished with.
        waiting: Whether the consumer waits for more.
        held_bytes: The size, when pickled, of the results that it has not taken.
        next_index: If results are ordered, the position of the first that has not come.
        produce: If the consumer's thread runs the items: does so until its first argument returns
            true. It waits for input until the second, a deadline.
        inline: Whether it will have `produce`. Its consumer then runs earlier maps' items too.
    """

    stops_at_failure = inline = False
    produce: Callable[[Callable[[], bool], float | None], None] | None = None

    def __init__(self, ordered: bool, on_change: Callable[[], None]) -> None:
        self.consumed = 0
        self.waiting = False
        self.held_bytes = 0
        self.next_index = 0
        self._ordered = ordered
        self._on_change = on_change
        self._condition = threading.Condition()
        self._ready: deque[_Run] = deque()
        self._early: dict[int, _Run] = {}
        self._handed_out = 0
        self._ended = False
        # The sinks of the maps whose results are this map's input.
        self._earlier: list[StreamSink] = []

    def mark_input_thread(self) -> None:
        """Note that the calling thread reads this map's input."""
        _reading_for.set(self)

    def run_earlier_maps(self) -> None:
        """Produce the result that the input's thread waits for, as far as that needs no waiting."""
        for sink in self._earlier:
            sink._produce_one()

    def _produce_one(self) -> None:
        before = self._handed_out
        if (produce := self.produce) and self.waiting:
            produce(lambda: bool(self._ready) or self._handed_out > before, 0)

    def put(self, indices: Sequence[int], values: list[Any], size: int = 0) -> None:
        if isinstance(indices, range) or not self._ordered:
            self._add(indices[0], values, size)
        else:
            for index, value in zip(indices, values, strict=True):
                self._add(index, [value], size // len(values))

    def put_error(self, index: int, error: BaseException) -> None:
        self._add(index, error, 0)

    def end(self, error: BaseException | None) -> None:
        with self._condition:
            if error is not None:
                keep_results(error, _by_index((at, run) for at, (run, _) in self._early.items()))
                self._ready.append((error, 0))
            self._early.clear()
            self._ended, self._earlier = True, []
            # These refer to the map, which would then keep its data until a garbage collection.
            self._on_change, self.produce = lambda: None, None
            self._condition.notify_all()

    def unread(self) -> dict[int, Any]:
        """The ordered results that have arrived and have not been taken, by index."""
        with self._condition:
            runs = [(at, run) for at, (run, _) in self._early.items()]
            at = self._handed_out
            for run, _ in self._ready:
                runs.append((at, run))
                at += len(run) if isinstance(run, list) else 1
        return _by_index(runs)

    def discard(self) -> None:
        with self._condition:
            self._ready.clear()

    def take(self, timeout: float | None) -> list[Any]:
        """The next run of results. Raises an item's error in its place."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if (later := _reading_for.get()) and self not in later._earlier:
            later._earlier = [*(sink for sink in later._earlier if not sink._ended), self]
        # A timeout of 0 asks for what is ready. Only a consumer that asks again has an item run.
        if (produce := self.produce) and not self._ready and (timeout != 0 or self.waiting):
            self.consumed, self.waiting = self._handed_out, True
            self._on_change()
            if not (later and later.inline and timeout is None):
                produce(lambda: bool(self._ready), deadline)
        with self._condition:
            self.consumed = self._handed_out
            self.waiting = not self._ready
            self._on_change()
            while not self._ready:
                if self._ended:
                    raise StopIteration
                if not self._condition.wait(deadline and max(0, deadline - time.monotonic())):
                    raise multiprocessing.TimeoutError
            self.waiting = False
            run, size = self._ready.popleft()
            self.held_bytes -= size
            self._handed_out += len(run) if isinstance(run, list) else 1
        if isinstance(run, StopIteration):
            # Raised as it is, it would end the caller's loop as if nothing had failed.
            run = caused_by(RuntimeError("The function raised StopIteration."), run)
        if isinstance(run, list):
            return run
        try:
            raise run
        finally:
            del run  # The error's traceback holds this frame.

    def _add(self, index: int, run: list[Any] | BaseException, size: int) -> None:
        with self._condition:
            self.held_bytes += size
            if self._ordered:
                self._early[index] = run, size
                while self.next_index in self._early:
                    run, size = self._early.pop(self.next_index)
                    self.next_index += len(run) if isinstance(run, list) else 1
                    self._ready.append((run, size))
            else:
                self._ready.append((run, size))
            if self._ready:
                self._condition.notify_all()


class MapOutput:
    """An iterator over a map's results, through which any thread can end that map."""

    _cancel: Callable[[], None]


class IMapIterator(MapOutput, Iterator[T]):
    """The results of `Pool.imap` or `Pool.imap_unordered`.

    An item's error is raised in its place, and the iteration can go on after it.
    """

    def __init__(self, sink: StreamSink, cancel: Callable[[], None]) -> None:
        self._sink = sink
        # The pool holds the map until it ends. After that, its function and items may go.
        self._cancel = functools.partial(_call_if_alive, weakref.WeakMethod(cancel))
        self._run: Iterator[T] = iter(())
        # Re-entrant, so that a thread which Ctrl-C has left holding it can go on.
        self._refilling = threading.RLock()
        self._begun = self._interrupted = False
        self._pid = os.getpid()
        _iterators.add(self)

    def next(self, timeout: float | None = None) -> T:
        """The next result. Raises `multiprocessing.TimeoutError` after ``timeout`` seconds."""
        for value in self._run:
            return value
        check_process(self._pid)
        if self._interrupted:
            raise Error(INTERRUPTED)
        if not self._begun:
            # Not sooner: some programs call imap for its effects, and never look at the results.
            self._begun = True
            weakref.finalize(self, _call_in, self._pid, self._cancel).atexit = False
        if not self._refilling.acquire(timeout=-1 if timeout is None else max(0, timeout)):
            raise multiprocessing.TimeoutError
        try:
            while (value := next(self._run, _MISSING)) is _MISSING:
                self._run = iter(self._sink.take(timeout))
            return value
        except KeyboardInterrupt:
            self._interrupted = True
            self.close()
            raise
        finally:
            self._refilling.release()
            # The traceback of an item's error would keep this from being dropped.
            del self

    __next__ = next

    def close(self) -> None:
        """Stop the map, even in the middle of calls. Dropping the iterator does the same."""
        if os.getpid() == self._pid:
            self._cancel()
            self._sink.discard()
        self._run = iter(())


def _call_if_alive(method: weakref.WeakMethod[Callable[[], None]]) -> None:
    if alive := method():
        alive()


def _call_in(pid: int, function: Callable[[], object]) -> None:
    if os.getpid() == pid:
        function()


def _drop_inherited_results() -> None:
    """Have a forked child's first `next` raise, which otherwise checks only between runs."""
    for iterator in _iterators:
        iterator.close()


_iterators: weakref.WeakSet[IMapIterator[Any]] = weakref.WeakSet()
os.register_at_fork(after_in_child=_drop_inherited_results)
