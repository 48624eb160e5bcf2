"""Functions that say what they need."""

import os
import time

import psutil
import pytest

import drmaapool
from drmaapool import Resources, resources
from drmaapool.sites.shapes import Shapes
from tests.pool import functions as f
from tests.routes import SGE, SLURM, on
from tests.systems import command, wait_until

GB, MB = 1024**3, 1024**2


def meeting(path, count):
    """A function that returns its job once ``count`` calls are running together."""

    def meet(_=None):
        f.note(path, "here")
        while len(f.notes(path)) < count:
            time.sleep(0.02)
        return drmaapool.job_info().job_id, os.environ.get("CUDA_VISIBLE_DEVICES")

    return meet


@on(SGE, SLURM)
def test_one_pool_runs_three_shapes_at_once(route, here):
    light = meeting(here / "met", 3)
    large, gpu = resources(cpus=4, memory="8GB")(light), resources(gpus=1)(light)
    with drmaapool.Pool(3, memory="500MB", **route.options) as pool:
        results = [pool.apply_async(function) for function in (light, large, gpu)]
        records = [route.recorded(result.get()[0]) for result in results]
        assert len(pool.cluster.jobs()) == 3
    assert [(record["cpus"], record["memory"], record["gpus"]) for record in records] == [
        (1, 756 * MB, 0),
        (4, 8 * GB + 256 * MB, 0),
        (1, 756 * MB, 1),
    ]


@on(SLURM)
def test_two_gpu_workers_in_one_job_see_different_devices(route, here):
    with drmaapool.Pool(2, gpus=1, workers_per_job=2, **route.options) as pool:
        (job, first), (same_job, second) = pool.map(meeting(here / "met", 2), range(2))
    assert (job, {first, second}) == (same_job, {"0", "1"})


@on(SGE)
def test_only_the_item_that_runs_out_of_memory_gets_more(route, here):
    def allocate(size):
        return len(b"x" * size), drmaapool.job_info().job_id

    sizes = [MB] * 20 + [900 * MB] + [MB] * 20
    with drmaapool.Pool(2, memory="300MB", max_memory="1200MB", **route.options) as pool:
        results = pool.map(allocate, sizes)
        assert [size for size, _ in results] == sizes
        assert route.recorded(results[20][1])["memory"] == (1200 + 256) * MB
        with pytest.raises(MemoryError):
            pool.map(allocate, [3 * GB], resources=Resources(memory="1200MB"))
    report = pool.report()
    asked = {job.id: job.resources.memory for job in report.jobs}
    assert [asked[job] for _, job in results] == [300 * MB] * 20 + [1200 * MB] + [300 * MB] * 20
    steps = [(step.index, step.new_memory) for step in report.escalations]
    assert steps == [(20, 600 * MB), (20, 1200 * MB)]
    assert "1 ran out of 600MB and got 1200MB" in repr(report)


def test_a_kill_counts_as_running_out_of_memory(here):
    def killed_once(path):
        if not path.exists():
            path.touch()
            os.kill(os.getpid(), 9)
        return drmaapool.job_info().job_id

    with drmaapool.Pool(1, backend="local", memory="1GB", max_memory="1.5GB") as pool:
        (job_id,) = pool.map(killed_once, [here / "tried"])
    assert {job.id: job.resources.memory for job in pool.report().jobs}[job_id] == 1.5 * GB


@on(SLURM)
def test_needs_by_item_take_turns_within_the_ceiling(route, here):
    def whereabouts(_):
        return drmaapool.job_info().job_id

    sizes = [1000, 7000, 1001, 7100, 1020, 8000]
    with drmaapool.Pool(1, **route.options) as pool:
        ids = pool.map(whereabouts, sizes, resources=lambda size: Resources(memory=f"{size}MB"))
    first, second = pool.report().jobs
    asked = {job.id: job.resources.memory for job in (first, second)}
    assert [asked[job_id] for job_id in ids] == [GB, 8 * GB] * 3
    assert first.ended <= second.submitted


def test_a_thousand_sizes_make_a_few_shapes_and_none_is_too_small():
    shapes = Shapes(Resources())
    needs = [Resources(memory=f"{size}MB") for size in range(500, 32_500, 32)]
    found = [shapes.find(need) for need in needs]
    assert all(n.memory <= s.memory <= 1.5 * n.memory for n, s in zip(needs, found, strict=True))
    assert len(set(found)) <= 25


@on(SLURM)
def test_disk_and_shared_memory_reach_slurm(route, here):
    needs = {"disk": "2GB", "memory": "1GB", "shared_memory": "3GB"}
    with drmaapool.Pool(1, **route.options) as pool:
        job_id = pool.apply(resources(**needs)(drmaapool.job_info)).job_id
        assert "MinTmpDiskNode=2G" in command("scontrol", "show", "job", job_id).stdout
        assert route.recorded(job_id)["memory"] == 4 * GB + 256 * MB


@on(SGE)
def test_disk_warns_once_where_it_cannot_be_said(route, here, caplog):
    with drmaapool.Pool(2, disk="2GB", native=route.hold, **route.options) as pool:
        for count in (1, 2):
            pool.apply_async(int)
            jobs = wait_until(lambda count=count: pool.cluster.jobs()[count - 1 :])
        assert "fsize" not in command("qstat", "-j", jobs[0].id.split(".")[0]).stdout
    assert caplog.text.count("`disk` is not asked of sge") == 1


def test_local_calls_stay_within_the_machine(here, caplog):
    def span(_):
        began = time.time()
        time.sleep(0.3)
        return began, time.time()

    total = psutil.virtual_memory().total // MB
    most = resources(memory=f"{total * 2 // 3}MB")(span)
    too_much = resources(memory=f"{total * 2}MB")(span)
    with drmaapool.Pool(4, backend="local") as pool:
        results = [pool.map_async(function, range(3)) for function in (most, too_much)]
        spans = sorted(span for result in results for span in result.get())
    assert all(spans[at][1] <= spans[at + 1][0] for at in range(5))
    assert caplog.text.count("is more than this machine has") == 1


def test_a_large_size_stays_close_to_what_was_asked():
    shapes = Shapes(Resources())
    assert shapes.find(Resources(memory="200GB"), exact=False).memory == 208 * GB
    # The first may have been refused, and the second be the user's answer to that.
    assert [shapes.find(Resources(memory=f"{n}GB")).memory // GB for n in (300, 245)] == [300, 245]


def test_a_full_pool_gives_up_only_the_places_that_are_needed(here):
    with drmaapool.Pool(3, backend="local") as pool:
        before = {job for job, _ in pool.map(meeting(here / "first", 3), range(3))}
        pool.apply(resources(memory="100MB")(int))
        assert len(before & {job.id for job in pool.cluster.jobs() if job.state == "running"}) == 2
