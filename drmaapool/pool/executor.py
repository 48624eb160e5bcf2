"""`Executor`: concurrent.futures' executor, on batch jobs."""

from __future__ import annotations

import concurrent.futures
import itertools
import multiprocessing
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING, Any, TypeVar

from drmaapool.errors import ConfigError, Error
from drmaapool.pool.awaited import AwaitedFutures, error_of_skipped
from drmaapool.pool.base import BasePool, MapOptions
from drmaapool.pool.calls import CallWork, Skipped
from drmaapool.pool.engine import Engine
from drmaapool.pool.failed_items import caused_by, failure_of, keep_results
from drmaapool.pool.maps import MapWork, StreamWork
from drmaapool.pool.results import INTERRUPTED, IMapIterator, MapOutput, StreamSink
from drmaapool.protocol.snapshots import holds_futures
from drmaapool.system.internals import (
    ExecutorInternals,
    run_before_threads_exit,
    use_lazy_condition,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from drmaapool.config.options import PoolOptions

T = TypeVar("T")

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _finish_all() -> None:
    for engine in list(_engines):
        engine.close()
        engine.join()


# A program waits at exit for its futures, as with the standard executors.
run_before_threads_exit(_finish_all)


class _Terminated(Error, BrokenProcessPool):
    """What a running call raises once the executor's workers are terminated."""


class Future(concurrent.futures.Future[T]):
    """A standard future, which can also be stopped while it runs."""

    _argument_cancelled = False

    def __init__(self, calls: CallWork, broken: list[BaseException]) -> None:
        super().__init__()
        use_lazy_condition(self)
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

    def result(self, timeout: float | None = None) -> T:
        """The call's result, as for any future."""
        try:
            return super().result(timeout)
        except concurrent.futures.CancelledError as error:
            self._add_cause(error)
            raise
        finally:
            del self  # Or the call's exception would hold its own future, through this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """The call's exception, as for any future."""
        try:
            return super().exception(timeout)
        except concurrent.futures.CancelledError as error:
            self._add_cause(error)
            raise

    def _add_cause(self, error: BaseException) -> None:
        if self._argument_cancelled:
            error.__cause__ = type(error)("A future in this call's arguments was cancelled.")

    def _settle(self, value: Any, error: BaseException | None) -> None:
        if error is None:
            self.set_result(value)
        elif not isinstance(error, Skipped):
            # A call's own `BrokenProcessPool` is that of a pool inside it.
            if (raised := _as_broken(error)) is not error or type(error) is _Terminated:
                self._broken[:] = [raised]
            self.set_exception(raised)
        elif error.error is None:
            self._argument_cancelled = True
            self._abandon()
        else:
            self.set_exception(error_of_skipped(error.error))

    def _abandon(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()


def _as_broken(error: BaseException) -> BaseException:
    if not getattr(error.__cause__, "in_initializer", False):
        return error
    return caused_by(BrokenProcessPool(f"The initializer failed: {error!r}"), error)


class Executor(BasePool, ExecutorInternals, concurrent.futures.Executor):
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
        self._broken: list[BaseException] = []
        self._awaited = AwaitedFutures(self._calls, self._engine.start)
        _engines.add(self._engine)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Start ``fn(*args, **kwargs)``. Many small calls are batched.

        A future anywhere in the arguments arrives as its result, and the call waits for that
        without a worker. If the future fails or is cancelled, so is the call.
        """
        self._check_open()
        future: Future[T] = Future(self._calls, self._broken)
        try:
            future._index = self._call((fn, args, kwargs), future)
        except ValueError:
            self._check_open()  # Another thread may have shut it down meanwhile.
            raise
        if future._index in self._calls.held:
            self._awaited.watch(future._index)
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
        Items that hold futures become calls of `submit`.
        """
        self._check_open()
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        deadline = None if timeout is None else time.monotonic() + timeout
        if buffersize is None and iterables:
            iterables, found = zip(*map(_look_for_futures, iterables), strict=True)
            if any(found) and options:
                raise ConfigError(
                    f"A map over futures takes no `{next(iter(options))}`, since each item is a "
                    "call of `submit`. Leave it out, or map over the futures' results."
                )
            if any(found):
                submitted: Any = super().map(fn, *iterables, timeout=timeout)
                return _MapResults.of(submitted, None)
        star = len(iterables) != 1
        items = zip(*iterables, strict=False) if star else iterables[0]
        try:
            if buffersize is None:
                work = self._work(MapWork, fn, chunksize, options, star=star)
                work.takes_snapshots = True
                sink = StreamSink(ordered=True, on_change=lambda: None)
                self._map(work, items, sink)
                results: IMapIterator[T] = IMapIterator(sink, work.cancel)
            else:
                stream = self._work(StreamWork, fn, chunksize, options, star=star)
                results = self._stream(stream, items, ordered=True, window=buffersize)
        except ValueError:
            self._check_open()  # Another thread may have shut it down meanwhile.
            raise
        return _MapResults.of(results, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and end the jobs once those already made are done."""
        self._engine.close()
        if cancel_futures and not self._engine.inherited:
            self._calls.cancel_waiting()
            for work in self._engine.maps.active().values():
                if isinstance(work, MapWork):
                    work.stop(concurrent.futures.CancelledError())
        # In a future's callback, the wait would keep other calls from getting their arguments.
        if wait and not self._engine.callbacks.is_current:
            self._engine.join()

    def terminate_workers(self) -> None:
        """Cancel the calls that wait, and end the jobs. Running calls raise `BrokenProcessPool`."""
        self.shutdown(wait=False, cancel_futures=True)
        self._engine.terminate(_Terminated("The executor's workers were terminated."))

    def kill_workers(self) -> None:
        """As `terminate_workers`: the batch system chooses the signals that end a job."""
        self.terminate_workers()

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        # After Ctrl-C the standard executor's workers die too, for they share its terminal.
        try:
            if kind is None or not issubclass(kind, KeyboardInterrupt):
                self.shutdown()
        finally:
            self._engine.terminate()

    def _calls_at_once(self) -> int:
        # Without a ceiling, `possible` follows the workers so far, and there may be none yet.
        return max(self._engine.possible, min(self._engine.ceiling, os.cpu_count() or 1))

    def _check_open(self) -> None:
        self._engine.check_not_stopped()
        if self._broken:
            raise BrokenProcessPool(str(self._broken[0]))
        if not self._engine.accepting:
            raise RuntimeError("cannot schedule new futures after shutdown") from None


def _look_for_futures(items: Iterable[Any]) -> tuple[Iterable[Any], bool]:
    """The same items, and whether the first holds a future, or any of a list or tuple is one."""
    kinds = set(map(type, items)) if type(items) in (list, tuple) else ()
    first = list(itertools.islice(rest := iter(items), 1))
    if type(items) not in (list, tuple, range):
        items = itertools.chain(iter(first), rest)
    in_list = any(issubclass(kind, concurrent.futures.Future) for kind in kinds)
    return items, in_list or holds_futures(first)


class _MapResults(MapOutput, itertools.chain[T]):
    """A generator of results that, once Ctrl-C has ended it, does not pass for complete."""

    close: Callable[[], None]

    @classmethod
    def of(cls, results: IMapIterator[T], deadline: float | None) -> _MapResults[T]:
        interrupted = threading.Event()

        def after_the_end() -> Any:
            if interrupted.is_set():
                raise Error(INTERRUPTED)

        generator = _until(results, deadline, interrupted)
        chained = cls(generator, iter(after_the_end, None))
        chained.close = generator.close
        chained._cancel = results._cancel if isinstance(results, MapOutput) else lambda: None
        return chained


def _until(
    results: IMapIterator[T], deadline: float | None, interrupted: threading.Event
) -> Generator[T, None, None]:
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
    except KeyboardInterrupt:
        interrupted.set()
        raise
    except Exception as error:
        failure = failure_of(error)
        if not (failure and failure.results) and isinstance(results, IMapIterator):
            keep_results(error, results._sink.unread())
        if (broken := _as_broken(error)) is error:
            raise
        raise broken from error
    finally:
        results.close()
