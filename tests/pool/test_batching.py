"""However items are cut into batches, each result is delivered once, and in order if promised."""

import functools
import os
import time
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

import drmaapool
from drmaapool.dispatch.spans import History, Span, WaitingItems
from drmaapool.pool.results import IMapIterator, StreamSink
from tests.pool import functions as f

_RUNS = st.one_of(
    st.tuples(st.just("instant"), st.integers(1, 1500)),
    st.tuples(st.sampled_from(["brief", "raises"]), st.integers(1, 20)),
    # A slow item after instant ones passes its batch's budget, so the rest is handed back.
    st.tuples(st.sampled_from(["slow", "large"]), st.integers(1, 2)),
)
_METHODS = st.sampled_from(["map", "imap", "imap_unordered"])


def _check(pool, folder, runs, method, chunksize):
    def act(log, item):
        index, kind = item
        f.note(log, index)
        time.sleep({"brief": 0.002, "slow": 0.15}.get(kind, 0))
        if kind == "raises":
            raise KeyError(index)
        if kind == "crashes":
            os._exit(1)
        return index, bytes(3_000_000 if kind == "large" else 0)

    def read(result):
        if isinstance(result, KeyError):
            return result.args[0], "raises"
        if isinstance(result, drmaapool.ItemCrashed):
            return result.index, "crashes"
        return result[0], "returns"

    items = list(enumerate(kind for kind, count in runs for _ in range(count)))
    function = functools.partial(act, folder / "log")
    results = getattr(pool, method)(function, iter(items), chunksize, errors="return")
    seen = [read(result) for result in results]
    expected = [(i, kind if kind in ("raises", "crashes") else "returns") for i, kind in items]
    assert (sorted(seen) if method == "imap_unordered" else seen) == expected
    return Counter(map(int, f.notes(folder / "log"))), len(items)


@settings(max_examples=30)
@given(st.lists(_RUNS, max_size=6), _METHODS, st.none() | st.integers(50, 500))
def test_each_item_runs_once_and_is_delivered_once(pool, tmp_path_factory, runs, method, chunksize):
    starts, count = _check(pool, tmp_path_factory.mktemp("run"), runs, method, chunksize)
    assert starts == Counter(range(count))


@settings(max_examples=8)
@given(st.lists(_RUNS, max_size=4), st.lists(_RUNS, max_size=2), _METHODS)
def test_a_crash_among_them_changes_no_other_result(pool, tmp_path_factory, before, after, method):
    runs = [*before, ("crashes", 1), *after]
    starts, count = _check(pool, tmp_path_factory.mktemp("run"), runs, method, None)
    assert set(starts) == set(range(count))


@given(st.integers(0, 200), st.booleans(), st.randoms(use_true_random=False))
def test_any_order_of_cutting_returning_and_finishing(count, ordered, random):
    backlog, flying = WaitingItems(), []
    backlog.add(Span(range(count), [f"item {i}" for i in range(count)], History()))
    sink = StreamSink(ordered, lambda: None)
    while backlog or flying:
        if backlog and (not flying or random.random() < 0.5):
            flying.append(backlog.take(random.randint(1, 40), lambda _: True))
            continue
        span = flying.pop(random.randrange(len(flying)))
        done = sorted(random.sample(range(len(span)), random.randint(1, len(span))))
        rest = span.pick([at for at in range(len(span)) if at not in done])
        if random.random() < 0.5:
            finished, rest = span.part(0, len(done)), span.part(len(done))
        else:
            finished = span.pick(done)
        sink.put(finished.indices, list(finished.items))
        backlog.add(rest.marked(cap=random.choice([None, 1, 3])))
    sink.end(None)
    results, expected = list(IMapIterator(sink, sink.discard)), [f"item {i}" for i in range(count)]
    assert results == expected if ordered else sorted(results) == sorted(expected)


def test_items_behind_a_slow_one_are_handed_to_another_worker(pool, tmp_path):
    def act(index):
        if index == 3000:
            f.wait_for(tmp_path / "last")
        if index == 3001:
            (tmp_path / "last").touch()
        return index

    assert pool.map_async(act, range(20_000)).get(60) == list(range(20_000))


def test_results_before_a_slow_item_do_not_wait_for_it(pool, tmp_path):
    results = pool.imap(lambda i: f.wait_for(tmp_path / "go") if i == 3000 else i, range(5000))
    assert [results.next(60) for _ in range(3000)] == list(range(3000))
    (tmp_path / "go").touch()
    assert list(results) == ["released", *range(3001, 5000)]


def test_a_function_is_pickled_once_for_a_map(pool):
    class Counted:
        pickled = 0

        def __reduce__(self):
            Counted.pickled += 1
            return bytes, (10,)

    cargo = Counted()
    assert pool.map(lambda _: len(cargo), range(100), chunksize=5) == [10] * 100
    assert Counted.pickled == 1
