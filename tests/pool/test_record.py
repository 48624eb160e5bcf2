"""The record of a run, as `drmaapool report` and `load_report` give it."""

import dataclasses
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

import drmaapool
from drmaapool.cli import main
from drmaapool.pool import tallies
from drmaapool.pool.record import runs, writer
from tests.cli.running import drmaapool as command_line
from tests.drivers import Driver, lacking
from tests.pool.functions import wait_for
from tests.routes import SLURM, on
from tests.scripts import write_script
from tests.systems import wait_until

STORED = Path(__file__).parents[1] / "formats/record_1"

KILLED = """
    import os, sys, time
    import drmaapool

    def analyse(path):
        number = int(path[5:7])
        if number == 79:
            time.sleep(600)
        if number == 3:
            time.sleep(0.5)
        if number < 50 and number != 3:
            print("reading", path)
            raise ValueError(f"{path} has no header")
        if number == 60:
            os.abort()
        return number

    with drmaapool.Pool(2, backend="slurm", memory="500MB") as pool:
        pool.map(abs, range(1000))
        pool.map(analyse, [f"data/{number:02}.fits" for number in range(80)], errors="return")
"""


@pytest.fixture
def records(here, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(here / "state"))
    return here / "state/drmaapool"


@pytest.fixture
def report(capsys):
    """Runs the command in this process, and returns what it printed."""

    def report(*words, status=0):
        assert main(["report", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return report


def stored_copy(records, name, **changes):
    folder = shutil.copytree(STORED, records / name, copy_function=shutil.copyfile)
    head, rest = (folder / "summary.jsonl").read_text().split("\n", 1)
    head = json.dumps(json.loads(head) | {"name": name} | changes)
    (folder / "summary.jsonl").write_text(f"{head}\n{rest}")
    return folder


def check_killed_run(run, report):
    loaded = drmaapool.load_report(run)
    assert (loaded.run.state, loaded.done, loaded.failed) == ("killed", 1029, 50)
    first, second = loaded.maps
    assert (first.function, first.state, first.done) == ("abs", "finished", 1000)
    assert (second.state, second.total, second.done, second.failed) == ("killed", 80, 29, 50)
    headers, crashes = second.errors
    assert (headers.type, headers.count, crashes.count) == ("ValueError", 49, 1)
    hosts = {job.id: job.host for job in loaded.jobs}
    for failure in headers.failures:
        assert failure.item == f"data/{failure.index:02}.fits"
        assert (type(failure.error), failure.host) == (ValueError, hosts[failure.job])
        assert failure.output == f"reading {failure.item}\n"
        assert "in analyse" in str(failure.error.__cause__)
    assert type(crashes.failures[0].error) is drmaapool.ItemCrashed
    assert crashes.failures[0].error.signal == 6
    assert 0.5 <= next(slow.seconds for slow in second.slowest if slow.item == "data/03.fits") < 60
    assert loaded.usage[0].asked == drmaapool.Resources(memory="500MB")
    assert all(use.peak_memory > 1e6 for use in loaded.job_usage.values())
    assert set() < loaded.job_usage.keys() <= hosts.keys()
    text = report(run)
    assert "Its driver was killed" in text
    assert "80 in all: 29 done, 50 failed, 1 unfinished" in text
    assert all(f"('{failure.item}') in job {failure.job}" in text for failure in loaded.failures)
    assert text.count("Traceback (most recent call last)") == 1
    everything = report(run, "--all")
    assert everything.count("Traceback (most") == everything.count("reading data/") == 49
    document = json.loads(report(run, "--json"))
    assert (document["format"], document["run"]["state"]) == (1, "killed")
    assert document["maps"][1]["errors"][1]["failures"][0]["value"] == "data/60.fits"
    return loaded


@on(SLURM)
def test_the_record_outlasts_a_killed_driver(route, here, records, report):
    driver = Driver(here, KILLED)
    try:
        driver.wait_for(lambda: [(r.done, r.failed) for r in runs.recent_runs()] == [(1029, 50)])
        driver.wait_for(lambda: len(drmaapool.load_report().failures) == 50)
        assert "still runs" in command_line("report").stdout
    finally:
        driver.close()
    (folder,) = records.iterdir()
    killed = check_killed_run(folder.name, report).maps[1]
    assert [each.item for each in killed.running] == ["data/79.fits"]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (records, folder, *folder.iterdir())}
    assert modes == {0o700, 0o600}
    (log,) = here.glob("drmaapool-logs/*/driver.log")
    assert (
        len(re.findall(r"Item \d+ \('data/\d\d.fits'\) of analyse failed", log.read_text())) == 20
    )
    assert log.read_text().count(f"`drmaapool report {folder.name}` lists them") == 1
    assert report(log) == report(log.parent) == report()


@on(SLURM)
def test_a_script_run_is_found_by_its_job_and_its_log(route, here, records, report):
    text = """
        import drmaapool
        for function in (abs, str):
            with drmaapool.Pool(backend="inline") as pool:
                pool.apply(function, [1])
    """
    done = command_line("run", "--backend=slurm", "--follow", write_script(here, text))
    assert done.returncode == 0, done.stdout + done.stderr
    job, log = re.match(r"job: (.+)\nlog: (.+)\n", done.stdout).groups()
    _, first = runs.recent_runs()
    stored_copy(records, "20990101-000000-abcdef", started=time.time())
    assert report(job) == report(log) == report(Path(log).stem)
    assert "single calls of str: finished" in report(job)
    assert f"{first.name}  ended    1 done  script.py" in report(job)


def test_the_item_that_hung_is_named_after_its_pool_is_terminated(records, report):
    with drmaapool.Pool(1, backend="local") as pool:
        pool.map_async(time.sleep, [0, 600, 0], chunksize=1)
        wait_until(lambda: [e.item for each in pool.report().maps for e in each.running] == [600])
    assert re.search(r"Last seen running:\n +[\d.]+s  item 1 \(600\) in job", report())
    assert json.loads(report("--json"))["maps"][0]["running"][0]["value"] == 600


def test_a_record_of_format_1_still_opens(report):
    check_killed_run(STORED, report)


@pytest.mark.parametrize("name", ["summary.jsonl", "failures.jsonl"])
def test_a_file_that_is_cut_off_anywhere_is_read(records, report, name):
    path = stored_copy(records, "20260101-000000-abcdef") / name
    whole = path.read_bytes()
    for size in range(0, len(whole), len(whole) // 23):
        path.write_bytes(whole[:size])
        loaded = drmaapool.load_report()
        kept = max(0, whole[: size + 1].count(b"\n") - 1) if name == "failures.jsonl" else 50
        assert (loaded.failed, len(loaded.failures)) == (50, kept)
        assert "49 failed with ValueError" in report()


def test_runs_are_named_as_users_type_them(records, report):
    assert "No run has left a record" in report(status=2)
    assert "No run has left a record" in report("--list")
    names = ["20260101-090000-aaaaaa", "20260102-090000-bbbbbb", "20260102-100000-cccccc"]
    folders = [stored_copy(records, name, started=at) for at, name in enumerate(names)]
    assert [line.split()[0] for line in report("--list").splitlines()] == names
    assert [run["name"] for run in json.loads(report("--list", "--json"))["runs"]] == names
    assert report().startswith(f"Run {names[2]}")
    for word in (names[0], "20260101", "aaa", folders[0], folders[0] / "failures.jsonl"):
        assert report(word).startswith(f"Run {names[0]}")
    assert "fits 2 runs" in report("20260102", status=2)
    assert "`drmaapool report --list`" in report("4711", status=2)
    assert "Upgrade" in report(stored_copy(records, "20260103-000000-dddddd", format=2), status=2)


def test_a_driver_on_another_host_is_judged_by_its_last_write(records):
    folder = stored_copy(records, "20260101-000000-abcdef", host="far", updated=time.time() - 90)
    assert drmaapool.load_report(folder).run.state == "running"


def test_the_loaded_report_is_the_pools(records, report):
    class Custom(LookupError):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    class Unprintable:
        def __repr__(self):
            raise RuntimeError

    def fail(item):
        if item == "custom":
            raise Custom(1, 2)
        return open(item) if isinstance(item, Path) else {}[str(item)]

    def nap(number):
        if number in (5, 150_000):
            time.sleep(1 if number > 5 else 0.3)

    plain = ["custom", Path("no\udcff"), (1, {"a": [b"\0", None]}), "\x1b[2J", -1.5]
    others = ["x" * 10**6, range(3), float("nan"), Unprintable()]
    with drmaapool.Pool(1, backend="local") as pool:
        pool.map(fail, plain + others, errors="return")
        pool.map(nap, range(200_000))
        slowest = {slow.item: slow.seconds for slow in pool.report().maps[1].slowest}
        with pytest.raises(ValueError, match="invalid literal"):
            pool.map(int, ["x", "1"])
        for number in range(3):
            pool.apply(abs, [number])
        pool.map(lambda text: sys.exit(text), ["\x1b[2J"], errors="return")
    live, loaded = pool.report(), drmaapool.load_report()
    assert slowest[150_000] >= 1
    for name in ("run", "done", "failed", "retried", "usage", "job_usage", "timeline"):
        assert getattr(loaded, name) == getattr(live, name)
    assert [(j.id, j.state, j.resources) for j in loaded.jobs] == [
        (j.id, "done", j.resources) for j in live.jobs
    ]
    assert [dataclasses.replace(each, errors=()) for each in loaded.maps] == [
        dataclasses.replace(each, errors=()) for each in live.maps
    ]
    assert [(each.state, each.maps, each.done) for each in loaded.maps[1:4]] == [
        ("finished", 1, 200_000),
        ("stopped", 1, 0),
        ("finished", 0, 3),
    ]
    assert loaded.maps[2].reason.startswith("ValueError: invalid literal")
    assert "11 failed, a map stopped early" in report("--list")
    items = [failure.item for failure in loaded.failures]
    assert items[:5] == plain
    assert (len(items[5]) <= 2000, items[6:8]) == (True, ["range(0, 3)", "nan"])
    for mine, theirs in zip(loaded.failures[:5], live.failures, strict=False):
        assert type(mine.error).__name__ == type(theirs.error).__name__
        assert str(mine.error) == str(theirs.error)
        assert str(mine.error.__cause__) == str(theirs.error.__cause__)
    assert isinstance(loaded.failures[0].error, LookupError)
    assert isinstance(loaded.failures[1].error, FileNotFoundError)
    assert type(loaded.failures[2].error) is KeyError
    assert "\x1b" not in report() + report("--all")
    assert json.loads(report("--json"), parse_constant=pytest.fail)["failed"] == 11
    assert sum(path.stat().st_size for path in records.glob("*/*")) < 100_000


def test_a_loaded_failure_is_rerun_as_it_was_called(records):
    with drmaapool.Pool(backend="inline") as pool:
        pool.map(lambda text: int(text), ["x"], errors="return")
        pool.starmap(divmod, [(1, 0)], errors="return")
        pool.apply_async(divmod, (2, 0)).wait()
        pool.apply_async(int, ("z",), {"base": 2}).wait()
        pool.map(int, [range(3)], errors="return")
        pool.map(time.sleep, [0, 0.02])
    loaded = drmaapool.load_report()
    assert [each.rerun(lambda *args: args) for each in loaded.failures[:3]] == [
        ("x",),
        (1, 0),
        (2, 0),
    ]
    for failure in loaded.failures[3:]:
        with pytest.raises(drmaapool.ConfigError, match="does not hold its item"):
            failure.rerun(int)
    assert "in <lambda>" in str(loaded.failures[0].error.__cause__)
    assert loaded.maps[-1].slowest[0].item == 0.02


def test_very_many_failures_and_maps_are_counted_in_bounded_room(records, report, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_FAILURES", 200)
    monkeypatch.setattr(tallies, "_MOST_MAPS", 3)
    with drmaapool.Pool(backend="inline") as pool:
        pool.map(lambda x: 1 / 0 if x < 2990 else [][x], range(3000), errors="return")
        for _ in range(10):
            pool.map(abs, range(5))
    first, *rest = drmaapool.load_report().maps
    groups = [(group.type, group.count, len(group.failures)) for group in first.errors]
    assert groups == [("ZeroDivisionError", 2990, 200), ("IndexError", 10, 3)]
    assert [(each.maps, each.done) for each in rest] == [(1, 5), (1, 5), (8, 40)]
    assert "and 100 more, which --all shows\n    2,790 more are only counted" in report()


def test_old_records_are_pruned(records, monkeypatch):
    def aged(name, seconds):
        folder = stored_copy(records, name)
        for path in folder.iterdir():
            os.utime(path, (time.time() - seconds,) * 2)
        return folder

    def left():
        return [folder.exists() for folder in folders]

    day = 24 * 3600
    ages = [60, 120, day, 2 * day, 29 * day, 31 * day]
    folders = [aged(f"20260101-00000{at}-abcdef", age) for at, age in enumerate(ages)]
    mine = aged("kept-by-hand", 99 * day)
    with drmaapool.Pool(backend="inline") as pool:
        pool.map(abs, [])
    assert left() == [True] * 5 + [False]
    monkeypatch.setattr(runs, "_KEPT_RUNS", 4)
    runs.prune(str(records))
    assert left() == [True] * 3 + [False] * 3
    monkeypatch.setattr(runs, "_KEPT_BYTES", 1)
    runs.prune(str(records))
    assert (left(), mine.exists()) == ([True] * 2 + [False] * 4, True)


def test_a_file_that_hangs_stops_no_map(records, monkeypatch):
    monkeypatch.setattr(writer, "_CLOSE_WAIT", 0.1)
    with drmaapool.Pool(1, backend="local") as pool:
        pipe = Path(pool.report().run.path, "failures.jsonl")
        pipe.parent.mkdir(parents=True)
        os.mkfifo(pipe)
        for _ in range(2):
            assert pool.map(int, ["x", "1"], errors="return")[1] == 1
            wait_until(pipe.with_name("summary.jsonl").exists)
    assert pool._engine.recorder._writer._thread.is_alive()
    pipe.read_bytes()


def test_a_full_disk_stops_no_map_and_loses_no_failure(here, records):
    unshare = ("unshare", "--user", "--map-root-user", "--mount")
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        lacking("user namespaces")
    text = """
        import contextlib, logging, os, subprocess
        import drmaapool
        from tests.systems import wait_until

        os.mkdir("state")
        subprocess.run("mount -t tmpfs -o size=1m tmpfs state".split(), check=True)
        warnings = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: warnings.append(record.getMessage())
        logging.getLogger("drmaapool").addHandler(handler)
        with open("state/filler", "wb") as file:
            file.write(bytes(1000 * 1024))
        with drmaapool.Pool(1, backend="local") as pool:
            pool.map(int, ["x"] * 500, errors="return")
            wait_until(lambda: warnings)
            assert pool.map(abs, [-1]) == [1]
            os.remove("state/filler")
        (warning,) = warnings
        assert "No space left on device" in warning
        assert sorted(f.index for f in drmaapool.load_report().failures) == list(range(500))
    """
    driver = Driver(here, text, python=(*unshare, sys.executable))
    try:
        driver.finish()
    finally:
        driver.close()


def test_single_calls_that_never_ended_are_not_reported_as_done(here):
    with drmaapool.Executor(1, backend="local") as executor:
        first = executor.submit(wait_for, here / "go")
        assert executor.submit(wait_for, "cancelled").stop()
        executor.submit(wait_for, "never")
        (here / "go").touch()
        first.result()
        wait_until(lambda: [e.item for e in executor.report().maps[0].running] == [("never",)])
        executor.terminate_workers()
    (calls,) = drmaapool.load_report(executor.report().run.name).maps
    assert (calls.state, calls.total, calls.done, calls.failed) == ("stopped", 3, 1, 0)
    assert "terminated" in calls.reason
    assert [each.item for each in calls.running] == [("never",)]
