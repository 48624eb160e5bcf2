"""A pool inside a job."""

import os

import pytest

from drmaapool import Cluster, ConfigError, Pool, Resources
from drmaapool.backends import choose_backend
from tests.inside_jobs import in_a_job, last_json
from tests.routes import SGE, SLURM, on
from tests.scripts import run_script

pytestmark = pytest.mark.usefixtures("nodes_on_this_machine")

# `fill` holds each item until all the workers have one, so that every worker is seen.
PRELUDE = """
import json, os, pathlib, sys, tempfile, time
import psutil
import drmaapool
from drmaapool import Cluster, Executor, Pool, Resources, job_info, launch, resources

def where(item, folder, workers):
    (folder / str(item)).touch()
    while len(os.listdir(folder)) < workers:
        time.sleep(0.05)
    job = job_info()
    return job.host, job.job_id, os.getpid(), job.gpu_ids

def fill(pool, workers, **keywords):
    folder = pathlib.Path(tempfile.mkdtemp(dir="."))
    items = [(item, folder, workers) for item in range(workers)]
    return pool.starmap(where, items, chunksize=1, item_timeout=120, **keywords)

def size(pool):
    return sorted((job.host, job.workers) for job in pool.cluster.jobs())
"""
# No job can be submitted from the script: the commands that would do it fail.
NO_SUBMITTING = (
    'mkdir bin; ln -s /bin/false bin/sbatch; ln -s /bin/false bin/qsub; PATH="$PWD/bin:$PATH"'
)


@on(SLURM)
def test_three_nodes_of_slurm(route, here, mpi):
    script = """
@resources(ranks=4, nodes=2)
def reduce():
    code = (
        "from mpi4py import MPI; import drmaapool; "
        "print(MPI.COMM_WORLD.allreduce(1), drmaapool.job_info().host)"
    )
    return launch([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

with Pool(backend="allocation", idle_timeout="1h") as pool:
    seen = {"places": fill(pool, 6), "size": size(pool), "pool": repr(pool)}
    seen["ranks"] = sorted(pool.apply(reduce).splitlines())
    try:
        pool.apply(resources(cpus=3)(os.getpid))
    except drmaapool.ConfigError as error:
        seen["too large"] = str(error)
with Pool(backend="allocation", launcher=Resources(cpus=1)) as pool:
    fill(pool, 5)
    seen["with launcher"] = size(pool)
print(json.dumps(seen))
"""
    options = ("-p", "multi", "-N", "3", "--ntasks-per-node=2")
    job_id, output = in_a_job(route, here, PRELUDE + script, *options, before=NO_SUBMITTING)
    seen = last_json(output)
    hosts, jobs, pids, _ = zip(*seen["places"], strict=True)
    assert sorted(hosts) == ["n1", "n1", "n2", "n2", "n3", "n3"]
    assert (set(jobs), len(set(pids))) == ({job_id}, 6)
    assert seen["size"] == [["n1", 2], ["n2", 2], ["n3", 2]]
    assert "up to 6 workers" in seen["pool"]
    assert seen["ranks"] == ["4 n1", "4 n1", "4 n2", "4 n2"]
    assert "does not fit in this allocation" in seen["too large"]
    assert seen["with launcher"] == [["n1", 1], ["n2", 2], ["n3", 2]]


@on(SLURM)
def test_a_cluster_fills_the_allocation(route, here):
    script = """
if __name__ == "__main__":
    with Cluster(backend="allocation") as cluster, cluster.get_client() as client:
        cluster.wait_for_workers(2, timeout=200)
        hosts = sorted(client.run(lambda: job_info().host).values())
    print(json.dumps([hosts, job_info().hosts]))
"""
    _, output = in_a_job(route, here, PRELUDE + script, "-p", "multi", "-N", "2")
    seen, granted = last_json(output)
    assert seen == granted
    assert len(seen) == 2


@on(SGE)
def test_qrsh_starts_the_workers_of_a_parallel_environment(route, here):
    script = """
with Executor(backend="allocation") as executor:
    folder = pathlib.Path(tempfile.mkdtemp(dir="."))
    places = list(executor.map(where, range(3), [folder] * 3, [3] * 3, chunksize=1))
    parents = [parent.name() for parent in psutil.Process(places[0][2]).parents()]
    ours = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
print(json.dumps([places, parents, ours]))
"""
    job_id, output = in_a_job(route, here, PRELUDE + script, "-pe", "mpi", "3")
    places, parents, ours = last_json(output)
    assert {place[1] for place in places} == {job_id}
    assert len({place[2] for place in places}) == 3
    assert "qrsh_starter" in parents
    assert any("qrsh -inherit" in line for line in ours)


@on(SGE)
def test_a_job_of_one_slot_needs_no_launcher(route, here):
    script = """
with Pool(backend="allocation") as pool:
    print(json.dumps(fill(pool, 1)))
"""
    job_id, output = in_a_job(route, here, PRELUDE + script)
    assert last_json(output)[0][1] == job_id


@on(SLURM)
def test_a_script_started_several_times_over_is_refused(route, here):
    script = "import drmaapool; drmaapool.Pool(backend='allocation')"
    _, output = in_a_job(route, here, script, "-n", "2", before="srun")
    assert "needs one driver, and this is rank" in output


@pytest.mark.parametrize("kind", [Pool, Cluster])
def test_outside_a_job_is_an_error(kind):
    with pytest.raises(ConfigError, match="is in no job"):
        kind(backend="allocation")


def test_it_is_never_the_default():
    environ = {**os.environ, "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]"}
    environ.pop("SGE_ROOT", None)
    assert choose_backend(None, environ).name != "allocation"


@pytest.fixture
def local_job(here, monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_JOB_ID", "local-1")
    monkeypatch.setenv("DRMAAPOOL_JOB_CPUS", "4")


@pytest.mark.compat
def test_the_launcher_keeps_its_gpu(here, local_job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    script = """
with Pool(backend="allocation", gpus=1, launcher=Resources(gpus=1)) as pool:
    print(json.dumps(sorted(place[3] for place in fill(pool, 2))))
"""
    assert last_json(run_script(here, PRELUDE + script).stdout) == [["1"], ["2"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"launcher": Resources(cpus=4)}, "leaves no CPU"),
        ({"launcher": Resources(cpus=5)}, "more than the job has"),
        ({"gpus": 1}, "does not fit.*4 CPUs, 0 GPUs"),
    ],
)
def test_what_does_not_fit_is_refused_at_once(local_job, options, message):
    with pytest.raises(ConfigError, match=message):
        Pool(backend="allocation", **options)


@on(SLURM)
def test_a_launcher_that_fails_is_quoted(route, here, monkeypatch):
    from drmaapool import WorkerStartError

    (here / "srun").write_text("#!/bin/sh\necho 'srun: error: step limit reached' >&2; exit 1\n")
    (here / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(here), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1")
    with Pool(backend="allocation") as pool, pytest.raises(WorkerStartError, match="step limit"):
        pool.apply(os.getpid)
