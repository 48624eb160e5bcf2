"""An item that goes wrong is that item's error, and no other's."""

import ctypes
import os
import signal
import threading

import pytest

import drmaapool
from tests.pool import functions as f
from tests.pool.outcomes import alive
from tests.systems import wait_until


def one_among_many(pool, function, odd_item=None, **options):
    """Map so that only item 700 goes through ``function``, and return what became of it."""
    items = [*range(700), (odd_item,), *range(701, 1000)]
    jobs = [job.id for job in pool.cluster.jobs() if job.state == "running"]
    results = pool.map(
        lambda item: item if isinstance(item, int) else function(),
        items,
        errors="return",
        **options,
    )
    outcome = results.pop(700)
    assert results == [*range(700), *range(701, 1000)]
    assert [job.id for job in pool.cluster.jobs() if job.state == "running"] == jobs
    return outcome


@pytest.mark.parametrize(
    ("crash", "number", "words"),
    [
        (f.segfault, signal.SIGSEGV, "killed by SIGSEGV. That is a fault in compiled code"),
        (os.abort, signal.SIGABRT, "killed by SIGABRT"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), signal.SIGKILL, "ran out of memory"),
        (lambda: os._exit(0), None, "exited with status 0"),
    ],
)
def test_a_crash(pool, crash, number, words):
    error = one_among_many(pool, crash)
    assert (type(error), error.index, error.signal) == (drmaapool.ItemCrashed, 700, number)
    assert words in str(error)


@pytest.mark.compat
def test_a_segfault_shows_its_line(pool):
    assert "in segfault" in str(one_among_many(pool, f.segfault))


@pytest.mark.parametrize(
    ("function", "item", "kind", "words"),
    [
        (int, f.Unsendable(), TypeError, "cannot be packed"),
        (int, f.Unreadable(), TypeError, "cannot be unpacked"),
        (int, f.Lethal(), drmaapool.ItemCrashed, "status 9"),
        (f.Unsendable, None, TypeError, "cannot be packed"),
        (f.Unreadable, None, TypeError, "cannot be unpacked"),
        (lambda: f.throw(f.Stubborn(3, "here")), None, f.Stubborn, "code 3 at here"),
        (lambda: f.throw(KeyError(threading.Lock())), None, KeyError, "lock"),
        (lambda: f.throw(KeyError(f.Unreadable())), None, RuntimeError, "KeyError"),
        (lambda: f.throw(SystemExit(4)), None, SystemExit, "4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_trouble_on_the_way_there_or_back(pool, function, item, kind, words):
    error = one_among_many(pool, function, item)
    assert type(error) is kind
    assert words in str(error)


def test_a_function_that_cannot_be_loaded(pool):
    cargo = f.Unreadable()
    with pytest.raises(TypeError, match="cannot be unpacked"):
        pool.map(lambda _: cargo, range(1000))


def test_an_error_that_ends_a_map_holds_the_results_so_far(pool):
    with pytest.raises(drmaapool.ItemCrashed) as caught:
        pool.map(lambda x: os._exit(1) if x == 19 else -x, range(20), chunksize=1)
    assert caught.value.results
    assert all(value == -index for index, value in caught.value.results.items())


@pytest.mark.parametrize("fail", [lambda: f.invert(0), lambda: os._exit(1)])
def test_retries(pool, tmp_path, fail):
    def third_time_lucky(path):
        f.note(path, "run")
        return "lucky" if len(f.notes(path)) == 3 else fail()

    assert pool.map(third_time_lucky, [tmp_path / "a"], retries=2) == ["lucky"]
    with pytest.raises((ZeroDivisionError, drmaapool.ItemCrashed)):
        pool.map(third_time_lucky, [tmp_path / "b"], retries=1)
    assert len(f.notes(tmp_path / "b")) == 2


def test_a_timeout_stops_the_call_and_its_children(pool, tmp_path):
    error = one_among_many(pool, lambda: f.hang_with_children(tmp_path / "pids"), item_timeout=4)
    assert isinstance(error, drmaapool.ItemTimeout)
    assert (isinstance(error, TimeoutError), error.index) == (True, 700)
    wait_until(lambda: not alive(f.notes(tmp_path / "pids")[0].split()))


def test_cancelling_stops_the_call_and_its_children(pool, tmp_path):
    result = pool.map_async(f.hang_with_children, [tmp_path / "pids"])
    pids = wait_until(lambda: f.notes(tmp_path / "pids"))[0].split()
    result.cancel()
    with pytest.raises(drmaapool.Error, match="cancelled"):
        result.get()
    wait_until(lambda: not alive(pids))


def test_a_call_that_holds_the_gil_is_not_taken_for_dead(impatient):
    with drmaapool.Pool(1, backend="local") as pool:
        assert pool.apply(lambda: ctypes.PyDLL(None).sleep(15)) == 0
        assert (len(pool.report().jobs), pool.report().retried) == (1, 0)


def test_the_report_names_each_failure_and_what_was_used():
    def work(name):
        return len(b"x" * 100 * 1024**2) / len(name)

    with drmaapool.Pool(1, backend="local", memory="1GB", retries=1) as pool:
        pool.map(work, ["a", "", "b"], errors="return")
    report = pool.report()
    assert (report.done, report.failed, report.retried) == (2, 1, 1)
    (job,), (failure,), (use,) = report.jobs, report.failures, report.usage
    assert (failure.index, failure.item, failure.host) == (1, "", job.host)
    assert isinstance(failure.error, ZeroDivisionError)
    assert (job.state, job.reason) == ("done", "the cluster closed")
    assert 100 * 1024**2 < use.peak_memory < 300 * 1024**2
    assert use.asked.memory == 1024**3
    assert 0 < use.cpu_seconds < 1.1 * use.busy_seconds + 0.2
    assert "item 1 ('')" in repr(report)
    with open(os.path.join(os.path.dirname(job.log), "driver.log")) as log:
        assert "Item 1 ('') of work failed: ZeroDivisionError" in log.read()
