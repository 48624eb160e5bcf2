"""A broken connection, or a driver that stands still, costs no job and runs no item twice."""

import os
import signal

import pytest

import drmaapool
from tests.drivers import Driver
from tests.pool import functions as f
from tests.resets import connections, port_of, reset
from tests.routes import LOCAL, SLURM, on
from tests.systems import wait_until


def assert_nothing_was_lost(pool):
    report = pool.report()
    assert ([job.state for job in report.jobs], report.retried) == (["running"], 0)


@on(LOCAL, SLURM)
def test_a_running_item_outlasts_the_reset_of_any_connection(route, here):
    with drmaapool.Pool(2, workers_per_job=2, **route.options) as pool:
        port = port_of(pool.cluster.scheduler_address)
        slow = pool.apply_async(f.announce_and_wait, [here / "go"])
        wait_until((here / "go.started").exists)
        # The channel, dask's stream and its heartbeats, each alone; all; and the driver's own too.
        for which in (slice(0, 1), slice(1, 2), slice(2, 3), slice(None), None):
            wait_until(lambda: len(connections(port)) >= 3)
            for connection in connections(port, internal=not which)[which or slice(None)]:
                reset(connection)
            assert pool.map(f.square, range(100)) == [x * x for x in range(100)]
        (here / "go").touch()
        assert slow.get(60) == "released"
        assert len(f.notes(here / "go.started")) == 1
        assert_nothing_was_lost(pool)


@pytest.mark.compat
def test_results_arrive_once_through_many_resets(here):
    def work(item):
        f.note(here / "runs", item[0])
        return item

    items = [(n, os.urandom(3_000_000 if n % 5 == 0 else 10)) for n in range(200)]
    with drmaapool.Pool(2, workers_per_job=2, backend="local") as pool:
        port, results = port_of(pool.cluster.scheduler_address), []
        for result in pool.imap(work, items):
            results.append(result)
            for connection in connections(port) if len(results) % 25 == 1 else ():
                reset(connection)
        assert results == items
        assert sorted(map(int, f.notes(here / "runs"))) == list(range(200))
        assert_nothing_was_lost(pool)


def test_a_clusters_job_outlasts_a_reset(here):
    with drmaapool.Cluster(1, backend="local") as cluster, cluster.get_client() as client:
        job = client.submit(drmaapool.job_info, pure=False).result().job_id
        for connection in connections(port_of(cluster.scheduler_address)):
            reset(connection)
        assert client.submit(drmaapool.job_info, pure=False).result().job_id == job
        assert [(each.id, each.state) for each in cluster.jobs()] == [(job, "running")]


def test_a_driver_that_is_stopped_past_every_time_limit_loses_nothing(here):
    script = """
        import drmaapool, time
        from tests.pool import functions as f

        def work(size):
            f.announce_and_wait("go")
            f.note("returning", size)
            return bytes(size)

        sizes = [1_000_000] + [250_000] * 7
        with drmaapool.Pool(8, workers_per_job=8, backend="local") as pool:
            assert [len(result) for result in pool.map(work, sizes)] == sizes
            print(len(pool.report().jobs), pool.report().retried)
    """
    limits = {"COMM__TIMEOUTS__TCP": "11s", "SCHEDULER__WORKER_TTL": "10s"}
    driver = Driver(
        here, script, variables={f"DASK_DISTRIBUTED__{k}": v for k, v in limits.items()}
    )
    try:
        driver.wait_for(lambda: len(f.notes(here / "go.started")) == 8)
        driver.process.send_signal(signal.SIGSTOP)
        (here / "go").touch()
        # The results fill the socket, TCP gives up, and the job calls again and waits.
        (log,) = here.glob("drmaapool-logs/*/local-*.log")
        wait_until(lambda: "took the call but is silent" in log.read_text())
        driver.process.send_signal(signal.SIGCONT)
        assert driver.finish() == "1 0\n"
        assert len(f.notes(here / "returning")) == 8
    finally:
        driver.close()
