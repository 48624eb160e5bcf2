"""`Pool`: multiprocessing's pool, on batch jobs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from drmaapool.errors import ConfigError
from drmaapool.pool.base import BasePool, MapOptions
from drmaapool.pool.maps import MapWork, StreamWork
from drmaapool.pool.results import AsyncResult, IMapIterator, ListSink

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from drmaapool.config.options import PoolOptions

S = TypeVar("S")
T = TypeVar("T")


class Pool(BasePool):
    """A `multiprocessing.pool.Pool` whose workers are batch jobs.

    Jobs are submitted when there is work, and let go when they have been idle for a while.

    Args:
        processes: The most workers at once. By default the usable CPUs on ``local``, and 32 on
            a cluster, rounded up to whole nodes with ``workers_per_job="node"``.
        initializer: Called with ``initargs`` in each worker before its first item.
        initargs: Its arguments.
        maxtasksperchild: How many items a worker's process runs before it is replaced.
        context: Accepted, and of no effect.
        **options: What each worker needs, and how jobs are submitted: see the options page.

    Every map method also takes these keywords:

    - ``errors``: ``"raise"``, or ``"return"`` to put an item's exception in its place. An item
      that is itself an earlier map's failure is then passed through, and does not run.
    - ``max_failures``: with ``errors="return"``, raise `TooManyFailures` once so many have failed.
    - ``retries``, ``item_timeout``, ``progress``: as the pool's options, for this map.
    - ``resources``: a `Resources`, or a function from an item to one.
    - ``checkpoint``: a path or a `Checkpoint`, so that a rerun does only what is missing.

    Batches size themselves. ``chunksize`` caps them, unless its items together take under 20 ms.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: object = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        if isinstance(processes, int) and processes < 1:
            raise ConfigError("Number of processes must be at least 1")
        if maxtasksperchild is not None and (
            not isinstance(maxtasksperchild, int) or maxtasksperchild < 1
        ):
            raise ConfigError("maxtasksperchild must be a positive int or None")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        super().__init__(
            processes, initializer, initargs, maxtasksperchild, options, settle_in_thread=False
        )

    def map(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = None,
        **options: Unpack[MapOptions],
    ) -> list[T]:
        """Return ``[func(item) for item in iterable]``. The first error stops the rest."""
        work = self._work(MapWork, func, chunksize, options)
        work.waits = True
        result: AsyncResult[list[T]] = self._gather(work, iterable, None, None)
        return self._wait(result)

    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        **options: Unpack[MapOptions],
    ) -> list[T]:
        """Return ``[func(*item) for item in iterable]``."""
        return self._wait(self.starmap_async(func, iterable, chunksize, **options))

    def map_async(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = None,
        callback: Callable[[list[T]], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
        **options: Unpack[MapOptions],
    ) -> AsyncResult[list[T]]:
        """Start a `map`, and return at once."""
        work = self._work(MapWork, func, chunksize, options)
        return self._gather(work, iterable, callback, error_callback)

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callable[[list[T]], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
        **options: Unpack[MapOptions],
    ) -> AsyncResult[list[T]]:
        """Start a `starmap`, and return at once."""
        work = self._work(MapWork, func, chunksize, options, star=True)
        return self._gather(work, iterable, callback, error_callback)

    def imap(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = None,
        **options: Unpack[MapOptions],
    ) -> IMapIterator[T]:
        """Yield results in order. The input may be endless: it is read only so far ahead."""
        work = self._work(StreamWork, func, chunksize, options)
        return self._stream(work, iterable, ordered=True)

    def imap_unordered(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = None,
        **options: Unpack[MapOptions],
    ) -> IMapIterator[T]:
        """As `imap`, but yield each result as soon as it arrives."""
        work = self._work(StreamWork, func, chunksize, options)
        return self._stream(work, iterable, ordered=False)

    def apply(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
    ) -> T:
        """Return ``func(*args, **kwds)``, called in a worker."""
        return self._wait(self.apply_async(func, args, kwds))

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callable[[T], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
    ) -> AsyncResult[T]:
        """Start an `apply`, and return at once. Many small calls are batched."""
        self._engine.check_running()
        result: AsyncResult[T] = AsyncResult(self._engine.callbacks, callback, error_callback)
        index = self._call((func, args, kwds or {}), result)
        result._stop = functools.partial(self._calls.cancel, index, even_running=True)
        return result

    def close(self) -> None:
        """Take no more work. The jobs end when what has been started is done."""
        self._engine.close()

    def join(self) -> None:
        """Wait, after `close` or `terminate`, until the work is done and the jobs are gone."""
        if self._engine.accepting:
            raise ValueError("Pool is still running")
        self._engine.join()

    def terminate(self) -> None:
        """Stop all work and end the jobs. What was not done raises `drmaapool.Error`."""
        self._engine.terminate()

    def __enter__(self) -> Self:
        self._engine.check_running()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def _gather(
        self,
        work: MapWork,
        items: Iterable[Any],
        callback: Callable[[Any], object] | None,
        error_callback: Callable[[BaseException], object] | None,
    ) -> AsyncResult[Any]:
        result: AsyncResult[Any] = AsyncResult(self._engine.callbacks, callback, error_callback)
        result._stop = work.cancel
        # Where multiprocessing's chunks have one item, a call may change its argument freely.
        if work.settings.chunksize in (None, 1):
            work.apart_up_to = math.inf if work.settings.chunksize else 4 * self._engine.possible
        try:
            self._map(work, items, ListSink(result))
        except KeyboardInterrupt as interrupt:  # With `inline`, the items have run by now.
            result._interrupt(interrupt)
            raise
        return result

    def _wait(self, result: AsyncResult[T]) -> T:
        try:
            return result.get()
        except KeyboardInterrupt as interrupt:
            result._interrupt(interrupt)
            raise
        finally:
            result.cancel()  # Whatever has ended the wait, the pool stays usable.
            result._error = None  # Its traceback holds `result`, and the cycle would keep the data.
            self._engine.progress.end_bars()
