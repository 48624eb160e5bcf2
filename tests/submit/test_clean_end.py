"""However the driver or the helper ends, no job, process or key is left."""

import json
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from drmaapool.backends import Unavailable
from tests.submit.submitting import PATIENT, ROUTES
from tests.systems import is_alive, wait_until

HOLD_THE_ANSWER = 'real "$@" > answer; until [ -e go ]; do sleep 0.1; done; cat answer'
DOWN = '[ -e down ] || { real "$@"; exit; }; echo tried >> tries; echo no contact >&2; exit 1'
SUBMIT_COMMANDS = [("sge-commands", "qsub"), ("slurm-commands", "sbatch")]


@pytest.fixture
def start_driver(place):
    drivers = []

    def start_driver(route, **timeouts):
        backend, via = place.use(route)
        options = {
            "via": via,
            "environ": place.environ,
            "folder": str(place.folder),
            "discard": [str(place.logs)],
            "timeouts": PATIENT._replace(**timeouts),
        }
        orders = place.root / "orders"
        orders.write_bytes(pickle.dumps((backend, place.request(count=2), options)))
        driver = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("driver.py"), orders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A test run in the background or under nohup would hand these on as ignored.
            preexec_fn=lambda: [
                signal.signal(n, signal.SIG_DFL) for n in (signal.SIGHUP, signal.SIGINT)
            ],
        )
        drivers.append(driver)
        return driver

    yield start_driver
    for driver in drivers:
        with driver:
            driver.kill()


def submitted(driver):
    ids = driver.stdout.readline().split()
    assert len(ids) == 2, ids
    return ids


def ask(driver, order):
    print(order, file=driver.stdin, flush=True)
    return driver.stdout.readline().strip()


def kill_helper(place):
    """Kill the helper, and wait until another has taken over without being called for."""
    pid = place.record()["helper_pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: place.record()["helper_pid"] != pid)


def take_slurm_down(place):
    for command in ("sbatch", "squeue", "scancel"):
        place.wrap(command, DOWN)
    (place.root / "down").touch()


@pytest.mark.parametrize(
    ("route", "name"),
    [(route, "SIGKILL") for route in ROUTES]
    + [("local", name) for name in ("SIGHUP", "SIGTERM", "SIGINT")],
)
def test_a_signal_to_the_drivers_group(place, start_driver, route, name):
    driver = start_driver(route)
    submitted(driver)
    assert place.queued()
    os.killpg(driver.pid, signal.Signals[name])
    place.wait_until_clean()


def test_the_driver_exits_without_closing(place, start_driver):
    driver = start_driver("local")
    submitted(driver)
    assert driver.communicate()[0] == ""
    place.wait_until_clean()


@pytest.mark.parametrize(("route", "command"), SUBMIT_COMMANDS)
def test_the_driver_is_killed_during_a_submission(place, start_driver, route, command):
    place.use(route)
    place.wrap(command, HOLD_THE_ANSWER)
    driver = start_driver(route)
    wait_until(place.queued)
    driver.kill()
    driver.communicate()  # This would hang if the helper held the driver's pipes.
    (place.root / "go").touch()
    place.wait_until_clean()


def test_a_forked_child_neither_cancels_jobs_nor_keeps_them(place, start_driver):
    driver = start_driver("local")
    submitted(driver)
    assert ask(driver, "fork and close") == "closed"
    assert ask(driver, "count running") == "2"
    child = int(ask(driver, "fork and stay"))
    try:
        driver.kill()
        place.wait_until_clean()
        assert is_alive(child)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_helper_that_gets_sigterm_serves_until_the_driver_goes(place, start_driver):
    driver = start_driver("local")
    submitted(driver)
    helper = place.record()["helper_pid"]
    os.kill(helper, signal.SIGTERM)
    assert ask(driver, "count running") == "2"
    assert place.record()["helper_pid"] == helper
    driver.terminate()
    place.wait_until_clean()


def test_kept_logs_stay(place, start_driver):
    driver = start_driver("local")
    submitted(driver)
    ask(driver, "keep and die")
    wait_until(lambda: not place.folder.exists())
    assert place.logs.exists()


@pytest.mark.parametrize("route", ROUTES)
def test_a_new_helper_takes_over_the_jobs(place, start_driver, route):
    driver = start_driver(route)
    submitted(driver)
    wait_until(lambda: ask(driver, "count running") == "2")
    kill_helper(place)
    assert ask(driver, "count running") == "2"
    driver.kill()
    place.wait_until_clean()


@pytest.mark.parametrize(("route", "command"), SUBMIT_COMMANDS)
def test_the_helper_is_killed_during_a_submission(place, route, command):
    submitter = place.open(route)
    place.wrap(command, HOLD_THE_ANSWER)
    with ThreadPoolExecutor(1) as threads:
        lost = threads.submit(submitter.submit, place.request(count=2))
        wait_until(place.queued)
        kill_helper(place)
        (place.root / "go").touch()
        assert isinstance(lost.exception(), Unavailable)
    wait_until(lambda: not place.queued())


@pytest.mark.parametrize("kills", [2, 3])
def test_a_query_is_repeated_for_up_to_three_helpers(place, kills):
    submitter = place.open("slurm-commands")
    ids = submitter.submit(place.request())
    place.wrap("squeue", 'echo asked >> tries; until [ -e go ]; do sleep 0.1; done; real "$@"')
    with ThreadPoolExecutor(1) as threads:
        query = threads.submit(submitter.status, ids)
        try:
            for count in range(1, kills + 1):
                wait_until(lambda count=count: len(place.read("tries").split()) == count)
                kill_helper(place)
        finally:
            (place.root / "go").touch()
        if kills == 3:
            assert isinstance(query.exception(), Unavailable)
        else:
            assert list(query.result()) == ids


@pytest.mark.parametrize(
    ("then", "timeouts"), [("echo '<html>'", {}), ("sleep 600", {"command": 8})]
)
def test_a_lost_answer_leaves_no_stray(place, then, timeouts):
    submitter = place.open("slurm-commands", **timeouts)
    wanted = submitter.submit(place.request())
    place.wrap("sbatch", f'real "$@" > answer; {then}')
    with pytest.raises(Unavailable):
        submitter.submit(place.request(count=2))
    wait_until(lambda: len(place.record()["jobs"]) == 3 and place.queued() == wanted)


def test_a_search_that_fails_does_not_hold_up_cancelling(place):
    submitter = place.open("slurm-commands")
    ids = submitter.submit(place.request())
    place.wrap("sbatch", "echo nonsense")
    place.wrap("squeue", "echo tried >> tries; exit 1")
    with pytest.raises(Unavailable):
        submitter.submit(place.request())
    place.read("tries")
    submitter.cancel(ids)
    wait_until(lambda: not place.queued())


def test_ctrl_c_during_a_submission_leaves_no_stray(place):
    def interrupt():
        wait_until(place.queued)
        os.kill(os.getpid(), signal.SIGUSR1)

    submitter = place.open("slurm-commands")
    place.wrap("sbatch", HOLD_THE_ANSWER)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt):
        threads.submit(interrupt)
        submitter.submit(place.request())
    signal.signal(signal.SIGUSR1, before)
    (place.root / "go").touch()
    wait_until(lambda: not place.queued())


def test_grid_engines_session_finds_jobs_whose_ids_were_lost(place):
    submitter = place.open("sge-drmaa")
    for command in ("qsub", "qstat", "qdel"):
        place.wrap(command, "exit 127")
    request = place.request()
    submitter.forget(submitter.submit(request))
    wait_until(lambda: not place.record()["jobs"])
    # The record as it stands when the helper dies just before the answer.
    record = {**place.record(), "unanswered": [vars(request)]}
    (place.folder / "jobs.json").write_text(json.dumps(record))
    kill_helper(place)
    assert place.queued()
    submitter.close()
    wait_until(lambda: not place.queued())
    place.wait_until_clean()


def test_cancel_outlasts_an_outage(place):
    submitter = place.open("slurm-commands")
    ids = submitter.submit(place.request())
    take_slurm_down(place)
    submitter.cancel(ids)
    place.read("tries")
    with pytest.raises(Unavailable, match="no contact"):
        submitter.status(ids)
    (place.root / "down").unlink()
    wait_until(lambda: not place.queued())


def test_close_in_an_outage_removes_the_keys_and_goes_on_trying(place):
    submitter = place.open("slurm-commands")
    ids = submitter.submit(place.request())
    take_slurm_down(place)
    submitter.close()
    assert not place.key.exists()
    assert place.record()["jobs"] == ids == place.queued()
    kill_helper(place)
    submitter.close()
    (place.root / "down").unlink()
    place.wait_until_clean()


def test_the_record_stays_when_the_batch_system_never_comes_back(place, start_driver):
    driver = start_driver("slurm-commands", linger=0)
    ids = submitted(driver)
    started = psutil.Process(driver.pid).create_time()
    try:
        take_slurm_down(place)
        driver.kill()
        wait_until(lambda: not is_alive(place.record()["helper_pid"]))
        record = place.record()
    finally:
        subprocess.run(["scancel", *ids], check=True)
    assert os.listdir(place.folder) == ["jobs.json"]
    assert (record["format"], record["backend"], record["jobs"]) == (1, "slurm", ids)
    assert record["driver"] == {
        "pid": driver.pid,
        "pid_namespace": os.readlink("/proc/self/ns/pid"),
        "host": os.uname().nodename,
        "started": pytest.approx(started, abs=2),
    }
