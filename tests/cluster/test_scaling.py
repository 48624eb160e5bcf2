"""Which jobs are submitted, kept and let go."""

import math
import os
import signal
import time

import pytest

import drmaapool
from tests.cluster.clusters import IDLE, alive, connected, gated, ids, submissions
from tests.routes import LOCAL, SGE, SLURM, on
from tests.systems import wait_until


@on(SLURM)
def test_every_unit_counts_whole_jobs(route, here):
    each = {"cpus": 2, "memory": "1GB", "workers_per_job": 2, "native": route.hold}
    with drmaapool.Cluster(**each, **route.options) as cluster:
        for amount, jobs in [
            ({"n": 3}, 2),
            ({"jobs": 3}, 3),
            ({"cores": 13}, 4),
            ({"memory": "2.5GB"}, 2),
            ({"n": 1, "cores": 12}, 3),
            ({"n": 0}, 0),
        ]:
            cluster.scale(**amount)
            assert len(cluster.plan) == 2 * jobs
            wait_until(lambda jobs=jobs: len(route.live(ids(cluster))) == jobs)
        for bounds, workers in [
            ({"maximum_jobs": 3}, (0, 6)),
            ({"minimum_cores": 3}, (2, 6)),
            ({"minimum": 0, "maximum_memory": "3.5GB", "maximum_cores": 20}, (0, 3)),
            ({"maximum": math.inf}, (0, math.inf)),
        ]:
            adaptive = cluster.adapt(**bounds)
            assert (adaptive.minimum, adaptive.maximum) == workers


@on(SGE)
def test_tasks_never_timed_get_a_thread_each_within_the_maximum(route, here):
    each = {"cpus": 2, "workers_per_job": 2, "native": route.hold, "idle_timeout": 1}
    with connected(**each, **route.options) as (cluster, client):
        futures = client.map(abs, range(12))
        cluster.adapt(maximum=100)
        assert len(wait_until(lambda: alive(cluster))) == 3
        cluster.adapt(maximum=5)
        wait_until(lambda: len(alive(cluster)) == 2)
        del futures
        wait_until(lambda: not route.live(ids(cluster)))


def test_queued_jobs_go_before_running_ones(here):
    with connected(1, backend="local", prologue=f"[ ! -e stall ] || {IDLE}") as (cluster, _):
        cluster.wait_for_workers(1)
        (here / "stall").touch()
        cluster.scale(3)
        wait_until(lambda: len(ids(cluster)) == 3)
        cluster.scale(1)
        wait_until(lambda: len(alive(cluster)) == 1)
        assert [job.state for job in cluster.jobs()] == ["running", "cancelled", "cancelled"]


@on(SLURM)
def test_two_bursts_ten_seconds_apart_are_one_submission(route, here):
    with connected(workers_per_job=2, **route.options) as (cluster, client):
        first = client.map(abs, range(-40, 0))
        cluster.adapt(maximum=4)
        assert sum(client.gather(first)) == 820
        del first
        time.sleep(10)
        assert sum(client.gather(client.map(abs, range(40)))) == 780
        assert submissions(cluster) == 1
        assert len(ids(cluster)) == len(alive(cluster)) == 2


@on(SGE)
def test_a_place_in_the_queue_outlasts_a_lull(route, here):
    with connected(native=route.hold, **route.options) as (cluster, client):
        futures = client.map(abs, range(3))
        cluster.adapt(maximum=3)
        queued = wait_until(lambda: alive(cluster))
        client.cancel(futures)
        time.sleep(5)  # dask's own adaptivity gives a job three seconds.
        assert not cluster.scheduler.tasks
        assert route.live(queued) == queued == ids(cluster)


@pytest.mark.compat
def test_adapting_keeps_data_and_returns_to_zero(here):
    with connected(backend="local", idle_timeout="1h") as (cluster, client):
        futures = client.map(gated, [here] * 2, "ab")
        cluster.adapt(maximum=2)
        cluster.wait_for_workers(2)
        (here / "open").touch()
        client.gather(futures)
        # Not sooner. Once a worker connects, dask's estimate dips to one until the tasks have run
        # for a while. A short lull would cancel a job that is slower to start, and then replace it.
        cluster.adapt(wait_count=1)
        wait_until(lambda: len(alive(cluster)) == 1)
        assert client.gather(futures) == ["a", "b"]
        assert [(here / f"began-{name}").read_text() for name in "ab"] == ["x", "x"]
        del futures
        wait_until(lambda: not alive(cluster))
        assert submissions(cluster) == 1


@pytest.mark.compat
def test_a_running_task_finishes_before_its_job_goes(here):
    with connected(2, backend="local") as (cluster, client):
        cluster.wait_for_workers(2)
        going, staying = ids(cluster)
        future = client.submit(gated, here, "a", workers=[going], allow_other_workers=True)
        wait_until((here / "began-a").exists)
        cluster.scale_down([going])
        wait_until(lambda: len(cluster.scheduler.running) == 1)
        assert cluster.plan == {staying}
        (here / "open").touch()
        wait_until(lambda: cluster.observed == {staying})
        assert future.result() == "a"
        assert (here / "began-a").read_text() == "x"

        # With nobody to take over, an order to have no workers is still carried out.
        endless = client.submit(gated, here / "shared", "b")
        wait_until((here / "shared/began-b").exists)
        cluster.scale(0)
        wait_until(lambda: not LOCAL.live([going, staying]))
        assert endless.status == "pending"


@pytest.mark.compat
def test_dasks_own_adaptive_can_drive_it(here):
    from distributed import Adaptive

    with connected(backend="local") as (cluster, client):
        adaptive = cluster.adapt(Adaptive=Adaptive, maximum_jobs=1, interval="100ms")
        assert (type(adaptive), adaptive.maximum) == (Adaptive, 1)
        future = client.submit(abs, -1)
        assert future.result() == 1
        del future
        wait_until(lambda: not alive(cluster) and not cluster.plan)
        assert ids(cluster) == ids(cluster, "done")
        cluster.scale(0)
        assert not adaptive.periodic_callback


@pytest.mark.compat
def test_scattering_gets_an_adaptive_cluster_its_first_worker(here):
    with connected(backend="local") as (cluster, client):
        with pytest.raises(TimeoutError, match="none is asked for"):
            client.scatter([7], timeout=0.1)
        cluster.adapt(maximum=2)
        assert client.gather(client.scatter([7], timeout=60)) == [7]
        assert len(ids(cluster)) == 1

        with pytest.raises(drmaapool.ConfigError, match="no worker or job 'nobody'"):
            cluster.scale_down(["nobody"])
        cluster.scale(1)
        (address,) = client.nthreads()
        cluster.scale_down(address)
        wait_until(lambda: not alive(cluster))


def test_adapting_counts_the_threads_that_dask_is_told_of(here):
    options = {"prologue": IDLE, "worker_options": {"nthreads": 4}}
    with connected(backend="local", **options) as (cluster, client):
        futures = client.map(abs, range(8))
        wait_until(lambda: len(cluster.scheduler.tasks) == len(futures))
        cluster.adapt(maximum=8)
        assert len(wait_until(lambda: alive(cluster))) == 2
    assert not cluster.workers


def test_workers_and_jobs_that_go_are_replaced(here):
    with connected(1, backend="local") as (cluster, client):
        first = client.submit(os.getpid, pure=False).result()
        wait_until(lambda: not cluster.scheduler.tasks)
        assert client.retire_workers(list(cluster.scheduler_info["workers"]))
        second = client.submit(os.getpid, pure=False).result()
        assert second != first
        (job,) = ids(cluster)

        # A stopped worker keeps its connections open, as one on a dead node does.
        os.kill(second, signal.SIGSTOP)
        cluster._manager.job_lost(job, "silence", "fell silent")
        assert client.submit(drmaapool.job_info).result().job_id != job
        wait_until(lambda: not LOCAL.live([job]))
