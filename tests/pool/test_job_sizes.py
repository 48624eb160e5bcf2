"""How many workers a job has, and which devices each of them gets."""

import dataclasses
import os
import types

import pytest

from drmaapool import Cluster, ConfigError, JobInfo, Pool, Resources
from drmaapool.backends.variables import visible_gpus
from drmaapool.jobs.ledger import Ledger
from drmaapool.jobs.scaling import JobLoad, Need, ScalingPolicy
from drmaapool.sites.own_jobs import OwnJobs
from drmaapool.sites.shapes import Shapes
from drmaapool.worker.environment import worker_variables
from tests.backends.test_sites import template_for

pytestmark = pytest.mark.compat

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))
ZE, OPENCL = "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"


@pytest.mark.parametrize(
    ("needs", "workers"),
    [
        ({}, 16),
        ({"cpus": 4}, 4),
        ({"memory": "8GB"}, 2),
        ({"memory": "80GB"}, 1),
        ({"gpus": 1}, 1),
        ({"queue": "other"}, 1),
    ],
)
def test_other_shapes_stay_within_the_room_of_the_pools_own_job(needs, workers, tmp_path):
    template, _ = template_for(tmp_path, backend="slurm", workers_per_job=16)
    assert template.workers_per_job(Resources(**needs)) == workers
    assert template.jobs_for(Resources(**needs), 16) == template.most_jobs(16) == 16 // workers


def scale(template, ledger, waiting, ceiling):
    """One update of a pool with so many items of each shape. Return the jobs that are to go."""
    template.learn_sizes(ledger.open.values())
    for shape in waiting:
        template.jobs_for(shape, 0)
    site = types.SimpleNamespace(manager=types.SimpleNamespace(template=template))
    policy = ScalingPolicy(ledger, template.jobs_for)
    site.manager.options = types.SimpleNamespace(idle_timeout=60)
    site.manager.scale = lambda goal, loads: policy.update(goal, loads, 0)
    needs = {shape: Need(count, 0, ceiling) for shape, count in waiting.items()}
    return OwnJobs.scale(site, needs, ceiling, dict.fromkeys(ledger.open, JobLoad(True)))


def test_shapes_whose_jobs_differ_in_size_share_the_ceiling_in_workers(tmp_path):
    template, small = template_for(tmp_path, backend="slurm", workers_per_job=16)
    ledger, gpu = Ledger(str, True), Resources(gpus=1)
    scale(template, ledger, {small: 999, gpu: 999}, 32)
    assert (ledger.demands[small].want, ledger.demands[gpu].want) == (1, 16)


def test_one_small_node_does_not_multiply_the_large_ones(tmp_path):
    template, shape = template_for(tmp_path, backend="slurm", workers_per_job="node")
    ledger = Ledger(str, True)
    for job, size in enumerate((128, 16, 128)):
        ledger.submitted(shape, [str(job)], size, None, 0)
        assert ledger.started(str(job), "n", 0, None, 0) and ledger.connected(str(job), 0)
    assert not scale(template, ledger, {shape: 999}, 256)
    assert ledger.demands[shape].want == 3
    assert list(scale(template, ledger, {shape: 999}, 150)) == ["1"]


def test_a_reduced_shape_takes_no_call_that_its_jobs_are_too_small_for():
    shapes = Shapes(Resources())

    def find(size):
        return shapes.find(Resources(memory=f"{size}GB"), exact=False)

    rounded = find(245)
    assert shapes.unrounded(rounded) == Resources(memory="245GB")
    assert find(243) == rounded
    for size in (249, 256):
        assert find(size) != rounded and find(size).memory >= size * 1024**3
    assert shapes.unrounded(rounded) is None


@pytest.mark.parametrize(
    ("job", "second_worker"),
    [
        ({ROCR: "2,3"}, {ROCR: "3"}),
        ({ROCR: "2,3", HIP: "0,1"}, {HIP: "1"}),
        ({ZE: "0.0,0.1"}, {ZE: "0.1"}),
        ({CUDA: "0,1", ROCR: "0,1", ZE: "0,1"}, {CUDA: "1", ZE: "1"}),
        ({CUDA: "0,1", ROCR: "0,1", OPENCL: "0,1"}, {CUDA: "1", OPENCL: "1"}),
        ({ROCR: "0,1", OPENCL: "0,1"}, {ROCR: "1"}),
        ({}, {CUDA: "1", ZE: "1"}),
    ],
)
def test_a_worker_has_its_own_gpu_of_any_make(job, second_worker, tmp_path):
    template, shape = template_for(tmp_path, backend="pbs", gpus=1, workers_per_job=2)
    spec, info = template.spec(shape), JobInfo("pbs", "1", gpu_ids=visible_gpus(job))
    variables = worker_variables(spec, info, 1, job, 1)
    names = (CUDA, HIP, ROCR, ZE, OPENCL)
    assert {k: v for k, v in variables.items() if k in names} == second_worker
    if not job:
        assert CUDA not in worker_variables(dataclasses.replace(spec, workers=1), info, 0, job, 1)


def test_a_cluster_fills_a_whole_node(here):
    cpus = len(os.sched_getaffinity(0))
    each = max(1, cpus // 2)
    with Cluster(n_workers=1, backend="local", workers_per_job="node", cpus=each) as cluster:
        cluster.wait_for_workers(cpus // each, timeout=120)
        assert [job.workers for job in cluster.jobs()] == [cpus // each]


def test_workers_per_job_is_a_count_or_node():
    with pytest.raises(ConfigError, match='give "node"'):
        Pool(backend="local", workers_per_job="nodes")
