"""Work that is started while another thread closes the pool is either refused or seen through."""

import concurrent.futures
import threading

import pytest

import drmaapool
from drmaapool.pool import base

# Each starts work, and returns what waits for its result.
POOL_WAYS = {
    "apply_async": lambda pool: pool.apply_async(abs, [-1]).get,
    "map_async": lambda pool: pool.map_async(abs, [-1]).get,
    "of nothing": lambda pool: pool.map_async(abs, [], callback=len).get,
    "imap": lambda pool: pool.imap(abs, [-1]).next,
}
EXECUTOR_WAYS = {
    "submit": lambda executor: executor.submit(abs, -1).result,
    "map": lambda executor: executor.map(abs, [-1]),
    "buffersize": lambda executor: executor.map(abs, [-1], buffersize=1),
}


@pytest.fixture
def after_first_check(monkeypatch):
    """Has a function called when new work has passed the check that the pool is open."""

    def arrange(function):
        needs_of = base.needs_of
        monkeypatch.setattr(base, "needs_of", lambda each: (function(), needs_of(each))[1])

    return arrange


@pytest.mark.parametrize("way", EXECUTOR_WAYS)
def test_an_executor_that_has_just_shut_down_raises_runtime_error(way, after_first_check):
    executor = drmaapool.Executor(1, backend="local")
    after_first_check(executor.shutdown)
    with pytest.raises(RuntimeError, match="after shutdown"):
        EXECUTOR_WAYS[way](executor)


@pytest.mark.parametrize("ending", ["close", "terminate"])
@pytest.mark.parametrize("way", POOL_WAYS)
def test_a_pool_that_has_just_closed_raises_value_error(way, ending, after_first_check):
    with drmaapool.Pool(1, backend="local") as pool:
        after_first_check(getattr(pool, ending))
        with pytest.raises(ValueError, match="not running"):
            POOL_WAYS[way](pool)


@pytest.mark.parametrize("cancel", [False, True])
def test_every_future_of_threads_that_race_shutdown_ends(cancel):
    executor, futures, busy = drmaapool.Executor(1, backend="local"), [], threading.Event()

    def submit_until_refused():
        with pytest.raises(RuntimeError, match="after shutdown"):
            while True:
                futures.append(executor.submit(abs, -1))
                executor.map(abs, [])
                if len(futures) > 200:
                    busy.set()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        racing = [threads.submit(submit_until_refused) for _ in range(4)]
        busy.wait(60)
        executor.shutdown(cancel_futures=cancel)
        for each in racing:
            each.result()
    assert all((cancel and each.cancelled()) or each.result(0) == 1 for each in futures)
