"""The thread that keeps a pool's workers busy.

Everything that happens (new work, a job that joins, results) is an event on one queue. After each
run of events the engine makes one pass: collect items, place batches, adjust the jobs wanted.
"""

from __future__ import annotations

import atexit
import copy
import functools
import itertools
import queue
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from drmaapool.cluster.fleet import Fleet
from drmaapool.errors import Error
from drmaapool.needs import Resources
from drmaapool.pool.callbacks import Callbacks
from drmaapool.pool.hopeless import reject_doomed, reject_too_long
from drmaapool.pool.hosts import HostHealth
from drmaapool.pool.interrupts import interrupt_put_off
from drmaapool.pool.loading import next_load
from drmaapool.pool.placement import Placement
from drmaapool.pool.progress import Progress
from drmaapool.pool.report import Recorder
from drmaapool.pool.seats import Flight, Post, Seat
from drmaapool.pool.staffing import Staffing
from drmaapool.pool.verdicts import Verdicts
from drmaapool.pool.work import PackedFunction, Work
from drmaapool.worker.messages import Died, Frame, Overdue, Results, Returned

if TYPE_CHECKING:
    from drmaapool.pool.cluster import PoolCluster
    from drmaapool.pool.courier import Courier

Word = Results | Overdue | Returned | Died

_TICK = 0.2
_IDLE_TICK = 1.0


class Engine:
    """Runs work on a fleet's jobs. Its public methods may be called from any thread."""

    def __init__(
        self, fleet: Fleet, ceiling: int, initializer: PackedFunction | None, max_items: int | None
    ) -> None:
        self.fleet = fleet
        self.recorder = Recorder()
        self.staffing = Staffing(fleet, ceiling)
        self.progress = Progress(fleet)
        self.callbacks = Callbacks()
        self.accepting = True
        self._initializer = initializer
        self._max_items = max_items
        self._health = HostHealth()
        self._verdicts = Verdicts(fleet, self.recorder, self._health)
        self._events: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._admitting = threading.RLock()
        self._starting = threading.Lock()
        self._cluster: PoolCluster | None = None
        self._courier: Courier | None = None
        self._ending: Error | None = None
        self._works: dict[Work, None] = {}
        self._posts: dict[str, Post] = {}
        self._fallen: list[tuple[Post, float]] = []
        self._flights: dict[int, Flight] = {}
        self._flight_ids = itertools.count(1)
        self._starving = False
        self._ticked = 0.0
        self._thread = threading.Thread(target=self._run, name="drmaapool-engine", daemon=True)
        self._thread.start()
        fleet.listeners.append(self.wake)
        atexit.register(self.terminate)

    def wake(self) -> None:
        self._events.put(None)

    def check_running(self) -> None:
        if self.fleet.inherited:
            raise ValueError("A pool cannot be used in a forked child of its process.")
        if not self.accepting:
            raise ValueError("Pool not running")

    def add(self, work: Work) -> None:
        with self._admitting:
            self.check_running()
            self._events.put(functools.partial(self._works.setdefault, work))

    def cluster(self) -> PoolCluster:
        """The dask cluster, started on first use.

        The caller's own thread imports dask, which is not safe beside the caller's other imports.
        Jobs are submitted meanwhile.
        """
        if self._cluster is None:
            with interrupt_put_off(), self._starting:
                if self._cluster is None:
                    if self._ending is not None:
                        raise ValueError("Pool not running")
                    from drmaapool.pool.cluster import PoolCluster

                    cluster = PoolCluster(self.fleet, self, self.staffing, self.wake)
                    self._courier = cluster.courier(self._initializer, self._max_items)
                    self._cluster = cluster
                    # Exit hooks run in reverse order, and the cluster has just added its own.
                    atexit.unregister(self.terminate)
                    atexit.register(self.terminate)
            self.wake()
        return self._cluster

    def close(self) -> None:
        """Take no more work, and shut down when what there is has been done."""
        with self._admitting:
            self.accepting = False
        self.wake()

    def join(self) -> None:
        if not self.fleet.inherited:
            self._events.put(self._hurry)
            self._thread.join()
            self.callbacks.join()

    def terminate(self) -> None:
        if self.fleet.inherited:
            return
        self.close()
        self._ending = self._ending or Error("The pool was terminated before this was done.")
        self.wake()
        if threading.current_thread() is not self._thread:
            # Bounded, because that thread may be stuck in the user's own pickling code.
            self._thread.join(30)
            self.fleet.close()

    def job_joined(self, job_id: str) -> None:
        self._events.put(functools.partial(self._join, job_id))

    def job_said(self, job_id: str, message: Word, frames: list[Frame]) -> None:
        self._events.put(functools.partial(self._hear, message, frames))

    def job_left(self, job_id: str) -> None:
        self._events.put(functools.partial(self._leave, job_id))

    def _run(self) -> None:
        try:
            while self._ending is None:
                self._take_events()
                self._pass(time.monotonic())
                if not self.accepting and self._events.empty() and self._idle():
                    break
        except BaseException as error:
            self.fleet.keep_logs()
            self.fleet.journal.warning(f"The pool has failed:\n{traceback.format_exc()}")
            self._ending = Error(f"The pool has failed: {error!r}")
        finally:
            self._shut_down()

    def _idle(self) -> bool:
        return all(work.idle for work in self._works)

    def _take_events(self) -> None:
        try:
            event = self._events.get(timeout=_IDLE_TICK if self._idle() else _TICK)
            for _ in range(self._events.qsize()):
                if event is not None:
                    event()
                event = self._events.get_nowait()
        except queue.Empty:
            return
        if event is not None:
            event()

    def _shut_down(self) -> None:
        self.close()
        error = self._ending = self._ending or Error("The pool has closed.")
        self._flights.clear()
        try:
            while not self._events.empty():
                self._take_events()
            for work in self._works:
                work.stop(copy.copy(error))
            self.progress.update([], 0, time.monotonic())
            with self._starting:
                if self._cluster is not None:
                    self._cluster.close()
        finally:
            self.fleet.close()
            self.callbacks.close()
            atexit.unregister(self.terminate)

    # Events.

    def _hurry(self) -> None:
        for work in self._works:
            work.hurry()

    def _join(self, job_id: str) -> None:
        with self.fleet.reading() as ledger:
            post = self._posts[job_id] = Post(ledger.jobs[job_id], time.monotonic())
            if post.host in ledger.excluded and self.fleet.backend.can_exclude_hosts:
                post.draining = post.entry.expiring = True

    def _leave(self, job_id: str) -> None:
        post = self._posts.pop(job_id, None)
        if post is not None and post.busy:
            for flight in post.flights:
                self._flights.pop(flight.id, None)
                flight.task = None
            self._fallen.append((post, time.monotonic()))

    def _hear(self, message: Word, frames: list[Frame]) -> None:
        flight, now = self._flights.get(message.batch), time.monotonic()
        if flight is None:
            return
        if isinstance(message, Overdue):
            self._verdicts.overdue(flight, message)
            return
        if isinstance(message, Results):
            self._verdicts.results(flight, message, frames, now)
            if message.usage is None:
                return
        elif isinstance(message, Returned):
            self._verdicts.returned(flight, message)
        else:
            self._verdicts.died(flight, message, now)
        seat = flight.seat
        if seat.flights[0] is flight:
            seat.flights[-1].began = now
        seat.flights.remove(flight)
        seat.post.idle_since = now
        del self._flights[flight.id]
        if self._courier is not None:
            self._courier.landed(flight)

    # One pass.

    def _pass(self, now: float) -> None:
        self._settle_fallen(now)
        workers = min(self.staffing.ceiling, sum(len(post.seats) for post in self._posts.values()))
        for work in list(self._works):
            if work.over:
                del self._works[work]
                self.progress.finish(work.tally)
            else:
                work.collect(workers, self._starving)
        self._judge_hosts()
        if self._courier is not None:
            for flight in self._flights.values():
                if not flight.aborted and flight.work.unwanted(flight.span):
                    self._courier.abort(flight)
            self._place(self._courier, now)
        self._give_up_on_hopeless(now)
        waiting: Counter[Resources] = Counter()
        for work in self._works:
            waiting.update({shape: len(backlog) for shape, backlog in work.backlogs.items()})
        for post, reason in self.staffing.update(waiting, self._posts.values(), now):
            if self._courier is not None and post.id in self._posts:
                del self._posts[post.id]
                self._courier.hub.dismiss(post.id, reason)
                self.wake()
        if now - self._ticked >= _TICK / 2:
            self._ticked = now
            self.progress.update(self._works, workers, now)
            if self._courier is not None:
                self._courier.check(self._flights.values())
                self._courier.tidy(self._posts.values(), self._flights.values(), len(self._works))

    def _settle_fallen(self, now: float) -> None:
        for post, when in list(self._fallen):
            # The batch system may yet say that the job ran out of memory.
            undecided = self.fleet.options.max_memory and post.entry.phase == "lost"
            if not undecided or now - when > 5:
                self._fallen.remove((post, when))
                self._verdicts.lost(post, when)

    def _judge_hosts(self) -> None:
        posts = [post for post in self._posts.values() if not post.entry.expiring]
        hosts = {post.host for post in posts}
        for host in sorted(hosts) if len(hosts) > 1 else ():
            if why := self._health.verdict(host, hosts):
                hosts.remove(host)
                with self.fleet.changing() as ledger:
                    ledger.exclude(host, why)
                    for post in self._posts.values():
                        if post.host == host:
                            post.draining = post.entry.expiring = True

    def _place(self, courier: Courier, now: float) -> None:
        staffing = self.staffing
        placement = Placement(
            self._posts.values(), self._health, staffing.ceiling, staffing.capacity, now
        )
        for seat in placement.idle_seats():
            for work in self._works:
                if self._fill(seat, work, placement, courier, now):
                    # Take turns, so that an endless map starves no other.
                    self._works[work] = self._works.pop(work)
                    break
        if sum(any(work.backlogs.values()) for work in self._works) == 1:
            for seat in placement.seats_to_top_up():
                self._fill(seat, seat.flights[0].work, placement, courier, now)
        if placement.starving and not self._starving:
            self.wake()
        self._starving = placement.starving

    def _fill(
        self, seat: Seat, work: Work, placement: Placement, courier: Courier, now: float
    ) -> bool:
        """Send the worker a batch of this work, if it has one that the worker may run."""
        if courier.better_left(work, seat.post, self._posts.values(), now):
            return False
        load = next_load(work, seat, placement, self._verdicts)
        if load is None:
            return False
        flight = Flight(next(self._flight_ids), work, load.span, seat, now, seat.fresh(now))
        courier.send(flight, load.functions, load.frames, work.sizer.budget(flight.size))
        seat.flights.append(flight)
        seat.used = True
        self._flights[flight.id] = flight
        return True

    def _give_up_on_hopeless(self, now: float) -> None:
        with self.fleet.reading() as ledger:
            doomed = {shape: d.error for shape, d in ledger.demands.items() if d.error}
        for shape, error in doomed.items():
            waiting = [work for work in self._works if work.backlogs.get(shape)]
            # Before anyone is told, so that work added in answer gets a fresh try.
            if waiting or not self.staffing.floor:
                self.staffing.start_over(shape)
            for work in waiting:
                reject_doomed(work, shape, error, self._verdicts)
        for post in self._posts.values():
            if post.too_short and post.seats[0].fresh(now):
                reject_too_long(self._works, post, now, self._verdicts)
