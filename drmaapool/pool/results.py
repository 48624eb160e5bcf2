"""What the pool's methods return: multiprocessing's result objects."""

from __future__ import annotations

import multiprocessing
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from drmaapool.errors import Error
from drmaapool.pool.callbacks import Callbacks

T = TypeVar("T")

_MISSING: Any = object()


class AsyncResult(Generic[T]):
    """The result of `Pool.apply_async`, `Pool.map_async` or `Pool.starmap_async`."""

    def __init__(
        self,
        callbacks: Callbacks,
        callback: Callable[[T], object] | None,
        error_callback: Callable[[BaseException], object] | None,
    ) -> None:
        self._callbacks = callbacks
        self._callback = callback
        self._error_callback = error_callback
        self._event = threading.Event()
        self._value: T
        self._error: BaseException | None = None
        self._stop: Callable[[], object] | None = None

    def ready(self) -> bool:
        """Whether the work has ended."""
        return self._event.is_set()

    def successful(self) -> bool:
        """Whether it ended without an error. Raises `ValueError` if it has not ended."""
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        """Wait until it has ended, or ``timeout`` seconds have passed."""
        self._event.wait(timeout)

    def get(self, timeout: float | None = None) -> T:
        """Return the result or raise its error; `multiprocessing.TimeoutError` if it is late."""
        if not self._event.wait(timeout):
            raise multiprocessing.TimeoutError
        if self._error is not None:
            raise self._error
        return self._value

    def cancel(self) -> None:
        """Stop the work, even in the middle of a call. `get` then raises `drmaapool.Error`."""
        if stop := self._stop:
            stop()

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


class ListSink:
    """Gathers a map's results in order, for an `AsyncResult`."""

    stops_at_failure = True

    def __init__(self, result: AsyncResult[Any]) -> None:
        self._result = result
        self._values: list[Any] = []

    def put(self, indices: Sequence[int], values: list[Any]) -> None:
        held = self._values
        if isinstance(indices, range):
            held.extend([_MISSING] * (indices.start - len(held)))
            held[indices.start : indices.stop] = values
        else:
            held.extend([_MISSING] * (max(indices) + 1 - len(held)))
            for index, value in zip(indices, values, strict=True):
                held[index] = value

    def put_error(self, index: int, error: BaseException) -> None:
        self.put([index], [error])

    def end(self, error: BaseException | None) -> None:
        values, self._values = self._values, []
        if isinstance(error, Error):
            error.results = {i: value for i, value in enumerate(values) if value is not _MISSING}
        self._result._settle(values if error is None else None, error)


class StreamSink:
    """Holds a map's results, in runs, until its iterator takes them.

    Attributes:
        consumed: How many the consumer is through with.
        waiting: Whether the consumer waits for more.
    """

    stops_at_failure = False

    def __init__(self, ordered: bool, on_change: Callable[[], None]) -> None:
        self.consumed = 0
        self.waiting = False
        self._ordered = ordered
        self._on_change = on_change
        self._condition = threading.Condition()
        self._ready: deque[list[Any] | BaseException] = deque()
        self._early: dict[int, list[Any] | BaseException] = {}
        self._next = 0
        self._handed_out = 0
        self._ended = False

    def put(self, indices: Sequence[int], values: list[Any]) -> None:
        if isinstance(indices, range) or not self._ordered:
            self._add(indices[0], values)
        else:
            for index, value in zip(indices, values, strict=True):
                self._add(index, [value])

    def put_error(self, index: int, error: BaseException) -> None:
        self._add(index, error)

    def end(self, error: BaseException | None) -> None:
        with self._condition:
            if isinstance(error, Error):
                runs = (pair for pair in self._early.items() if isinstance(pair[1], list))
                error.results = {i: v for at, run in runs for i, v in enumerate(run, at)}  # type: ignore[arg-type]
            if error is not None:
                self._ready.append(error)
            self._early.clear()
            self._ended = True
            self._condition.notify_all()

    def discard(self) -> None:
        with self._condition:
            self._ready.clear()

    def take(self, timeout: float | None) -> list[Any]:
        """The next run of results. Raises an item's error in its place."""
        deadline = None if timeout is None else time.monotonic() + timeout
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
            run = self._ready.popleft()
            self._handed_out += len(run) if isinstance(run, list) else 1
        if isinstance(run, StopIteration):
            # Raised as it is, it would end the caller's loop as if nothing had failed.
            raise RuntimeError("The function raised StopIteration.") from run
        if isinstance(run, BaseException):
            raise run
        return run

    def _add(self, index: int, run: list[Any] | BaseException) -> None:
        with self._condition:
            if self._ordered:
                self._early[index] = run
                while self._next in self._early:
                    run = self._early.pop(self._next)
                    self._next += len(run) if isinstance(run, list) else 1
                    self._ready.append(run)
            else:
                self._ready.append(run)
            if self._ready:
                self._condition.notify_all()


class IMapIterator(Iterator[T]):
    """The results of `Pool.imap` or `Pool.imap_unordered`.

    An item's error is raised in its place, and the iteration can go on after it.
    """

    def __init__(self, sink: StreamSink, cancel: Callable[[], None]) -> None:
        self._sink = sink
        self._cancel = cancel
        self._run: Iterator[T] = iter(())
        self._refilling = threading.Lock()
        self._begun = False

    def next(self, timeout: float | None = None) -> T:
        """The next result. Raises `multiprocessing.TimeoutError` after ``timeout`` seconds."""
        for value in self._run:
            return value
        if not self._begun:
            # Not sooner: some programs call imap for its effects, and never look at the results.
            self._begun = True
            weakref.finalize(self, self._cancel).atexit = False
        if not self._refilling.acquire(timeout=-1 if timeout is None else max(0, timeout)):
            raise multiprocessing.TimeoutError
        try:
            while (value := next(self._run, _MISSING)) is _MISSING:
                self._run = iter(self._sink.take(timeout))
            return value
        except KeyboardInterrupt:
            self.close()
            raise
        finally:
            self._refilling.release()
            # The report keeps an item's error, whose traceback would keep this from being dropped.
            del self

    __next__ = next

    def close(self) -> None:
        """Stop the map, even in the middle of calls. Dropping the iterator does the same."""
        self._cancel()
        self._sink.discard()
        self._run = iter(())
