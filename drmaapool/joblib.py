"""The joblib backend ``"drmaapool"``. Importing this module registers it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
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
from drmaapool.errors import ConfigError
from drmaapool.needs import NEEDS_ATTRIBUTE, needs_of
from drmaapool.pool.callbacks import Callbacks
from drmaapool.pool.work import label_of

if TYPE_CHECKING:
    from drmaapool import Executor, Pool

__all__: list[str] = []

_Task = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]
_Outcome = list[Any] | BaseException

_JOBLIBS_KEYWORDS = {*inspect.signature(joblib.Parallel).parameters, "context"}

_in_worker = False


class _Functions:
    """The functions of a run of tasks, as one function of the pool's.

    The arguments travel apart from it, because the pool sends only those without a copy.
    """

    def __init__(self, functions: list[Callable[..., Any]]) -> None:
        self._functions = functions
        self.__name__ = label_of(functions[0])
        setattr(self, NEEDS_ATTRIBUTE, needs_of(functions[0]))

    def __call__(self, arguments: list[tuple[Sequence[Any], Mapping[str, Any]]]) -> list[Any]:
        global _in_worker
        _in_worker = True
        # So that a nested n_jobs=-1 means this worker's CPUs, and not the whole node's.
        if (cpus := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
            os.environ.setdefault("LOKY_MAX_CPU_COUNT", cpus)
        with joblib.parallel_config(backend=ThreadingBackend(nesting_level=1), n_jobs=None):
            pairs = zip(self._functions, arguments, strict=True)
            return [function(*args, **kwargs) for function, (args, kwargs) in pairs]


class _Lease:
    """A pool, shared by ``Parallel`` calls. One that is opened here is closed here.

    Attributes:
        size: What ``n_jobs=-1`` means, unless ``parallel_config`` has an ``n_jobs``.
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
        pool = self._open()
        self.size = pool._engine.staffing.ceiling
        self.timed = pool._options.item_timeout is not None

    def limit(self, n_jobs: int) -> int:
        return min(n_jobs, self.size) if self._fixed else n_jobs

    def acquire(self, n_jobs: int) -> Pool | Executor:
        with self._lock:
            pool = self._open()
            if not self._fixed and n_jobs > pool._engine.staffing.ceiling:
                pool.cluster.adapt(maximum=n_jobs)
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


class _Standing:
    """The pool for ``Parallel(backend="drmaapool")``, which has no block to belong to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lease: _Lease | None = None
        self._setting: object = None

    def lease(self, options: Mapping[str, Any]) -> _Lease:
        # Workers take on the folder and the variables that their pool was opened with.
        setting = os.getpid(), os.getcwd(), dict(os.environ)
        with self._lock:
            old = self._lease
            with contextlib.suppress(ValueError):  # Arrays in `initargs` cannot be compared.
                if old and (self._setting, old.options) == (setting, options):
                    return old
            self._lease, self._setting = _Lease(options), setting
            if old:
                old.release()
            return self._lease


_standing = _Standing()


class _Base(ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # Told that there is one worker, joblib would run the tasks in this process.
        return 1 if n_jobs == 1 else max(2, self._workers(n_jobs))

    def _workers(self, n_jobs: int | None) -> int:
        raise NotImplementedError


class _Configured(_Base):
    """What ``parallel_config`` holds. Its pool closes when the block lets go of it.

    Each ``Parallel`` is handed a backend of its own. joblib does not say whose tasks an abort is
    meant for, and a ``Parallel`` can live on in a traceback long after the block.
    """

    def __init__(self, nesting_level: int | None, options: Mapping[str, Any]) -> None:
        super().__init__(nesting_level=nesting_level)
        # joblib gives a level only when `Parallel` itself names the backend.
        self._lease = _Lease(options) if nesting_level is None else None
        if self._lease:
            weakref.finalize(self, self._lease.release).atexit = False

    def configure(self, n_jobs: int = 1, parallel: object = None, **keywords: Any) -> int:
        options = {name: keywords[name] for name in keywords.keys() - _JOBLIBS_KEYWORDS}
        lease = self._lease
        if options or lease is None:
            lease = _standing.lease({**(lease.options if lease else {}), **options})
        raise FallbackToBackend(_Session(lease, _resolve(n_jobs, lease), self.nesting_level))

    def _workers(self, n_jobs: int | None) -> int:
        return _resolve(n_jobs, self._lease or _standing.lease({}))


def _resolve(n_jobs: int | None, lease: _Lease) -> int:
    if n_jobs == 0:
        raise ConfigError("n_jobs=0 has no meaning. Give a number of workers, or -1 for all.")
    if n_jobs is not None and n_jobs > 0:
        return lease.limit(n_jobs)
    backend, of_block = get_active_backend()
    given = isinstance(backend, _Configured) and of_block is not None and of_block > 0
    return max(1, lease.limit(of_block if given else lease.size) + 1 + (n_jobs or -1))


class _Session(AutoBatchingMixin, _Base):  # type: ignore[misc]
    """One ``Parallel`` object's backend."""

    def __init__(self, lease: _Lease, workers: int, nesting_level: int | None) -> None:
        super().__init__(nesting_level=nesting_level)
        self._lease = lease
        self._count = workers
        self._dispatch: _Dispatch | None = None

    def compute_batch_size(self) -> int:
        # The pool would apply `item_timeout` to a batch as a whole.
        return 1 if self._lease.timed else int(super().compute_batch_size())

    def configure(self, n_jobs: int = 1, parallel: object = None, **keywords: Any) -> int:
        self.parallel = parallel
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        self._dispatch = _Dispatch(self._lease.acquire(self._count), self._count)

    def submit(self, func: Any, callback: Callable[[_Outcome], object]) -> None:
        if dispatch := self._dispatch:
            dispatch.add(func.items, callback)

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: _Outcome) -> list[Any]:
        if isinstance(out, BaseException):
            raise out
        return out

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.stop_call()

    def stop_call(self) -> None:
        dispatch, self._dispatch = self._dispatch, None
        if dispatch:
            dispatch.stop()
            self._lease.release()
            self.reset_batch_stats()

    def _workers(self, n_jobs: int | None) -> int:
        return self._count


class _Batch:
    """One of joblib's batches, as a call of the pool's for each run of tasks with equal needs."""

    def __init__(self, tasks: list[_Task], callback: Callable[[_Outcome], object]) -> None:
        runs = itertools.groupby(tasks, lambda task: needs_of(task[0]))
        self.runs = deque(list(run) for _, run in runs)
        self.results: list[Any] = []
        self.callback = callback
        self.stop: Callable[[], object] | None = None


class _Dispatch:
    """Runs the batches of one ``Parallel`` call, no more than ``n_jobs`` at once."""

    def __init__(self, pool: Pool | Executor, n_jobs: int) -> None:
        self._pool = pool
        self._n_jobs = n_jobs
        self._lock = threading.Lock()
        self._waiting: deque[_Batch] = deque()
        self._running: set[_Batch] = set()
        self._stopped = False
        # joblib's callback reads the user's input, which may itself be waiting for this pool.
        self._callbacks = Callbacks()

    def add(self, tasks: list[_Task], callback: Callable[[_Outcome], object]) -> None:
        self._waiting.append(_Batch(tasks, callback))
        self._fill()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            running = list(self._running)
        for batch in running:
            if batch.stop:
                batch.stop()
        self._callbacks.close()

    def _fill(self) -> None:
        with self._lock:
            while self._waiting and len(self._running) < self._n_jobs and not self._stopped:
                batch = self._waiting.popleft()
                self._running.add(batch)
                done = functools.partial(self._hear, batch)
                try:
                    batch.stop = _start(self._pool, batch.runs.popleft(), done)
                except Exception as error:
                    done(error)

    def _hear(self, batch: _Batch, outcome: _Outcome) -> None:
        self._callbacks.run(functools.partial(self._settle, batch, outcome))

    def _settle(self, batch: _Batch, outcome: _Outcome) -> None:
        if isinstance(outcome, BaseException):
            batch.callback(outcome)
            return
        batch.results += outcome
        with self._lock:
            self._running.remove(batch)
            batch.stop = None
            if batch.runs:
                self._waiting.appendleft(batch)
            finished = not batch.runs
        self._fill()
        if finished:
            batch.callback(batch.results)


def _start(
    pool: Pool | Executor, tasks: list[_Task], done: Callable[[_Outcome], object]
) -> Callable[[], object]:
    """Start a run of tasks, and return what stops it."""
    function = _Functions([task[0] for task in tasks])
    arguments = [task[1:] for task in tasks]
    if isinstance(pool, drmaapool.Pool):
        return pool.apply_async(function, (arguments,), None, done, done).cancel

    def report(_: object) -> None:
        try:
            error = future.exception()
        except Exception as cancelled:
            error = cancelled
        done(future.result() if error is None else error)

    future = pool.submit(function, arguments)
    future.add_done_callback(report)
    return future.stop


def _backend(nesting_level: int | None = None, **options: Any) -> Any:
    if _in_worker:
        return ThreadingBackend(nesting_level=1)
    active = get_active_backend()[0]
    if nesting_level is not None and isinstance(active, _Configured):
        return active
    return _Configured(nesting_level, options)


joblib.register_parallel_backend("drmaapool", _backend)
