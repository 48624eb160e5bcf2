"""What cannot reach a worker is named, with the way round."""

import ctypes
import functools
import io
import multiprocessing
import queue
import socket
import sqlite3
import threading
import traceback
from multiprocessing.managers import SyncManager
from types import SimpleNamespace

import pytest
from tqdm import tqdm

import drmaapool
from tests.pool import functions as f
from tests.scripts import run_script

SPAWN = multiprocessing.get_context("spawn")
CASES = {
    "lock": (threading.Lock, "_thread.lock", "cannot share a lock"),
    "process lock": (SPAWN.Lock, "synchronize.Lock", "cannot share a lock"),
    "queue": (queue.Queue, "queue.Queue", "Return values"),
    "process queue": (SPAWN.Queue, "queues.Queue", "Return values"),
    "value": (lambda: SPAWN.Value("i"), "Synchronized", "Return values"),
    "raw value": (lambda: SPAWN.RawValue("i"), "BufferWrapper", "Return values"),
    "raw array": (lambda: SPAWN.RawArray("d", 3), "c_double_Array_3", "Return values"),
    "pipe": (lambda: SPAWN.Pipe()[0], "Connection", "Return values"),
    "file": (lambda: open("/dev/null", "w"), "TextIOWrapper", "file's path"),  # noqa: SIM115
    "database": (lambda: sqlite3.connect(":memory:"), "sqlite3.Connection", "`initializer`"),
    "library": (lambda: ctypes.CDLL(None), "ctypes.CDLL", "`initializer`"),
    "socket": (socket.socket, "socket.socket", "`initializer`"),
}


def shown(call, *arguments):
    with pytest.raises(Exception) as caught:
        call(*arguments)
    return "".join(traceback.format_exception(caught.value.with_traceback(None)))


@pytest.mark.compat
@pytest.mark.parametrize("case", CASES)
def test_the_variable_is_named(pool, case):
    make, kind, advice = CASES[case]
    shared = make()

    def work(_):
        return shared

    for text, name in (
        (shown(pool.map, work, [1]), "`shared"),
        (shown(pool.apply, work, [1]), "which `work` uses"),
        (shown(pool.map, f.identity, [0, {"out": shared}]), "`item['out']"),
        (shown(pool.apply, f.add, [1, SimpleNamespace(out=shared)]), "`args[1].out"),
        (shown(drmaapool.Pool, 1, f.remember, [shared]), "`args[0]"),
    ):
        assert (name in text, kind in text, advice in text) == (True,) * 3, text
    getattr(shared, "close", int)()


def test_a_bar_as_an_item_is_named(pool):
    with tqdm(total=3, file=io.StringIO()) as bar:
        text = shown(pool.map, f.identity, [{"out": bar}])
    assert "`item['out']` is of type tqdm" in text and "progress=True" in text


def test_a_result_is_named(pool):
    text = shown(pool.apply, lambda: {"rows": (row for row in ())})
    assert "`result['rows']` is of type generator" in text


def test_a_manager_on_this_machine_is_refused(pool):
    with SPAWN.Manager() as manager:
        function = functools.partial(f.add, b=manager.dict())
        assert "`b`, which `add` uses" in shown(pool.map, function, [1])
        text = shown(pool.map, f.identity, [manager.Queue()])
    assert "Manager's Queue" in text and "serves only its own machine" in text


def test_a_manager_on_the_network_needs_its_key(pool):
    def put(numbers):
        numbers.put(1)

    def set_key():
        multiprocessing.current_process().authkey = b"key"

    with SyncManager(("127.0.0.1", 0), b"key", ctx=SPAWN) as manager:
        numbers = manager.Queue()
        assert "current_process().authkey" in shown(pool.apply, put, [numbers])
        with drmaapool.Pool(1, set_key, backend="local") as keyed:
            keyed.apply(put, [numbers])
        assert numbers.get() == 1


def test_a_scripts_globals(here):
    script = """
        import multiprocessing, sqlite3, numpy, drmaapool
        from tqdm.auto import tqdm

        bar = tqdm(total=2)
        grid = numpy.frombuffer(multiprocessing.RawArray("d", 2))
        on_disk = numpy.memmap("numbers", float, "w+", shape=2)
        private = numpy.memmap("numbers", float, "c")

        class Store:
            connection = sqlite3.connect(":memory:")

        def step(x):
            bar.set_description(bar.desc + "step")
            bar.update()
            return x + bar.total

        def save(x):
            return step(x), Store()

        with drmaapool.Pool(1, backend="local") as pool:
            try:
                pool.map(save, [1])
            except TypeError as error:
                print(error)
            for _ in range(2):  # The bar's progress is no change to the function.
                assert pool.map(step, [1, 2], checkpoint="stored") == [3, 4]
                bar.update()
            assert pool.map(lambda n: sum(tqdm(range(n))), [3]) == [3]
            pool.map(lambda at: (grid.fill(at), on_disk.fill(at), private.fill(at)), [1])
    """
    result = run_script(here, script)
    assert "`Store.connection`, which `save` uses, is of type sqlite3.Connection" in result.stdout
    assert "hidden copy of the tqdm bar `bar`" in result.stderr
    for name in ("grid", "on_disk"):
        assert f"The array `{name}` is in shared memory" in result.stderr
    assert "`private`" not in result.stderr
