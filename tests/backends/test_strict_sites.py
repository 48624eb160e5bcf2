"""The rules of production sites, enforced by a real Slurm and a real Grid Engine."""

import json
import os
import subprocess
import sys

import pytest
import yaml

import drmaapool
from drmaapool import Pool, Resources, SubmitError, WorkerStartError, resources
from drmaapool.backends import JobRequest, choose_backend
from drmaapool.backends.shell import run_command
from tests.backends.test_allocation import PRELUDE
from tests.cli.running import drmaapool as command_line
from tests.inside_jobs import in_a_job, last_json
from tests.jobs.commands import Commands
from tests.jobs.rigs import private_rig
from tests.pool.test_resources import meeting
from tests.routes import SGE, SLURM, GridEngine, on
from tests.scripts import write_script
from tests.systems import command, wait_until

pytestmark = pytest.mark.usefixtures("nodes_on_this_machine")

SGE_COMMANDS = GridEngine("sge", "commands")


def test_a_strict_slurm(here, monkeypatch):
    """One test, since such a rig takes seconds to start."""
    SLURM.require()
    monkeypatch.setenv("RIG_SLURM_STRICT", "1")
    with private_rig("slurm"):
        an_account_is_demanded()
        the_job_limit_is_waited_for()
        whole_nodes_refuse_mem()
        jobs_go_to_another_cluster(monkeypatch)
        steps_stay_on_their_jobs_cluster(monkeypatch)


def hold(*options):
    return command("sbatch", "--parsable", "--hold", *options, "--wrap=true").stdout.strip()


def an_account_is_demanded():
    other = hold("--account=project")
    with (
        Pool(2, **SLURM.options) as pool,
        pytest.raises(SubmitError, match=r"(?s)AssocMaxSubmitJobLimit.*`account`"),
    ):
        pool.map(abs, range(9))
    SLURM.cancel(other)


def the_job_limit_is_waited_for():
    others = [hold("--account=project") for _ in range(3)]
    with Pool(1, account="project", **SLURM.options) as pool:
        result = pool.apply_async(abs, (-1,))
        wait_until(lambda: "your job limit is reached" in repr(pool))
        command("scancel", *others)
        assert result.get(60) == 1


def whole_nodes_refuse_mem():
    site = {"account": "project", "queue": "whole", "native": "--qos=standard", **SLURM.options}
    site |= {"workers_per_job": "node", "cpus": 32, "memory": "1GB"}
    with Pool(**site) as pool, pytest.raises(SubmitError, match="--mem is not allowed"):
        pool.apply(int)
    with Pool(backend_options={"memory_resource": "none"}, **site) as pool:
        assert pool.apply(drmaapool.job_info).cpus == 64
        assert pool.cluster.jobs()[0].workers == 2


def jobs_go_to_another_cluster(monkeypatch):
    def listed():
        return command("squeue", "-h", "--clusters=other,rig", "-o", "job %i").stdout.count("job")

    site = {"account": "project", "walltime": "5min", **SLURM.options}
    with Pool(1, native="--clusters=other", **site) as pool:
        job = pool.apply(drmaapool.job_info)
        assert (job.host, job.job_id) == ("m1", pool.cluster.jobs()[0].id)
        assert choose_backend("slurm", {}).time_limit(job.job_id, run_command) == 300
    with (
        Pool(1, native="--clusters=other", queue="multi", **site) as pool,
        pytest.raises(SubmitError, match=r"Queues on offer: main$"),
    ):
        pool.apply(int)
    for native, variable in (("--hold -M other", "rig"), ("--hold", "other,rig")):
        monkeypatch.setenv("SLURM_CLUSTERS", variable)
        with Pool(2, native=native, **site) as pool:
            pool.map_async(abs, range(9))
            wait_until(lambda: [job.reason for job in pool.cluster.jobs()] == ["JobHeldUser"] * 2)
        assert not listed()


def steps_stay_on_their_jobs_cluster(monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "other,rig")
    with Pool(1, account="project", queue="multi", **SLURM.options) as pool:
        seen = pool.apply(resources(gpus=1, ranks=3)(devices_of_ranks))
    assert len(set(seen)) == 3


def devices_of_ranks():
    words = ["sh", "-c", "echo $DRMAAPOOL_JOB_NODE $CUDA_VISIBLE_DEVICES"]
    done = drmaapool.launch(words, capture_output=True, text=True, mpi=False)
    return sorted(done.stdout.splitlines())


@on(SGE_COMMANDS)
def test_a_grid_engine_that_demands_a_project_and_hands_out_whole_nodes(route, here):
    with private_rig("sge", "enforce_project=true"):
        (here / "project").write_text("name physics\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n")
        assert command("qconf", "-Aprj", str(here / "project")).returncode == 0
        with Pool(1, **route.options) as pool, pytest.raises(SubmitError, match="project"):
            pool.apply(int)
        with Pool(2, native="-P physics", workers_per_job="node", **route.options) as pool:
            job = pool.apply(drmaapool.job_info)
            assert "exclusive=true" in command("qstat", "-j", job.job_id).stdout
            assert pool.cluster.jobs()[0].workers == len(os.sched_getaffinity(0))


@on(SLURM)
def test_a_job_waits_for_the_one_partition_that_allows_it(route, here):
    slurm = choose_backend("slurm", {})
    with (
        private_rig("slurm"),
        Pool(1, queue="main,short", walltime="5min", **route.options) as pool,
    ):
        filler = command("sbatch", "--parsable", "-c64", "--wrap=sleep 300").stdout.strip()
        wait_until(lambda: slurm.status([filler], run_command)[filler].state == "running")
        result = pool.apply_async(drmaapool.job_info)
        job = wait_until(pool.cluster.jobs)[0].id

        def refused_by_one():
            status = slurm.status([job], run_command)[job]
            return status.reason == "PartitionTimeLimit" and status

        assert not wait_until(refused_by_one).hopeless
        route.cancel(filler)
        assert result.get(60).queue == "main"


@on(SLURM)
def test_each_worker_and_rank_on_two_nodes_has_its_own_gpu(route, here):
    script = """
def devices(**needs):
    words = ["sh", "-c", "echo $DRMAAPOOL_JOB_NODE $CUDA_VISIBLE_DEVICES"]
    call = resources(gpus=1, **needs)(lambda: launch(words, capture_output=True, mpi=False))
    return sorted(pool.apply(call).stdout.decode().splitlines())

with Pool(backend="allocation", gpus=1) as pool:
    seen = [sorted(f"{place[0]} {','.join(place[3])}" for place in fill(pool, 3))]
    seen.append(devices(ranks=3))
print(json.dumps(seen))
"""
    with private_rig("slurm"):
        options = ("-p", "multi", "-N", "2", "--ntasks-per-node=2", "--gpus=3")
        workers, ranks = last_json(in_a_job(route, here, PRELUDE + script, *options)[1])
        assert workers == ranks and len(set(workers)) == 3
        with Pool(1, queue="multi", **route.options) as pool:
            for nodes in (None, 2):
                seen = pool.apply(resources(gpus=1, ranks=4, nodes=nodes)(devices_of_ranks))
                assert seen == ["n1 0", "n1 1", "n2 0", "n2 1"]


@on(SLURM)
def test_a_pool_in_the_shell_of_srun_pty(route, here):
    script = """
with Pool(backend="allocation") as pool:
    pathlib.Path("seen").write_text(json.dumps([job_info().launched_externally, fill(pool, 2)]))
"""
    line = f"{sys.executable} {write_script(here, PRELUDE + script)}; exit\n"
    main, terminal = os.openpty()
    try:
        os.write(main, line.encode())
        words = ["srun", "-n2", "--mpi=pmi2", "--pty", "bash", "--norc"]
        subprocess.run(words, stdin=terminal, stdout=terminal, timeout=120, check=True)
    finally:
        os.close(main)
        os.close(terminal)
    launched, places = json.loads((here / "seen").read_text())
    assert not launched and len({place[2] for place in places}) == 2


@on(SLURM)
def test_a_job_submitted_from_an_array_element_knows_its_own_id(route, here):
    script = write_script(here, "import drmaapool; print(drmaapool.job_info().job_id)")
    run = f"{sys.executable} {script}"
    outer = f"{run}; [ $SLURM_ARRAY_TASK_ID = 2 ] || sbatch --parsable -W -o inner --wrap='{run}'"
    array = command("sbatch", "--parsable", "-W", "-a1-2", "-o%a", f"--wrap={outer}").stdout.strip()
    element, inner = (here / "1").read_text().split()
    assert (element, (here / "inner").read_text().strip()) == (f"{array}_1", inner)


@on(SLURM)
def test_a_job_that_is_listed_late_is_waited_for(route, here, monkeypatch):
    commands = Commands("slurm", here / "bin", monkeypatch)
    commands.sabotage("squeue", "echo 'JOBID|STATE'; exit")
    with Pool(1, native=route.hold, **route.options) as pool:
        result = pool.apply_async(drmaapool.job_info)
        wait_until(lambda: commands.calls()["squeue"] >= 3)
        commands.mend()
        (job,) = pool.cluster.jobs()
        command("scontrol", "release", job.id)
        assert result.get(60).job_id == job.id


@on(SLURM)
def test_a_job_held_after_a_failed_launch_is_replaced_and_then_an_error(route, here):
    # Slurm holds a job whose node fails to start it, and drains the node.
    prolog = write_script(
        here, f"#!/bin/sh\n! rm {here}/fail && [ ! -e {here}/always ]\n", "prolog"
    )
    prolog.chmod(0o755)
    site = {"queue": "multi", "native": "--requeue", **route.options}
    with private_rig("slurm", f"Prolog={prolog}"):
        (here / "fail").touch()
        with Pool(1, **site) as pool:
            assert pool.apply(abs, (-1,)) == 1
            assert "requeued held" in pool.cluster.jobs()[0].reason
        command("scontrol", "update", "nodename=n[1-3]", "state=resume")
        (here / "always").touch()
        with Pool(1, **site) as pool, pytest.raises(WorkerStartError, match="requeued held"):
            pool.apply(int)
        wait_until(lambda: not command("squeue", "-h").stdout)


@on(SLURM, SGE_COMMANDS)
def test_the_commands_keep_the_logins_credentials(route, here, monkeypatch):
    names = ("KRB5CCNAME", "SSH_AUTH_SOCK", "SLURM_SACK_SOCKET")
    for name in names:
        monkeypatch.setenv(name, str(here / "unused"))
    commands = Commands(route.backend, here / "bin", monkeypatch)
    commands.sabotage(commands.submit, ": " + " ".join(f"${{{name}:?}}" for name in names))
    with Pool(1, native=route.hold, **route.options) as pool:
        result = pool.apply_async(int)
        wait_until(lambda: pool.cluster.jobs() or result.ready())
        assert pool.cluster.jobs()


@on(SGE, SGE_COMMANDS)
def test_the_amount_of_a_plain_gpu_resource_is_not_taken_for_a_device(route, here):
    # Univa sets this variable for every consumable. The rig's Grid Engine sets none.
    with Pool(1, gpus=1, prologue="export SGE_HGR_gpu=1", **route.options) as pool:
        assert pool.apply(os.getenv, ("CUDA_VISIBLE_DEVICES",)) is None


@on(SGE)
@pytest.mark.parametrize(("own", "bad", "runs"), [("*", "x", 1), ("*", "*", 0), ("x", "y", 0)])
def test_grid_engine_heeds_the_users_hosts_and_the_bad_ones(route, own, bad, runs):
    request = JobRequest("j", "/bin/true", native=("-l", f"h={own}*"), exclude_hosts=(f"{bad}*",))
    *words, script = choose_backend("sge", {}).submit_command(request)
    assert ("found suitable" in run_command([*words, "-w", "v", script]).text) == runs


@on(SLURM)
def test_a_whole_node_is_filled_for_each_shape(route, here):
    options = {"workers_per_job": "node", "cpus": 20, "memory": "1GB", **route.options}
    with private_rig("slurm"):
        with Pool(1, queue="multi", **options) as pool:
            pool.apply(int)
            pool.resize(6)
            jobs = [
                job for job, _ in pool.map(meeting(here / "cpus", 6), range(6), item_timeout=60)
            ]
            assert sorted(map(jobs.count, set(jobs))) == [3, 3]
            seen = pool.map(resources(gpus=1)(meeting(here / "gpus", 2)), range(2))
            assert sorted(device for _, device in seen) == ["0", "1"]
        with Pool(**options) as pool:
            pool.apply(int)
            assert pool.status().max_workers == 33


@on(SLURM, SGE)
def test_a_gpu_call_among_many_small_workers_gets_a_job_that_can_run(route, here):
    with Pool(16, workers_per_job=16, **route.options) as pool:
        job = pool.apply(resources(gpus=1)(drmaapool.job_info))
        assert route.recorded(job.job_id)["gpus"] == 1


@on(SLURM)
def test_a_size_that_fits_only_unrounded_runs(route, here):
    # The nodes have 250 GB, and this size is rounded up to 256.
    with private_rig("slurm"), Pool(1, **route.options) as pool:
        assert pool.map(abs, [-1], resources=lambda _: Resources(memory="245GB")) == [1]
        assert pool.map(abs, [-2], resources=lambda _: Resources(memory="249GB")) == [2]
        with pytest.raises(SubmitError):
            pool.map(abs, [-3], resources=lambda _: Resources(memory="256GB"))


def test_a_profile_is_printed_under_the_c_locale(here):
    (here / "drmaapool.yaml").write_text("drmaapool:\n  account: café\n", encoding="utf-8")
    environ = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = ("doctor", "--print-profile", "--backend=local", "--prologue=echo thé")
    result = command_line(*words, env={**environ, "DASK_CONFIG": str(here)})
    profile = yaml.safe_load(result.stdout)["drmaapool"]["profiles"]["site"]
    assert (profile["account"], profile["prologue"]) == ("café", ["echo thé"])
    # dask reads its files in the locale's encoding, so only the escaped form will do for a pool.
    (here / "drmaapool.yaml").write_text(result.stdout)
    result = command_line("doctor", "--backend=local", env={**environ, "DASK_CONFIG": str(here)})
    assert result.returncode == 0 and "caf\\xe9" in result.stdout, result.stderr
