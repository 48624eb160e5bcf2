"""Calls that outlast a job: `resumable`, `time_left` and `Requeue`."""

import copyreg
import math
import os
import pickle
import time
from pathlib import Path

import pytest

import drmaapool
from drmaapool import ItemTimeout, Requeue, Resources, resources, time_left
from tests.pool import functions as f
from tests.routes import LOCAL, SGE, SLURM, on
from tests.systems import wait_until


def third_time(path):
    f.note(path, drmaapool.job_info().job_id)
    try:
        if len(f.notes(path)) < 3:
            raise Requeue
    except Exception:
        return "caught"
    return time_left()


@pytest.fixture(scope="module", params=["local", "inline"])
def pool(request):
    with drmaapool.Pool(1, backend=request.param) as pool:
        yield pool


def counts(pool):
    report = pool.report()
    return report.done, report.failed, report.retried


def since(before, pool):
    return tuple(now - then for now, then in zip(counts(pool), before, strict=True))


@pytest.mark.parametrize("errors", ["raise", "return"])
@pytest.mark.parametrize("function", [third_time, resources(resumable=True)(third_time)])
def test_with_no_walltime_a_requeued_item_starts_again(pool, tmp_path, errors, function):
    before, paths = counts(pool), [tmp_path / str(index) for index in range(30)]
    assert pool.map(function, paths, errors=errors) == [math.inf] * 30
    assert since(before, pool) == (30, 0, 60)


def test_a_single_call_starts_again(executor, tmp_path):
    assert executor.submit(third_time, tmp_path / "starts").result() == math.inf


def test_restarts_end_with_an_error_that_says_what_to_do(pool):
    before = counts(pool)
    (error,) = pool.map(f.throw, [Requeue], errors="return", retries=1)
    assert (type(error), error.index) == (ItemTimeout, 0)
    assert "after 21 restarts" in str(error)
    assert "raised Requeue" in str(error)
    assert since(before, pool) == (0, 1, 21)


def test_a_checkpoint_stores_only_the_final_result(pool, tmp_path):
    checkpoint = drmaapool.Checkpoint(tmp_path / "checkpoint")
    for function in (third_time, resources(resumable=True)(third_time)):
        assert pool.map(function, [tmp_path / "starts"], checkpoint=checkpoint) == [math.inf]
    assert len(f.notes(tmp_path / "starts")) == 3
    assert not list(checkpoint.failures())


def test_outside_a_call_there_is_no_limit_and_requeue_explains_itself():
    assert time_left() == math.inf
    with pytest.raises(Requeue, match="takes a Pool or Executor"):
        f.throw(Requeue)


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_requeue_in_an_initializer_is_an_error(backend):
    with (
        drmaapool.Pool(1, f.throw, [Requeue], backend=backend) as pool,
        pytest.raises(drmaapool.Error, match="Requeue was raised outside a call"),
    ):
        pool.map(abs, [1])


def test_item_timeout_fails_a_resumable_call_and_the_next_runner_knows_the_time(executor):
    needs = Resources(resumable=True)
    with pytest.raises(ItemTimeout, match="item_timeout"):
        list(executor.map(time.sleep, [600], resources=needs, item_timeout="0.1s"))
    assert executor.submit(time_left).result() == math.inf


def test_a_resumable_call_may_declare_more_than_the_walltime():
    with drmaapool.Pool(backend="inline", walltime="1h") as pool:
        assert pool.map(abs, [-1], resources=Resources(duration="9h", resumable=True)) == [1]


@pytest.mark.parametrize("value", ["no", 3])
def test_resumable_is_true_or_false(value):
    with pytest.raises(drmaapool.ConfigError, match="must be True or False"):
        resources(resumable=value)


def test_needs_without_it_have_the_pickle_that_checkpoints_stored():
    make, _, state, *_ = Resources(cpus=2).__reduce_ex__(4)
    assert make is copyreg.__newobj__
    assert "resumable" not in state
    assert pickle.loads(pickle.dumps(Resources(resumable=True))).resumable is True


@on(LOCAL)
def test_a_preempted_call_starts_again(route, here):
    @resources(resumable=True)
    def second_time(path):
        f.note(path, drmaapool.job_info().job_id)
        return len(f.notes(path)) == 2 or time.sleep(600)

    with drmaapool.Pool(1, **route.options) as pool:
        result = pool.apply_async(second_time, [here / "jobs"])
        route.cancel(wait_until(lambda: f.notes(here / "jobs"))[0])
        assert result.get() is True
        assert counts(pool) == (1, 0, 1)


@on(SGE, SLURM)
def test_a_call_knows_the_sites_limit_and_is_requeued_to_a_new_job(route, here):
    def call(path):
        f.note(path, f"{drmaapool.job_info().job_id} {time_left()}")
        if len(f.notes(path)) < 2:
            raise Requeue

    with drmaapool.Pool(1, queue=route.short_queue, **route.options) as pool:
        pool.map(call, [here / "starts"])
    jobs, lefts = zip(*map(str.split, f.notes(here / "starts")), strict=True)
    assert len(set(jobs)) == 2
    assert all(0 <= float(left) < 57 for left in lefts)


def train(folder, hands_back):
    """Save a step each second, and finish in the third job."""
    jobs, saved = Path(folder, "jobs"), Path(folder, "steps")
    f.note(jobs, drmaapool.job_info().job_id)
    while len(f.notes(jobs)) < 3:
        if hands_back and time_left() < 5:
            raise Requeue
        time.sleep(1)
        f.note(saved, os.getpid())
    return len(f.notes(saved))


@pytest.mark.slow
@pytest.mark.timeout(600)
@on(SGE, SLURM)
@pytest.mark.parametrize("how", ["requeue", "resumable", "retries"])
def test_a_call_that_needs_three_one_minute_jobs_finishes(route, here, how):
    function = train if how == "retries" else resources(resumable=True)(train)
    options = {"walltime": "1min", "retries": 2 if how == "retries" else 0, **route.options}
    with drmaapool.Pool(1, **options) as pool:
        steps = pool.apply(function, [here, how == "requeue"])
    assert steps > 60  # More than one job has time for.
    jobs = f.notes(here / "jobs")
    assert len(jobs) == len(set(jobs)) == 3
    assert counts(pool) == (1, 0, 2)
    assert "failed" not in {job.state for job in pool.report().jobs}
