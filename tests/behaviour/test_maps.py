"""What a warm pool does, on every route and on other people's dask clusters."""

import functools
import os
import subprocess
import sys

import pytest

import drmaapool
from tests.behaviour.conftest import ROUTES, entered
from tests.dask_clusters import CLUSTERS
from tests.pool import functions as f
from tests.pool.outcomes import alive
from tests.systems import wait_until

pytestmark = pytest.mark.compat


@pytest.fixture(scope="module", params=[*ROUTES, *CLUSTERS], ids=lambda p: getattr(p, "name", p))
def place(request):
    """A route, or the name of a dask cluster."""
    return request.param


@pytest.fixture(scope="module")
def pool(place, tmp_path_factory):
    folder, shared = tmp_path_factory.mktemp("place"), place in CLUSTERS
    with CLUSTERS[place](folder) if shared else entered(place, folder) as there:
        options = {"cluster": there} if shared else {"walltime": "10min", **place.options}
        with drmaapool.Pool(2, memory="1GB", **options) as pool:
            yield pool


def square(x):
    return x * x


def test_map_returns_results_in_order(pool):
    assert pool.map(square, range(50_000)) == [x * x for x in range(50_000)]


def test_imap_is_ordered_and_imap_unordered_is_complete(pool):
    expected = [x * x for x in range(5000)]
    assert list(pool.imap(square, iter(range(5000)))) == expected
    assert sorted(pool.imap_unordered(square, iter(range(5000)))) == expected


def test_lambdas_and_closures(pool):
    offset = 10

    def shift(x):
        return x + offset

    assert pool.map(lambda x: shift(x) * 2, [1, 2]) == [22, 24]


def test_a_worker_knows_its_job_and_registers_under_its_id(pool, place):
    if place in CLUSTERS:
        pytest.skip("the pool has no jobs")
    route = place
    info = pool.apply(drmaapool.job_info)
    assert info.backend == route.backend
    assert route.is_live(info.job_id)
    assert info.job_id in {job.id for job in pool.cluster.jobs() if job.state == "running"}
    with pool.cluster.get_client() as client:
        workers = client.scheduler_info()["workers"]
    assert info.job_id in {w["name"] for w in workers.values()}


def test_a_worker_has_the_drivers_interpreter_and_folder_and_no_dask(pool, place):
    seen = pool.apply(lambda: (sys.executable, os.getcwd(), "distributed" in sys.modules))
    site = getattr(place, "site", None)
    python, folder = (site.python, site.home) if site else (sys.executable, os.getcwd())
    assert seen[0] == python or (site and os.path.dirname(seen[0]) == os.path.dirname(python))
    assert seen[1:] == (folder, False)


def test_an_exception_comes_back_as_itself_with_its_place(pool):
    with pytest.raises(ZeroDivisionError) as caught:
        pool.map(lambda x: 1 / x, [2, 1, 0])
    cause = str(caught.value.__cause__)
    assert "Item 2 " in cause
    assert "1 / x" in cause
    failure, jobs = pool.report().failures[-1], pool.report().jobs
    assert f"job {failure.job} on {failure.host}" in cause
    assert not jobs or (failure.job, failure.host) in {(job.id, job.host) for job in jobs}


def test_a_crash_fails_one_item_and_the_job_lives_on(pool):
    results = pool.map(lambda x: os._exit(7) if x == 60 else x, range(100), errors="return")
    crash = results.pop(60)
    assert (type(crash), crash.index, crash.exit_code) == (drmaapool.ItemCrashed, 60, 7)
    assert results == [x for x in range(100) if x != 60]
    assert "failed" not in {job.state for job in pool.report().jobs}


def test_large_values_travel_both_ways(pool):
    data = os.urandom(9 * 1024**2)
    assert pool.map(lambda block: block[::-1], [data, b""]) == [data[::-1], b""]


def test_a_timeout_stops_the_call_and_its_children(pool, exchange):
    with pytest.raises(drmaapool.ItemTimeout):
        pool.map(f.hang_with_children, [exchange / "pids"], item_timeout=2)
    wait_until(lambda: not alive(" ".join(f.notes(exchange / "pids")).split()))


def second_try(path, item):
    f.note(path / str(item), "run")
    return item if len(f.notes(path / str(item))) == 2 else 1 / 0


def test_retries_and_a_checkpoint(pool, exchange, tmp_path):
    work = functools.partial(second_try, exchange)
    for _ in range(2):
        assert pool.map(work, range(5), retries=1, checkpoint=tmp_path / "c") == list(range(5))
    assert f.notes(exchange / "0") == ["run", "run"]


def test_a_function_can_run_a_program(pool):
    assert pool.apply(subprocess.check_output, (["echo", "it's"],)) == b"it's\n"
