"""The same programs on our `Pool` and on multiprocessing's, which must not tell them apart."""

import functools
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import drmaapool
from tests.pool import functions as f
from tests.pool.outcomes import outcome

pytestmark = pytest.mark.compat

THEIRS = multiprocessing.get_context("spawn").Pool
OURS = functools.partial(drmaapool.Pool, backend="local")


@pytest.fixture(scope="module")
def their_pool():
    with THEIRS(2) as pool:
        yield pool


def drain(iterator):
    """Every result or error of an iterator, to its end."""
    seen = [outcome(next, iterator)]
    while seen[-1][0] is not StopIteration:
        seen.append(outcome(next, iterator))
    return seen


def broken_input():
    yield from (1, 2)
    raise KeyError("input")


def timeouts(pool, folder):
    result = pool.apply_async(f.wait_for, [folder / "go"])
    results = pool.imap(f.wait_for, [folder / "go"])
    seen = [result.ready(), outcome(result.get, 0.01), outcome(result.successful)[0]]
    seen += [result.wait(0.01), outcome(results.next, 0.01), outcome(results.next, 0)]
    (folder / "go").touch()
    return [*seen, result.get(), result.ready(), result.successful(), results.next(60)]


def callbacks(pool, _):
    heard = []
    both = {"callback": heard.append, "error_callback": lambda error: heard.append(repr(error))}
    for start, arguments in [
        (pool.apply_async, (f.invert, [4])),
        (pool.apply_async, (f.invert, [0])),
        (pool.map_async, (f.invert, [1, 2])),
        (pool.map_async, (f.invert, [1, 0, 0])),
        (pool.starmap_async, (f.add, [(1, 2)])),
    ]:
        result = start(*arguments, **both)
        result.wait()
        heard.append(result.successful())
    return heard


def callback_submits_more(pool, _):
    finished, heard = threading.Event(), []

    def again(value):
        heard.append(value)
        if value > 100:
            finished.set()
        else:
            pool.apply_async(f.square, [value], callback=again)

    pool.apply_async(f.square, [2], callback=again)
    return finished.wait(60), heard


def shared_by_threads(pool, _):
    with ThreadPoolExecutor(6) as threads:
        return list(threads.map(lambda n: pool.map(f.square, range(n * 500)), range(12)))


def equal_items_each_run(pool, folder):
    pool.map(functools.partial(f.note, folder / "runs"), ["same"] * 100)
    return f.notes(folder / "runs")


ON_ONE_POOL = {
    "map": lambda pool, _: pool.map(f.square, range(1000)),
    "map of nothing": lambda pool, _: [pool.map(f.square, []), list(pool.imap(f.square, ()))],
    "map of iterables": lambda pool, _: [
        pool.map(f.identity, items) for items in ("ab", {1: 2}, iter([3]), range(9, 0, -4), b"x")
    ],
    "map of no iterable": lambda pool, _: pool.map(f.square, 3),
    "map of no function": lambda pool, _: pool.map(None, [1]),
    "map of broken input": lambda pool, _: pool.map(f.square, broken_input()),
    "map by keyword": lambda pool, _: pool.map(func=f.square, iterable=[1, 2, 3], chunksize=2),
    "map with an error": lambda pool, _: pool.map(f.invert, [1, 0, 2]),
    "exceptions as results": lambda pool, _: repr(pool.map(f.identity, [KeyError(1), None])),
    "starmap": lambda pool, _: pool.starmap(f.add, [(1, 2), [3], "ab"]),
    "starmap of no tuples": lambda pool, _: outcome(pool.starmap, f.add, [1])[0],
    "apply": lambda pool, _: [pool.apply(f.add, (1,), {"b": 2}), pool.apply(dict)],
    "apply with wrong arguments": lambda pool, _: pool.apply(f.add, (1, 2, 3)),
    "apply raising OSError": lambda pool, _: pool.apply(open, ["/no/such/file"]),
    "apply raising StopIteration": lambda pool, _: pool.apply(f.throw, [StopIteration(3)]),
    "imap goes on after an error": lambda pool, _: drain(pool.imap(f.invert, [1, 0, 2, 0, 4])),
    "imap in chunks": lambda pool, _: list(pool.imap(f.square, range(50), 7)),
    "imap with no chunk": lambda pool, _: pool.imap(f.square, [1], 0),
    "imap of broken input": lambda pool, _: drain(pool.imap(f.square, broken_input())),
    "imap of no iterable": lambda pool, _: list(pool.imap(f.square, 3)),
    "imap_unordered": lambda pool, _: sorted(
        map(repr, drain(pool.imap_unordered(f.invert, [1, 0, 2])))
    ),
    "unpicklable item": lambda pool, _: pool.map(f.identity, [1, threading.Lock()]),
    "join while running": lambda pool, _: pool.join(),
    "pickling the pool": lambda pool, _: pickle.dumps(pool),
    "timeouts": timeouts,
    "callbacks": callbacks,
    "a callback submits more": callback_submits_more,
    "shared by threads": shared_by_threads,
    "equal items each run": equal_items_each_run,
}


@pytest.mark.parametrize("name", ON_ONE_POOL)
def test_a_program_on_a_running_pool(name, pool, their_pool, tmp_path_factory):
    ours, theirs = (
        outcome(ON_ONE_POOL[name], each, tmp_path_factory.mktemp("run"))
        for each in (pool, their_pool)
    )
    assert ours == theirs


def close_and_join(make):
    pool = make(1, f.remember, ["set up"])
    results = [pool.apply_async(f.recall), pool.map_async(f.square, range(5000))]
    unread = pool.imap(f.square, range(5000))
    pool.close()
    refusals = [
        outcome(getattr(pool, method), f.square, [1])
        for method in ("map", "starmap", "imap", "imap_unordered", "apply", "apply_async")
    ]
    pool.join()
    pool.close()
    pool.terminate()
    return refusals, [result.get(0) for result in results], list(unread)


def leave_the_block(make):
    with make(1) as pool:
        pass
    return outcome(pool.map, f.square, [1]), outcome(pool.__enter__), pool.join()


def replace_processes(make):
    with make(1, f.remember, ["set up"], maxtasksperchild=2) as pool:
        pids = pool.map(f.pid, range(6), chunksize=1)
        return [pids.index(pid) for pid in pids], pool.apply(f.recall)


def bad_arguments(make):
    return [
        outcome(make, 0),
        outcome(make, 1, "not callable"),
        outcome(make, 1, maxtasksperchild=0),
        outcome(make, 1, maxtasksperchild="2"),
    ]


@pytest.mark.parametrize(
    "program", [close_and_join, leave_the_block, replace_processes, bad_arguments]
)
def test_a_program_that_makes_its_pool(program):
    assert program(OURS) == program(THEIRS)


def test_a_process_holds_several_pools(pool):
    with OURS(1, f.remember, ["other"]) as other:
        assert (other.apply(f.recall), pool.apply(f.recall)) == ("other", None)
    assert pool.apply(f.square, [3]) == 9


def test_terminate_wakes_whoever_waits(tmp_path):
    with OURS(1) as pool:
        waiting = pool.map_async(f.wait_for, [tmp_path / "never"])
        call = pool.apply_async(f.wait_for, [tmp_path / "never"])
        results = pool.imap(f.wait_for, [tmp_path / "never"])
    for wait in (waiting.get, call.get, results.next):
        with pytest.raises(drmaapool.Error, match="terminated"):
            wait(60)
