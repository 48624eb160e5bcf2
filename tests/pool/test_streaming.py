"""`imap` reads its input only so far ahead, and stops when nobody listens."""

import contextlib
import gc
import itertools
import os
import queue
import signal
import threading
import weakref

import pytest

import drmaapool
from tests.pool import functions as f
from tests.pool.outcomes import alive
from tests.routes import SLURM, on
from tests.systems import wait_until


class Counting:
    def __init__(self):
        self.read = 0

    def __iter__(self):
        for self.read in itertools.count(1):
            yield self.read


def test_a_consumer_that_pauses_stops_an_endless_input(pool):
    source = Counting()
    results = pool.imap(f.square, source)
    # A consumer that had to wait for a slow item would let the input be read further ahead.
    wait_until(lambda: 11 <= pool.status().maps[-1].done == source.read)
    assert list(itertools.islice(results, 10)) == [n * n for n in range(1, 11)]
    # Workers take turns between maps, so these pass only after the endless one has had many.
    readings = [(pool.map(f.square, range(10)), source.read)[1] for _ in range(40)]
    assert readings[-1] == readings[-10] < 1000
    assert next(results) == 121
    results.close()


def test_items_and_results_are_not_kept(pool):
    class Block(bytearray):
        pass

    held = weakref.WeakValueDictionary()

    def blocks():
        for index in range(1500):
            block = held[index] = Block(1024**2)
            yield block

    most = 0
    for size in pool.imap_unordered(len, blocks()):
        assert size == 1024**2
        most = max(most, len(held))
    assert most < 400


def test_input_that_waits_for_the_results_is_no_deadlock(pool):
    feedback = queue.SimpleQueue()
    feedback.put(0)
    for value in pool.imap(lambda n: n + 1, iter(feedback.get, 20)):
        feedback.put(value)
    assert value == 20


def test_dropping_the_iterator_stops_its_running_calls(pool, tmp_path):
    path = tmp_path / "pids"
    results = pool.imap(lambda n: n and f.hang_with_children(path), itertools.count())
    assert next(results) == 0
    wait_until(lambda: len(f.notes(path)) == 2)
    del results
    gc.collect()
    wait_until(lambda: not alive(path.read_text().split()))
    assert pool.map(f.square, [3]) == [9]


@pytest.mark.parametrize("method", ["imap", "imap_unordered", "map"])
def test_an_iterator_that_ctrl_c_has_stopped_does_not_end_as_if_complete(
    pool, executor, tmp_path, method
):
    def interrupt():
        wait_until((tmp_path / "never.started").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    start = getattr(executor if method == "map" else pool, method)
    results = start(f.announce_and_wait, [tmp_path / "never"] * 3)
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            list(results)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    for _ in range(2):
        with pytest.raises(drmaapool.Error, match="Ctrl-C"):
            next(results)


def test_after_ctrl_c_in_the_loops_body_the_iterator_goes_on(pool):
    results = pool.imap(f.square, range(100))
    with pytest.raises(KeyboardInterrupt):
        for _ in results:
            raise KeyboardInterrupt
    assert list(results) == [n * n for n in range(1, 100)]


def test_a_pool_with_no_ceiling_reads_ahead_by_the_workers_that_exist(tmp_path):
    source = Counting()
    with drmaapool.Pool(10**9, backend="local") as pool:
        results = pool.imap(lambda n: n < 5 or f.wait_for(tmp_path / "never"), source)
        assert all(itertools.islice(results, 4))
        assert source.read < 100 + 10 * os.cpu_count()
        assert len(pool.cluster.jobs()) <= os.cpu_count()


@on(SLURM)
def test_a_pool_with_no_ceiling_submits_few_jobs_for_endless_input(route):
    source = Counting()
    with drmaapool.Pool(10**9, **route.options, prologue="exec sleep 600") as pool:
        pool.imap(f.square, source)
        assert len(wait_until(pool.cluster.jobs)) <= 10
        assert source.read <= 10


def test_an_executors_map_lets_go_of_items_and_results_as_it_yields(executor, tmp_path):
    class Block(bytearray):
        pass

    items, results = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()

    def blocks():
        for index in range(400):
            block = items[index] = Block(200_000)
            yield index, block

    def stall_late(item):
        return item[1] if item[0] < 300 else f.wait_for(tmp_path / "never")

    with contextlib.closing(executor.map(stall_late, blocks())) as iterator:
        for index in range(300):
            results[index] = next(iterator)
        assert len(items) < 250 and len(results) < 200


@pytest.mark.parametrize(("items", "total"), [(range(5000), 5000), (itertools.count(), None)])
def test_a_map_that_is_closed_early_is_not_reported_as_finished(pool, items, total):
    before = set(threading.enumerate())
    results = pool.imap(f.square, items)
    (reader,) = [t for t in set(threading.enumerate()) - before if t.name == "drmaapool-input"]
    wait_until(lambda: pool.status().maps[-1].done >= 10)
    results.close()
    reader.join()
    report = pool.report().maps[-1]
    assert (report.state, report.total) == ("stopped", total)
