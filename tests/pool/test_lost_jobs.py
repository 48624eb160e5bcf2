"""Jobs and nodes that fail under a map."""

import os
import signal
import time

import pytest

import drmaapool
from tests.pool import functions as f
from tests.pool.outcomes import alive
from tests.routes import LOCAL, SGE, SLURM, on
from tests.systems import command, wait_until


def hang_once(path):
    """The first call notes its job and that job's main process, and hangs."""

    def call(_):
        job_id = drmaapool.job_info().job_id
        if not path.exists():
            f.note(path, f"{job_id} {os.getppid()} {os.getpid()}")
            time.sleep(600)
        return job_id

    return call


@on(SGE, SLURM)
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_job_whose_node_fails_is_replaced(route, here, impatient, fault):
    with drmaapool.Pool(1, **route.options) as pool:
        result = pool.map_async(hang_once(here / "first"), [1])
        first, *pids = wait_until(lambda: f.notes(here / "first"))[0].split()
        os.kill(int(pids[0]), fault)
        assert result.get() != [first]
        report = pool.report()
        assert (report.done, report.failed, report.retried) == (1, 0, 1)
        assert (report.jobs[0].id, report.jobs[0].state) == (first, "failed")
        wait_until(lambda: not route.is_live(first) and not alive(pids))


@on(LOCAL)
def test_cancelled_jobs_are_not_counted_against_the_item(route, here):
    def fifth_time(path):
        f.note(path, drmaapool.job_info().job_id)
        return len(f.notes(path)) == 5 or time.sleep(600)

    with drmaapool.Pool(1, **route.options) as pool:
        result = pool.map_async(fifth_time, [here / "jobs"])
        for started in range(1, 5):
            wait_until(lambda started=started: len(f.notes(here / "jobs")) == started)
            route.cancel(f.notes(here / "jobs")[-1])
        assert result.get() == [True]


@on(SLURM)
def test_an_item_that_kills_its_jobs_runs_alone_and_then_fails(route, here):
    def work(item):
        f.note(here / "runs", f"{item} {drmaapool.job_info().job_id}")
        if item == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(0.3)
        return item

    with drmaapool.Pool(2, workers_per_job=2, **route.options) as pool:
        error, *others = pool.map(work, range(6), errors="return")
    assert others == [1, 2, 3, 4, 5]
    assert (type(error), error.index) == (drmaapool.ItemCrashed, 0)
    assert "was running each time when 3 jobs died" in str(error)
    runs = [line.split() for line in f.notes(here / "runs")]
    last = [job for item, job in runs if item == "0"][2]
    assert [item for item, job in runs if job == last][-1] == "0"


@on(SLURM)
@pytest.mark.parametrize("retries", [0, 1])
def test_a_node_where_items_fail_is_drained_and_excluded(route, here, retries):
    def read(item):
        if drmaapool.job_info().hosts == (bad,):
            raise FileNotFoundError("/data is not mounted")
        time.sleep(0.02)
        return item

    # More than half a node's memory, so that each job gets a node of its own.
    options = {"queue": "multi", "memory": "130GB", **route.options}
    with drmaapool.Pool(2, log_dir="logs", **options) as pool:
        pool.cluster.scale(2)
        pool.cluster.wait_for_workers(2)
        bad_job = pool.cluster.jobs()[0]
        bad = bad_job.host
        results = pool.map(read, range(300), errors="return", retries=retries)
        failed = [at for at, result in enumerate(results) if result != at]
        assert len(failed) <= (0 if retries else 10)
        assert f"Leaving out {bad}" in (here / "logs/driver.log").read_text()
        wait_until(lambda: not route.is_live(bad_job.id))
        new_job = wait_until(lambda: pool.cluster.jobs()[2:])[0]
        assert f"ExcNodeList={bad}\n" in command("scontrol", "show", "job", new_job.id).stdout


@on(SGE)
def test_a_leaking_runner_is_replaced_before_the_limit_kills_it(route, here):
    def leak(_):
        f.state = [f.state, b"x" * 20 * 1024**2]
        return os.getpid()

    with drmaapool.Pool(1, memory="300MB", **route.options) as pool:
        pids = pool.map(leak, range(60))
    assert 3 < len(set(pids)) < 15
    assert (len(pool.report().jobs), pool.report().retried) == (1, 0)


@on(LOCAL)
def test_jobs_follow_the_work_and_go_when_idle(route, here):
    with drmaapool.Pool(50, idle_timeout=1, **route.options) as pool:
        assert pool.cluster.jobs() == []
        assert pool.map(abs, [-1]) == [1]
        (job,) = pool.cluster.jobs()
        wait_until(lambda: not route.is_live(job.id))
        assert pool.cluster.jobs()[0].reason == "it was idle"
        assert pool.map(abs, [-2]) == [2]
