"""Whole maps on the stand-ins for Torque, PBS and LSF."""

import os

import pytest

import drmaapool
from tests import standins
from tests.jobs.work import gated_square, squares
from tests.systems import wait_until

every_system = pytest.mark.parametrize("system", standins.SYSTEMS)


@pytest.fixture
def site(system, here, monkeypatch):
    """A machine that has this batch system and no other."""
    folder = here / "site"
    for name in list(os.environ):
        if name.startswith(("SGE_", "SLURM_", "PBS_", "DRMAA_")):
            monkeypatch.delenv(name)
    for name, value in standins.install(system, folder).items():
        monkeypatch.setenv(name, value)
    yield folder
    standins.stop(folder)


def open_pool(system, processes, **options):
    return drmaapool.Pool(processes, backend=system, via="commands", **options)


def assert_clean_end(site, here):
    assert not standins.live_jobs(site)
    assert not list((here / "shared").iterdir())


@every_system
def test_a_whole_map_with_a_clean_end(system, site, here):
    asked = {"cpus": 2, "memory": "1GB", "walltime": "10min", "account": "physics"}
    with open_pool(system, 2, **asked) as pool:
        assert pool.map(abs, range(-500, 0)) == list(range(500, 0, -1))
        info = pool.apply(drmaapool.job_info)
    jobs = standins.jobs(site)
    assert [job.id for job in pool.report().jobs] == [job["id"] for job in jobs]
    assert (info.backend, info.cpus) == (system, 2)
    assert info.job_id == jobs[info.array_index - 1]["id"]
    granted = [(job["number"], job["cpus"], job["walltime"], job["account"]) for job in jobs]
    assert granted == [(1, 2, 600, "physics")] * 2
    assert_clean_end(site, here)
    assert not (here / "drmaapool-logs").exists()


@every_system
def test_a_deleted_job_is_replaced_once_the_server_is_back(system, site, here, caplog):
    with open_pool(system, 1) as pool:
        result = pool.map_async(gated_square, range(20))
        wait_until((here / "at-10").exists)
        standins.configure(site, down=True)
        standins.stop(site)
        wait_until(lambda: "Cannot submit: the batch system does not answer" in caplog.text)
        (here / "pass-all").touch()
        standins.configure(site, history=False)
        assert result.get(120) == squares(20)
    assert len(standins.jobs(site)) == 2
    assert_clean_end(site, here)


@every_system
def test_the_limits_are_filled_and_a_freed_place_is_taken(system, site, here):
    standins.configure(site, paused=True, max_array=3, max_jobs=8)
    with open_pool(system, 12) as pool:
        result = pool.map_async(abs, range(100))
        wait_until(lambda: "your job limit is reached" in repr(pool))
        assert len(standins.live_jobs(site)) == 8
        standins.configure(site, paused=True, max_array=3)
        wait_until(lambda: len(pool.cluster.jobs()) == 12)
        assert not result.ready()
    assert len(standins.jobs(site)) == 12
    assert_clean_end(site, here)


@pytest.mark.parametrize(
    ("system", "options", "reason"),
    [
        ("pbs", {"gpus": 3}, "Can Never Run: Insufficient amount of resource: ngpus"),
        ("torque", {"gpus": 3}, "Job exceeds queue resource limits"),
        ("lsf", {"queue": "short", "walltime": "1h"}, "Cannot exceed queue's hard limit"),
    ],
    ids=lambda value: value if value in standins.SYSTEMS else "",
)
@pytest.mark.parametrize("processes", [1, 2])
def test_what_can_never_run_is_an_error(system, site, here, options, reason, processes):
    with (
        open_pool(system, processes, **options) as pool,
        pytest.raises(drmaapool.SubmitError, match=reason),
    ):
        pool.map(abs, range(10))
    assert_clean_end(site, here)


def test_a_missing_bsub_is_named_before_anything_is_submitted(here, monkeypatch):
    monkeypatch.setenv("PATH", str(here))
    with pytest.raises(drmaapool.ConfigError, match="`bsub` is not on PATH"):
        open_pool("lsf", 1)


@pytest.mark.parametrize("system", ["torque"])
def test_a_backend_option_that_nothing_reads_is_warned_of(system, site, caplog):
    with open_pool(system, 1, backend_options={"pe": "smp", "memory_resource": "vmem"}):
        wait_until(lambda: "torque ignores 'pe' in `backend_options`" in caplog.text)
