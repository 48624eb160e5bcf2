"""What a warm pool does."""

import os
import subprocess
import sys

import pytest

import drmaapool

pytestmark = pytest.mark.compat


@pytest.fixture(scope="module")
def pool(route):
    with drmaapool.Pool(2, memory="1GB", walltime="10min", **route.options) as pool:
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


def test_a_worker_knows_its_job_and_registers_under_its_id(pool, route):
    info = pool.apply(drmaapool.job_info)
    assert info.backend == route.backend
    assert route.is_live(info.job_id)
    assert info.job_id in {job.id for job in pool.cluster.jobs() if job.state == "running"}
    assert info.job_id in {worker.name for worker in pool.cluster.scheduler.workers.values()}


def test_a_worker_has_the_drivers_interpreter_and_folder_and_no_dask(pool):
    seen = pool.apply(lambda: (sys.executable, os.getcwd(), "distributed" in sys.modules))
    assert seen == (sys.executable, os.getcwd(), False)


def test_an_exception_comes_back_as_itself_with_its_place(pool):
    with pytest.raises(ZeroDivisionError) as caught:
        pool.map(lambda x: 1 / x, [2, 1, 0])
    cause = str(caught.value.__cause__)
    assert "Item 2 " in cause
    assert "1 / x" in cause
    assert any(f"job {job.id} on {job.host}" in cause for job in pool.cluster.jobs())


def test_a_crash_fails_one_item_and_the_job_lives_on(pool):
    results = pool.map(lambda x: os._exit(7) if x == 60 else x, range(100), errors="return")
    crash = results.pop(60)
    assert (type(crash), crash.index, crash.exit_code) == (drmaapool.ItemCrashed, 60, 7)
    assert results == [x for x in range(100) if x != 60]
    assert "failed" not in {job.state for job in pool.cluster.jobs()}


def test_large_values_travel_both_ways(pool):
    data = os.urandom(9 * 1024**2)
    assert pool.map(lambda block: block[::-1], [data, b""]) == [data[::-1], b""]


def test_a_function_can_run_a_program(pool):
    assert pool.apply(subprocess.check_output, (["echo", "it's"],)) == b"it's\n"
