"""Computations that outlast their jobs."""

import time

import pytest

import drmaapool
from tests.cluster.clusters import IDLE, alive, connected, gated, ids
from tests.routes import SGE, SLURM, on
from tests.systems import wait_until


def set_clock(cluster, job, *, left, life=1000):
    """`local` has no walltime, so give a job one, with so many seconds of it left."""
    with cluster._manager._changing() as ledger:
        entry = ledger.jobs[job]
        entry.limit, entry.limit_known = life, True
        entry.started = time.monotonic() + left + entry.margin - life
        entry.submitted = entry.connected = entry.started


@pytest.mark.compat
def test_a_job_works_until_its_successor_takes_over(here):
    with connected(1, backend="local", prologue="while [ -e stall ]; do sleep 0.1; done") as (
        cluster,
        client,
    ):
        cluster.wait_for_workers(1)
        held = client.scatter("precious")
        (old,) = ids(cluster)
        (here / "stall").touch()
        set_clock(cluster, old, left=100)
        wait_until(lambda: len(ids(cluster)) == 2)
        running = client.submit(gated, here, "a")
        wait_until((here / "began-a").exists)
        (here / "stall").unlink()
        wait_until(lambda: cluster.jobs()[0].reason == "handing over its work")
        assert client.submit(len, held).result() == 8
        assert old in alive(cluster)
        (here / "open").touch()
        wait_until(lambda: old not in cluster.observed)
        assert client.gather([held, running]) == ["precious", "a"]
        assert (here / "began-a").read_text() == "x"
        assert [job.state for job in cluster.jobs()] == ["done", "running"]


def test_data_that_nobody_could_take_is_reported(here, caplog):
    with connected(1, backend="local", prologue=f"[ ! -e stall ] || {IDLE}") as (cluster, client):
        future = client.submit(abs, -1)
        future.result()
        (here / "stall").touch()
        set_clock(cluster, ids(cluster)[0], left=1)
        wait_until(lambda: future.status == "lost")
        wait_until(
            lambda: "reached its walltime before another could take over 1 of" in caplog.text
        )


def test_a_task_that_fits_in_no_job_is_an_error_and_not_a_loop(here, caplog):
    from distributed import KilledWorker

    with connected(1, backend="local", scheduler_options={"allowed_failures": 0}) as (
        cluster,
        client,
    ):
        future = client.submit(gated, here, "a", key="endless")
        workers = cluster.scheduler.workers
        wait_until(lambda: any(sum(each.executing.values()) > 2 for each in workers.values()))
        set_clock(cluster, ids(cluster)[0], left=0, life=5)
        with pytest.raises(KilledWorker):
            future.result()
        wait_until(lambda: "Task 'endless' had not finished" in caplog.text)


def test_a_walltime_that_leaves_no_time_to_work_is_an_error(here, monkeypatch):
    monkeypatch.setattr("drmaapool.jobs.job.Entry.time_left", lambda entry, now: 0.0)
    with connected(1, backend="local") as (_, client):
        future = client.submit(gated, here, "a")
        with pytest.raises(drmaapool.WorkerStartError, match="Raise `walltime`"):
            future.result()


@pytest.mark.slow
@pytest.mark.timeout(600)
@on(SGE, SLURM)
def test_a_computation_and_its_data_outlast_real_walltimes(route, here):
    import dask.array as da

    def step(count):
        time.sleep(1)
        return count + 1

    def block(values, block_id=None):
        with open(here / f"block-{block_id[0]}", "a") as file:
            file.write("x")
        return values

    # The queue's own limit, which the cluster has to find out.
    with connected(2, queue=route.short_queue, **route.options) as (cluster, client):
        cluster.wait_for_workers(2)
        first = ids(cluster)
        array = da.arange(8000, chunks=1000)
        array = array.map_blocks(block, meta=array._meta).persist()
        count = client.scatter(0)
        for _ in range(130):
            count = client.submit(step, count)
        assert count.result() == 130
        assert array.sum().compute() == 8000 * 7999 // 2
        assert not route.live(first)
        assert not ids(cluster, "failed", "cancelled")
    assert [path.read_text() for path in here.glob("block-*")] == ["x"] * 8
