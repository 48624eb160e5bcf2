import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drmaapool.backends import job_info, portable_environment
from drmaapool.backends.slurm import expand_counts, expand_hosts
from tests.backends.replay import GB, MB, backend, environment, request

TORQUE_HEAD = "tqhead.cluster.test"
RECORDED = {
    "slurm/env_plain.txt": {"job_id": "2", "array_index": None, "cpus": 1, "memory": 500 * MB},
    "slurm/env_array_task.txt": {"job_id": "5_4", "array_index": 4, "queue": "main"},
    "slurm/env_gpus2.txt": {"gpus": 2, "gpu_ids": ("0", "1")},
    "slurm/env_ntasks4_cpus2.txt": {"cpus": 8, "memory": GB, "launched_externally": False},
    "slurm/env_multinode.txt": {
        "hosts": ("n1", "n2", "n3"),
        "cpus_per_host": (3, 1, 1),
        "cpus": 3,
        "rank": None,
    },
    "slurm/env_multinode_srun_task4.txt": {
        "host": "n3",
        "cpus": 1,
        "rank": 4,
        "world_size": 5,
        "main_address": "n1",
        "launched_externally": True,
    },
    "sge/env_plain.txt": {"job_id": "2", "array_index": None, "scratch": "/tmp/2.1.all.q"},
    "sge/env_array_task.txt": {"job_id": "5.4", "array_index": 4, "queue": "all.q"},
    "sge/env_pe_smp4.txt": {"cpus": 4, "hosts": ("vm",), "submit_dir": "/cluster/w/csge"},
    "torque/env_plain.txt": {"job_id": f"22.{TORQUE_HEAD}", "array_index": None, "gpus": None},
    "torque/env_array.txt": {"job_id": f"55[2].{TORQUE_HEAD}", "array_index": 2, "walltime": 3600},
    "torque/env_gpu.txt": {"cpus": 2, "gpu_ids": ("0",)},
    "torque/env_multicpu.txt": {"cpus": 4, "walltime": 600},
    "torque/env_select.txt": {"cpus": 1},
    "torque/env_two_nodes.txt": {
        "hosts": ("node3.cluster.test", TORQUE_HEAD),
        "cpus_per_host": (2, 2),
    },
    "torque/env_torque_4.2.8_interactive.txt": {"queue": "short", "cpus": 1, "hosts": None},
    "pbs/env_plain.txt": {"job_id": "30.pbshead", "array_index": None, "walltime": None},
    "pbs/env_array.txt": {"job_id": "39[2].pbshead", "array_index": 2, "name": "arr"},
    "pbs/env_gpu.txt": {"cpus": 2, "gpus": None},
    "pbs/env_multicpu.txt": {"cpus": 4, "hosts": ("pbshead.cluster.test",)},
    "pbs/env_nodes_ppn.txt": {"cpus": 4},
}
LSF = {"LSB_JOBID": "7", "LSB_JOBINDEX": "0", "LSB_MCPU_HOSTS": "a 4 b 2 ", "HOSTNAME": "b"}


def shell_id(name, environ):
    script = f'printf %s "{backend(name).shell_job_id}"'
    return subprocess.check_output(["/bin/bash", "-c", script], env=environ, text=True)


@pytest.mark.parametrize("path", RECORDED)
def test_recorded_environments(path, tmp_path):
    environ = environment(path, tmp_path)
    info = job_info(environ)
    assert info.backend == path.partition("/")[0]
    assert {fact: getattr(info, fact) for fact in RECORDED[path]} == RECORDED[path]
    assert shell_id(info.backend, environ) == info.job_id


@pytest.mark.parametrize(("index", "job_id"), [("0", "7"), ("10", "7[10]")])
def test_lsf(index, job_id):
    environ = {**LSF, "LSB_JOBINDEX": index}
    info = job_info(environ)
    assert (info.job_id, info.hosts, info.cpus_per_host) == (job_id, ("a", "b"), (4, 2))
    assert (info.host, info.cpus) == ("b", 2)
    assert shell_id("lsf", environ) == job_id


def test_local_job_describes_its_request(tmp_path):
    script = tmp_path / "a=b c.sh"
    script.write_text("#!/bin/sh\nenv\n")
    script.chmod(0o700)
    wanted = request(script=str(script), name="a b", cpus=2, memory=GB, walltime=90, queue="any")
    given_ = {"DRMAAPOOL_JOB_ID": "local-3", "DRMAAPOOL_ARRAY_INDEX": "2", "PATH": os.defpath}
    argv = backend("local").spawn_command(wanted, 2)
    lines = subprocess.check_output(argv, env=given_, cwd=tmp_path, text=True).splitlines()
    info = job_info(dict(line.split("=", 1) for line in lines))
    assert (info.backend, info.job_id, info.array_index) == ("local", "local-3", 2)
    assert (info.name, info.cpus, info.memory, info.walltime) == ("a b", 2, GB, 90)
    assert (info.queue, info.submit_dir) == (None, str(tmp_path))


@pytest.mark.parametrize(
    "environ", [{}, {"JOB_ID": "5"}, {"SGE_ROOT": "/x", "SLURM_CONF": "/y"}, {"PBS_JOBID": ""}]
)
def test_outside_a_job(environ):
    assert job_info(environ) is None


def test_torque_gpu_file(tmp_path):
    environ = environment("torque/env_plain.txt", tmp_path)
    (tmp_path / "gpus").write_text("other-gpu0\ntqhead-gpu1\ntqhead-gpu3\n")
    assert job_info({**environ, "PBS_GPUFILE": str(tmp_path / "gpus")}).gpu_ids == ("1", "3")


@pytest.mark.parametrize(
    ("visible", "ids"),
    [("", ()), ("NoDevFiles", ()), ("0,-1,2", ("0",)), ("GPU-8f1,3", ("GPU-8f1", "3"))],
)
def test_visible_gpus(visible, ids):
    info = job_info({**LSF, "CUDA_VISIBLE_DEVICES": visible})
    assert (info.gpus, info.gpu_ids) == (len(ids), ids)


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("RANK", "WORLD_SIZE"),
    ],
)
def test_a_launcher_beats_the_step_that_started_its_daemons(rank, size, tmp_path):
    step = environment("slurm/env_multinode_srun_task4.txt", tmp_path)
    info = job_info({**step, rank: "6", size: "8"})
    assert (info.rank, info.world_size, info.launched_externally) == (6, 8, True)
    assert info.main_port == job_info(environment("slurm/env_multinode.txt", tmp_path)).main_port


def test_inherited_variables_of_another_system(tmp_path):
    slurm = {**environment("slurm/env_plain.txt", tmp_path), "SLURM_TASK_PID": "99999999"}
    sge = environment("sge/env_plain.txt", tmp_path)
    assert job_info({**slurm, **sge, "SGE_JOB_SPOOL_DIR": str(tmp_path)}).backend == "sge"
    assert job_info({**sge, **slurm, "SLURM_TASK_PID": str(os.getpid())}).backend == "slurm"
    assert job_info({**slurm, "DRMAAPOOL_JOB_ID": "local-1"}).backend == "slurm"
    torque, pbs = (environment(f"{name}/env_plain.txt", tmp_path) for name in ("torque", "pbs"))
    assert job_info({**sge, **slurm, **torque}).backend == "torque"
    assert job_info({**torque, **pbs}).backend == "pbs"
    assert job_info({**pbs, **torque}).backend == "torque"
    assert job_info({**torque, "PBS_ARRAYID": "3", "PBS_ARRAY_INDEX": "3"}).array_index is None


@pytest.mark.parametrize(
    ("compressed", "hosts"),
    [
        ("n[01-03,7],gpu[1-2]", ("n01", "n02", "n03", "n7", "gpu1", "gpu2")),
        ("r[1-2]n[9-10]-ib,a,a", ("r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib", "a")),
        *((bad, None) for bad in ("", "n[1-", "n[3-1]", "n[]", "n[1-999999999]", "(null)")),
    ],
)
def test_host_lists(compressed, hosts):
    assert expand_hosts(compressed) == hosts


def test_count_lists():
    assert expand_counts("3,1(x2)") == (3, 1, 1)
    assert expand_counts("3,1(x") is None


@pytest.mark.parametrize("path", [path for path in RECORDED if "array" in path or "srun" in path])
def test_a_malformed_variable_is_no_crash(path, tmp_path):
    environ = environment(path, tmp_path)
    junk = st.text(max_size=8) | st.sampled_from(["²", "-1", "9" * 5000, "/", "\0", sys.executable])

    @settings(derandomize=True, deadline=None, max_examples=40, database=None)
    @given(st.dictionaries(st.sampled_from(sorted(environ)), junk, min_size=5))
    def check(damage):
        info = job_info({**environ, **damage})
        assert info is None or (info.job_id and (info.cpus is None or info.cpus >= 0))

    check()


def test_it_is_light_and_changes_nothing():
    program = (
        "import os, sys; from drmaapool.backends import job_info\n"
        "before = dict(os.environ); info = job_info(); assert before == os.environ\n"
        "os.environ['LSB_JOBID'] = '8'; print(info.job_id, 'dask' in sys.modules)"
    )
    environ = {**portable_environment(os.environ, backend("local")), **LSF}
    output = subprocess.check_output([sys.executable, "-c", program], env=environ, text=True)
    assert output == "7 False\n"


@pytest.mark.parametrize("path", RECORDED)
@pytest.mark.parametrize("target", ["local", "slurm"])
def test_no_job_survives_in_a_portable_environment(path, target, tmp_path):
    portable = portable_environment(environment(path, tmp_path), backend(target))
    assert job_info(portable) is None
    assert not [name for name in portable if "JOB" in name or "TASK" in name]


def test_what_a_portable_environment_keeps():
    own = ("PATH", "SLURM_CONF", "SGE_ROOT", "PBS_CONF_FILE", "LSF_ENVDIR", "OMP_NUM_THREADS")
    common = ("ENVIRONMENT", "QUEUE")
    host = ("TMPDIR", "HOSTNAME", "CUDA_VISIBLE_DEVICES", "DISPLAY", "SSH_AUTH_SOCK", "PWD")
    job = ("SLURM_MEM_PER_CPU", "SGE_TASK_ID", "PMI_RANK", "DRMAAPOOL_JOB_CPUS")
    environ = dict.fromkeys((*own, *common, *host, *job), "1")
    assert set(portable_environment(environ, backend("sge"))) == {*own, *common}
    assert set(portable_environment(environ, backend("local"))) == {*own, *common, *host}
