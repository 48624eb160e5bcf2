"""However the driver ends, it leaves no job, process or key. For ssh, see tests/ssh."""

import contextlib
import os
import select
import signal
import subprocess
import sys

import psutil
import pytest

import drmaapool
from tests.behaviour.conftest import ON_THIS_MACHINE
from tests.routes import LOCAL, SGE, SLURM, on
from tests.scripts import write_script
from tests.systems import wait_until

# One job is in a call, with a child process. The other has not got as far as its worker.
DRIVER = """
    import os, subprocess, sys, time, drmaapool

    def work(_):
        child = subprocess.Popen(["sleep", "600"])
        os.makedirs("working", exist_ok=True)
        while not os.path.exists("finish"):
            time.sleep(0.05)
        child.kill()

    prologue = "mkdir first 2> /dev/null || exec sleep 600"
    with drmaapool.Pool(2, prologue=prologue, **{options}) as pool:
        result = pool.map_async(work, [1, 2])
        while not os.path.exists("working"):
            time.sleep(0.05)
            if result.ready():
                result.get()
        print(*(job.id for job in pool.cluster.jobs()), flush=True)
        if "raise" in sys.argv:
            raise RuntimeError("the user's own")
        result.get()
"""


@pytest.fixture
def start_driver(route, here):
    """Start a driver and return it with its jobs' ids. Both are ended after the test."""
    drivers, ids = [], []

    def start_driver(*arguments, prefix=(), script=DRIVER):
        path = write_script(here, script.format(options=route.options))
        driver = subprocess.Popen(
            [*prefix, sys.executable, str(path), *arguments],
            env={**os.environ, "CLEAN_END_TEST": str(here)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: [
                signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)
            ],
        )
        drivers.append(driver)
        assert select.select([driver.stdout], [], [], 150)[0], "the driver named no jobs"
        ids.extend(driver.stdout.readline().split())
        assert ids
        return driver, ids

    yield start_driver
    for driver in drivers:
        with driver:
            driver.kill()
    # Only the helper knows the jobs of a driver that never named them, so it gets time first.
    for process in psutil.wait_procs(processes_of(here), timeout=30)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for job_id in route.live(ids):
        route.cancel(job_id)


def processes_of(here):
    """The driver and all that it caused, which inherit its environment."""
    return [
        process
        for process in psutil.process_iter(["environ", "name"])
        if (process.info["environ"] or {}).get("CLEAN_END_TEST") == str(here)
        # OpenPBS's own background process, which serves all of the user's submissions.
        and process.info["name"] != "qsub"
    ]


def assert_nothing_is_left(route, here, ids):
    wait_until(lambda: not route.live(ids))
    wait_until(lambda: not processes_of(here))
    assert not list((here / "shared").iterdir())


def end_by_signal(route, here, start_driver, number, kill):
    driver, ids = start_driver()
    assert len(route.live(ids)) == 2
    assert list((here / "shared").glob("*/key.pem"))
    kill(driver.pid, number)
    assert driver.wait(90) == -number
    assert_nothing_is_left(route, here, ids)


@pytest.mark.compat
@on(*ON_THIS_MACHINE)
def test_sigkill_to_the_group(route, here, start_driver):
    end_by_signal(route, here, start_driver, signal.SIGKILL, os.killpg)


@on(LOCAL, SLURM)
@pytest.mark.parametrize(
    ("number", "kill"),
    [(signal.SIGINT, os.killpg), (signal.SIGHUP, os.killpg), (signal.SIGTERM, os.kill)],
    ids=["ctrl-c", "hang-up", "sigterm"],
)
def test_other_signals(route, here, start_driver, number, kill):
    end_by_signal(route, here, start_driver, number, kill)


@on(LOCAL, SGE)
def test_an_exception(route, here, start_driver):
    driver, ids = start_driver("raise")
    assert driver.wait(90) == 1
    assert_nothing_is_left(route, here, ids)


@on(LOCAL)
def test_under_nohup_the_run_goes_on(route, here, start_driver):
    driver, ids = start_driver(prefix=["nohup"])
    os.killpg(driver.pid, signal.SIGHUP)
    (here / "finish").touch()
    assert driver.wait(90) == 0
    assert_nothing_is_left(route, here, ids)


FORKING = """
    import os, sys, drmaapool

    with drmaapool.Pool(1, **{options}) as pool:
        job = pool.apply(drmaapool.job_info).job_id
        if os.fork() == 0:
            sys.exit()  # Leaves the block, and runs the exit hooks.
        os.wait()
        assert pool.apply(drmaapool.job_info).job_id == job
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print(job, flush=True)
        os.wait()
"""


@on(LOCAL, SLURM)
def test_a_forked_child_neither_cancels_jobs_nor_keeps_them(route, here, start_driver):
    driver, ids = start_driver(script=FORKING)
    assert route.live(ids)
    (child,) = [p for p in psutil.Process(driver.pid).children() if "script.py" in p.cmdline()[1]]
    driver.kill()
    wait_until(lambda: not route.live(ids))
    assert child.status() != psutil.STATUS_ZOMBIE
    driver.stdin.close()
    assert_nothing_is_left(route, here, ids)


@on(LOCAL)
def test_logs_stay_if_asked_for_or_if_something_failed(route, here):
    with drmaapool.Pool(1, log_dir="kept", **route.options) as pool:
        pool.apply(print, ("said in the job",))
    (job,) = pool.report().jobs
    assert "said in the job" in (here / "kept" / f"{job.id}.log").read_text()
    assert not (here / "drmaapool-logs").exists()
    with drmaapool.Pool(1, **route.options) as pool:
        pool.map(int, ["one"], errors="return")
    (log,) = here.glob("drmaapool-logs/*/driver.log")
    assert "Item 0 ('one') of int failed: ValueError" in log.read_text()
