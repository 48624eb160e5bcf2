"""The same programs on our `Executor` and on `ProcessPoolExecutor`."""

import asyncio
import concurrent.futures as futures
import functools
import multiprocessing
import threading

import pytest

import drmaapool
from tests.pool import functions as f
from tests.pool.outcomes import alive, outcome
from tests.scripts import run_script
from tests.systems import wait_until

pytestmark = pytest.mark.compat

SPAWN = multiprocessing.get_context("spawn")
THEIRS = functools.partial(futures.ProcessPoolExecutor, mp_context=SPAWN)
OURS = functools.partial(drmaapool.Executor, mp_context=SPAWN, backend="local")


@pytest.fixture(scope="module")
def executors():
    with OURS(1) as ours, THEIRS(1) as theirs:
        yield ours, theirs


def states(future):
    return future.running(), future.done(), future.cancelled()


def life_of_a_future(executor, folder):
    running = executor.submit(f.announce_and_wait, folder / "go")
    wait_until((folder / "go.started").exists)
    waiting = [executor.submit(f.note, folder / "ran", n) for n in range(10)]
    heard = []
    waiting[-1].add_done_callback(lambda future: heard.append(states(future)))
    seen = [states(running), running.cancel(), outcome(running.result, 0.01)]
    seen += [states(waiting[-1]), waiting[-1].cancel(), waiting[-1].cancel(), heard]
    (folder / "go").touch()
    done, not_done = futures.wait([running, *waiting])
    seen += [len(done), not_done, states(running), running.cancel(), running.exception()]
    return [*seen, outcome(waiting[-1].result), f.notes(folder / "ran")]


def wait_for_the_first_error(executor, folder):
    failing, slow = executor.submit(f.invert, 0), executor.submit(f.wait_for, folder / "go")
    done, not_done = futures.wait([failing, slow], return_when=futures.FIRST_EXCEPTION)
    (folder / "go").touch()
    return done == {failing}, not_done == {slow}, repr(failing.exception()), slow.result()


def map_with_a_timeout(executor, folder):
    seen = outcome(list, executor.map(f.wait_for, [folder / "go"], timeout=0.05))
    (folder / "go").touch()
    return seen


def map_ends_at_an_error(executor, _):
    results = executor.map(f.invert, [1, 0, 2])
    return [outcome(next, results) for _ in range(3)]


def from_asyncio(executor, _):
    async def main():
        run = functools.partial(asyncio.get_running_loop().run_in_executor, executor, f.invert)
        return await asyncio.gather(*map(run, range(50)), return_exceptions=True)

    return repr(asyncio.run(main()))


ON_ONE_EXECUTOR = {
    "a real future": lambda executor, _: isinstance(executor.submit(int), futures.Future),
    "keywords": lambda executor, _: executor.submit(dict, fn=1, self=2).result(),
    "an error": lambda executor, _: executor.submit(f.invert, 0).result(),
    "SystemExit": lambda executor, _: repr(executor.submit(f.throw, SystemExit(2)).exception()),
    "an unpicklable argument": lambda executor, _: executor.submit(id, threading.Lock()).result(),
    "an unpicklable result": lambda executor, _: executor.submit(f.unpicklable_result, 1).result(),
    "as_completed": lambda executor, _: sorted(
        future.result()
        for future in futures.as_completed(
            [executor.submit((f.square, f.add)[n % 2], n) for n in range(500)]
        )
    ),
    "map of several": lambda executor, _: list(
        executor.map(f.add, range(9), range(5), chunksize=2)
    ),
    "map of none": lambda executor, _: list(executor.map(f.add)),
    "map with no chunk": lambda executor, _: outcome(executor.map, f.add, [1], chunksize=0)[0],
    "map ends at an error": map_ends_at_an_error,
    "map with a timeout": map_with_a_timeout,
    "the life of a future": life_of_a_future,
    "wait for the first error": wait_for_the_first_error,
    "from asyncio": from_asyncio,
}


@pytest.mark.parametrize("name", ON_ONE_EXECUTOR)
def test_a_program_on_a_running_executor(name, executors, tmp_path_factory):
    ours, theirs = (
        outcome(ON_ONE_EXECUTOR[name], each, tmp_path_factory.mktemp("run")) for each in executors
    )
    assert ours == theirs


def leave_the_block(make, _):
    with make(1, initializer=f.remember, initargs=["set up"]) as executor:
        future, results = executor.submit(f.recall), executor.map(f.square, range(100))
    refusals = outcome(executor.submit, int), outcome(executor.map, int, [1])
    return future.result(0), list(results), refusals


def shut_down_and_cancel(make, folder):
    executor = make(1)
    running = executor.submit(f.announce_and_wait, folder / "go")
    wait_until((folder / "go.started").exists)
    last = [executor.submit(int) for _ in range(10)][-1]
    executor.shutdown(wait=False, cancel_futures=True)
    wait_until(last.cancelled)
    (folder / "go").touch()
    return running.result(), executor.shutdown()


def failing_initializer(make, _):
    with make(1, initializer=f.invert, initargs=[0]) as executor:
        return outcome(executor.submit(int).result)[0], outcome(executor.submit, int)[0]


def bad_arguments(make, _):
    return outcome(make, 0), outcome(make, initializer="not callable")


@pytest.mark.parametrize(
    "program", [leave_the_block, shut_down_and_cancel, failing_initializer, bad_arguments]
)
def test_a_program_that_makes_its_executor(program, tmp_path_factory):
    ours, theirs = (program(make, tmp_path_factory.mktemp("run")) for make in (OURS, THEIRS))
    assert ours == theirs


def test_a_program_waits_at_exit_for_its_futures(here):
    script = """
        import drmaapool, pathlib
        drmaapool.Executor(1, backend="local").submit(pathlib.Path("ran").touch)
    """
    assert run_script(here, script).stderr == ""
    assert (here / "ran").exists()


def test_stop_ends_a_running_call_and_its_children(executors, tmp_path):
    future = executors[0].submit(f.hang_with_children, tmp_path / "pids")
    pids = wait_until(lambda: f.notes(tmp_path / "pids"))[0].split()
    assert future.stop()
    assert future.cancelled()
    assert executors[0].submit(f.square, 3).result() == 9
    wait_until(lambda: not alive(pids))


def test_cancelling_new_calls_loses_no_older_one(here):
    with OURS(1, prologue="until [ -e go ]; do sleep 0.05; done") as executor:
        older = executor.submit(f.square, 3)
        wait_until(executor.cluster.jobs)
        assert all(executor.submit(int).cancel() for _ in range(100))
        (here / "go").touch()
        assert older.result(60) == 9


def test_small_calls_are_batched(executors, monkeypatch):
    recorder, batches = executors[0]._engine.recorder, []
    monkeypatch.setattr(recorder, "batch_ended", lambda batch, _: batches.append(batch.size))
    calls = [executors[0].submit(f.square, n) for n in range(10_000)]
    assert [call.result() for call in calls] == [n * n for n in range(10_000)]
    assert 0 < len(batches) < 1000
