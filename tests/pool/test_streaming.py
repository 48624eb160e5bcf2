"""`imap` reads its input only so far ahead, and stops when nobody listens."""

import gc
import itertools
import queue
import weakref

from tests.pool import functions as f
from tests.pool.outcomes import alive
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
