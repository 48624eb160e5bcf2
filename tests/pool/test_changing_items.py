"""An item is what it was when it was handed over, wherever the standard library manages that."""

import dataclasses
import multiprocessing
import threading
import time

import numpy
import pytest

from drmaapool.protocol.packing import pack, size_of, unpack
from drmaapool.protocol.snapshots import Snapshots
from tests.pool import functions as f

COUNT = 40


def refilled(buffer, fill):
    for number in range(COUNT):
        fill(buffer, number)
        yield buffer


def refilled_array(size=10):
    return refilled(numpy.zeros(size, int), numpy.ndarray.fill)


@dataclasses.dataclass
class Box:
    number: int = 0


def set_first(buffer, number):
    buffer[0] = number


# Each input, and how to read its item's number.
INPUTS = {
    "array": (refilled_array, lambda a: a[-1]),
    "large array": (lambda: refilled_array(100_000), lambda a: a[-1]),
    "view": (lambda: (a[::2] for a in refilled_array()), lambda a: a[0]),
    "array in a tuple": (lambda: enumerate(refilled_array()), lambda item: item[1][0]),
    "array in a new dict": (lambda: ({"a": a} for a in refilled_array()), lambda d: d["a"][0]),
    "list": (lambda: refilled([0], set_first), lambda a: a[0]),
    "long list": (lambda: refilled([0] * 50_000, set_first), lambda a: a[0]),
    "dict": (lambda: refilled({}, set_first), lambda a: a[0]),
    "bytearray": (lambda: refilled(bytearray(200_000), set_first), lambda a: a[0]),
    "object": (lambda: refilled(Box(), Box.__init__), lambda box: box.number),
}


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_may_refill_one_buffer(pool, executor, name):
    items, read = INPUTS[name]

    def number(item):
        return int(read(item))

    ways = {
        "imap": pool.imap(number, items()),
        "in chunks": pool.imap(number, items(), 7),
        "with resources": pool.imap(number, items(), resources=lambda _: None),
        "imap_unordered": sorted(pool.imap_unordered(number, items())),
        "apply_async": [r.get() for r in [pool.apply_async(number, [each]) for each in items()]],
        "Executor.map": executor.map(number, items()),
        "of two inputs": executor.map(lambda a, _: number(a), items(), range(COUNT)),
        "with buffersize": executor.map(number, items(), buffersize=5),
        "submit": [r.result() for r in [executor.submit(number, item=each) for each in items()]],
    }
    expected = {way: list(range(COUNT)) for way in ways}
    assert {way: list(results) for way, results in ways.items()} == expected


def test_a_checkpoint_stores_each_filling_under_its_own_key(pool, tmp_path):
    def run(items):
        return list(pool.imap(sum, items, checkpoint=tmp_path / "sums"))

    expected = [10 * number for number in range(COUNT)]
    assert run(refilled_array()) == expected
    done = pool.report().done
    assert run(each.copy() for each in refilled_array()) == expected
    assert pool.report().done == done


def test_a_refilled_buffer_gives_the_results_of_multiprocessing(pool):
    def run(pool):
        return [
            list(pool.imap(sum, refilled([0], set_first))),
            pool.map(sum, refilled([0], set_first)),
            pool.starmap(f.add, refilled([0, 1], set_first)),
        ]

    with multiprocessing.get_context("spawn").Pool(1) as theirs:
        assert run(pool) == run(theirs)


def test_the_list_of_arguments_and_the_keywords_may_be_reused(pool):
    args, kwds, results = [0], {}, []
    for args[0] in range(COUNT):
        kwds["b"] = args[0]
        results.append(pool.apply_async(f.add, args, kwds))
    assert [result.get() for result in results] == list(range(0, 2 * COUNT, 2))


def test_a_call_that_changes_its_argument_has_its_own_copy(pool, executor):
    def step(state):
        state += 1
        return int(state[0])

    for states in [numpy.zeros(3)] * 300, [numpy.zeros(10_000)] * 300:
        futures = [executor.submit(step, state) for state in states]
        assert {future.result() for future in futures} == {1}
        assert {*pool.imap(step, states), *executor.map(step, states)} == {1}


def test_an_item_that_runs_again_is_still_what_it_was(pool, tmp_path):
    def fail_once(buffer):
        if not (mark := tmp_path / str(buffer[0])).exists():
            mark.touch()
            raise OSError
        return int(buffer[0])

    assert list(pool.imap(fail_once, refilled_array(), retries=1)) == list(range(COUNT))


def test_arguments_keep_their_references_to_each_other(executor):
    graph = [Box(), Box()]
    futures = [executor.submit(lambda g, node: node is g[1], graph, graph[1]) for _ in range(5)]
    assert all(future.result() for future in futures)


def test_an_unpicklable_item_fails_alone_and_is_reported_as_given(pool):
    items = [[[1]], [[threading.Lock()]], [[]]]
    first, second, third = pool.imap(lambda item: item[0][0], items, errors="return")
    assert (first, type(second), type(third)) == (1, TypeError, IndexError)
    assert all(failure.item is items[failure.index] for failure in pool.report().failures[-2:])


@pytest.mark.parametrize("shared", [numpy.ones(500_000), list(map(str, range(300_000)))])
def test_what_items_share_is_held_once(shared):
    take = Snapshots(10**9).take
    taken = [take(("name" * number, [number], shared)) for number in range(20)]
    assert sum(each.size for each in taken) < 3 * taken[0].size
    name, number, copy = unpack(pack(taken[-1]))
    assert (name, number, list(copy)) == ("name" * 19, [19], list(shared))


def test_a_class_of_the_script_travels_once_a_batch():
    kind = dataclasses.make_dataclass("Local", ["number"])
    take = Snapshots(10**9).take
    frames = pack([take(kind(number)) for number in range(100)])
    assert size_of(frames) < 10 * size_of(pack(kind(0)))
    assert [each.number for each in unpack(frames)] == list(range(100))


def test_snapshots_stop_at_their_limit_until_some_are_freed():
    take = Snapshots(25_000).take
    items = [bytearray([number]) * 10_000 for number in range(5)]
    taken = list(map(take, items))
    assert [a is b for a, b in zip(items, taken, strict=True)] == [False] * 3 + [True] * 2
    del taken
    assert take(items[0]) is not items[0]


def test_trivial_items_are_at_least_as_fast_as_in_multiprocessing(pool):
    def seconds(pool):
        began = time.perf_counter()
        assert sum(pool.imap(len, ((n, "a") for n in range(3000)))) == 6000
        return time.perf_counter() - began

    with multiprocessing.get_context("spawn").Pool(2) as theirs:
        seconds(theirs)
        limit = seconds(theirs)
    assert any(seconds(pool) < limit for _ in range(10))


def test_a_maps_calls_share_no_argument_where_multiprocessings_do_not(pool):
    def grow(shared, _=None):
        shared.append(0)
        return len(shared)

    shared = []
    assert set(pool.map(grow, [shared] * 300, 1)) == {1}
    assert set(pool.starmap(grow, [(shared, n) for n in range(300)], 1)) == {1}
    few = [shared] * 4 * pool.status().max_workers
    assert {n for _ in range(5) for n in pool.map(grow, few)} == {1}


def test_an_executor_s_items_share_nothing_beyond_the_limit_on_snapshots(executor, monkeypatch):
    monkeypatch.setattr("drmaapool.pool.maps.HELD_BYTES", 2000)
    shared = []
    items = ([shared, number] for number in range(500))
    assert set(executor.map(lambda item: item[0].append(0) or len(item[0]), items)) == {1}
