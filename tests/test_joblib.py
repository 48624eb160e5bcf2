import gc
import operator
import os
import time
import weakref
from pathlib import Path

import joblib
import psutil
import pytest
from joblib import Parallel, delayed, parallel_config

import drmaapool
import drmaapool.joblib
from tests.routes import LOCAL, SGE, SLURM, on
from tests.systems import wait_until
from tests.traffic import bytes_to_jobs

MB = 1024**2


@pytest.fixture(scope="module")
def pool():
    with drmaapool.Pool(3, backend="local") as pool:
        yield pool


@pytest.fixture
def borrowed(pool):
    with parallel_config(backend="drmaapool", pool=pool):
        yield pool


def job_id(*_):
    job = drmaapool.job_info()
    return job and job.job_id


def wait_for_ever(path):
    path.with_suffix(".new").write_text(str(os.getpid()))
    path.with_suffix(".new").rename(path)
    time.sleep(1000)


def fail_after(path):
    while not path.exists():
        time.sleep(0.02)
    raise KeyError("mine")


def has_ended(path):
    return not psutil.pid_exists(int(path.read_text()))


def meet(folder, count):
    """Return only when so many workers are in this function at once."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.02)
    return job_id()


@on(LOCAL, SGE, SLURM)
def test_a_block_has_one_set_of_jobs_which_ends_with_it(route, here, monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_BACKEND", route.backend)
    (here / "met").mkdir()
    options = {"via": route.via, "memory": "2GB", "idle_timeout": "1h"}
    with parallel_config(backend="drmaapool", n_jobs=3, **options):
        jobs = set(Parallel(n_jobs=-1)(delayed(meet)(here / "met", 3) for _ in range(3)))
        assert len(route.live(jobs)) == 3
        if route is not LOCAL:
            assert route.recorded(min(jobs))["memory"] >= 2 * 1024**3
        with pytest.raises(ZeroDivisionError) as caught:
            Parallel()(delayed(divmod)(1, n) for n in (1, 0))
        assert set(Parallel()(delayed(job_id)() for _ in range(50))) <= jobs
        assert set(Parallel(backend="drmaapool")(delayed(job_id)() for _ in range(5))) <= jobs
    wait_until(lambda: not route.live(jobs))
    assert caught.value.__traceback__, "which keeps its Parallel alive"


def test_calls_outside_a_block_share_their_jobs(here, monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_BACKEND", "local")

    def call(function, *arguments, **options):
        parallel = Parallel(backend="drmaapool", processes=1, idle_timeout=20, **options)
        return parallel([delayed(function)(*arguments)])[0]

    first = call(job_id)
    assert first is not None
    assert call(job_id) == first
    assert call(os.getenv, "COLOUR", env={"COLOUR": "red"}) == "red"
    wait_until(lambda: not LOCAL.is_live(first))
    drmaapool.joblib._default_pool.get({})


@pytest.mark.compat
def test_results_come_in_order_and_short_tasks_are_batched(borrowed):
    before = borrowed.report().done
    results = Parallel()(delayed(lambda x, add: x + add)(i, add=1) for i in range(20_000))
    assert results == list(range(1, 20_001))
    assert 0 < borrowed.report().done - before < 20_000
    assert Parallel()([]) == []


def test_generators_and_a_reused_parallel(borrowed):
    with Parallel(return_as="generator_unordered") as parallel:
        for _ in range(2):
            assert sorted(parallel(delayed(abs)(-i) for i in range(100))) == list(range(100))


def test_one_parallel_can_feed_another(borrowed):
    inner = Parallel(return_as="generator")(delayed(abs)(-i) for i in range(300))
    assert Parallel()(delayed(str)(value) for value in inner) == list(map(str, range(300)))


def test_n_jobs(borrowed):
    assert [joblib.effective_n_jobs(n) for n in (None, -1, -2, 1, 2, 50)] == [3, 3, 2, 1, 2, 3]
    assert Parallel(n_jobs=1)([delayed(os.getpid)()]) == [os.getpid()]
    with pytest.raises(ValueError, match="n_jobs=0"):
        Parallel(n_jobs=0)([delayed(os.getpid)()])


def test_no_more_than_n_jobs_run_at_once(borrowed, tmp_path):
    def stay():
        began = time.monotonic()
        time.sleep(0.3)
        return began, time.monotonic()

    Parallel()(delayed(meet)(tmp_path, 3) for _ in range(3))
    stays = Parallel(n_jobs=2)(delayed(stay)() for _ in range(8))
    assert max(sum(a <= moment < b for a, b in stays) for moment, _ in stays) <= 2


@pytest.mark.compat
def test_an_error_comes_back_and_stops_the_other_tasks(borrowed, tmp_path):
    path = tmp_path / "pid"
    with Parallel() as parallel:
        with pytest.raises(KeyError, match="mine") as caught:
            parallel([delayed(wait_for_ever)(path), delayed(fail_after)(path)])
        assert "in fail_after" in str(caught.value.__cause__)
        wait_until(lambda: has_ended(path))
        assert parallel([delayed(abs)(-1)]) == [1]


def test_an_abort_spares_other_calls(borrowed, tmp_path):
    other = Parallel(return_as="generator")([delayed(meet)(tmp_path, 2)])
    with pytest.raises(ZeroDivisionError):
        Parallel()([delayed(divmod)(1, 0)])
    (tmp_path / "go").touch()
    assert len(list(other)) == 1


def test_a_dropped_generator_stops_its_tasks(borrowed, tmp_path):
    results = Parallel(return_as="generator")([delayed(wait_for_ever)(tmp_path / "pid")])
    wait_until((tmp_path / "pid").exists)
    with pytest.warns(UserWarning, match="cancelled"):
        results.close()
    wait_until(lambda: has_ended(tmp_path / "pid"))


def test_crashes_timeouts_and_what_cannot_be_sent(borrowed):
    import multiprocessing
    import threading

    with pytest.raises(drmaapool.ItemCrashed):
        Parallel()([delayed(os._exit)(3)])
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(timeout=0.5)([delayed(time.sleep)(1000)])
    with pytest.raises(TypeError, match="pickle"):
        Parallel()([delayed(id)(threading.Lock())])
    assert isinstance(Parallel()([delayed(KeyError)("returned")])[0], KeyError)


def test_nested_calls_stay_in_their_worker(borrowed):
    def nest():
        pids = Parallel(n_jobs=2)(delayed(os.getpid)() for _ in range(4))
        pids += Parallel(n_jobs=2, backend="drmaapool")(delayed(os.getpid)() for _ in range(4))
        with parallel_config(backend="drmaapool", n_jobs=2, memory="1GB"):
            pids += Parallel()(delayed(os.getpid)() for _ in range(4))
        return set(pids) == {os.getpid()}, joblib.effective_n_jobs(-1)

    assert Parallel()(delayed(nest)() for _ in range(2)) == [(True, 1)] * 2


def test_scikit_learn_searches_on_the_workers(borrowed):
    pytest.importorskip("sklearn")
    from sklearn.datasets import load_iris
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import GridSearchCV

    def search(n_jobs):
        forest = RandomForestClassifier(5, n_jobs=-1, random_state=0)
        scoring = {"accuracy": "accuracy", "in_job": lambda *_: float(job_id() is not None)}
        grid = GridSearchCV(forest, {"max_depth": [1, 3]}, scoring=scoring, n_jobs=n_jobs)
        return grid.set_params(refit=False).fit(*load_iris(return_X_y=True)).cv_results_

    there = search(-1)
    with parallel_config(backend="sequential"):
        here = search(1)
    assert list(there["mean_test_accuracy"]) == list(here["mean_test_accuracy"])
    assert (list(there["mean_test_in_job"]), list(here["mean_test_in_job"])) == ([1, 1], [0, 0])


@pytest.mark.parametrize("form", ["array", "frame", "sparse"])
def test_a_large_array_travels_once_a_job(borrowed, form):
    data = pytest.importorskip("numpy").ones((MB // 2, 2))
    if form == "frame":
        data = pytest.importorskip("pandas").DataFrame(data)
    elif form == "sparse":
        data = pytest.importorskip("scipy.sparse").csr_array(data.reshape(2, -1)[:, : MB // 3])
    with bytes_to_jobs() as sent:
        sums = Parallel(batch_size=1)(delayed(lambda d: d.sum().sum())(data) for _ in range(12))
    assert sums == [data.sum().sum()] * 12
    assert {round(size / (8 * MB)) for size in sent.values()} <= {0, 1}
    assert sum(sent.values()) > 7 * MB


def test_shared_arrays_are_freed_after_the_call_and_can_be_turned_off(borrowed, monkeypatch):
    array, handles, put = pytest.importorskip("numpy").ones(MB // 4), [], borrowed.put

    def noting_put(value):
        handles.append(weakref.ref(handle := put(value)))
        return handle

    monkeypatch.setattr(borrowed, "put", noting_put)
    for options in ({"max_nbytes": None}, {"max_nbytes": "3M"}, {"mmap_mode": None}, {}):
        assert not handles
        parallel = Parallel(**options)
        assert parallel(delayed(len)(array) for _ in range(4)) == [MB // 4] * 4
    (handle,) = handles
    wait_until(lambda: gc.collect() >= 0 and handle() is None)


@pytest.fixture(params=["local", "inline"])
def either(request, pool):
    with drmaapool.Executor(backend="inline") as inline:
        chosen = pool if request.param == "local" else inline
        with parallel_config(backend="drmaapool", pool=chosen):
            yield chosen


@pytest.mark.compat
def test_a_task_may_write_to_its_array_and_no_other_sees_that(either):
    array = pytest.importorskip("numpy").zeros((512, 512), order="F")

    def add(holder, n, handle):
        holder["array"][0] += n * handle
        return holder["array"][:2, 0]

    holder, one = {"array": array}, either.put(1)
    results = Parallel(batch_size=3)(delayed(add)(holder, n, one) for n in range(12))
    assert [list(result) for result in results] == [[n, 0] for n in range(12)]
    assert not array.any()
    with Parallel(batch_size=1, pre_dispatch=1) as parallel:

        def refilled():
            for n in range(4):
                array[-1, -1] = n
                yield delayed(lambda a: a[-1, -1])(array)

        assert parallel(refilled())[-1] == 3


def test_what_tasks_write_to_a_mapped_file_reaches_it(either, tmp_path):
    np = pytest.importorskip("numpy")
    output = np.memmap(tmp_path / "output", "f8", "w+", shape=(8, 3))

    def fill(array, place, value):
        array[place] = value
        if isinstance(array, np.memmap):
            array.flush()

    Parallel()(delayed(fill)(output, (n, 0), n) for n in range(8))
    Parallel()(delayed(fill)(np.asarray(output)[:, 2], n, -n) for n in range(8))
    private = np.memmap(tmp_path / "output", "f8", "c", shape=(8, 3))
    Parallel()([delayed(fill)(private, (0, 1), 5)])
    written = np.fromfile(tmp_path / "output").reshape(8, 3)
    assert written.tolist() == [[n, 0, -n] for n in range(8)]


def test_a_mapped_file_does_not_travel_again_for_what_tasks_wrote(borrowed, tmp_path):
    output = pytest.importorskip("numpy").memmap(tmp_path / "output", "f8", "w+", shape=MB)
    with bytes_to_jobs() as sent:
        Parallel(batch_size=1)(delayed(operator.setitem)(output, n, n) for n in range(12))
    assert list(output[:12]) == list(range(12))
    assert max(sent.values()) // (8 * MB) == 1


def test_an_executor_of_one_with_declared_resources(here):
    plain = delayed(lambda: os.environ["OMP_NUM_THREADS"])
    wide = delayed(drmaapool.resources(cpus=2)(lambda: os.environ["OMP_NUM_THREADS"]))
    with (
        drmaapool.Executor(1, backend="local") as executor,
        parallel_config(backend="drmaapool", pool=executor),
    ):
        tasks = [plain(), wide(), plain(), plain()]
        assert Parallel(batch_size=2, pre_dispatch="all")(tasks) == ["1", "2", "1", "1"]
        with pytest.raises(ZeroDivisionError):
            Parallel()([delayed(divmod)(1, 0)])
        assert executor.submit(abs, -1).result() == 1
        executor.shutdown()
        with pytest.raises(RuntimeError, match="after shutdown"):
            Parallel()([plain()])


def test_bad_options_are_refused_at_once(pool):
    for options, words in [
        ({"memroy": "2GB"}, "memory"),
        ({"memory": 4096}, "4096MB"),
        ({"pool": 4}, "must be a drmaapool.Pool"),
        ({"pool": pool, "memory": "1GB"}, "beside `pool`"),
    ]:
        with pytest.raises(drmaapool.ConfigError, match=words):
            parallel_config(backend="drmaapool", **options)
