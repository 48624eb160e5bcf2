"""The joblib backend ``"drmaapool"``. Importing this module registers it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

try:
    import joblib
    from joblib.parallel import (
        AutoBatchingMixin,
        FallbackToBackend,
        ParallelBackendBase,
        ThreadingBackend,
        get_active_backend,
    )
except ModuleNotFoundError as missing:
    raise ImportError("drmaapool.joblib needs joblib: run `pip install joblib`.") from missing

import drmaapool
from drmaapool.dispatch.work import label_of
from drmaapool.errors import ConfigError
from drmaapool.joblib.arrays import (
    Arguments,
    ArraySharer,
    PackedArguments,
    ResultsWithWrites,
    Write,
)
from drmaapool.needs import NEEDS_ATTRIBUTE, needs_of
from drmaapool.system.threads import SerialCaller, SerialThread

if TYPE_CHECKING:
    from drmaapool import Executor, Pool

__all__: list[str] = []

_Task = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]
_Outcome = list[Any] | BaseException

_PARALLEL_KEYWORDS = {*inspect.signature(joblib.Parallel).parameters, "context"}

_in_worker = False


class _TaskFunctions:
    """The functions of several tasks, as one function for the pool to call.

    It holds no arguments, because the pool sends a call's arguments without copying them.
    """

    def __init__(self, functions: list[Callable[..., Any]]) -> None:
        self._functions = functions
        self.__name__ = label_of(functions[0])
        setattr(self, NEEDS_ATTRIBUTE, needs_of(functions[0]))

    def __call__(self, arguments: Sequence[Arguments | PackedArguments]) -> Any:
        global _in_worker
        before, _in_worker = _in_worker, True  # Inline, or in a rerun, this is the driver.
        # So that a nested n_jobs=-1 means this worker's CPUs, and not the whole node's.
        if (cpus := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
            os.environ.setdefault("LOKY_MAX_CPU_COUNT", cpus)
        try:
            with joblib.parallel_config(backend=ThreadingBackend(nesting_level=1), n_jobs=None):
                writes: list[Write] = []
                results = [
                    given.call(function, writes)
                    if isinstance(given, PackedArguments)
                    else function(*given[0], **given[1])
                    for function, given in zip(self._functions, arguments, strict=True)
                ]
                return ResultsWithWrites(results, writes) if writes else results
        finally:
            _in_worker = before


class _SharedPool:
    """A pool, shared by ``Parallel`` calls. One that is opened here is closed here.

    Attributes:
        size: What ``n_jobs=-1`` means, unless ``parallel_config`` has an ``n_jobs``.
        has_item_timeout: Whether the pool has an ``item_timeout``.
        inline: Whether a call runs in the thread that starts it.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = dict(options)
        self._keywords = dict(options)
        self._pool: Pool | Executor | None = self._keywords.pop("pool", None)
        self._owned = self._pool is None
        self._fixed = not self._owned or options.get("processes") is not None
        self._lock = threading.RLock()
        self._users = 1
        if not self._owned and not isinstance(self._pool, (drmaapool.Pool, drmaapool.Executor)):
            raise ConfigError(f"pool={self._pool!r} must be a drmaapool.Pool or Executor.")
        if not self._owned and self._keywords:
            raise ConfigError(
                f"`{next(iter(self._keywords))}` cannot be given beside `pool`. "
                "Give it to the pool when you open that."
            )
        status = self._open().status()
        self.size = int(status.size)
        self.has_item_timeout = status.item_timeout is not None
        self.inline = status.backend == "inline"

    def limit(self, n_jobs: int) -> int:
        return min(n_jobs, self.size) if self._fixed else n_jobs

    def acquire(self, n_jobs: int) -> Pool | Executor:
        with self._lock:
            pool = self._open()
            if not self._fixed and n_jobs > pool.status().max_workers:
                pool.resize(n_jobs)
            self._users += 1
            return pool

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._owned and isinstance(self._pool, drmaapool.Pool):
                self._pool.close()
                self._pool = None

    def _open(self) -> Pool | Executor:
        if self._pool is None:
            self._pool = drmaapool.Pool(**self._keywords)
        return self._pool


class _DefaultPool:
    """The pool for ``Parallel(backend="drmaapool")``, which has no block to belong to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shared: _SharedPool | None = None
        self._context: object = None

    def get(self, options: Mapping[str, Any]) -> _SharedPool:
        # Workers take on the folder and the variables that their pool was opened with.
        context = os.getpid(), os.getcwd(), dict(os.environ)
        with self._lock:
            old = self._shared
            with contextlib.suppress(ValueError):  # Arrays in `initargs` cannot be compared.
                if old and (self._context, old.options) == (context, options):
                    return old
            self._shared, self._context = _SharedPool(options), context
            if old:
                old.release()
            return self._shared


_default_pool = _DefaultPool()


class _BaseBackend(ParallelBackendBase):  # type: ignore[misc]
    """What a block's backend and a ``Parallel``'s own have in common."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # At least 2, because with 1 joblib runs the tasks in this process.
        return 1 if n_jobs == 1 else max(2, self._workers(n_jobs))

    def _workers(self, n_jobs: int | None) -> int:
        raise NotImplementedError


class _BlockBackend(_BaseBackend):
    """What ``parallel_config`` holds. Its pool closes when the block drops its reference.

    Each ``Parallel`` is handed a backend of its own. joblib does not say whose tasks an abort is
    meant for, and a ``Parallel`` can live on in a traceback long after the block.
    """

    def __init__(self, nesting_level: int | None, options: Mapping[str, Any]) -> None:
        super().__init__(nesting_level=nesting_level)
        # joblib gives a level only when `Parallel` itself names the backend.
        self._shared = _SharedPool(options) if nesting_level is None else None
        if self._shared:
            weakref.finalize(self, self._shared.release).atexit = False

    def configure(self, n_jobs: int = 1, parallel: object = None, **keywords: Any) -> int:
        options = {name: keywords[name] for name in keywords.keys() - _PARALLEL_KEYWORDS}
        shared = self._shared
        if options or shared is None:
            shared = _default_pool.get({**(shared.options if shared else {}), **options})
        raise FallbackToBackend(
            _ParallelBackend(shared, _workers_for(n_jobs, shared), self.nesting_level)
        )

    def _workers(self, n_jobs: int | None) -> int:
        return _workers_for(n_jobs, self._shared or _default_pool.get({}))


def _workers_for(n_jobs: int | None, shared: _SharedPool) -> int:
    """How many tasks run at once. A negative ``n_jobs`` counts back from all."""
    if n_jobs == 0:
        raise ConfigError("n_jobs=0 has no meaning. Give a number of workers, or -1 for all.")
    if n_jobs is not None and n_jobs > 0:
        return shared.limit(n_jobs)
    backend, block_n_jobs = get_active_backend()
    given = isinstance(backend, _BlockBackend) and block_n_jobs is not None and block_n_jobs > 0
    return max(1, shared.limit(block_n_jobs if given else shared.size) + 1 + (n_jobs or -1))


class _ParallelBackend(AutoBatchingMixin, _BaseBackend):  # type: ignore[misc]
    """One ``Parallel`` object's backend."""

    def __init__(self, shared: _SharedPool, workers: int, nesting_level: int | None) -> None:
        super().__init__(nesting_level=nesting_level)
        self._shared = shared
        self._count = workers
        self._runner: _BatchRunner | None = None
        self._max_nbytes = math.inf

    def compute_batch_size(self) -> int:
        # The pool would apply `item_timeout` to a batch as a whole.
        return 1 if self._shared.has_item_timeout else int(super().compute_batch_size())

    def configure(self, n_jobs: int = 1, parallel: object = None, **keywords: Any) -> int:
        self.parallel = parallel
        if keywords.get("mmap_mode") and keywords.get("max_nbytes") is not None:
            self._max_nbytes = keywords["max_nbytes"]
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        pool, inline = self._shared.acquire(self._count), self._shared.inline
        arrays = ArraySharer(pool.put, self._max_nbytes)
        self._runner = _BatchRunner(pool, arrays, 1 if inline else self._count, inline=inline)

    def submit(self, func: Any, callback: Callable[[_Outcome], object]) -> None:
        if runner := self._runner:
            runner.add(func.items, callback)

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: _Outcome) -> list[Any]:
        if isinstance(out, BaseException):
            raise out
        return out

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.stop_call()

    def stop_call(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.stop()
            self._shared.release()
            self.reset_batch_stats()

    def _workers(self, n_jobs: int | None) -> int:
        return self._count


class _JoblibBatch:
    """One of joblib's batches. Each run of its tasks with equal needs is one call on the pool."""

    def __init__(self, tasks: list[_Task], callback: Callable[[_Outcome], object]) -> None:
        runs = itertools.groupby(tasks, lambda task: needs_of(task[0]))
        self.runs = deque(list(run) for _, run in runs)
        self.results: list[Any] = []
        self.callback = callback
        self.stop: Callable[[], object] | None = None


class _BatchRunner:
    """Runs the batches of one ``Parallel`` call, no more than ``n_jobs`` at once."""

    def __init__(
        self, pool: Pool | Executor, arrays: ArraySharer, n_jobs: int, *, inline: bool
    ) -> None:
        self._pool = pool
        self._arrays = arrays
        self._n_jobs = n_jobs
        self._lock = threading.Lock()
        self._waiting: deque[_JoblibBatch] = deque()
        self._running: set[_JoblibBatch] = set()
        self._stopped = False
        # joblib's callback reads the user's input, which may itself be waiting for this pool.
        self._callbacks = SerialCaller() if inline else SerialThread("joblib")
        self._inline = inline
        self._error: BaseException | None = None

    def add(self, tasks: list[_Task], callback: Callable[[_Outcome], object]) -> None:
        self._waiting.append(_JoblibBatch(tasks, callback))
        if self._inline:
            self._callbacks.run(self._start_waiting)  # So that the outcome waits for the lock.
            if self._error is not None:
                raise self._error
        else:
            self._start_waiting()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._arrays.clear()
            running = list(self._running)
        for batch in running:
            if batch.stop:
                batch.stop()
        self._callbacks.close()

    def _start_waiting(self) -> None:
        with self._lock:
            while self._waiting and len(self._running) < self._n_jobs and not self._stopped:
                batch = self._waiting.popleft()
                self._running.add(batch)
                done = functools.partial(self._on_outcome, batch)
                try:
                    batch.stop = _start(self._pool, self._arrays, batch.runs.popleft(), done)
                except Exception as error:
                    done(error)

    def _on_outcome(self, batch: _JoblibBatch, outcome: _Outcome) -> None:
        self._callbacks.run(functools.partial(self._handle_outcome, batch, outcome))

    def _handle_outcome(self, batch: _JoblibBatch, outcome: _Outcome) -> None:
        if isinstance(outcome, BaseException):
            if self._inline:
                self._error = outcome  # joblib's callback would drop its traceback.
            else:
                batch.callback(outcome)
            return
        batch.results += outcome
        with self._lock:
            self._running.remove(batch)
            batch.stop = None
            if batch.runs:
                self._waiting.appendleft(batch)
            finished = not batch.runs
        self._start_waiting()
        if finished:
            batch.callback(batch.results)


def _start(
    pool: Pool | Executor,
    arrays: ArraySharer,
    tasks: list[_Task],
    done: Callable[[_Outcome], object],
) -> Callable[[], object]:
    """Start a run of tasks, and return what stops it."""
    function = _TaskFunctions([task[0] for task in tasks])
    arguments, mapped = arrays.pack([task[1:] for task in tasks])

    def succeed(outcome: Any) -> None:
        try:
            outcome = arrays.apply_writes(outcome, mapped)
        except Exception as error:
            outcome = error
        done(outcome)

    if isinstance(pool, drmaapool.Pool):
        return pool.apply_async(function, (arguments,), None, succeed, done).cancel

    def report(_: object) -> None:
        try:
            error = future.exception()
        except Exception as cancelled:
            error = cancelled
        if error is None:
            succeed(future.result())
        else:
            done(error)

    future = pool.submit(function, arguments)
    future.add_done_callback(report)
    return future.stop


def _backend(nesting_level: int | None = None, **options: Any) -> Any:
    if _in_worker:
        return ThreadingBackend(nesting_level=1)
    active = get_active_backend()[0]
    if nesting_level is not None and isinstance(active, _BlockBackend):
        return active
    return _BlockBackend(nesting_level, options)


joblib.register_parallel_backend("drmaapool", _backend)
