"""``backend="inline"``: a pool's items run one at a time, in the thread that asks for them."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from drmaapool.backends.registry import INLINE
from drmaapool.config.options import Options
from drmaapool.dispatch import restarts
from drmaapool.dispatch.retries import RemoteTraceback
from drmaapool.dispatch.spans import Span
from drmaapool.dispatch.work import Work
from drmaapool.dispatch.workers import ConnectedJob, RunningBatch, Worker
from drmaapool.errors import ConfigError, Requeue
from drmaapool.jobs.events import JobJoined
from drmaapool.needs import Resources
from drmaapool.pool.engine import Engine
from drmaapool.pool.function_cache import FunctionCache
from drmaapool.pool.maps import MapWork
from drmaapool.pool.results import StreamSink
from drmaapool.protocol.functions import PackedFunction
from drmaapool.protocol.messages import Usage
from drmaapool.protocol.snapshots import copy_of
from drmaapool.system.debugger import is_interruption
from drmaapool.system.threads import SerialCaller
from drmaapool.worker.in_driver import Setup, call
from drmaapool.worker.runner import SLOW_CALL, cpu_seconds, peak_memory

# The most seconds between looks at an `imap`'s input, while that has nothing.
_INPUT_PAUSE = 0.002


class InlineEngine(Engine):
    """Keeps work from the dispatcher, whose thread is left only to close the pool.

    An iterator's items run as their results are asked for, and other work runs as it is started.
    """

    callbacks: SerialCaller

    def __init__(self, options: Options, setup: Setup) -> None:
        self._setup = setup
        self._works: dict[Work, None] = {}
        # Re-entrant, so that the pool can be used at a debugger's prompt.
        self._calling = threading.RLock()
        self._woken = threading.Event()
        super().__init__(options, None, None, setup)
        self.callbacks.close()
        self.callbacks = SerialCaller()
        facts = JobJoined(os.uname().nodename, 1, None, None)
        job = self._dispatcher.jobs[INLINE] = ConnectedJob(INLINE, facts, None, time.monotonic())
        self._worker = job.workers[0] = Worker(job, 0)

    @property
    def workers(self) -> int:
        return 1

    def cluster(self) -> NoReturn:
        raise ConfigError(
            'With backend="inline" calls run in this process, and there is no dask cluster. '
            'For one on this machine, use backend="local".'
        )

    def add(self, work: Work) -> None:
        # A bar would draw over the debugger's prompt.
        work.settings = dataclasses.replace(work.settings, progress=False)
        with self.lock:
            self.check_running()
            self._works[work] = None

    def wake(self, work: Work) -> None:
        self._woken.set()
        if work.over:
            self._works.pop(work, None)
        if not self.accepting:
            self._events.put(None)

    def start(self, work: Work) -> None:
        if not isinstance(work, MapWork):
            while self._run_next(work):
                pass
        elif isinstance(sink := work.sink, StreamSink):
            sink.produce = functools.partial(self._run_until, work)
        else:
            self._run_until(work)

    def join(self) -> None:
        for work in () if self.inherited else self._works.copy():
            if isinstance(work, MapWork):
                work.hurry()
                self._run_until(work)
        super().join()

    def _is_idle(self) -> bool:
        return all(work.idle for work in self._works.copy())

    def _take_new_work(self) -> None:
        super()._take_new_work()
        self._dispatcher.works.update(self._works.copy())  # So that they are ended.
        self._works.clear()

    def _run_until(
        self, work: MapWork, enough: Callable[[], bool] = bool, deadline: float | None = None
    ) -> None:
        try:
            while not (work.over or enough()):
                self._woken.clear()
                if self._run_next(work):
                    continue
                if isinstance(sink := work.sink, StreamSink):
                    sink.run_earlier_maps()
                if deadline is not None and time.monotonic() > deadline:
                    return
                self._woken.wait(_INPUT_PAUSE)
        except BaseException:
            work.cancel()
            raise

    def _run_next(self, work: Work) -> bool:
        """Run the earliest item that waits, and then the callbacks. Return whether one did."""
        with self._calling:
            work.collect(1, 1, starving=True)
            waiting = {shape: backlog.first for shape, backlog in work.backlogs.items() if backlog}
            if not waiting or self._final_error:
                return False
            shape = min(waiting, key=lambda shape: waiting[shape] or 0)
            span = work.backlogs[shape].take(1, lambda _: True)
            if not (span := span and work.claim(span)):
                return True
            value, error = self._call(work, shape, span)
            with self.callbacks.deferred():
                self._settle(work, shape, span, value, error)
                if isinstance(work, MapWork):
                    work.wait_until_stored()
        self.wake(work)
        return True

    def _call(self, work: Work, shape: Resources, span: Span) -> tuple[Any, BaseException | None]:
        worker, began, cpu = self._worker, time.monotonic(), cpu_seconds()
        outer = worker.batch
        batch = worker.batch = work.batches[0] = RunningBatch(
            0, work, shape, span, 1, [], worker, began, False
        )
        initialized = False
        try:
            with self._setup.variables(shape):
                self._setup.initialize()
                initialized = True
                function, item = work.call_of(span, 0)
                return copy_of(call(function, work.style, item)), None
        except BaseException as error:
            if is_interruption(error):
                raise
            if not initialized:
                if isinstance(error, Requeue):
                    error = restarts.requeue_outside_call().with_traceback(error.__traceback__)
                _blame_initializer(error)
            return None, error
        finally:
            worker.batch, batch.settled = outer, 1
            work.batches.clear()
            seconds = time.monotonic() - began
            slowest = ((seconds, 0),) if seconds >= SLOW_CALL else ()
            usage = Usage(seconds, cpu_seconds() - cpu, peak_memory(), slowest)
            self.recorder.batch_ended(batch, usage)

    def _settle(
        self, work: Work, shape: Resources, span: Span, value: Any, error: BaseException | None
    ) -> None:
        if error is None:
            self.recorder.succeeded(1)
            work.deliver(span.indices, [value], 0)
        elif isinstance(error, Requeue):
            self._restart(work, shape, span, error)
        elif span.history.attempts < work.settings.retries:
            self.recorder.retried(1, after_failure=True)
            work.put_back(shape, span.marked(attempts=span.history.attempts + 1))
        else:
            self.recorder.failed(work, span, error, self._worker.job, False)

    def _restart(self, work: Work, shape: Resources, span: Span, requeue: Requeue) -> None:
        if again := restarts.restarted(span, work.settings.retries):
            self.recorder.retried(1)
            work.put_back(shape, again)
        else:
            error = restarts.too_many_restarts(span, "raised Requeue")
            error.__cause__ = requeue
            self.recorder.failed(work, span, error, self._worker.job, False)


class InlineFunctions(FunctionCache):
    """Takes any function: earlier calls may have left what cannot be pickled in its globals."""

    def pack(self, function: object) -> PackedFunction:
        try:
            return super().pack(function)
        except Exception:
            return super().pack(None)


def _blame_initializer(error: BaseException) -> None:
    cause = RemoteTraceback("The initializer failed in this process.")
    cause.in_initializer, cause.in_worker = True, False
    cause.__cause__ = error.__cause__ or error.__context__
    BaseException.__setattr__(error, "__cause__", cause)
