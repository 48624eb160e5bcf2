"""`Executor`: concurrent.futures' executor, on batch jobs."""

from __future__ import annotations

import concurrent.futures
import concurrent.futures.thread
import multiprocessing
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING, Any, TypeVar

from drmaapool.errors import ConfigError
from drmaapool.pool.calls import CallWork
from drmaapool.pool.condition import LazyCondition
from drmaapool.pool.engine import Engine
from drmaapool.pool.front import Front, MapOptions
from drmaapool.pool.maps import MapWork, StreamWork
from drmaapool.pool.results import IMapIterator, StreamSink

if TYPE_CHECKING:
    from typing_extensions import ParamSpec, Unpack

    from drmaapool.options import PoolOptions

    P = ParamSpec("P")

T = TypeVar("T")

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _finish_all() -> None:
    for engine in list(_engines):
        engine.close()
        engine.join()


# A program waits at exit for its futures, as with the standard executors. That must come before
# their own hook, which stops the thread pools that dask needs; `atexit` is too late for that.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


class Future(concurrent.futures.Future[T]):
    """A standard future, which can also be stopped while it runs."""

    def __init__(self, calls: CallWork, broken: list[BaseException]) -> None:
        super().__init__()
        self._condition = LazyCondition()  # type: ignore[assignment]
        self._calls = calls
        self._index = -1
        self._broken = broken

    def running(self) -> bool:
        """Whether the call has been sent to a worker, and so cannot be cancelled."""
        # The base class's state cannot go back to pending, as a call that is handed back does.
        return self._calls.is_sent(self._index) and not self.done()

    def cancel(self) -> bool:
        """Cancel the call unless it is running or done, and return whether it is cancelled."""
        return self._calls.cancel(self._index, even_running=False) or self.cancelled()

    def stop(self) -> bool:
        """As `cancel`, but also stop a running call, and any process that it started."""
        return self._calls.cancel(self._index, even_running=True) or self.cancelled()

    def _settle(self, value: Any, error: BaseException | None) -> None:
        if error is None:
            self.set_result(value)
            return
        error = _as_broken(error)
        if isinstance(error, BrokenProcessPool):
            self._broken[:] = [error]
        self.set_exception(error)

    def _abandon(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()


def _as_broken(error: BaseException) -> BaseException:
    if not getattr(error.__cause__, "in_initializer", False):
        return error
    broken = BrokenProcessPool(f"The initializer failed: {error!r}")
    broken.__cause__ = error
    return broken


class Executor(Front, concurrent.futures.Executor):
    """A `concurrent.futures.ProcessPoolExecutor` whose workers are batch jobs.

    Args:
        max_workers: The most workers at once, with the default of `Pool`'s ``processes``.
        mp_context: Accepted, and of no effect.
        initializer: Called with ``initargs`` in each worker before its first call.
        initargs: Its arguments.
        max_tasks_per_child: How many calls a worker's process runs before it is replaced.
        **options: What each worker needs, and how jobs are submitted: see the options page.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        if isinstance(max_workers, int) and max_workers < 1:
            raise ConfigError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError("max_tasks_per_child must be an integer")
            if max_tasks_per_child < 1:
                raise ConfigError("max_tasks_per_child must be >= 1")
        if "processes" in options:
            raise ConfigError("An Executor calls `processes` `max_workers`.")
        super().__init__(
            max_workers, initializer, initargs, max_tasks_per_child, options, settle_in_thread=True
        )
        self._maps: weakref.WeakSet[MapWork] = weakref.WeakSet()
        self._broken: list[BaseException] = []
        _engines.add(self._engine)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Start ``fn(*args, **kwargs)``. Many small calls are batched."""
        self._check_open()
        future: Future[T] = Future(self._calls, self._broken)
        future._index = self._call((fn, args, kwargs), future)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        **options: Unpack[MapOptions],
    ) -> Iterator[T]:
        """As the built-in `map`. It also takes the keywords of `Pool.map`.

        The input is read at once, unless ``buffersize`` says how far ahead of the results to read.
        """
        self._check_open()
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        deadline = None if timeout is None else time.monotonic() + timeout
        star = len(iterables) != 1
        items = zip(*iterables, strict=False) if star else iterables[0]
        work: MapWork
        if buffersize is None:
            work = self._work(MapWork, fn, chunksize, options, star=star)
            sink = StreamSink(ordered=True, on_change=lambda: None)
            self._map(work, items, sink)
            results: IMapIterator[T] = IMapIterator(sink, work.cancel)
        else:
            work = self._work(StreamWork, fn, chunksize, options, star=star)
            results = self._stream(work, items, ordered=True, window=buffersize)
        self._maps.add(work)
        return _until(results, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and end the jobs once those already made are done."""
        self._engine.close()
        if cancel_futures and not self._engine.fleet.inherited:
            self._calls.cancel_waiting()
            for work in list(self._maps):
                work.stop(concurrent.futures.CancelledError())
        if wait:
            self._engine.join()

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        # After Ctrl-C the standard executor's workers die too, for they share its terminal.
        try:
            if kind is None or not issubclass(kind, KeyboardInterrupt):
                self.shutdown()
        finally:
            self._engine.terminate()

    def _check_open(self) -> None:
        if self._broken:
            raise BrokenProcessPool(str(self._broken[0]))
        if not self._engine.accepting:
            raise RuntimeError("cannot schedule new futures after shutdown")
        self._engine.check_running()


def _until(results: IMapIterator[T], deadline: float | None) -> Iterator[T]:
    try:
        if deadline is None:
            yield from results
            return
        while True:
            try:
                value = results.next(deadline - time.monotonic())
            except StopIteration:
                return
            except multiprocessing.TimeoutError:
                raise concurrent.futures.TimeoutError from None
            yield value
    except Exception as error:
        if (broken := _as_broken(error)) is error:
            raise
        raise broken from error
    finally:
        results.close()
