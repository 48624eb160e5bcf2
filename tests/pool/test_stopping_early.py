"""`max_failures`, and what an exception tells of its item and of the results so far."""

import concurrent.futures
import itertools
import math
import os
import pickle
import signal
import threading

import pytest

import drmaapool
from drmaapool import ConfigError, TooManyFailures, failure_of
from tests.pool.functions import add, identity, invert, throw, wait_for
from tests.systems import wait_until


@pytest.fixture
def inline():
    with drmaapool.Pool(backend="inline") as pool:
        yield pool


class Particular(Exception):
    def __init__(self, *fields):
        super().__init__(*fields)
        self.index, self.item, self.results = fields


def facts(error):
    failure = failure_of(error)
    return failure.function, failure.index, failure.item


@pytest.mark.compat
def test_a_map_ends_at_its_last_allowed_failure(pool):
    with pytest.raises(TooManyFailures, match=r"invert.*`max_failures`=3.*ZeroDivision") as caught:
        pool.map(invert, [0] * 100_000, errors="return", max_failures=3)
    error = caught.value
    assert [facts(each) for each in error.results.values()] == [
        ("invert", index, 0) for index in error.results
    ]
    assert len(error.results) == 3
    assert error.results[failure_of(error).index] is error.__cause__
    assert pool.report().maps[-1].state == "stopped"
    assert pool.map(invert, [0, 1, 0], errors="return", max_failures=3)[1] == 1


def test_an_endless_map_ends_though_its_first_item_runs_on(pool, tmp_path):
    def call(x):
        return 1 / 0 if x else wait_for(tmp_path / "never")

    with pytest.raises(TooManyFailures) as caught:
        next(pool.imap(call, itertools.count(), errors="return", max_failures=2))
    assert len(caught.value.results) == 2
    assert 0 not in caught.value.results


def test_the_pools_limit_is_for_each_map_that_returns_errors(here):
    with drmaapool.Executor(backend="inline", max_failures=2, retries=1) as executor:
        results = executor.map(invert, [0, 1, 0, 2], errors="return", checkpoint="kept")
        assert [type(next(results)) for _ in range(3)] == [
            ZeroDivisionError,
            float,
            ZeroDivisionError,
        ]
        with pytest.raises(TooManyFailures):
            next(results)
        assert list(drmaapool.Checkpoint("kept").results()) == [(1, 1.0)]
        assert len(list(executor.map(invert, [0] * 3, errors="return", max_failures=math.inf))) == 3
        with pytest.raises(ZeroDivisionError):
            list(executor.map(invert, [0] * 3))


def test_a_limit_that_can_have_no_effect_is_refused(inline):
    with pytest.raises(ConfigError, match='needs errors="return"'):
        inline.map(invert, [1], max_failures=3)
    for bad in 0, -1, 0.5, True, "10%":
        with pytest.raises(ConfigError, match=r"max_failures=.* whole number, at least 1"):
            inline.map(invert, [1], errors="return", max_failures=bad)


@pytest.mark.compat
def test_every_kind_of_failure_names_its_item(pool):
    lock = threading.Lock()
    calls = [(invert, 0), (os._exit, 1), (identity, lock), (lambda x: throw(Particular(*x)), "abc")]
    errors = pool.starmap(lambda function, x: function(x), calls, errors="return")
    assert list(map(facts, errors)) == [("<lambda>", *each) for each in enumerate(calls)]
    assert (errors[3].index, errors[3].item, errors[3].results) == ("a", "b", "c")
    assert facts(pickle.loads(pickle.dumps(errors[2])))[:2] == ("<lambda>", 2)
    assert [failure_of(each) for each in (1, ValueError(), None)] == [None] * 3


def test_what_an_iterator_raises_names_its_item(inline):
    results = inline.imap(throw, [KeyError(), StopIteration()])
    for index, kind in enumerate([KeyError, RuntimeError]):
        with pytest.raises(kind) as caught:
            next(results)
        assert failure_of(caught.value).index == index
    with pytest.raises(ZeroDivisionError) as caught:
        list(inline.imap(identity, (1 / x for x in (1, 0))))
    assert facts(caught.value) == ("identity", 1, None)
    with pytest.raises(ZeroDivisionError) as caught:
        list(inline.imap(identity, inline.imap(invert, [1, 2, 0])))
    assert facts(caught.value) == ("invert", 2, 0)
    with pytest.raises(ZeroDivisionError) as caught:
        inline.map(identity, [1, 0], resources=lambda x: invert(x) and None)
    assert facts(caught.value) == ("identity", 1, 0)


def test_one_exception_that_is_raised_twice_names_each_item(inline):
    error = KeyError("always")
    errors = inline.map(lambda _: throw(error), "ab", errors="return")
    assert list(map(facts, errors)) == [("<lambda>", 0, "a"), ("<lambda>", 1, "b")]


def test_the_error_that_ends_a_map_has_the_results_so_far(inline):
    with pytest.raises(TypeError) as caught:
        inline.starmap(add, [(1, 2), (3, 4), (5, "6"), (7, 8)])
    assert failure_of(caught.value).results == {0: 3, 1: 7}
    copied = pickle.loads(pickle.dumps(caught.value))
    assert (facts(copied), failure_of(copied).results) == (("add", 2, (5, "6")), {})


def test_the_error_that_ends_an_executors_map_has_what_was_not_yielded(executor):
    results = executor.map(invert, [1, 0, 2, 4])
    wait_until(lambda: not executor.status().maps[-1].active)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError) as caught:
        next(results)
    assert failure_of(caught.value).results == {2: 0.5, 3: 0.25}


def test_the_timeout_that_ends_an_executors_map_has_them_too(tmp_path):
    with drmaapool.Executor(2, backend="local", workers_per_job=2) as executor:
        results = executor.map(wait_for, [tmp_path / "never", tmp_path], timeout=0, chunksize=1)
        wait_until(lambda: executor.status().maps[-1].done)
        with pytest.raises(concurrent.futures.TimeoutError) as caught:
            next(results)
    assert list(failure_of(caught.value).results) == [1]


def test_ctrl_c_leaves_the_results_so_far(pool, inline, tmp_path):
    def interrupt():
        wait_until(lambda: any(each.active and each.done for each in pool.status().maps))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            threading.Thread(target=interrupt).start()
            pool.map(wait_for, [tmp_path, tmp_path / "never"], chunksize=1)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert list(failure_of(caught.value).results) == [0]
    with pytest.raises(KeyboardInterrupt) as caught:
        inline.map(lambda x: x or throw(KeyboardInterrupt()), [5, 0])
    assert failure_of(caught.value).results == {0: 5}
