"""Jobs that wait, that can never run, that fail to start, and that are put back in the queue."""

import re

import pytest

import drmaapool
from tests.jobs.work import gated_square, squares
from tests.routes import SGE, SLURM, on
from tests.systems import command, wait_until


@pytest.mark.parametrize(
    ("route", "options", "reason"),
    [
        (SLURM, {"queue": "short", "walltime": "1h"}, "PartitionTimeLimit"),
        (SGE, {"native": "-wd /no/such/folder"}, "can't chdir to /no/such/folder"),
        (SGE, {"queue": "short.q", "walltime": "1h"}, "h_rt|no suitable queues"),
    ],
    ids=["time-limit", "Eqw", "no-queue-fits"],
    indirect=["route"],
)
def test_what_can_never_run_is_an_error_with_the_reason(route, here, options, reason):
    with drmaapool.Pool(2, **options, **route.options) as pool:
        with pytest.raises(drmaapool.SubmitError, match=reason):
            pool.map(abs, range(10))
        ids = [job.id for job in pool.cluster.jobs()]
        wait_until(lambda: not route.live(ids))


@on(SGE, SLURM)
def test_an_ordinary_wait_shows_its_reason_and_goes_on(route, here):
    with drmaapool.Pool(1, native=route.hold, log_dir="logs", **route.options) as pool:
        result = pool.map_async(gated_square, range(10))
        (job,) = wait_until(lambda: [job for job in pool.cluster.jobs() if job.reason])
        assert job.state == "pending"
        assert re.search("(?i)held|hold", job.reason)
        assert job.reason in repr(pool)
        wait_until(lambda: job.reason in (here / "logs/driver.log").read_text())
        command(*(("qrls",) if route.backend == "sge" else ("scontrol", "release")), job.id)
        assert result.get(120) == squares(10)
        assert len(pool.cluster.jobs()) == 1


@on(SGE, SLURM)
def test_starts_that_keep_failing_back_off_and_raise_and_the_next_map_tries_anew(route, here):
    with drmaapool.Pool(2, prologue="ls mounted", **route.options) as pool:
        with pytest.raises(drmaapool.WorkerStartError, match="cannot access 'mounted'"):
            pool.map(abs, range(10))
        jobs = pool.cluster.jobs()
        assert 3 <= len(jobs) <= 12
        wait_until(lambda: not route.live([job.id for job in jobs]))
        (here / "mounted").touch()
        assert pool.map(abs, [-1]) == [1]


@on(SLURM)
@pytest.mark.parametrize("good", ["n2", "n3"])
def test_nodes_where_jobs_do_not_start_are_left_out(route, here, caplog, good):
    # Slurm fills n1 first, then n2.
    prologue = f'[[ ! "$SLURMD_NODENAME" < {good} ]]'
    with drmaapool.Pool(1, queue="multi", prologue=prologue, **route.options) as pool:
        assert pool.apply(drmaapool.job_info).host >= good
        *failed, last = pool.cluster.jobs()
        for host in {job.host for job in failed}:
            warning = f"Leaving out {host}: jobs do not start there"
            wait_until(lambda warning=warning: warning in caplog.text)
        route.cancel(last.id)
        wait_until(lambda: pool.cluster.jobs()[len(failed)].ended)
        assert pool.apply(drmaapool.job_info).host >= good
        assert not {job.host for job in failed} & {
            j.host for j in pool.cluster.jobs()[len(failed) :]
        }


@on(SLURM)
def test_a_requeued_job_is_replaced_and_does_not_come_back(route, here):
    with drmaapool.Pool(1, native="--requeue", **route.options) as pool:
        result = pool.map_async(gated_square, range(20))
        wait_until((here / "at-10").exists)
        (first,) = pool.cluster.jobs()
        assert command("scontrol", "requeue", first.id).returncode == 0
        wait_until(lambda: len(pool.cluster.jobs()) == 2)
        (here / "pass-all").touch()
        assert result.get(120) == squares(20)
        wait_until(lambda: not route.is_live(first.id))
