"""Every use of a private name of the standard library, dask or ipykernel, each with its reason.

``tests/system/test_internals.py`` fails when one of them changes. This module imports no dask.
"""

from __future__ import annotations

import _thread
import concurrent.futures
import concurrent.futures.thread  # Its exit hook must be registered before ours, to run after it.
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from drmaapool.system.forks import refuse_child


def run_before_threads_exit(function: Callable[[], object]) -> None:
    """Call ``function`` at exit, while thread pools still work.

    `atexit` is too late: by then the standard executors' hook has stopped the thread pools that
    dask needs.
    """
    threading._register_atexit(function)  # type: ignore[attr-defined]


class _LazyCondition(_thread.RLock):  # type: ignore[misc]
    """A `threading.Condition` that is only a lock until a thread waits on it.

    `threading.RLock` is a function, so the class has to come from ``_thread``.
    """

    _real: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        if self._real is None:
            self._real = threading.Condition(self)
        return self._real.wait(timeout)

    def notify_all(self) -> None:
        if self._real is not None:
            self._real.notify_all()


def _new_condition_class() -> Any:
    return type("_LazyCondition", (_LazyCondition,), {})


def _disable_inherited_futures() -> None:
    """Every use of a future takes its condition, even in `concurrent.futures.wait`."""
    global _condition_class
    _condition_class.acquire = _condition_class.__enter__ = refuse_child
    _condition_class = _new_condition_class()


_condition_class = _new_condition_class()
os.register_at_fork(after_in_child=_disable_inherited_futures)


def use_lazy_condition(future: concurrent.futures.Future[Any]) -> None:
    """Make a new future cheap to keep, and have it raise in a forked child instead of hanging.

    Its own condition is eight objects for the garbage collector. With many thousands of futures,
    going over those takes 70% of the time of a ``submit``.
    """
    future._condition = _condition_class()


class _ResultWaiter:
    """What `concurrent.futures.wait` puts among a future's waiters."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def add_result(self, future: object) -> None:
        self._function()

    def add_exception(self, future: object) -> None:
        pass

    add_cancelled = add_exception


def call_before_result_is_seen(
    future: concurrent.futures.Future[Any], function: Callable[[], object]
) -> None:
    """If a pending future gets a result, call ``function`` before another thread can read it.

    A done callback runs only after the threads that wait have been woken.
    """
    with future._condition:
        if not future.done():
            future._waiters.append(_ResultWaiter(function))  # type: ignore[arg-type]


def revive_offload_thread() -> None:
    """Replace dask's thread pool for large messages, if its thread was lost in a fork."""
    utils: Any = sys.modules["distributed.utils"]
    if not all(thread.is_alive() for thread in list(utils._offload_executor._threads)):
        utils._offload_executor = concurrent.futures.ThreadPoolExecutor(1, "Dask-Offload")


def forget_handlers() -> None:
    """Empty dask's caches of its handlers' signatures, which keep each handler's owner alive."""
    core = sys.modules["distributed.core"]
    for cached in (core._expects_comm, core.has_keyword):
        if hasattr(cached, "cache_clear"):  # Not in every version.
            cached.cache_clear()


def keep_worker_subscription(scheduler: Any) -> None:
    """Let the cluster object that follows this scheduler's workers go on when a second one starts.

    dask gives every subscriber's plugin the same name, so a later one would replace it.
    """
    plugin = scheduler.plugins["worker-status"]
    scheduler.remove_plugin(plugin.name)
    plugin.name = "drmaapool-worker-status"
    scheduler.add_plugin(plugin)


def is_adaptive(cluster: object) -> bool:
    """True if ``adapt`` has been called on a dask cluster. dask has no public way to ask."""
    return getattr(cluster, "_adaptive", None) is not None


def intercept_shell_messages(kernel: Any, take: Callable[[list[Any]], bool]) -> bool:
    """Offer ``take`` the frames of each message for ipykernel's shell, also while a cell runs.

    The kernel handles those that it does not take. There is no public hook ahead of the queue for
    the thread that runs cells. Return false, with nothing changed, for a kernel of another build.
    """
    try:
        stream = kernel.shell_stream
        usual = stream._recv_callback
        if not (kernel.shell_channel_thread and usual) or stream._recv_copy:
            return False

        def receive(frames: list[Any]) -> object:
            with contextlib.suppress(Exception):  # The kernel reports what cannot be read.
                if take(frames):
                    return None
            return usual(frames)

        stream.io_loop.add_callback(stream.on_recv, receive, copy=False)
    except AttributeError:
        return False
    return True


def deliver_to_comm(comm: Any, message: dict[str, Any]) -> None:
    """As ``comm.handle_msg``, but without IPython's events if possible.

    On those, matplotlib shows and closes the figures that a running cell is still drawing.
    """
    (getattr(comm, "_msg_callback", None) or comm.handle_msg)(message)


class ExecutorInternals:
    """What dask looks for in an executor that is its ``scheduler``."""

    @property
    def _max_workers(self) -> int:
        """How many tasks dask submits at once. Without this, it counts the driver's CPUs."""
        return self._calls_at_once()

    def _calls_at_once(self) -> int:
        raise NotImplementedError


class DaskClusterInternals:
    """Goes before dask's ``Cluster`` among a class's bases, and stands between the two.

    dask's own cluster classes extend it through these private names, and there is no other way.
    """

    _adaptive: Any
    _loop_runner: Any

    @property
    def _adapter(self) -> Any:
        """What ``adapt`` last returned, kept where dask's widget and ``close`` look for it."""
        return self._adaptive

    @_adapter.setter
    def _adapter(self, adapter: Any) -> None:
        self._adaptive = adapter

    def _start_loop(self) -> None:
        """Start the event loop's thread, which dask leaves to its subclasses."""
        self._loop_runner.start()

    def _stop_loop(self) -> None:
        self._loop_runner.stop()

    async def _start_dask_part(self) -> None:
        """Have dask follow the scheduler's workers, for ``scheduler_info``."""
        await super()._start()  # type: ignore[misc]

    async def _close_dask_part(self) -> None:
        await super()._close()  # type: ignore[misc]

    async def _close(self) -> None:
        """What dask calls in ``close``, and at the end of ``async with``."""
        await self._ensure_closed()

    async def _ensure_closed(self) -> None:
        raise NotImplementedError
