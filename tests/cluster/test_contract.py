"""What dask, and the tools around it, expect of a cluster object."""

import asyncio
import importlib
import os
import threading

import pytest
import yaml

import drmaapool
from tests.cluster.clusters import IDLE, alive, connected, ids
from tests.routes import LOCAL, SGE, SLURM, on
from tests.scripts import run_script
from tests.systems import wait_until

GB = 1024**3


@pytest.mark.compat
@on(LOCAL, SGE, SLURM)
def test_arrays_frames_and_futures_while_scaling_up_and_down(route, here):
    import dask.array as da
    import dask.dataframe as dd
    import numpy as np
    import pandas as pd

    with connected(**route.options) as (cluster, client):
        assert cluster.get_client() is client
        total = client.compute(da.arange(100_000, chunks=10_000).sum())
        cluster.scale(1)
        assert total.result() == 100_000 * 99_999 // 2

        cluster.scale(2)
        client.wait_for_workers(2)
        assert cluster.plan == cluster.requested == cluster.observed == set(ids(cluster))
        frame = pd.DataFrame({"key": np.arange(1000) % 7, "value": np.arange(1000)})
        shuffled = dd.from_pandas(frame, npartitions=4).shuffle("key")
        sums = shuffled.map_partitions(lambda part: part.groupby("key").sum()).compute()
        assert sums.sort_index().equals(frame.groupby("key").sum())

        # What was scattered cannot be computed again, so it is right only if it was moved.
        held = [client.scatter(n, workers=name) for n, name in enumerate(cluster.observed)]
        cluster.scale(1)
        wait_until(lambda: len(route.live(ids(cluster))) == 1)
        assert client.submit(sum, client.map(lambda n: n + 10, held)).result() == 21

        cluster.scale(0)
        wait_until(lambda: not route.live(ids(cluster)) and not cluster.observed)
        assert [job.state for job in cluster.jobs()] == ["done", "done"]
        logs = cluster.get_logs()
        assert list(logs) == ["Cluster", "Scheduler", *ids(cluster)]
        assert all("Start worker at" in logs[job] for job in ids(cluster))
        assert list(cluster.get_logs(False, False, ids(cluster)[1:])) == ids(cluster)[1:]


@on(SGE, SLURM)
def test_workers_fit_their_job(route, here):
    def look(dask_worker):
        import numpy as np

        assert np.ones(50_000_000).sum() == 50_000_000
        threads = os.environ["OMP_NUM_THREADS"], os.environ["MKL_NUM_THREADS"]
        fit = dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit, threads
        return fit, dask_worker.local_directory, drmaapool.job_info().scratch

    asked = {"cpus": 2, "memory": "1GB", "workers_per_job": 2, "env": {"MKL_NUM_THREADS": 2}}
    with connected(2, **asked, **route.options) as (cluster, client):
        cluster.wait_for_workers(2)
        (job,) = ids(cluster)
        assert route.recorded(job)["cpus"] == 4
        assert cluster.observed == cluster.plan == {f"{job}-0", f"{job}-1"}
        seen = list(client.run(look).values())
    assert [fit for fit, _, _ in seen] == [(2, GB, ("1", "2"))] * 2
    assert all(folder.startswith(scratch or "/tmp") for _, folder, scratch in seen)
    wait_until(lambda: not any(os.path.exists(folder) for _, folder, _ in seen))


@on(SLURM)
def test_workers_follow_what_the_site_granted(route, here):
    with drmaapool.Cluster(1, native="-c 3 --mem=2G", **route.options) as cluster:
        cluster.wait_for_workers(1)
        (worker,) = cluster.scheduler_info["workers"].values()
    assert worker["nthreads"] == 3
    assert 1.5 * GB < worker["memory_limit"] < 2 * GB


@pytest.mark.compat
def test_it_is_built_from_yaml_and_leaves_the_loop_free(here, monkeypatch):
    from distributed import Client

    from drmaapool.submit import Submitter

    factory = yaml.safe_load("""
        module: drmaapool
        class: Cluster
        kwargs:
          backend: local
          memory: 1GB
          scheduler_options: {allowed_failures: 7, host: 127.0.0.1, port: 0}
          worker_options: {resources: {licence: 1}}
    """)
    threads = set()

    def spy_on(method):
        def spy(*arguments, **keywords):
            threads.add(threading.current_thread())
            return method(*arguments, **keywords)

        return spy

    for name in ("__init__", "plan", "submit", "status", "cancel", "close"):
        monkeypatch.setattr(Submitter, name, spy_on(getattr(Submitter, name)))

    async def as_the_lab_extension_does():
        kind = getattr(importlib.import_module(factory["module"]), factory["class"])
        cluster = kind(**factory["kwargs"], asynchronous=True)
        assert cluster and isinstance(cluster.scheduler_address, str) and not cluster.jobs()
        cluster.scale(1)
        async with cluster, Client(cluster, asynchronous=True) as client:
            assert await cluster is cluster
            await cluster.wait_for_workers(1)
            assert await client.submit(abs, -1, resources={"licence": 1}) == 1
            assert cluster.scheduler.allowed_failures == 7
            (worker,) = cluster.scheduler_info["workers"].values()
            assert (worker["nthreads"], worker["memory_limit"]) == (1, GB)
            adaptive = cluster.adapt(minimum=1, maximum=3)
            assert (adaptive.minimum, adaptive.maximum) == (1, 3)
            await cluster.scale(1)
            assert len(await cluster.get_logs()) == 3
        await cluster.close()
        assert isinstance(cluster.scheduler_info["workers"], dict)
        return ids(cluster)

    jobs = asyncio.run(as_the_lab_extension_does())
    assert threads and threading.current_thread() not in threads
    wait_until(lambda: not LOCAL.live(jobs))
    assert not os.listdir(here / "shared")


@pytest.mark.compat
def test_an_asynchronous_cluster_can_fail_to_start_or_never_start(here):
    async def main():
        with pytest.raises(drmaapool.ConfigError, match="shared_dir"):
            await drmaapool.Cluster(backend="local", shared_dir="/dev/null/a", asynchronous=True)
        cluster = drmaapool.Cluster(1, backend="local", asynchronous=True)
        await cluster.close()
        with pytest.raises(RuntimeError, match="closed"):
            await cluster

    asyncio.run(main())


@pytest.mark.compat
def test_a_scheduler_that_closes_by_itself_takes_the_jobs_along(here):
    from distributed import Status

    options = {"backend": "local", "prologue": IDLE, "scheduler_options": {"idle_timeout": "2s"}}
    with drmaapool.Cluster(1, **options) as cluster:
        wait_until(lambda: cluster.status == Status.closed)
        assert not alive(cluster)
        wait_until(lambda: not LOCAL.live(ids(cluster)))
        assert "Scheduler" in cluster.get_logs()
        cluster.scale(0)
        with pytest.raises(RuntimeError, match="closed"):
            cluster.scale(1)


@pytest.mark.compat
def test_a_script_that_forgets_to_close_ends_quietly(here):
    script = """
        import dask, drmaapool

        with dask.config.set({"distributed.scheduler.allowed-failures": 1}):
            drmaapool.Cluster(backend="local").close()
        cluster = drmaapool.Cluster(1, backend="local")
        print(cluster.get_client().submit(drmaapool.job_info).result().job_id)
    """
    result = run_script(here, script)
    assert result.stderr == ""
    wait_until(lambda: not LOCAL.live(result.stdout.split()))
    assert not os.listdir(here / "shared")
