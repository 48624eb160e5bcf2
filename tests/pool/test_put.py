"""`put`: a value that travels once to each job, and whose arrays the job's workers share."""

import contextlib
import copy
import functools
import gc
import os
import pickle
import signal
import threading
import time
import weakref
from collections import Counter
from pathlib import Path

import pytest

import drmaapool
from tests.dask_clusters import local_cluster
from tests.routes import SGE, SLURM, on
from tests.scripts import run_script
from tests.systems import is_alive, wait_until
from tests.traffic import bytes_to_jobs

np = pytest.importorskip("numpy")

MB = 1024**2


@pytest.fixture(params=["local", "inline"])
def either(request, pool):
    if request.param == "local":
        yield pool
    else:
        with drmaapool.Pool(backend="inline") as inline:
            yield inline


def mapped_files(pid):
    """The range of addresses, and the device and inode, of each of a process's mappings."""
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, _, _, device, inode, *_ = line.split()
        device = os.makedev(*(int(number, 16) for number in device.split(":")))
        yield range(*(int(end, 16) for end in span.split("-"))), (device, int(inode))


def open_files(pid):
    """How many names each has, by its device and inode."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # It has just been closed.
            status = path.stat()
            found[status.st_dev, status.st_ino] = status.st_nlink
    return found


def file_behind(array):
    return next(file for span, file in mapped_files("self") if array.ctypes.data in span)


def holds_file(pid, file):
    return file in open_files(pid) or file in dict(mapped_files(pid)).values()


def meet(folder, array, _):
    """Return only when two workers are in this function."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < 2:
        time.sleep(0.01)
    return os.getpid(), os.getppid(), file_behind(array), float(array.sum())


class Holder:
    def __init__(self, value):
        self.value = value

    def __call__(self, key):
        return self.value[key]


class Traced:
    """Leaves a line in a file whenever it is unpickled, and when such a copy is freed."""

    def __init__(self, path):
        self.path = path

    def __setstate__(self, state):
        self.path, self.cycle = state["path"], self
        note(self.path, "loaded")
        weakref.finalize(self, note, self.path, "freed")


def note(path, word):
    with open(path, "a") as file:
        print(word, file=file)


@pytest.mark.compat
def test_a_handle_arrives_as_its_value_wherever_it_stands(either):
    table = either.put({"a": 1})
    assert either.apply(len, (table,)) == 1
    assert either.apply(dict, (), {"key": table}) == {"key": {"a": 1}}
    assert either.map(str, [table, [(table,)]]) == ["{'a': 1}", "[({'a': 1},)]"]
    assert list(either.imap(lambda holder: holder("a"), [Holder(table)] * 3)) == [1] * 3
    assert either.starmap(dict.get, [(table, "a"), (table, "b")]) == [1, None]
    for function in (
        functools.partial(dict.get, table),
        lambda key: table[key],
        lambda key, default=table: default[key],
        Holder(table),
        either.put(Holder(table)),
    ):
        assert either.map(function, "a") == [1]
        assert either.apply(function, ("a",)) == 1
    assert either.map(lambda function: function(), [lambda: table["a"]]) == [1]
    assert either.apply(repr, (either.put(None),)) == "None"
    assert either.put(table) is table
    assert repr(table).startswith("<shared dict of ")


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_a_scripts_globals_classes_and_initargs(here, backend):
    script = """
        import sys
        import drmaapool

        class Model:
            def predict(self, x):
                return x * factor

        def load(value):
            global offset
            offset = value

        def score(x):
            return isinstance(model, Model) and model.predict(x) + offset + settings["more"]

        with drmaapool.Pool(backend="inline") as earlier:
            ten = earlier.put(10)
        with drmaapool.Pool(1, load, (ten,), maxtasksperchild=2, backend=sys.argv[1]) as pool:
            factor = pool.put(2)
            model = pool.put(Model())
            settings = {"more": pool.put(100)}
            assert pool.map(score, range(3)) == [110, 112, 114]
            assert "shared Model" in repr(model)
            pool.map(score, [None], errors="return")
        try:
            pool.report().failures[0].rerun()
        except TypeError as error:
            print(error)
    """
    assert "'NoneType' and 'int'" in run_script(here, script, backend).stdout


@pytest.mark.compat
def test_arrays_arrive_as_they_were_put_and_read_only(either):
    grid = np.arange(120_000.0).reshape(300, 400)
    arrays = [
        *(grid, grid.T, grid[::2, ::-3], grid[0], np.array(5), grid.astype(">i4")),
        np.arange(9).astype("datetime64[s]"),
        np.ones(3, [("a", "i1"), ("b", "f8")]),
    ]
    others = [np.array([{}, "x"]), np.empty((0, 3)), np.ma.masked_less([1, 5], 2)]
    expected = copy.deepcopy(arrays + others)
    handle = either.put(arrays + others)
    grid[:] = 0
    for got, wanted in zip(either.apply(list, (handle,)), expected, strict=True):
        assert (type(got), got.dtype, got.tolist()) == (type(wanted), wanted.dtype, wanted.tolist())
    flags = either.apply(lambda: [(a.flags.writeable, a.flags.aligned) for a in handle[:8]])
    assert flags == [(False, True)] * 8
    with pytest.raises(ValueError, match="read-only"):
        either.apply(lambda: handle[0].fill(1))


def test_a_value_travels_once_a_job_and_is_unpickled_once_a_runner(executor, tmp_path):
    handle = executor.put([np.ones(MB), Traced(tmp_path / "log")])
    with bytes_to_jobs() as sent:
        futures = [executor.submit(lambda value: value[0].sum(), handle) for _ in range(16)]
        assert [future.result() for future in futures] == [MB] * 16
        assert list(executor.map(len, [handle] * 16)) == [2] * 16
    assert [size // (8 * MB) for size in sent.values()] == [1]
    assert (tmp_path / "log").read_text() == "loaded\n"
    del handle
    wait_until(lambda: (tmp_path / "log").read_text() == "loaded\nfreed\n")


def fail_as_under_dask(_):
    from tblib import pickling_support

    pickling_support.install()
    try:
        raise KeyError
    except KeyError:
        raise TypeError from None


@pytest.mark.parametrize("method", ["map", "imap"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_map_that_has_ended_holds_no_data_for_the_garbage_collector(pool, method, fails):
    handle = pool.put(np.ones(5 * MB))  # Too large for the report to keep.
    function, item = (fail_as_under_dask, handle) if fails else (Holder(handle), 0)
    in_driver = weakref.ref(handle._packed)
    gc.disable()
    try:
        with pytest.raises(TypeError) if fails else contextlib.nullcontext():
            kept = getattr(pool, method)(function, [item])
            assert list(kept) == [1]
        del handle, function, item
        wait_until(lambda: in_driver() is None)
    finally:
        gc.enable()


@on(SGE, SLURM)
def test_a_jobs_workers_share_one_copy_until_the_handle_is_dropped(route, tmp_path):
    with drmaapool.Pool(2, workers_per_job=2, idle_timeout="1h", **route.options) as pool:
        check_sharing(pool, tmp_path)


def test_on_a_dask_cluster_of_the_users(tmp_path):
    with local_cluster(1, 2, processes=False) as cluster, drmaapool.Pool(cluster=cluster) as pool:
        check_sharing(pool, tmp_path)


def check_sharing(pool, folder):
    handle = pool.put(np.ones(6 * MB))
    in_driver = weakref.ref(handle._packed)
    seen = pool.map(functools.partial(meet, folder, handle), range(2))
    runners, (job, _), (file, other), sums = zip(*seen, strict=True)
    assert file == other != (0, 0)
    assert sums == (6 * MB, 6 * MB)
    assert all(holds_file(pid, file) for pid in (job, *runners))
    del handle
    wait_until(lambda: in_driver() is None)
    wait_until(lambda: not any(holds_file(pid, file) for pid in (job, *runners)))
    assert pool.apply(os.getpid) in runners


def test_a_value_outlasts_a_runner_and_a_job_and_no_file_has_a_name(tmp_path):
    with drmaapool.Pool(1, backend="local") as pool:
        handle = pool.put(np.ones(MB))

        def look():
            links = open_files(os.getppid())[file_behind(handle)]
            return os.getppid(), os.getpid(), links, handle.sum()

        job, _, links, total = pool.apply(look)
        assert (links, total) == (0, MB)
        with pytest.raises(drmaapool.ItemCrashed):
            pool.apply(lambda _: os._exit(1), (handle,))
        same_job, runner, _, total = pool.apply(look)
        assert (same_job, total) == (job, MB)
        os.kill(job, signal.SIGKILL)
        wait_until(lambda: not is_alive(runner))
        assert pool.apply(look)[2:] == (0, MB)


def test_a_map_keeps_its_dropped_handles_and_many_do_no_harm(pool):
    handles = (pool.put(np.full(40_000, n)) for n in range(300))
    result = pool.map_async(lambda array: int(array[-1]), handles)
    assert result.get() == list(range(300))
    kept = pool.put([pool.put(np.full(40_000, n)) for n in range(300)])
    assert pool.apply(lambda: [int(array[0]) for array in kept]) == list(range(300))


def test_a_job_that_may_not_write_large_files_gives_each_runner_a_copy():
    with drmaapool.Pool(1, backend="local", prologue="ulimit -f 1000") as pool:
        handle = pool.put(np.ones(MB))
        assert pool.apply(lambda: (handle.sum(), handle.flags.writeable)) == (MB, False)


def test_reading_a_shared_array_is_not_taken_for_a_leak():
    with drmaapool.Pool(1, backend="local", memory="150MB") as pool:
        handle = pool.put(np.ones((8, 2 * MB)))
        pids = [pool.apply(lambda n: handle[n].sum() and os.getpid(), (n,)) for n in range(8)]
    assert len(set(pids)) == 1


def test_a_checkpoint_knows_a_handle_by_its_content(either, tmp_path):
    def run(value, path):
        return either.starmap(stamp, [(value, n) for n in range(3)], checkpoint=tmp_path / path)

    def run_bound(value):
        return either.map(functools.partial(stamp, value), range(3), checkpoint=tmp_path / "bound")

    first = run(either.put(np.ones(MB)), "large")
    assert run(either.put(np.ones(MB)), "large") == run(np.ones(MB), "large") == first
    assert not set(run(either.put(np.zeros(MB)), "large")) & set(first)
    assert run_bound(either.put([1])) == run_bound(either.put([1])) == run_bound([1])
    with pytest.raises(drmaapool.ConfigError, match="bound arguments"):
        run_bound(either.put([2]))
    run(either.put("text"), "small")
    stored = drmaapool.Checkpoint(tmp_path / "small").results()
    assert Counter(item for item, _ in stored) == Counter(("text", n) for n in range(3))


def stamp(value, n):
    return os.urandom(8)


def test_a_handle_outside_its_pool(pool):
    with drmaapool.Executor(backend="inline") as executor:
        handle = executor.put([1, 2])
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.put(1)
    assert pool.apply(sum, (handle,)) == 3
    assert copy.deepcopy(handle) is handle
    assert pickle.loads(pickle.dumps(handle)) == [1, 2]


def test_what_cannot_be_sent_or_read_fails_clearly(pool):
    with pytest.raises(TypeError, match="pickle") as caught:
        pool.put({"lock": threading.Lock()})
    assert "`value['lock']`" in caught.value.__notes__[0]

    class Unreadable:
        def __reduce__(self):
            return divmod, (1, 0)

    results = pool.map(str, [1, pool.put(Unreadable()), 3], errors="return")
    assert [type(result) for result in results] == [str, ZeroDivisionError, str]
