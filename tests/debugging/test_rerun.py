"""`ItemFailure.rerun`, and the same for a checkpoint's failures."""

import functools
import gc
import os
import pickle
import weakref

import pytest

from drmaapool import Checkpoint, ConfigError, Pool
from tests.routes import SLURM

pytestmark = pytest.mark.compat

DRIVER = "TEST_DRIVER_PID"
loaded = []


def only_here(*args, **kwargs):
    if os.environ[DRIVER] != str(os.getpid()):
        raise LookupError(args and len(args))
    return args, kwargs


def only_here_and_empty(item):
    only_here()
    return item.pop()


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(DRIVER, str(os.getpid()))
        with Pool(1, backend="local", idle_timeout="1h") as pool:
            yield pool


def last(pool):
    return pool.report().failures[-1]


def test_each_kind_of_call_gets_its_own_arguments(pool):
    pool.map(only_here, [(1, 2)], errors="return")
    assert last(pool).rerun() == (((1, 2),), {})
    pool.starmap(only_here, [(1, 2)], errors="return")
    assert last(pool).rerun() == ((1, 2), {})
    with pytest.raises(LookupError):
        list(pool.imap(only_here, iter("a")))
    assert last(pool).rerun() == (("a",), {})
    for argument in (1, [[1]]):
        pool.apply_async(only_here, (argument,), {"b": 2}).wait()
        assert last(pool).rerun() == ((argument,), {"b": 2})
    assert last(pool).rerun(lambda a, b: a * b) == [[1], [1]]
    with pytest.raises(ConfigError, match="takes a function"):
        last(pool).rerun(3)


def test_every_rerun_gets_the_item_as_it_was_handed_over(pool):
    item = [[1], [2]]
    pool.apply_async(only_here_and_empty, (item,)).wait()
    item.clear()
    assert [last(pool).rerun(), last(pool).rerun()] == [[2], [2]]


def test_a_pickled_failure_asks_for_the_function(pool):
    pool.starmap(lambda *args: only_here(*args), [(1, 2)], errors="return")
    failure = pickle.loads(pickle.dumps(last(pool)))
    with pytest.raises(ConfigError, match="Pass the function"):
        failure.rerun()
    assert failure.rerun(only_here) == ((1, 2), {})


def test_a_checkpoints_failure_asks_for_the_function(pool, here):
    items = [(1, 2), (b"x" * 5000, 3)]
    pool.starmap(only_here, items, errors="return", checkpoint=here / "c")
    small, large = Checkpoint(here / "c").failures()
    assert small.rerun(only_here) == ((1, 2), {})
    with pytest.raises(ConfigError, match="Pass the function"):
        small.rerun()
    with pytest.raises(ConfigError, match="number 1 of the input"):
        large.rerun(only_here)
    assert [each.rerun(only_here)[0] for each in Checkpoint(here / "c").failures(items)] == items


def test_large_items_and_all_but_the_latest_large_function_are_let_go(pool):
    large = bytes(33 * 1024**2)
    pool.map(only_here, [large], errors="return")
    with pytest.raises(ConfigError, match="too large to keep"):
        last(pool).rerun()
    references = []
    for number in (1, 2):
        function = functools.partial(only_here, model=large)
        references.append(weakref.ref(function))
        pool.map(function, [number], errors="return")
    del function
    earlier, latest = pool.report().failures[-2:]
    assert latest.rerun()[0] == (2,)
    with pytest.raises(ConfigError, match="Pass the function"):
        earlier.rerun()
    gc.collect()
    assert references[0]() is None


def load(name):
    loaded.append(name)


def needs_its_worker(x):
    only_here()
    return list(loaded), os.environ["SAMPLE"]


def test_a_rerun_has_the_initializer_and_the_variables_of_a_slurm_job(monkeypatch):
    monkeypatch.setenv(DRIVER, str(os.getpid()))
    with Pool(1, load, ["model"], env={"SAMPLE": "7"}, **SLURM.require().options) as pool:
        pool.map(needs_its_worker, [1, 2], errors="return")
    first, second = pool.report().failures
    assert first.rerun(initialize=False) == ([], "7")
    assert first.rerun() == second.rerun() == (["model"], "7")
    assert "SAMPLE" not in os.environ
