"""The thread in which a pool's dispatcher runs.

Everything that happens (new work, a job that joins, results) is an event on one queue. The thread
passes each run of events to the dispatcher, and then has the site carry out what that has decided.
It pickles items and unpickles results, and waits for no file and no connection.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import dataclasses
import functools
import math
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from drmaapool.config.options import Options
from drmaapool.dispatch.dispatcher import Dispatcher
from drmaapool.dispatch.work import Work
from drmaapool.display import StatusSource
from drmaapool.errors import ConfigError, Error, RunStopped
from drmaapool.jobs.events import JobJoined
from drmaapool.pool.interrupts import defer_interrupt
from drmaapool.pool.progress import Progress
from drmaapool.pool.recorder import Recorder
from drmaapool.pool.status import MapList
from drmaapool.pool.steering import Steering, refuse_pool_if_stopped, stopped_error
from drmaapool.protocol.functions import PackedFunction
from drmaapool.protocol.messages import Frame
from drmaapool.sites.choice import open_site
from drmaapool.sites.events import SiteClosed
from drmaapool.status import Status
from drmaapool.system.forks import check_process
from drmaapool.system.threads import SerialThread
from drmaapool.worker.in_driver import Setup

if TYPE_CHECKING:
    from drmaapool.sites.pool_cluster import PoolCluster

# The dispatcher acts after at most this many events, before it takes more.
_EVENTS_AT_ONCE = 256
# A stopped pool looks this often, in seconds, whether the script's other pools are done.
_OTHER_POOLS_EVERY = 0.2


class Engine:
    """Runs work on a site. Its public methods may be called from any thread.

    Attributes:
        floor: How many workers are kept without work.
        ceiling: The most workers at once.
        maps: The current and recent maps.
        callbacks: The thread of the user's callbacks.
        storage: The thread that writes checkpoints, and shows what calls print.
        lock: While it is held the pool does not close, so work can be checked and added.
        at_close: Each is called when all work has ended.
    """

    def __init__(
        self,
        options: Options,
        initializer: PackedFunction | None,
        max_items: int | None,
        setup: Setup,
    ) -> None:
        refuse_pool_if_stopped()
        self.options = options
        self.site = site = open_site(options)
        self.floor, self.ceiling = 0, options.processes or site.usual_size
        self._ceiling_follows_node = site.fills_node and not (options.processes or site.capacity)
        self.accepting = True
        self.closed = False
        self.recorder = Recorder(site, self._run_in_thread, self.wake, setup)
        self.callbacks = SerialThread("callbacks")
        self.storage = SerialThread("checkpoints")
        self._dispatcher = Dispatcher(
            site,
            self.recorder,
            self.ceiling,
            max_memory=options.max_memory,
            initializer=initializer,
            max_items=max_items,
        )
        self.maps = MapList()
        self.progress = Progress(site, self.maps, functools.partial(self.status, brief=True))
        self._pid = os.getpid()
        self._events: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.lock = threading.RLock()
        self.at_close: list[Callable[[], object]] = []
        self._starting = threading.Lock()
        self._started = False
        self._final_error: Error | None = None
        self._failure: Error | None = None
        self._stopping = False
        site.listener = self._queue_event
        if site.folder is not None:
            brief = functools.partial(self.status, brief=True)
            self._steering = Steering(
                site.folder, site.log, brief, self._notable_items, self.resize, self.stop
            )
            self.at_close.append(self._steering.close)
        self._thread = threading.Thread(target=self._run, name="drmaapool-dispatch", daemon=True)
        self._thread.start()
        atexit.register(self.terminate)
        if site.shared:
            try:
                self._start_site()
            except BaseException:
                self.terminate()
                raise

    @property
    def inherited(self) -> bool:
        """Whether this is a copy in a forked child, which must leave the workers alone."""
        return os.getpid() != self._pid

    @property
    def workers(self) -> int:
        """How many can be at work now."""
        return self._dispatcher.workers

    @property
    def size(self) -> int:
        """The ceiling; on a shared cluster, no more than the workers that it has."""
        return min(self.ceiling, max(1, self.site.threads)) if self.site.shared else self.ceiling

    @property
    def possible(self) -> int:
        """How many workers there is any use in reading input ahead for."""
        return self._dispatcher.demand.possible(max(self.workers, self.site.threads))

    def wake(self, work: Work) -> None:
        """Have the dispatcher look at a piece of work that has changed."""
        self._events.put(functools.partial(self._dispatcher.refresh, work))

    def check_process(self) -> None:
        check_process(self._pid)

    def check_not_stopped(self) -> None:
        check_process(self._pid)
        if isinstance(self._failure, RunStopped):
            raise stopped_error()

    def check_running(self) -> None:
        self.check_not_stopped()
        if not self.accepting:
            raise ValueError(
                f"Pool not running: {self._failure}" if self._failure else "Pool not running"
            )

    def add(self, work: Work) -> None:
        with self.lock:
            self.check_running()
            self._events.put(functools.partial(self._dispatcher.add, work))

    def start(self, work: Work) -> None:
        """Do the part of the caller's thread, once the work has been added."""
        self._start_site()

    def set_bounds(self, floor: int, ceiling: int) -> None:
        self.check_process()
        self.site.start_over(self.site.shape)
        with self.lock:
            self._ceiling_follows_node = False
            self.floor, self.ceiling = floor, ceiling
            self._events.put(self._apply_bounds)

    def resize(self, ceiling: int) -> None:
        with self.lock:
            self.set_bounds(min(self.floor, ceiling), ceiling)

    def stop(self) -> None:
        """Start no more items, and shut down when those that are running have ended.

        Work is still accepted until then: an error would have the script terminate the pool.
        """
        self._events.put(functools.partial(self._apply_bounds, stop=True))

    def status(self, *, brief: bool = False) -> Status:
        """With ``brief``, what takes longer in a larger pool is left out: jobs, items, reasons."""
        self.check_process()
        site, closed = self.site, self.closed
        maps = tuple(self.maps.statuses(with_rate=not self._stopping))
        status = site.status(brief=brief)
        # A site without jobs keeps its last count of threads when all workers have gone.
        if site.threads and (closed or (not self.workers and any(each.active for each in maps))):
            status = dataclasses.replace(status, workers=0)
        unbounded = site.shared and self.ceiling == site.usual_size
        status = dataclasses.replace(
            status,
            state="closed" if closed else "open" if self.accepting else "closing",
            min_workers=self.floor,
            max_workers=math.inf if unbounded else self.ceiling,
            maps=maps,
            done=self.recorder.done_count,
            failed=self.recorder.failed_count,
            retried=self.recorder.retried_count,
        )
        if brief:
            return status
        running = tuple(self.maps.running(self._dispatcher.jobs.copy().values()))
        for_workers = f"a worker; {status.summary}"
        if self._stopping:
            for_workers = "nothing, since the pool is stopping"
        elif len(running) >= self.ceiling:
            for_workers = f"a worker; the pool is at its ceiling of {self.ceiling:,}"
        waiting = (*self.maps.reasons(for_workers), *status.waiting)
        return dataclasses.replace(status, running=running, waiting=waiting)

    def status_source(self, kind: str) -> StatusSource:
        set_bounds = self.set_bounds if self.options.sites else None
        return StatusSource(
            kind,
            True,
            self.status,
            self.cluster,
            self.site.dask_cluster,
            self.terminate,
            set_bounds,
        )

    def cluster(self) -> PoolCluster:
        """The dask cluster; if it is the pool's own, started on first use."""
        self._start_site()
        if (cluster := self.site.dask_cluster()) is None:
            raise ConfigError(
                f"This pool runs on {self.site.describe()}, so it has no one dask cluster in this "
                "process. Use its `status()` and `resize()`, or make a `Cluster`."
            )
        return cluster  # type: ignore[no-any-return]

    def close(self) -> None:
        """Take no more work, and shut down when what there is has been done."""
        # In a forked child, a thread that is gone may hold the lock.
        with contextlib.nullcontext() if self.inherited else self.lock:
            self.accepting = False
        self._events.put(None)

    def join(self) -> None:
        if not self.inherited:
            self._events.put(self._finish_streams)
            self._thread.join()
            self.callbacks.join()

    def terminate(self, error: Error | None = None) -> None:
        if self.inherited:
            return
        self._final_error = (
            self._final_error or error or Error("The pool was terminated before this was done.")
        )
        self.close()
        if threading.current_thread() is not self._thread:
            # Bounded, because that thread may be stuck in the user's own pickling code.
            self._thread.join(30)
            if self._thread.is_alive():
                self.site.close()

    def _start_site(self) -> None:
        """The caller's own thread imports dask, which is not safe beside its other imports.

        Jobs are submitted meanwhile.
        """
        if self._started:
            return
        with defer_interrupt(), self._starting:
            if not self._started:
                self.check_not_stopped()
                if self._final_error is not None:
                    raise ValueError("Pool not running")
                self.site.start(self)
                self._started = True
                # Exit hooks run in reverse order, and the site may have just added its own.
                atexit.unregister(self.terminate)
                atexit.register(self.terminate)
        self._events.put(None)

    def _apply_bounds(self, *, stop: bool = False) -> None:
        self._stopping |= stop
        with self.lock:
            bounds = (0, 0) if self._stopping else (self.floor, self.ceiling)
        self._dispatcher.set_bounds(*bounds)

    def _notable_items(self) -> dict[str, Any]:
        running = self.maps.longest(self._dispatcher.jobs.copy().values())
        return {"failures": list(self.recorder.recent_failures.copy()), "running": running}

    def _run_in_thread(self, function: Callable[[], object]) -> None:
        self._events.put(function)

    def _queue_event(self, job_id: str, event: Any, frames: list[Frame], release: Any) -> None:
        self._events.put(functools.partial(self._receive, job_id, event, frames, release))

    def _receive(self, job_id: str, event: Any, frames: list[Frame], release: Any) -> None:
        if type(event) is SiteClosed:
            if self._final_error is None:
                self._final_error = self._failure = event.error
        elif self._final_error is None:
            if self._ceiling_follows_node and type(event) is JobJoined:
                self._fill_nodes(event)
            self._dispatcher.receive(job_id, event, frames, time.monotonic())
        if release is not None:
            self.storage.run(release)  # Results count as in flight until they are stored.

    def _fill_nodes(self, job: JobJoined) -> None:
        """Round the default ceiling up to whole nodes, since those are paid for."""
        with self.lock:
            if self._ceiling_follows_node and job.shape == self.site.shape:
                self.set_bounds(self.floor, self.ceiling + -self.ceiling % job.workers)

    def _finish_streams(self) -> None:
        for work in self._dispatcher.works:
            work.hurry()

    def _run(self) -> None:
        dispatcher, due = self._dispatcher, 0.0
        try:
            while self._final_error is None:
                self._take_events(max(0.0, due - time.monotonic()))
                due = dispatcher.dispatch(time.monotonic())
                self.site.flush()
                if not self.accepting and self._is_idle():
                    break
                if self._stopping and not dispatcher.busy and self._final_error is None:
                    due = min(due, time.monotonic() + _OTHER_POOLS_EVERY)
                    if self._steering.finish_stop():
                        self._failure = self._final_error = stopped_error()
        except BaseException as error:
            self.site.keep_logs()
            self.site.log.warning(f"The pool has failed:\n{traceback.format_exc()}")
            self._final_error = self._failure = Error(f"The pool has failed: {error!r}")
        finally:
            self._shut_down()

    def _is_idle(self) -> bool:
        return self._events.empty() and all(work.idle for work in self._dispatcher.works)

    def _take_events(self, timeout: float) -> None:
        try:
            for taken in range(_EVENTS_AT_ONCE):
                event = self._events.get(not taken, timeout)
                if event is not None:
                    event()
        except queue.Empty:
            return

    def _shut_down(self) -> None:
        error = self._final_error = self._final_error or Error("The pool has closed.")
        self.close()
        try:
            self._take_new_work()
            for work in list(self._dispatcher.works):
                work.abandon(copy.copy(error))
            self.storage.close()
            self.storage.join()
            self.progress.close()
            self.recorder.log_end()
            for function in self.at_close:
                function()
        finally:
            try:
                with self._starting:
                    self.site.close()
            finally:
                self.closed = True
                self.recorder.close()
                self.callbacks.close()
                atexit.unregister(self.terminate)

    def _take_new_work(self) -> None:
        """Empty the queue, so that work which was added at the last moment is ended too."""
        while not self._events.empty():
            try:
                self._take_events(0)
            except Exception:
                self.site.log.info(traceback.format_exc())
