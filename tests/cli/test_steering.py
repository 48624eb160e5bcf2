"""``drmaapool jobs``, ``logs``, ``resize`` and ``stop`` on drivers in other processes."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

import drmaapool
from drmaapool.cli import main
from drmaapool.jobs import requests
from drmaapool.submit import record
from tests.cli.running import COMMAND, flags, running
from tests.pool.functions import wait_for
from tests.routes import SLURM, on
from tests.scripts import write_script
from tests.systems import wait_until

# An item ends when a file of its name exists. The script survives the stop, and tries again.
STUDY = """
import json, os, sys, time, drmaapool

def analyse(name):
    print("working on", name, flush=True)
    if name.startswith("bad"):
        raise ValueError("no header in \\x1b[31m" + name + "\\nIts first bytes are zeros.")
    while not os.path.exists(name):
        time.sleep(0.05)
    return name.upper()

names = ["bad.dat", *(f"{n}.dat" for n in range(1, 9))]
with drmaapool.Pool(1, log_dir="logs", retries=0, **json.loads(sys.argv[1])) as pool:
    try:
        pool.map(analyse, names, chunksize=1, checkpoint="stored", errors="return")
    except drmaapool.RunStopped as error:
        print("results:", sorted(error.results), flush=True)
    for again in (lambda: pool.map(abs, [1]), lambda: drmaapool.Pool(1, backend="local")):
        try:
            again()
        except drmaapool.RunStopped:
            print("refused")
"""
# The slow pool's item ends when `go` exists. The script waits for the other pool, or for a new one.
TWO_POOLS = """
import sys, time, drmaapool
from tests.pool.functions import wait_for

with drmaapool.Pool(1, backend="local") as slow, drmaapool.Pool(1, backend="local") as quick:
    slow.map_async(wait_for, ["go", "never"], chunksize=1, checkpoint="stored")
    result = quick.map_async(time.sleep, [0.05] * 100_000)
    while sys.argv[1] == "new pool":
        drmaapool.Pool(1, backend="inline").terminate()
        time.sleep(0.2)
    result.get()
"""
WITHOUT_A_POOL = """
import os, time
print("thinking")
while not os.path.exists("go"):
    time.sleep(0.05)
import drmaapool
drmaapool.Pool(1, backend="local")
"""


@pytest.fixture(autouse=True)
def _own_records(here, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(here / "state"))


@pytest.fixture
def say(capfd):
    def run(*words, status=0):
        assert main(words) == status
        return "".join(capfd.readouterr())

    return run


@pytest.fixture
def submit(here, route, say):
    """Submit a script with `drmaapool run`, and return its job's id."""
    jobs = []

    def submit(text, *words, arguments=()):
        said = say("run", *flags(route), *words, str(write_script(here, text)), *arguments)
        jobs.append(said.split()[1])
        return jobs[-1]

    yield submit
    for job in route.live(jobs):
        route.cancel(job)


def listing(say):
    return json.loads(say("jobs", "--json"))


def pool_when(say, condition):
    """The one pool's entry, once it meets the condition."""

    def found():
        return next((p for p in listing(say)["pools"] if p["updated"] and condition(p)), None)

    return wait_until(found, timeout=120)


def running_items(pool):
    return [each["item"] for each in pool["running"]]


@on(SLURM)
def test_a_run_is_watched_resized_and_stopped(here, route, say, submit):
    job = submit(STUDY, "--resubmit=3", "--walltime=10m", arguments=[json.dumps(route.options)])
    pool = pool_when(say, lambda pool: running_items(pool) == ["'1.dat'"] and pool["jobs"])
    (first,), text = [each["id"] for each in pool["jobs"]], say("jobs")
    assert text.count(f"script:  {here}/script.py ") == 2
    assert f"logs:    {here}/logs\n" in text
    assert re.search(r"analyse: 1 of 9 items, 1 failed, [\d.]+ items/\w+, \d+ \w+ left", text)
    assert re.search(rf"running: analyse item 1 \('1.dat'\), for \d+ s in job {first} on n1", text)
    assert re.search(
        rf"item 0 \('bad.dat'\).*{first} on n1: ValueError: .*\\x1b\[31mbad.dat\n", text
    )

    with running(*COMMAND, "logs", "--follow") as follower:
        assert "the ceiling is now 3" in say("resize", "3")
        pool = pool_when(say, lambda pool: len(pool["running"]) == len(pool["jobs"]) == 3)
        jobs = [each["id"] for each in pool["jobs"]]
        say("resize", pool["name"][-6:], "2")
        for name in ("1.dat", "2.dat", "3.dat"):
            (here / name).touch()
        pool_when(say, lambda pool: sorted(running_items(pool)) == ["'4.dat'", "'5.dat'"])
        wait_until(lambda: len(route.live(jobs)) == 2)

        assert "will not be resubmitted" in say("stop", job)
        pool_when(say, lambda pool: pool["stopping"] and pool["maps"][0]["seconds_left"] is None)
        assert listing(say)["runs"][0]["stopping"]
        assert "is stopping" in say("resize", "5", status=1)
        (here / "4.dat").touch()
        wait_until(lambda: len(route.live(jobs)) == 1)
        (here / "5.dat").touch()
        followed = follower.communicate(timeout=120)[0]
    wait_until(lambda: not route.live([job, *jobs]))
    assert not os.listdir(here / "shared")
    assert len(list(drmaapool.Checkpoint(here / "stored").results())) == 5
    for text in (followed, say("logs"), say("logs", job)):
        assert "results: [0, 1, 2, 3, 4, 5]\n" in text
        assert text.count("refused\n") == 2
        assert "set the ceiling to 3" in text
        assert sorted(re.findall(r"^working on (\w+)", text, re.MULTILINE)) == [*"12345", "bad"]
    text = say("logs", pool["name"], "--job", first)
    assert "working on bad.dat\nworking on 1.dat\n" in text
    assert "==>" not in text
    assert say("logs", "--job", first, "-n1").count("\n") == 1
    assert "no log of a job '1'" in say("logs", "--job=1", status=1)
    assert re.search(rf"no pools.*{pool['name']}.*drmaapool report", say("jobs"), re.DOTALL)


@on(SLURM)
def test_a_queued_run_is_listed_and_stop_cancels_it(here, route, say, submit):
    job = submit(WITHOUT_A_POOL, f"--native={route.hold}")
    with running(*COMMAND, "jobs", "--watch") as watcher:
        lines = iter(watcher.stdout.readline, "")
        assert any(re.search(rf"1 pending \(JobHeldUser.*: {job}", line) for line in lines)
        assert "no pool to resize" in say("resize", "2", status=1)
        assert f"cancelled job {job}" in say("stop")
        assert any("no pools" in line for line in lines)
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(60) == 0
    wait_until(lambda: not route.live([job]))
    assert "cancelled the job while it was queued" in say("logs")


def test_stopping_a_runs_pool_stops_the_run(here, say):
    script = write_script(
        here, f"import drmaapool; p = drmaapool.Pool(1, backend='local'){WITHOUT_A_POOL}"
    )
    say("run", "--backend=local", str(script))
    try:
        name = pool_when(say, lambda pool: pool["run"])["name"]
        assert "will not be resubmitted" in say("stop", name)
        wait_until(lambda: listing(say)["runs"][0]["stopping"])
    finally:
        (here / "go").touch()
    assert "RunStopped: The run was stopped by `drmaapool stop`" in say("logs", "--follow")


def test_a_stopped_run_is_not_resubmitted(here, say):
    script = write_script(here, WITHOUT_A_POOL)
    say("run", "--backend=local", "--walltime=8s", "--resubmit=50", str(script))
    try:
        wait_until(lambda: "thinking" in say("logs"))
        assert "Its script goes on" in say("stop")
        assert "The run was stopped, so" in say("logs", "--follow")
    finally:
        (here / "go").touch()


def test_a_driver_on_another_host_answers_unless_it_is_suspended(here, say):
    with running(sys.executable, write_script(here, STUDY), '{"backend": "local"}') as driver:
        folder = here / "shared" / pool_when(say, lambda pool: pool["failures"])["name"]
        found = record.read(folder)
        record.write(folder, found | {"driver": found["driver"] | {"host": "login2"}})
        assert "on login2 cannot be seen from here; it last wrote" in say("jobs")
        process = psutil.Process(driver.pid)
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        assert "did not acknowledge within 1s" in say("stop", "--timeout=1s", status=1)
        assert not list(folder.glob("*.request"))
        process.resume()
        pool_when(say, lambda pool: running_items(pool) == ["'1.dat'"])
        assert "is stopping" in say("stop")
        pool_when(say, lambda pool: pool["stopping"])
        (here / "1.dat").touch()
        assert driver.communicate(timeout=120)[0].endswith("results: [0, 1]\nrefused\nrefused\n")


@pytest.mark.parametrize("waits_for", ["map", "new pool"])
def test_a_stop_waits_for_the_running_items_of_all_the_script_s_pools(here, say, waits_for):
    with running(sys.executable, write_script(here, TWO_POOLS), waits_for) as driver:
        say("stop", pool_when(say, lambda pool: running_items(pool) == ["'go'"])["name"])
        pool_when(say, lambda pool: pool["stopping"] and not pool["jobs"])
        (here / "go").touch()
        assert "RunStopped" in driver.communicate(timeout=120)[1]
    assert [item for item, _ in drmaapool.Checkpoint(here / "stored").results()] == ["go"]


def test_at_a_prompt_only_the_named_pool_stops(here, say, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert "no live pool" in say("stop", status=1)
    with (
        drmaapool.Executor(1, backend="local", prologue="sleep 600") as waiting,
        drmaapool.Pool(1, backend="local") as other,
    ):
        future = waiting.submit(wait_for, here / "never")
        name = pool_when(say, lambda pool: pool["jobs"])["name"]
        for words in (["stop"], ["resize", "2"], ["logs"]):
            assert f"several live pools. Name one of: {min(os.listdir('shared'))}" in say(
                *words, status=2
            )
        assert "no pool or run 'nope'" in say("stop", "nope", status=2)
        assert "N=" in say("resize", name, "0", status=2)
        say("stop", name)
        assert isinstance(future.exception(60), drmaapool.RunStopped)
        wait_until(lambda: waiting.status().state == "closed")
        with pytest.raises(drmaapool.RunStopped):
            waiting.submit(abs, 1)
        say("resize", "7")
        wait_until(lambda: other.status().max_workers == 7)
        drmaapool.Pool(1, backend="local").terminate()
    assert "has no logs left" in say("logs", name, status=1)


def test_only_a_sound_request_of_the_owner_is_taken(here):
    good = {"format": 1, "action": "resize", "workers": 3}
    changes = [{"format": 2}, {"action": "restart"}, {"workers": 0}, {"workers": "3"}]
    texts = [*(json.dumps(good | change) for change in changes), "[]", "{", json.dumps(good)]
    for number, text in enumerate(texts):
        (path := here / f"{number}.request").write_text(text)
        path.chmod(0o600)
    path.chmod(0o666)
    assert not list(requests.take(str(here)))
    path.chmod(0o600)
    assert list(requests.take(str(here))) == [requests.Request("resize", 3)]
    assert not list(requests.take(str(here)))


def test_a_stopped_map_prints_the_outputs_that_waited_for_an_earlier_item(here, say):
    command = "touch {}.started; until [ -e {} ]; do sleep 0.05; done; echo {}"
    words = "map", "--checkpoint=stored", "--processes=1", command
    (here / "c").touch()
    say(*words, "--backend=inline", "c")
    with running(*COMMAND, *words, "--backend=local", "a", "b", "c") as process:
        wait_until((here / "a.started").exists)
        say("stop")
        pool_when(say, lambda pool: pool["stopping"])
        (here / "a").touch()
        out, err = process.communicate(timeout=60)
    assert (out.split(), process.returncode) == (["a", "c"], 1)
    assert "The run was stopped" in err
