"""``backend="inline"``: every way to start work runs it in the caller's thread."""

import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import joblib
import pytest

import drmaapool
import drmaapool.joblib
from drmaapool import Checkpoint, ConfigError, Executor, Pool, Resources
from drmaapool.checkpoint import Store
from tests.scripts import run_script

pytestmark = pytest.mark.compat

calls = []


def where(*_):
    return os.getpid(), threading.get_ident()


def invert(x):
    calls.append(x)
    return 1 / x


def innermost(error):
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame


@pytest.fixture(autouse=True)
def _inline(here, monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_BACKEND", "inline")
    calls.clear()


WAYS = {
    "map": (Pool, lambda pool, f, xs: pool.map(f, xs)),
    "starmap": (Pool, lambda pool, f, xs: pool.starmap(f, zip(xs, strict=True))),
    "map_async": (Pool, lambda pool, f, xs: pool.map_async(f, xs).get(0)),
    "starmap_async": (Pool, lambda pool, f, xs: pool.starmap_async(f, [[x] for x in xs]).get(0)),
    "imap": (Pool, lambda pool, f, xs: list(pool.imap(f, iter(xs)))),
    "imap_unordered": (Pool, lambda pool, f, xs: list(pool.imap_unordered(f, xs))),
    "apply": (Pool, lambda pool, f, xs: [pool.apply(f, (x,)) for x in xs]),
    "apply_async": (Pool, lambda pool, f, xs: [pool.apply_async(f, [x]).get(0) for x in xs]),
    "submit": (Executor, lambda pool, f, xs: [pool.submit(f, x).result(0) for x in xs]),
    "Executor.map": (Executor, lambda pool, f, xs: list(pool.map(f, xs, timeout=60))),
    "buffersize": (Executor, lambda pool, f, xs: list(pool.map(f, xs, buffersize=2))),
    "joblib": (Pool, lambda pool, f, xs: in_joblib(f, xs, pool=pool)),
    "joblib-executor": (Executor, lambda pool, f, xs: in_joblib(f, xs, pool=pool)),
}


def in_joblib(function, items, **options):
    with joblib.parallel_config(backend="drmaapool", **options):
        return joblib.Parallel()(map(joblib.delayed(function), items))


@pytest.mark.parametrize("way", WAYS)
def test_calls_run_in_this_thread_and_fail_with_their_own_frames(way):
    kind, run = WAYS[way]
    with kind(4) as pool:
        assert run(pool, where, range(50)) == [where()] * 50
        with pytest.raises(ZeroDivisionError) as caught:
            run(pool, invert, [1, 2, 0, 4])
        assert calls == [1, 2, 0]
        assert innermost(caught.value).f_locals == {"x": 0}
        assert run(pool, invert, [2]) == [0.5]
    (failure,) = pool.report().failures
    assert "return 1 / x" in str(failure.error.__cause__)
    assert failure.error.__traceback__ is None


@pytest.mark.parametrize("way", WAYS)
def test_ctrl_c_ends_the_work_and_is_no_failure(way):
    def interrupt(x):
        invert(x)
        signal.raise_signal(signal.SIGINT)

    kind, run = WAYS[way]
    ignore = signal.SIGINT, signal.SIG_IGN
    with kind(initializer=signal.signal, initargs=ignore, retries=3) as pool:
        with pytest.raises(KeyboardInterrupt):
            run(pool, interrupt, [1, 2, 3])
        assert run(pool, invert, [4]) == [0.25]
    assert calls == [1, 4]
    assert (pool.report().failed, pool.report().retried) == (0, 0)


def test_options_for_a_cluster_stay_in_place(here):
    def look(_):
        return drmaapool.job_info(), os.environ["SAMPLE"], pool.status()

    options = {"queue": "gpu", "memory": "900GB", "gpus": 8, "walltime": "2h", "prologue": "exit"}
    with Pool(500, backend="slurm", env={"SAMPLE": 7}, item_timeout=1e-9, **options) as pool:
        (_, (job, sample, status)) = pool.map(look, "ab", resources=lambda _: Resources(cpus=2))
        with pytest.raises(ConfigError, match="no dask cluster"):
            pool.cluster.scale(2)
    assert (job.backend, job.cpus, job.host, sample) == ("inline", 2, os.uname().nodename, "7")
    assert (status.backend, status.workers, status.jobs, status.done) == ("inline", 1, (), 1)
    assert [items.index for items in status.running] == [1]
    assert pool.status().state == "closed"
    assert drmaapool.job_info() is None and "SAMPLE" not in os.environ
    assert os.listdir(here) == []
    with Pool(cluster="tcp://127.0.0.1:1") as pool:
        assert pool.apply(where) == where()
    with pytest.raises(ConfigError, match='use backend="local"'):
        drmaapool.Cluster()


def test_items_and_results_are_copies_as_on_a_cluster():
    items = [[3, [1]], [2, [0]]]
    with Pool() as pool:
        assert pool.map(lambda item: item[1].pop(), items) == [1, 0]
        assert items == [[3, [1]], [2, [0]]]
        outcomes = pool.map(id, [threading.Lock(), 1], errors="return")
        assert [type(each) for each in outcomes] == [TypeError, int]
        with pytest.raises(TypeError, match="pickle"):
            pool.apply(lambda: threading.Lock())


def test_retries_returned_errors_and_a_checkpoint():
    with Pool(retries=2) as pool:
        first = pool.map(invert, [1, 0, 2], errors="return", checkpoint="c")
        assert calls == [1, 0, 0, 0, 2]
        assert first[::2] == [1, 0.5] and innermost(first[1]).f_code is invert.__code__
        report = pool.report()
        assert (report.done, report.failed, report.retried) == (2, 1, 2)
        calls.clear()  # The function refers to it, so it must be as it was.
        with pytest.raises(ZeroDivisionError):
            pool.map(invert, [2, 4, 0, 8], retries=0, checkpoint="c")
        assert calls == [4, 0]
        calls.clear()
        assert list(pool.imap(invert, [1, 2, 4, 8], checkpoint="c")) == [1, 0.5, 0.25, 0.125]
        assert calls == [8]
    ((item, error),) = Checkpoint("c").failures()
    assert item == 0 and "return 1 / x" in str(error.__cause__)


def test_an_iterator_runs_what_is_asked_for_and_join_runs_the_rest():
    pool = Pool()
    endless = pool.imap(invert, itertools.count(1))
    assert list(itertools.islice(endless, 100))[-1] == 0.01
    assert len(calls) == 100
    with pytest.raises(multiprocessing.TimeoutError):
        endless.next(timeout=0)
    assert endless.next(timeout=0) == 1 / 101
    endless.close()
    calls.clear()
    pool.imap(invert, range(1, 60))
    pool.close()
    pool.join()
    assert calls == list(range(1, 60))
    with Executor() as executor:
        executor.map(invert, [77])
    assert calls[-1] == 77
    with Pool() as pool:
        unread = pool.imap(invert, [1])
    with pytest.raises(drmaapool.Error, match="terminated"):
        next(unread)


def test_every_stage_of_a_chain_runs_in_this_thread_when_its_result_is_asked_for():
    def stage(places):
        calls.append(len(places))
        return [*places, where()]

    with Pool() as pool, Executor() as executor:
        first = pool.imap(stage, itertools.repeat([]))
        second = executor.map(stage, (each for each in first), buffersize=4)
        with contextlib.closing(pool.imap_unordered(stage, second)) as third:
            assert calls == []
            assert list(itertools.islice(third, 50)) == [[where()] * 3] * 50
    assert calls.count(2) == 50 <= calls.count(0) < 70


def test_callbacks_run_in_this_thread_and_may_start_more_work():
    seen = []

    def again(n):
        seen.append(where())
        if n < 2000:
            pool.apply_async(abs, (n + 1,), callback=again)

    with Pool() as pool:
        pool.apply_async(abs, (1,), callback=again)
        pool.map_async(invert, [1], callback=lambda _: seen.append(where()), checkpoint="c")
        pool.map_async(invert, [0], error_callback=lambda _: seen.append(where()))
    assert seen == [where()] * 2002


def test_a_map_waits_for_a_checkpoint_that_is_slow_to_close(monkeypatch):
    close, seen = Store.close, []
    monkeypatch.setattr(Store, "close", lambda store: time.sleep(0.3) or close(store))
    with Pool() as pool:
        pool.map_async(invert, [1], callback=lambda _: seen.append(where()), checkpoint="c")
        assert seen == [where()]


def test_several_threads_can_share_an_executor():
    with Executor() as executor, concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda x: executor.submit(abs, -x).result(60), range(400))
        assert list(results) == list(range(400))


def test_the_initializer_runs_once_and_fails_as_on_a_cluster():
    with Pool(initializer=invert, initargs=[5]) as pool:
        pool.map(invert, [1, 2])
        pool.apply(invert, [3])
    assert calls == [5, 1, 2, 3]
    with Executor(initializer=invert, initargs=[0]) as executor:
        with pytest.raises(concurrent.futures.BrokenExecutor) as caught:
            executor.submit(where).result()
        assert innermost(caught.value.__cause__).f_code is invert.__code__


def test_what_the_initializer_sets_here_stays_out_of_later_maps(here):
    text = """
        import sqlite3
        from drmaapool import Pool

        database, cache = None, {}

        def connect():
            global database
            database = sqlite3.connect(":memory:")

        def query(x):
            return database.execute("SELECT ?", [x]).fetchone()[0]

        def cached(x):
            return cache.setdefault("database", database) and x

        with Pool(1, connect, backend="inline") as pool:
            assert pool.map(query, [1]) + pool.map(query, [2], checkpoint="c") == [1, 2]
            assert pool.map(cached, [3]) + pool.map(cached, [4]) == [3, 4]
        with Pool(1, connect, backend="local") as pool:
            assert pool.map(query, [2, 5], checkpoint="c") == [2, 5]
        assert database is not None
    """
    run_script(here, text, env={**os.environ, "DRMAAPOOL_BACKEND": ""})


def test_a_timeout_ends_the_wait_for_input():
    more = threading.Event()
    with Pool() as pool:
        results = pool.imap(abs, (x for x in [-1] if more.wait(60)))
        with pytest.raises(multiprocessing.TimeoutError):
            results.next(0.01)
        more.set()
        assert list(results) == [1]


def test_joblib_opens_an_inline_pool_again_and_again():
    for n in (1, 2):
        assert in_joblib(where, range(3000), initializer=invert, initargs=[n]) == [where()] * 3000
    assert calls == [1, 2]


def test_the_command_line_runs_commands_as_its_own_children():
    words = [sys.executable, "-m", "drmaapool", "map", "--queue", "none", "echo $PPID; exit {}"]
    with subprocess.Popen([*words, "0", "3", "0"], stdout=-1, stderr=-1, text=True) as process:
        out, err = process.communicate(timeout=60)
    assert (out.split(), process.returncode) == ([str(process.pid)] * 3, 1)
    assert "1 of 3 items failed" in err
