"""`status()` and `resize()`."""

import copy
import dataclasses
import itertools
import math
import pickle
import threading
import time

import pytest

import drmaapool
from tests.pool import functions as f
from tests.routes import SLURM, on
from tests.scripts import run_script
from tests.systems import wait_until


def running(pool):
    return sorted(index for items in pool.status().running for index in items.indices)


@pytest.mark.compat
def test_before_any_job_it_starts_nothing_and_after_closing_it_still_answers(here):
    script = """
        import sys, drmaapool
        with drmaapool.Pool(3, backend="local", memory="1GB") as pool:
            status = pool.status()
        print(status.state, status.backend, status.max_workers, status.jobs, status.maps)
        print(pool.status().state, "drmaapool.cluster.scheduler" in sys.modules)
    """
    assert run_script(here, script).stdout == "open local 3 () ()\nclosed False\n"


@pytest.mark.compat
def test_it_names_the_running_items_and_says_why_the_others_wait(pool, tmp_path):
    began = time.monotonic()
    result = pool.map_async(f.wait_for, [tmp_path / "go"] * 5)
    assert pool.status().maps[-1].total == 5
    wait_until(lambda: running(pool) == [0, 1])
    status = pool.status()
    counts = status.maps[-1]
    assert (counts.function, counts.active, counts.done, counts.queued) == ("wait_for", True, 0, 3)
    hosts = {job.id: job.host for job in status.jobs}
    for items in status.running:
        assert (items.map, items.host) == (counts.id, hosts[items.job])
        assert 0 < items.seconds < time.monotonic() - began
    assert status.waiting == (
        "Items of wait_for that wait: 3, for a worker; the pool is at its ceiling of 2.",
    )
    assert "item 1, in job" in repr(status)
    assert pickle.loads(pickle.dumps(status)) == copy.deepcopy(status) == status
    with pytest.raises(dataclasses.FrozenInstanceError):
        status.workers = 0
    (tmp_path / "go").touch()
    result.get(60)
    after = pool.cluster.status_report()
    assert after.maps[-1].id == counts.id
    assert (after.maps[-1].active, after.maps[-1].done, after.running) == (False, 5, ())


def test_a_slow_item_among_quick_ones_is_never_mistaken_for_another(pool, tmp_path):
    def work(item):
        if item == 5000:
            (tmp_path / "reached").touch()
            f.wait_for(tmp_path / "go")

    def is_named():
        now = pool.status().running
        assert any(5000 in items.indices for items in now)
        return len(now) == 1

    result = pool.map_async(work, range(10_000))
    wait_until((tmp_path / "reached").exists)
    wait_until(is_named)
    (tmp_path / "go").touch()
    result.get(60)


def test_it_answers_in_a_callback_and_while_the_dispatcher_is_stuck(pool):
    stuck, go, seen = threading.Event(), threading.Event(), []

    class SlowToPickle:
        def __reduce__(self):
            seen.append(pool.status())
            stuck.set()
            go.wait(60)
            return int, ()

    result = pool.map_async(abs, [SlowToPickle()], callback=lambda _: seen.append(pool.status()))
    assert stuck.wait(60)
    behind = pool.map_async(str, [1, 2])
    assert [each.function for each in pool.status().maps if each.active] == ["abs", "str"]
    assert not result.ready()
    go.set()
    assert (result.get(60), behind.get(60)) == ([0], ["1", "2"])
    assert [status.state for status in seen] == ["open", "open"]


def test_it_can_be_read_all_through_busy_maps(pool):
    results = [pool.map_async(abs, range(100_000)) for _ in range(3)]
    results += [pool.apply_async(abs, (n,)) for n in range(2000)]
    while not all(result.ready() for result in results):
        assert len(pool.status().running) <= 2


def test_old_maps_are_forgotten(pool):
    for _ in range(30):
        pool.map(abs, [1])
    wait_until(lambda: 10 <= len(pool.status().maps) <= 11)


def test_a_stream_that_nobody_reads_says_so(pool):
    results = pool.imap(abs, iter(range(10**9)))
    wait_until(lambda: "results to be taken" in "".join(pool.status().waiting))
    results.close()


def test_an_executors_calls_are_counted(here):
    with drmaapool.Executor(1, backend="local") as executor:
        executor.submit(f.wait_for, here / "go")
        executor.submit(int, "x")
        wait_until(lambda: running(executor) == [0])
        (here / "go").touch()
    status = executor.status()
    assert [(m.function, m.total, m.done, m.failed) for m in status.maps] == [("wait_for", 2, 2, 1)]
    assert (status.state, status.workers, status.done, status.failed) == ("closed", 0, 1, 1)


def test_on_a_dask_cluster_it_counts_threads(here):
    with drmaapool.Cluster(1, backend="local") as cluster:
        cluster.wait_for_workers(1)
        report = cluster.status_report()
        assert (report.workers, report.min_workers, report.max_workers) == (1, 1, 1)
        with drmaapool.Pool(cluster=cluster) as pool:
            pool.map_async(f.wait_for, [here / "go"])
            wait_until(lambda: running(pool) == [0])
            status = pool.status()
            assert (status.shared, status.jobs, status.max_workers) == (True, (), math.inf)
            assert status.size == status.workers >= 1
    assert cluster.status_report().state == "closed"


def test_a_cluster_says_why_its_tasks_wait(here):
    with drmaapool.Cluster(backend="local") as cluster, cluster.get_client() as client:
        future = client.submit(abs, -1)
        wait_until(lambda: "no workers are asked for" in "".join(cluster.status_report().waiting))
        future.cancel()
        wait_until(lambda: not cluster.status_report().waiting)


@on(SLURM)
def test_it_gives_the_queues_reason(route, here):
    with drmaapool.Pool(2, native=route.hold, **route.options) as pool:
        pool.map_async(abs, [1, 2])
        wait_until(lambda: "Jobs pending: 2 (JobHeldUser" in "".join(pool.status().waiting))


def test_jobs_that_do_not_start_have_their_cause_in_fields(here):
    with drmaapool.Pool(1, backend="local", prologue="exit 3") as pool:
        with pytest.raises(drmaapool.WorkerStartError) as caught:
            pool.map(abs, [1])
        status = pool.status()
    for error in (caught.value, status.errors[-1]):
        assert (error.cause, error.exit_code) == ("exited", 3)
        assert (error.job, error.host) == (status.jobs[-1].id, status.jobs[-1].host)


@pytest.mark.compat
def test_resizing_takes_effect_during_a_map(here):
    with drmaapool.Pool(1, backend="local") as pool:
        result = pool.map_async(f.wait_for, [here / name for name in "aabb"], chunksize=1)
        wait_until(lambda: running(pool) == [0])
        threading.Thread(target=pool.resize, args=(2,)).start()
        wait_until(lambda: running(pool) == [0, 1])
        pool.resize(1)
        (here / "a").touch()
        wait_until(lambda: running(pool) == [2] and pool.status().workers == 1)
        (here / "b").touch()
        result.get(60)
        with pytest.raises(drmaapool.ConfigError):
            pool.resize(0)
        assert pool.status().max_workers == 1


def test_a_stream_reads_ahead_for_a_higher_ceiling_at_once(here):
    with drmaapool.Pool(1, backend="local", prologue="sleep 600") as pool:
        pool.imap(abs, itertools.count())
        wait_until(lambda: pool.status().maps[0].queued == 10)
        pool.resize(20)
        wait_until(lambda: pool.status().maps[0].queued >= 20)
        pool.resize(1)


def test_workers_that_wait_for_more_respect_a_lower_ceiling(here):
    with drmaapool.Pool(2, backend="local", workers_per_job=2) as pool:
        first = pool.map_async(f.wait_for, [here / "a"] * 2, chunksize=1)
        wait_until(lambda: running(pool) == [0, 1])
        (here / "a").touch()
        first.get(60)
        pool.resize(1)
        pool.map_async(f.wait_for, [here / "b"] * 2, chunksize=1)
        assert wait_until(lambda: running(pool)) == [0]
        assert pool.status().maps[-1].queued == 1


@on(SLURM)
def test_shrinking_cancels_queued_jobs(route, here):
    with drmaapool.Pool(4, native=route.hold, **route.options) as pool:
        pool.map_async(abs, range(9))
        wait_until(lambda: len(pool.status().jobs) == 4)
        pool.resize(1)
        wait_until(lambda: len(route.live(job.id for job in pool.status().jobs)) == 1, timeout=20)


def test_the_rate_is_that_of_the_busy_workers_and_leaves_out_restored_items(pool, here):
    def nap(seconds):
        time.sleep(seconds[0])

    quick, slow = [(0, n) for n in range(50)], [(1.25, n) for n in range(102)]
    pool.map(nap, quick, checkpoint="naps")
    result = pool.map_async(nap, quick + slow, checkpoint="naps")
    try:
        status = wait_until(lambda: (m := pool.status().maps[-1]).done >= 52 and m.rate and m)
    finally:
        result.cancel()
    assert 0.7 < status.rate < 3.3  # 1.6, or half or twice that as a batch is just changing.
    assert status.seconds_left == (152 - status.done) / status.rate
    assert pool.status().maps[-1].rate is None
