"""Maps that outlast their jobs."""

import time

import pytest

import drmaapool
from tests.pool import functions as f
from tests.routes import SGE, SLURM, on


def timed(path, seconds):
    def call(item):
        f.note(path, item)
        time.sleep(seconds)
        return item

    return call


@pytest.mark.slow
@pytest.mark.timeout(600)
@on(SGE, SLURM)
def test_a_long_map_on_the_sites_one_minute_limit_starts_no_item_twice(route, here):
    with drmaapool.Pool(2, queue=route.short_queue, **route.options) as pool:
        assert pool.map(timed(here / "starts", 10), range(48)) == list(range(48))
    assert sorted(map(int, f.notes(here / "starts"))) == list(range(48))
    jobs = pool.report().jobs
    assert len(jobs) >= 8
    assert "failed" not in {job.state for job in jobs}
    # A replacement is queued before the job that it replaces has ended.
    assert jobs[2].submitted < min(job.ended for job in jobs[:2])


@pytest.mark.slow
@pytest.mark.timeout(600)
@on(SGE, SLURM)
def test_an_item_that_outlasts_a_whole_job_fails_and_says_so(route, here):
    with (
        drmaapool.Pool(1, walltime="1min", **route.options) as pool,
        pytest.raises(drmaapool.ItemTimeout, match=r"Item 0 cannot fit in a job.*Raise `walltime`"),
    ):
        pool.map(timed(here / "starts", 3600), [0])
    assert len(f.notes(here / "starts")) <= 2


@on(SGE, SLURM)
def test_a_declared_duration_beyond_the_sites_limit_fails_without_a_try(route, here):
    function = drmaapool.resources(duration="5min")(timed(here / "starts", 0))
    with (
        drmaapool.Pool(1, queue=route.short_queue, **route.options) as pool,
        pytest.raises(drmaapool.ItemTimeout, match=r"needs 5min.*walltime of 1min"),
    ):
        pool.map(function, [0])
    assert f.notes(here / "starts") == []


@on(SGE)
def test_a_declared_duration_waits_for_a_job_with_that_much_left(route, here):
    def job_id(_):
        return drmaapool.job_info().job_id

    with drmaapool.Pool(1, walltime="50s", **route.options) as pool:
        first = pool.apply(job_id, [None])
        pool.apply(time.sleep, [pool.cluster.jobs()[0].started + 21 - time.time()])
        assert pool.apply(job_id, [None]) == first
        assert pool.map(job_id, [None], resources=drmaapool.Resources(duration="30s")) != [first]


def test_a_duration_beyond_the_walltime_is_refused_at_once():
    with (
        drmaapool.Pool(1, backend="local", walltime="1h") as pool,
        pytest.raises(drmaapool.ConfigError, match="Raise `walltime`"),
    ):
        pool.map(abs, [1], resources=drmaapool.Resources(duration="2h"))
