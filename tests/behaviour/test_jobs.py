"""What reaches the batch system and the job, and what comes back when jobs fail."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import drmaapool
from tests.behaviour.conftest import BATCH_ROUTES, ON_THIS_MACHINE, WITHOUT_COMMANDS
from tests.routes import TORQUE, Pbs, on
from tests.scripts import run_script
from tests.systems import command, wait_until, wait_until_empty

GB = 1024**3


@on(*BATCH_ROUTES)
def test_the_batch_system_records_what_was_asked(route, here):
    asked = {"cpus": 2, "memory": "1.5G", "walltime": "1:30:30", "queue": route.queue}
    with drmaapool.Pool(1, account="physics", name="fit", **asked, **route.options) as pool:
        info, threads = pool.apply(lambda: (drmaapool.job_info(), os.environ["OMP_NUM_THREADS"]))
        record = route.recorded(info.job_id)
    assert (info.cpus, threads) == (2, "2")
    assert 1.5 * GB <= record.pop("memory") <= 2 * GB
    assert 5430 <= record.pop("walltime") <= 5460
    expected = {"cpus": 2, "gpus": 0, "queue": route.queue, "account": "physics", "name": "fit"}
    assert record == expected


@on(*BATCH_ROUTES)
def test_the_batch_system_records_gpus(route, here):
    with drmaapool.Pool(1, gpus=1, **route.options) as pool:
        assert route.recorded(pool.apply(drmaapool.job_info).job_id)["gpus"] == 1


@on(*BATCH_ROUTES)
def test_sixteen_workers_are_one_submission(route, here):
    # The prologue keeps the jobs from starting Python, which is all that would cost time here.
    # It ends with the pool, as a worker does: Slurm can miss a job that it cancels as it starts.
    idle = 'while [ -d "$drmaapool_folder" ]; do sleep 1; done; exit'
    with drmaapool.Pool(16, prologue=idle, log_dir="logs", **route.options) as pool:
        pool.map_async(abs, range(100))
        ids = wait_until(lambda: [job.id for job in pool.cluster.jobs()])
        assert len(ids) == 16
        # Torque makes an array's elements after qsub has returned.
        wait_until(lambda: route.live(ids) == ids)
    assert (here / "logs/driver.log").read_text().count("Submitted") == 1
    # The DRMAA library of Torque and PBS has no arrays.
    if route.via != "drmaa" or route.backend in ("sge", "slurm"):
        assert len({re.match(r"\d+", job_id)[0] for job_id in ids}) == 1
    wait_until(lambda: not route.live(ids))


@on(*(route for route in BATCH_ROUTES if isinstance(route, Pbs)))
def test_many_waiting_jobs_are_cancelled_and_the_server_lives_on(route, here):
    with drmaapool.Pool(20, native=route.hold, **route.options) as pool:
        pool.map_async(abs, range(100))
        ids = wait_until(lambda: [job.id for job in pool.cluster.jobs()])
        wait_until(lambda: len(route.live(ids)) == 20)
    wait_until(lambda: not route.live(ids))
    assert command("qstat", "-B").returncode == 0


@pytest.mark.compat
@on(*ON_THIS_MACHINE)
def test_the_environment_is_the_drivers_then_the_prologues_then_envs(route, here, monkeypatch):
    awkward = "a=b, 'c' \"d\" $HOME `id` \\ \n" + "é" * 5000
    for name in ("FROM_DRIVER", "FROM_PROLOGUE", "FROM_ENV", "odd.name"):
        monkeypatch.setenv(name, awkward)
    monkeypatch.setenv("BASH_FUNC_module%%", '() { export LOADED="$2"\n}')
    monkeypatch.setenv("BASH_FUNC_cd%%", "() { false\n}")
    monkeypatch.setenv("OMP_NUM_THREADS", "48")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1")
    monkeypatch.setenv("TMPDIR", str(here))
    prologue = ["export FROM_PROLOGUE=prologue FROM_ENV=prologue", "module load gcc"]
    env = {"FROM_ENV": awkward[::-1], "MKL_NUM_THREADS": 3, "BIN": Path(sys.executable).parent}
    python = f"$BIN/{Path(sys.executable).name}"
    with drmaapool.Pool(1, prologue=prologue, env=env, python=python, **route.options) as pool:
        seen = pool.apply(lambda: dict(os.environ))
    assert seen["FROM_DRIVER"] == seen["odd.name"] == awkward
    assert (seen["FROM_PROLOGUE"], seen["LOADED"]) == ("prologue", "gcc")
    assert seen["FROM_ENV"] == awkward[::-1]
    assert seen["PATH"] == os.environ["PATH"]
    assert (seen["OMP_NUM_THREADS"], seen["MKL_NUM_THREADS"]) == ("1", "3")
    assert seen.get("SLURM_MEM_PER_CPU") != "1"
    assert (seen.get("TMPDIR") == str(here)) == (route.backend == "local")


@pytest.mark.compat
def test_a_script_needs_no_guard_and_leaves_nothing(route, here):
    folder = here / "it's a $folder"
    folder.mkdir()
    (folder / "local_module.py").write_text("def double(x): return 2 * x")
    script = f"""
        import dataclasses, drmaapool, local_module

        @dataclasses.dataclass
        class Frame:
            value: int

        def analyse(x):
            return Frame(local_module.double(x))

        with drmaapool.Pool(2, memory="1GB", walltime="10min", **{route.options}) as pool:
            assert pool.map(analyse, [1, 2, 3]) == [Frame(2), Frame(4), Frame(6)]
            print(*(job.id for job in pool.cluster.jobs()))
    """
    result = run_script(folder, script)
    assert result.stderr == ""
    assert result.stdout.split()
    wait_until(lambda: not route.live(result.stdout.split()))
    wait_until_empty(route.site.leftovers if route.remote else lambda: os.listdir("shared"))
    assert {path.name for path in folder.iterdir()} <= {
        "__pycache__",
        "local_module.py",
        "script.py",
    }


@on(*BATCH_ROUTES)
def test_a_refused_job_raises_in_the_batch_systems_words(route, here):
    with (
        drmaapool.Pool(2, queue="nowhere", **route.options) as pool,
        pytest.raises(drmaapool.SubmitError, match=r"(?i)(unknown|invalid) (queue|partition)"),
    ):
        pool.map(abs, [1, 2])


@pytest.mark.compat
def test_jobs_that_never_connect_raise_with_status_and_log(route, here):
    with (
        drmaapool.Pool(1, prologue="no_such_module load python", **route.options) as pool,
        pytest.raises(drmaapool.WorkerStartError) as caught,
    ):
        pool.map(abs, [1])
    assert "exited with status 127" in str(caught.value)
    assert "no_such_module: command not found" in str(caught.value)
    assert "line 1 of the prologue failed with status 127" in str(caught.value)
    assert os.path.exists(re.search(r"Its log \((.*)\) ends", str(caught.value))[1])


def test_a_cancelled_job_is_replaced_and_its_item_runs_again(route, here, exchange):
    def wait_once(marker):
        import time

        if not marker.exists():
            marker.write_text(drmaapool.job_info().job_id)
            time.sleep(600)
        return drmaapool.job_info().job_id

    marker = exchange / "started"
    with drmaapool.Pool(1, **route.options) as pool:
        result = pool.map_async(wait_once, [marker])
        first = wait_until(lambda: marker.exists() and marker.read_text())
        route.cancel(first)
        (second,) = result.get()
        assert [job.id for job in pool.cluster.jobs()] == [first, second]
        assert pool.report().retried == 1


@pytest.mark.compat
def test_a_cluster_runs_dask_futures(route, here):
    with drmaapool.Cluster(1, memory="1GB", **route.options) as cluster:
        with cluster.get_client() as client:
            job_id = client.submit(drmaapool.job_info).result().job_id
        assert cluster.scheduler_address.startswith("tls://")
        assert [(job.id, job.state) for job in cluster.jobs()] == [(job_id, "running")]
    wait_until(lambda: not route.is_live(job_id))


@on(WITHOUT_COMMANDS)
def test_without_commands_the_library_is_chosen_and_cancels_waiting_jobs(route, here):
    assert command("qsub").stderr == "unusable\n"
    with drmaapool.Pool(2, backend="sge", native=route.hold) as pool:
        pool.map_async(abs, [1, 2])
        ids = wait_until(lambda: [job.id for job in pool.cluster.jobs()])
        assert route.live(ids) == ids
    wait_until(lambda: not route.live(ids))


@on(TORQUE)
def test_torques_own_library_is_not_trusted_with_a_request(route, here, monkeypatch):
    own = Path(shutil.which("qsub")).resolve().parents[1] / "lib" / "libdrmaa.so.0"
    if not own.exists():
        pytest.skip("this Torque was built without its libdrmaa")
    monkeypatch.setenv("DRMAA_LIBRARY_PATH", str(own))
    with drmaapool.Pool(1, backend="torque", cpus=2, walltime="10min") as pool:
        record = route.recorded(pool.apply(drmaapool.job_info).job_id)
    assert (record["cpus"], record["walltime"]) == (2, 600)
