"""One simulated pool, from its first map until its last job has gone."""

from __future__ import annotations

import math
import random
import time
from collections import Counter

from benchmarks.simulator.cluster import Clock, Conditions, SimulatedCluster
from benchmarks.simulator.maps import MapPlan, SimulatedMap
from drmaapool.dispatch.dispatcher import Dispatcher
from drmaapool.protocol.messages import Results


class Simulation:
    """Raises `AssertionError` as soon as the pool breaks a promise.

    Attributes:
        batches: How many have ended in results.
        reruns: How many times an item was run again.
        batch_seconds: The CPU time that the dispatcher took to answer those batches' results.
    """

    def __init__(self, conditions: Conditions, plans: list[MapPlan], seed: int = 0) -> None:
        self.clock = Clock()
        self.cluster = cluster = SimulatedCluster(conditions, self.clock, random.Random(seed))
        self.maps = [SimulatedMap(plan) for plan in plans]
        self.batches = self.reruns = 0
        self.batch_seconds = 0.0
        self._dispatcher = Dispatcher(cluster, self, conditions.workers)
        self._unfinished: Counter = Counter()
        self._started: list[SimulatedMap] = []
        cluster.tell, cluster.on_scale, cluster.on_submit = self._tell, self._count, self._check
        for work in self.maps:
            self.clock.after(work.plan.start, self._start, work)

    def run(self, limit: float) -> Simulation:
        """Run until all is over, which must be within ``limit`` virtual seconds."""
        clock, ledger, waiting = self.clock, self.cluster.ledger, list(self.maps)
        while waiting or ledger.open:
            if clock.now > limit:
                left = {work.plan.name: work.unfinished for work in waiting}
                raise AssertionError(f"Still waiting: items {left}, jobs {list(ledger.open)}.")
            clock.step(until=self._dispatcher.dispatch(clock.now))
            for work in [work for work in waiting if work.over]:
                work.ended_at = clock.now
                waiting.remove(work)
        return self

    def _start(self, work: SimulatedMap) -> None:
        self._started.append(work)
        self._dispatcher.add(work)

    def _tell(self, job_id, event, frames) -> None:
        began = time.process_time()
        self._dispatcher.receive(job_id, event, frames, self.clock.now)
        if type(event) is Results:
            self.batch_seconds += time.process_time() - began

    def _count(self) -> None:
        self._unfinished = Counter()
        for work in self._started:
            self._unfinished[work.plan.shape] += work.unfinished

    def _check(self, shape) -> None:
        """No more jobs are asked for than the work could use when the pool last looked."""
        ledger, conditions = self.cluster.ledger, self.cluster.conditions
        usable = math.ceil(self._unfinished[shape] / conditions.workers_per_job)
        if ledger.count_active(shape) > usable:
            raise AssertionError(
                f"{ledger.count_active(shape)} jobs, for work that fills {usable}."
            )
        if sum(map(ledger.count_active, list(ledger.demands))) > conditions.most_jobs:
            raise AssertionError("There are more jobs than the ceiling allows.")

    # The dispatcher's observer.

    def succeeded(self, items):
        pass

    def retried(self, items, *, after_failure=False):
        self.reruns += items

    def escalated(self, index, memory, new_memory):
        pass

    def batch_ended(self, batch, usage):
        self.batches += 1

    def failed(self, work, span, error, job, quote):
        work.fail(span.indices[0], error)
