"""``drmaapool jobs`` and ``drmaapool clean``: abandoned jobs go, and no others."""

import contextlib
import json
import os
import sys

import psutil
import pytest

from drmaapool.cli import main
from drmaapool.submit import record
from tests.cli.running import COMMAND, running
from tests.routes import LOCAL, SGE, SLURM, on
from tests.systems import is_alive, wait_until

# A pool without dask, whose jobs wait for ever: held, or else in their prologue.
DRIVER = """
import json, sys, time
from drmaapool.jobs.manager import JobManager
from drmaapool.jobs.scaling import Goal, Need
from drmaapool.config.options import load_options

manager = JobManager(load_options(json.loads(sys.argv[1]), for_pool=True), "pool")
manager.scale(Goal({manager.shape: Need(2, 0, 2)}, 2, 0, 0), {})
while len(manager.jobs()) < 2:
    time.sleep(0.05)
print(manager.folder.path, flush=True)
time.sleep(600)
"""


class Driver:
    def __init__(self, process):
        self.process = process
        self.folder = process.stdout.readline().strip()
        assert self.folder, process.stderr.read()
        self.record = record.read(self.folder)
        self.jobs = self.record["jobs"]

    def abandon(self):
        """Kill the driver and its helper together, as a crash of their machine would."""
        helper = psutil.Process(self.record["helper_pid"])
        helper.suspend()
        self.process.kill()
        self.process.wait()
        helper.kill()
        wait_until(lambda: not is_alive(helper.pid))

    def rewrite(self, **changes):
        record.write(self.folder, {**self.record, **changes})


@pytest.fixture
def start(here, route):
    def cancel(jobs):
        for job in route.live(jobs):
            with contextlib.suppress(StopIteration, OSError):
                route.cancel(job)

    def start_driver():
        hold = route.hold if route.via == "commands" else None  # Few libdrmaa can hold a job.
        options = {**route.options, "native": hold, "prologue": "sleep 600"}
        words = [sys.executable, "-c", DRIVER, json.dumps(options)]
        driver = Driver(exits.enter_context(running(*words)))
        exits.callback(cancel, driver.jobs)
        return driver

    with contextlib.ExitStack() as exits:
        yield start_driver


@pytest.fixture
def say(capsys):
    def run(*words, status=0):
        assert main(words) == status
        return "".join(capsys.readouterr())

    return run


def listed(say):
    return {pool["name"]: pool for pool in json.loads(say("jobs", "--json"))["pools"]}


def test_clean_cancels_the_abandoned_pool_only(route, start, say):
    alive, dead = start(), start()
    dead.abandon()
    pools = listed(say)
    for driver, state in ((alive, "alive"), (dead, "dead")):
        pool = pools[os.path.basename(driver.folder)]
        assert pool["driver"]["state"] == state
        assert sorted(job["id"] for job in pool["jobs"]) == driver.jobs
    assert dead.jobs[0] in say("clean", "--dry-run")
    assert route.live(dead.jobs) == dead.jobs

    assert f"cancelled {' '.join(dead.jobs)}" in say("clean")
    wait_until(lambda: not route.live(dead.jobs))
    assert route.live(alive.jobs) == alive.jobs
    assert list(listed(say)) == [os.path.basename(alive.folder)]


@on(LOCAL, SGE, SLURM)
def test_an_id_that_another_job_has_now_is_left_alone(route, start, say):
    other, dead = start(), start()
    dead.abandon()
    memory = dead.record["route"]
    if route is LOCAL:
        theirs = other.record["route"]["processes"]
        memory = {"processes": {job: [pid, began - 1] for job, (pid, began) in theirs.items()}}
    # The driver's own number has been used again too.
    driver = {**dead.record["driver"], "pid": os.getpid(), "started": 1.0}
    dead.rewrite(jobs=other.jobs, route=memory, driver=driver)
    assert other.jobs[0] not in say("clean")
    assert route.live(other.jobs) == other.jobs
    assert not os.path.exists(dead.folder)


@on(SLURM)
def test_a_driver_that_cannot_be_seen_is_left_alone(route, start, say):
    dead = start()
    dead.abandon()
    for elsewhere in ({"host": "another-login-node"}, {"pid_namespace": "pid:[1]"}):
        dead.rewrite(driver=dead.record["driver"] | elsewhere)
        assert "cannot be seen from here" in say("jobs")
        assert "left alone" in say("clean")
        assert route.live(dead.jobs) == dead.jobs


@on(SLURM)
def test_a_driver_is_alive_although_the_clock_was_set(route, start, say):
    alive = start()
    alive.rewrite(driver=alive.record["driver"] | {"started": 1.0})
    assert "No pool here is abandoned" in say("clean")
    assert route.live(alive.jobs) == alive.jobs


@on(SLURM)
def test_the_record_outlasts_an_outage(here, route, start, say):
    dead = start()
    dead.abandon()
    record.remove_all_but_record(dead.folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(here))
        assert "could not be asked" in say("jobs", status=1)
        assert "not cleaned" in say("clean", status=1)
    say("clean")
    wait_until(lambda: not route.live(dead.jobs))


def test_jobs_shows_the_progress_of_a_map(here, say):
    assert "no pools" in say("jobs")
    with running(*COMMAND, "map", "--backend=local", "-P1", "sleep", "0", "0", "600") as process:
        wait_until(lambda: "sleep: 2 of 3 items" in say("jobs"), timeout=120)
        text = say("jobs")
        assert f"process {process.pid} on" in text
        assert "1 running" in text


def test_what_is_not_a_pool_is_left_alone(here, say):
    for name, text in {"torn": "{", "newer": '{"format": 2}', "bare": '{"format": 1}'}.items():
        (here / "shared" / name).mkdir(parents=True)
        (here / "shared" / name / "jobs.json").write_text(text)
    (here / "shared" / "notes.txt").touch()
    assert "No pool here is abandoned" in say("clean")
    assert len(list((here / "shared").iterdir())) == 4
