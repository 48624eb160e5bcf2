"""Whatever a call starts is reaped, and ends with its runner at the latest."""

import contextlib
import os
import subprocess
import time

import psutil
import pytest

import drmaapool
from tests.dask_clusters import local_cluster
from tests.pool import functions as f
from tests.pool.outcomes import alive
from tests.routes import LOCAL, SGE, on
from tests.systems import wait_until


def start_daemon(path, then="return"):
    """Leave a process with no parent, session or environment of ours."""
    os.system(f"env -i setsid sh -c 'sleep 3600 & echo $! >> {path}' > /dev/null")
    if then == "crash":
        os._exit(1)
    if then == "hang":
        time.sleep(3600)


@pytest.fixture
def daemons(here):
    yield here / "daemons"
    for pid in alive(f.notes(here / "daemons")):
        os.kill(pid, 9)


def test_background_commands_leave_no_zombies(pool):
    def work(_):
        os.system("true &")
        return os.getppid()

    jobs = [psutil.Process(pid) for pid in set(pool.map(work, range(300)))]
    wait_until(lambda: all(len(job.children(recursive=True)) == 1 for job in jobs))


def test_a_call_gets_the_status_of_its_own_children(pool):
    def work():
        child = subprocess.Popen(["sh", "-c", "exit 7"])
        orphan = int(subprocess.check_output("true & echo $!", shell=True))
        while os.path.exists(f"/proc/{orphan}") or alive([child.pid]):
            time.sleep(0.01)
        return child.wait()

    assert pool.apply_async(work).get(60) == 7


@pytest.mark.parametrize("place", ["job", "cluster"])
def test_a_stopped_call_takes_its_daemons_with_it(here, daemons, place):
    def wait_for_the_end_of(count):
        wait_until(lambda: len(f.notes(daemons)) == count and not alive(f.notes(daemons)))

    with contextlib.ExitStack() as stack:
        options = {"backend": "local"}
        if place == "cluster":
            options = {"cluster": stack.enter_context(local_cluster(1, processes=False))}
        with drmaapool.Pool(1, **options) as pool:
            with pytest.raises(drmaapool.ItemCrashed):
                pool.apply(start_daemon, [daemons, "crash"])
            wait_for_the_end_of(1)
            running = pool.apply_async(start_daemon, [daemons, "hang"])
            wait_until(lambda: alive(f.notes(daemons)))
            running.cancel()
            wait_for_the_end_of(2)
            pool.apply(start_daemon, [daemons])
            with pytest.raises(drmaapool.ItemTimeout):
                pool.map(time.sleep, [3600], item_timeout=0.1)
            wait_for_the_end_of(3)
            pool.apply(start_daemon, [daemons])
            assert alive(f.notes(daemons))
        wait_for_the_end_of(4)


@on(LOCAL, SGE)
def test_a_crash_spares_the_next_workers_daemon_and_terminate_does_not(route, daemons):
    with drmaapool.Pool(2, workers_per_job=2, **route.options) as pool:
        pool.apply_async(start_daemon, [daemons, "hang"])
        spared = wait_until(lambda: alive(f.notes(daemons)))
        with pytest.raises(drmaapool.ItemCrashed):
            pool.apply(start_daemon, [daemons, "crash"])
        wait_until(lambda: alive(f.notes(daemons)) == spared)
    wait_until(lambda: not alive(f.notes(daemons)))
