"""Calls that outlast their jobs, in the simulator."""

import math

import pytest

from benchmarks.simulator.cluster import Conditions
from benchmarks.simulator.maps import MapPlan
from benchmarks.simulator.run import Simulation
from drmaapool import ItemTimeout
from drmaapool.dispatch.spans import History
from drmaapool.protocol.messages import Failure, Results, Usage

WALLTIME = 1000
DAY = 86400
REQUEUE = Failure(None, "Requeue", "", requeue=True)
ERROR = Failure(None, "ValueError", "")


class Training(Simulation):
    """A map whose calls save their progress, and end with ``failure`` at ``margin`` seconds left.

    Attributes:
        starts: For each item, the job and its seconds left at each start.
    """

    def __init__(
        self,
        seconds,
        margin=None,
        failure=REQUEUE,
        resumable=True,
        retries=0,
        start=0,
        **conditions,
    ):
        conditions = Conditions(**{"workers": 1, "walltime": WALLTIME} | conditions)
        plan = MapPlan(len(seconds), 1, retries=retries, start=start)
        warm_up = [MapPlan(1, start - 30, name="other")] if start else []
        super().__init__(conditions, [plan, *warm_up])
        self.work = self.maps[0]
        backlog = self.work.backlogs[plan.shape]
        backlog.add(backlog.drain()[0].marked(**History(resumable=resumable, cap=1)._asdict()))
        self.starts = [[] for _ in seconds]
        self._to_do, self._margin, self._failure = list(seconds), margin, failure
        self._run_other, self.cluster._run = self.cluster._run, self._call
        self.run(limit=10 * DAY)

    def _call(self, job, batch, items):
        if items.work is not self.work:
            return self._run_other(job, batch, items)
        (index,) = items.indices
        left = self._dispatcher.jobs[job.id].limit.deadline - self.clock.now
        self.starts[index].append((job.id, left))
        until = self._to_do[index] if self._margin is None else max(0, left - self._margin)
        seconds = min(self._to_do[index], until)
        failures = {0: self._failure} if seconds < self._to_do[index] else {}
        self._to_do[index] -= min(seconds, left)
        result = Results(batch.id, [(1, 0, 0)], failures, Usage(seconds, seconds, 0))
        return self.clock.after(seconds, self.cluster._say, job, result, items)

    def jobs(self, index=0):
        return [job for job, _ in self.starts[index]]


@pytest.mark.parametrize("margin", [None, 100], ids=["cut off", "handed back"])
def test_a_call_that_needs_three_jobs_starts_once_in_each(margin):
    run = Training([2.5 * WALLTIME], margin)
    assert (run.work.errors, run.reruns) == ({}, 2)
    assert len(run.jobs()) == len(set(run.jobs())) == 3


@pytest.mark.parametrize("resumable", [True, False])
@pytest.mark.parametrize("per_job", [1, 4])
def test_no_item_goes_back_to_a_job_that_is_ending(resumable, per_job):
    seconds = [300 + 170 * index for index in range(20)]
    run = Training(seconds, 300, resumable=resumable, workers=8, workers_per_job=per_job)
    assert run.work.errors == {}
    assert run.reruns == sum(len(starts) - 1 for starts in run.starts) > 20
    for index, starts in enumerate(run.starts):
        assert len(set(run.jobs(index))) == len(starts)
        assert all(left >= 600 for _, left in starts[1:])


def test_a_resumable_call_does_not_start_with_seconds_left():
    run = Training([100], start=0.9 * WALLTIME, queue_wait=1, idle_timeout=600)
    ((_, left),) = run.starts[0]
    assert left > 0.9 * WALLTIME


@pytest.mark.parametrize(
    ("margin", "words"), [(None, "cut off by the walltime"), (2 * WALLTIME, "raised Requeue")]
)
def test_restarts_are_bounded(margin, words):
    run = Training([math.inf], margin, retries=2)
    error = run.work.errors[0]
    assert (type(error), error.index, len(set(run.jobs()))) == (ItemTimeout, 0, 23)
    assert "after 22 restarts" in str(error)
    assert words in str(error)


def test_preemption_counts_as_a_restart():
    run = Training([math.inf], walltime=DAY, between_preemptions=1000)
    assert (len(run.jobs()), run.reruns) == (21, 20)
    assert "after 20 restarts" in str(run.work.errors[0])


@pytest.mark.parametrize(("margin", "failed"), [(-1, False), (1, True)])
def test_an_exception_is_a_failure_unless_the_time_is_up(margin, failed):
    assert bool(Training([1.5 * WALLTIME], margin, failure=ERROR).work.errors) == failed


@pytest.mark.parametrize("retries", [0, 1, 2])
def test_retries_cover_the_walltime(retries):
    run = Training([2.5 * WALLTIME], resumable=False, retries=retries)
    assert len(run.jobs()) == retries + 1
    if retries < 2:
        assert "resumable=True" in str(run.work.errors[0])
    else:
        assert run.work.errors == {}
