"""What dask sees of a pool's work, and how pieces of work share the workers."""

import collections
import itertools
import os
import time

import pytest

import drmaapool
from tests.pool import functions as f
from tests.systems import wait_until

pytestmark = pytest.mark.compat


def tasks(pool):
    return list(pool.cluster.scheduler.tasks.copy().values())


def test_a_map_is_one_unpinned_task_a_worker_under_its_functions_name(pool, tmp_path):
    def fit_model_2(item):
        return f.announce_and_wait(tmp_path / "go") if item >= 4998 else item

    before = pool.cluster.scheduler.n_tasks
    result = pool.map_async(fit_model_2, range(5000), chunksize=10)
    wait_until(lambda: len(f.notes(tmp_path / "go.started")) == 2)
    assert [task.prefix.name for task in tasks(pool)] == ["fit_model_2"] * 2
    for task in tasks(pool):
        assert task.resource_restrictions
        assert not (task.worker_restrictions or task.host_restrictions)
    (tmp_path / "go").touch()
    result.get()
    wait_until(lambda: not tasks(pool))
    assert pool.cluster.scheduler.n_tasks - before < 10


def test_calls_and_maps_get_past_an_endless_map(pool):
    endless = pool.map_async(time.sleep, [0.01] * 1_000_000)
    try:
        wait_until(lambda: [task.state for task in tasks(pool)] == ["processing"] * 2)
        assert [pool.apply_async(f.square, [n]).get(30) for n in range(3)] == [0, 1, 4]
        assert pool.map_async(f.square, range(1000)).get(30)[-1] == 999**2
        assert not endless.ready()
    finally:
        endless.cancel()


def test_more_maps_than_workers_all_advance(pool):
    functions = [abs, float, int, str, hex]
    streams = [pool.imap(function, itertools.count()) for function in functions]
    for n in range(50):
        assert [stream.next(30) for stream in streams] == [function(n) for function in functions]
    for stream in streams:
        stream.close()


def test_chunksize_caps_a_batch_whose_items_take_time(pool, monkeypatch):
    sizes = collections.defaultdict(list)  # By function: an earlier test's batch may end only now.

    def batch_ended(batch, _):
        sizes[batch.work.counts.label].append(batch.size)

    monkeypatch.setattr(pool._engine.recorder, "batch_ended", batch_ended)
    pool.map(lambda _: time.sleep(0.015), range(60), chunksize=2)
    assert max(sizes["<lambda>"]) == 2
    pool.map(float, range(20_000), chunksize=5)
    assert 0 < len(sizes["float"]) < 1000


def test_large_items_that_load_slowly_are_not_sent_again_and_again(pool, tmp_path):
    log = tmp_path / "loads"

    def load(data):
        f.note(log, "loaded")
        time.sleep(0.005)
        return data

    class Large:
        def __reduce__(self):
            return load, (bytes(10**6),)

    assert sum(pool.map(len, [Large() for _ in range(200)])) == 200 * 10**6
    assert len(f.notes(log)) < 300


def test_a_crash_reruns_no_more_than_chunksize_allows(pool, tmp_path):
    log = os.fspath(tmp_path / "runs")

    def work(item):
        f.note(log, item)
        return os._exit(1) if item == 1500 else item

    results = pool.map(work, range(2000), chunksize=1, errors="return")
    assert isinstance(results.pop(1500), drmaapool.ItemCrashed)
    assert sorted(map(int, f.notes(tmp_path / "runs"))) == list(range(2000))
