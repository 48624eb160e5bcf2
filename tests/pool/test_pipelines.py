"""Stages that feed each other."""

import itertools
import os
import pickle
import threading
import time

import pytest

import drmaapool
from tests.pool.functions import add, invert, square, wait_for
from tests.systems import wait_until


def test_dask_runs_more_tasks_at_once_than_the_driver_has_cpus(tmp_path):
    import dask

    def meet(name):
        (tmp_path / name).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        return name

    tasks = [dask.delayed(meet)(name) for name in "ab"]
    with (
        drmaapool.Executor(2, backend="local", item_timeout="2min") as executor,
        dask.config.set(num_workers=1),  # What dask falls back on, ahead of the CPUs.
    ):
        assert dask.compute(*tasks, scheduler=executor) == ("a", "b")


def outcomes(pool, method, function, items, **options):
    result = getattr(pool, method)(function, items, errors="return", **options)
    return result.get() if method == "map_async" else list(result)


@pytest.mark.compat
@pytest.mark.parametrize("method", ["map", "map_async", "imap", "imap_unordered"])
def test_a_failure_passes_through_later_maps_as_itself(pool, method):
    before = pool.report().failed
    first = pool.map(invert, [1, 0, 2, 0, 4], errors="return")
    third = outcomes(pool, method, square, iter(outcomes(pool, method, invert, first)))
    assert {each for each in third if type(each) is float} == {1.0, 4.0, 16.0}
    assert {each for each in third if type(each) is not float} == {first[1], first[3]}
    assert method == "imap_unordered" or third == [1.0, first[1], 4.0, first[3], 16.0]
    report, status = pool.report(), pool.status().maps[-1]
    assert report.failed - before == 2
    assert (report.maps[-1].done, report.maps[-1].failed, report.maps[-1].skipped) == (3, 0, 2)
    assert (status.done, status.failed, status.skipped) == (5, 0, 2)


def test_a_failure_among_the_arguments_passes_through(pool, executor):
    first = pool.map(invert, [1, 0], errors="return")
    assert pool.starmap(add, [(1, first[0]), (2, first[1])], errors="return") == [2.0, first[1]]
    assert pool.starmap(add, [(1, 2), first[1]], errors="return") == [3, first[1]]
    for buffersize in None, 1:
        sums = executor.map(add, first, [1, 2], errors="return", buffersize=buffersize)
        assert list(sums) == [2.0, first[1]]


def test_other_exceptions_are_ordinary_items(pool):
    (failure,) = pool.map(invert, [0], errors="return")
    (returned,) = pool.map(KeyError, ["returned"], errors="return")
    assert pool.map(str, [ValueError("made"), returned], errors="return") == ["made", "'returned'"]
    assert pool.map(type, [failure]) == [ZeroDivisionError]
    assert pool.map(len, [(failure,)], errors="return") == [1]


def test_failures_that_are_passed_on_reach_no_job_resources_or_checkpoint(pool, here):
    failures = pickle.loads(pickle.dumps(pool.map(invert, [0, 0], errors="return")))
    checkpoint = drmaapool.Checkpoint("second", key=abs)
    options = {"checkpoint": checkpoint, "resources": lambda x: x + 1 and None, "max_failures": 1}
    with drmaapool.Pool(1, backend="local") as second:
        assert second.map(square, failures, errors="return", **options) == failures
        assert not second.status().jobs
    mixed = [failures[0], 3, failures[1]]
    assert outcomes(pool, "imap", square, mixed, **options) == [failures[0], 9, failures[1]]
    assert (list(checkpoint.results()), list(checkpoint.failures())) == ([(3, 9)], [])


@pytest.mark.parametrize("ending", ["close", "max_failures"])
def test_a_map_that_ends_early_stops_the_map_that_is_its_input(pool, executor, here, ending):
    def stall_after_one(x):
        return x and wait_for(here / "never")

    start, most = (executor.map, 1) if ending == "max_failures" else (pool.imap, None)
    first = start(stall_after_one, [0, 1], chunksize=1, checkpoint="first")
    second = pool.imap(invert, first, errors="return", max_failures=most)
    assert isinstance(next(second), ZeroDivisionError)
    if most:
        with pytest.raises(drmaapool.TooManyFailures):
            next(second)
    else:
        second.close()
    try:
        assert pool.map(stall_after_one, [0], checkpoint="first") == [0]
        wait_until(lambda: not (pool.status().running or executor.status().running))
    finally:
        (here / "never").touch()


def test_a_map_that_takes_only_a_part_of_another_leaves_it_running(pool):
    first = pool.imap(square, itertools.count())
    before = set(threading.enumerate())
    second = pool.imap(square, itertools.islice(first, 10_000))
    (reader,) = [t for t in set(threading.enumerate()) - before if t.name == "drmaapool-input"]
    next(second)
    second.close()
    reader.join()
    assert len(list(itertools.islice(first, 1000))) == 1000
    first.close()
