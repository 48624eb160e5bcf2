"""Maps with ``checkpoint=``."""

import functools
import gc
import itertools
import os
import subprocess
import sys
import threading

import pytest

import drmaapool
from tests.pool import functions as f
from tests.scripts import run_script, write_script
from tests.systems import wait_until

SCRIPT = """
    import drmaapool
    from tests.pool import functions as f

    def work(item):
        f.note("runs", item)
        if item == 30:
            f.wait_for("go")
        return {"item": item}

    with drmaapool.Pool(1, backend="local") as pool:
        for result in pool.imap(work, range(50), checkpoint="work.checkpoint"):
            print(result, flush=True)
"""


@pytest.mark.compat
def test_a_killed_driver_resumes_and_gives_the_whole_output(here):
    words = [sys.executable, write_script(here, SCRIPT)]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as driver:
        try:
            assert all(driver.stdout.readline() for _ in range(30))
            wait_until(lambda: "30" in f.notes(here / "runs"))
        finally:
            driver.kill()
    wait_until(lambda: not list((here / "shared").iterdir()))
    (here / "runs").unlink()
    (here / "go").touch()
    assert run_script(here, SCRIPT).stdout.splitlines() == [str({"item": n}) for n in range(50)]
    assert sorted(map(int, f.notes(here / "runs"))) == list(range(30, 50))


def noted_inverse(path, x):
    f.note(path, x)
    return 1 / x


def test_a_changed_list_runs_what_is_new_and_what_failed(pool, tmp_path):
    work = functools.partial(noted_inverse, tmp_path / "runs")
    run = functools.partial(pool.map, work, errors="return", checkpoint=tmp_path / "c")
    run([1, 2, 0, 2])
    (tmp_path / "runs").unlink()
    *results, error = run([2, 4, 2, 2, 1, 0])
    assert (results, type(error)) == ([0.5, 0.25, 0.5, 0.5, 1.0], ZeroDivisionError)
    assert sorted(f.notes(tmp_path / "runs")) == ["0", "2", "4"]


def test_a_finished_map_submits_nothing(pool, tmp_path):
    pool.starmap(f.add, [(1, 2), (3, 4)], checkpoint=tmp_path / "c")
    with drmaapool.Pool(1, backend="local") as second:
        assert second.starmap(f.add, [(3, 4), (1, 2)], checkpoint=tmp_path / "c") == [7, 3]
    assert second.report().jobs == ()


def test_other_bound_arguments_are_refused_unless_allowed(pool, tmp_path):
    assert pool.map(functools.partial(f.add, 10), [1], checkpoint=tmp_path / "c") == [11]
    other = functools.partial(f.add, 20)
    with pytest.raises(drmaapool.ConfigError, match="reuse_changed=True"):
        pool.map(other, [1, 2], checkpoint=tmp_path / "c")
    allowed = drmaapool.Checkpoint(tmp_path / "c", reuse_changed=True)
    assert pool.map(other, [1, 2], checkpoint=allowed) == [11, 22]


def test_another_initializer_argument_or_command_line_is_refused(tmp_path, monkeypatch):
    def run(argument):
        with drmaapool.Pool(1, f.square, [argument], backend="local") as pool:
            return pool.map(lambda x: x + len(sys.argv), [1], checkpoint=tmp_path / "c")

    monkeypatch.setattr(sys, "argv", ["script"])
    assert run(1) == run(1) == [2]
    with pytest.raises(drmaapool.ConfigError, match="initializer"):
        run(2)
    sys.argv.append("--other")
    with pytest.raises(drmaapool.ConfigError, match=r"sys\.argv"):
        run(1)


def test_a_loop_that_an_error_ended_lets_go_of_its_map(pool, tmp_path):
    work = functools.partial(noted_inverse, tmp_path / "runs")
    with pytest.raises(ZeroDivisionError):
        list(pool.imap(work, itertools.count(), checkpoint=tmp_path / "c"))
    assert pool.map(work, [1], checkpoint=tmp_path / "c") == [1.0]


def test_a_running_map_holds_its_checkpoint_and_an_ended_one_lets_go(pool, tmp_path):
    start = functools.partial(pool.map_async, f.wait_for, checkpoint=tmp_path / "c")
    with pytest.raises(TypeError):
        start(None)
    running = start([tmp_path / "go"])
    with pytest.raises(drmaapool.ConfigError, match="writ"):
        start([tmp_path])
    running.cancel()
    assert start([tmp_path]).get() == ["released"]


def test_a_running_maps_results_and_failures_can_be_read(pool, tmp_path):
    def work(item):
        return f.wait_for(tmp_path / "go") if item == 5 else 1 / item

    checkpoint = drmaapool.Checkpoint(tmp_path / "c")
    running = pool.map_async(work, [1, 0, 2, 5], 1, errors="return", checkpoint=checkpoint)
    wait_until(lambda: dict(checkpoint.results()) == {1: 1.0, 2: 0.5})
    ((item, error),) = wait_until(lambda: list(checkpoint.failures()))
    assert (item, type(error)) == (0, ZeroDivisionError)
    assert "1 / item" in str(error.__cause__)
    (tmp_path / "go").touch()
    assert running.get()[-1] == dict(checkpoint.results())[5] == "released"


def test_the_failure_that_ends_a_map_is_stored(pool, tmp_path):
    with pytest.raises(ZeroDivisionError):
        pool.map(f.invert, [0], checkpoint=tmp_path / "c")
    assert list(dict(drmaapool.Checkpoint(tmp_path / "c").failures())) == [0]


@pytest.mark.parametrize("harm", [os.unlink, functools.partial(os.truncate, length=0)])
def test_a_map_writes_its_checkpoint_again_whole(pool, tmp_path, harm):
    def work(item):
        return f.wait_for(tmp_path / "go") if item == 3 else item

    checkpoint = drmaapool.Checkpoint(tmp_path / "c")
    pool.map(work, [0, 1], checkpoint=checkpoint)
    running = pool.map_async(work, range(4), 1, checkpoint=checkpoint)
    wait_until(lambda: len(list(checkpoint.results())) == 3)
    with pytest.warns(RuntimeWarning, match="written again"):
        harm(checkpoint.path)
        (tmp_path / "go").touch()
        results = running.get()
    assert dict(checkpoint.results()) == dict(enumerate(results))


class Collects:
    """Collects garbage in whichever thread of the driver pickles or unpickles it, once armed."""

    thread = None
    collected = threading.Event()

    def __reduce__(self):
        Collects.collect()
        return Collects.rebuild, ()

    @staticmethod
    def rebuild():
        Collects.collect()
        return Collects()

    @staticmethod
    def collect():
        if threading.current_thread().name == Collects.thread:
            Collects.thread = None
            gc.collect()
            Collects.collected.set()


def closed_by_a_generator(results):
    try:
        yield from results
    finally:
        results.close()


@pytest.mark.parametrize("wrap", [f.identity, closed_by_a_generator])
@pytest.mark.parametrize("thread", ["checkpoints", "dispatch", "input", "writing", "main"])
def test_the_garbage_collector_may_free_an_iterator_in_any_thread(
    pool, tmp_path, monkeypatch, thread, wrap
):
    def items():
        for number in itertools.count():
            if number == 2:
                f.wait_for(tmp_path / "go")
            yield number, Collects()

    def write(*arguments, write=os.write):
        Collects.collect()
        return write(*arguments)

    def start(items):
        checkpoint = drmaapool.Checkpoint(tmp_path / "c", key=lambda item: item[0])
        return pool.imap(f.identity, items, checkpoint=checkpoint)

    if thread == "writing":  # In the middle of a record, with the checkpoint's own lock held.
        thread = "checkpoints"
        monkeypatch.setattr(Collects, "__reduce__", lambda self: (int, ()))
        monkeypatch.setattr(os, "write", write)
    Collects.collected.clear()
    gc.disable()
    try:
        cycle = [wrap(start(items()))]
        cycle.append(cycle)
        assert next(cycle[0])[0] == 0
        del cycle
        Collects.thread = "MainThread" if thread == "main" else f"drmaapool-{thread}"
        Collects.collect()
        (tmp_path / "go").touch()
        assert Collects.collected.wait(30)
    finally:
        Collects.thread = None
        gc.enable()
    assert [number for number, _ in start([(0, None), (-1, None)])] == [0, -1]
    wait_until(lambda: not any(each.active for each in pool.status().maps))
