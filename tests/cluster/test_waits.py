"""No wait is silent, and a hopeless one ends."""

import pytest

import drmaapool
from tests.cluster.clusters import connected, ids
from tests.routes import SGE, SLURM, on
from tests.systems import wait_until


@pytest.mark.compat
def test_jobs_that_cannot_start_end_every_wait_until_the_cause_is_mended(here):
    import dask

    prologue = "[ -e mended ] || { echo no such module; exit 3; }"
    with connected(1, backend="local", prologue=prologue) as (cluster, client):
        chain = dask.delayed(abs)(dask.delayed(int)("-1"))
        with pytest.raises(drmaapool.WorkerStartError, match="no such module"):
            chain.compute()
        with pytest.raises(drmaapool.WorkerStartError, match="status 3"):
            client.wait_for_workers(1)
        with pytest.raises(drmaapool.WorkerStartError):
            client.submit(abs, -2).result()
        assert "no such module" in cluster.get_logs()[ids(cluster)[0]]
        (here / "mended").touch()
        cluster.scale(1)
        assert chain.compute() == 1


@on(SGE, SLURM)
def test_a_refused_job_ends_every_wait(route, here):
    with connected(queue="nowhere", **route.options) as (cluster, client):
        cluster.adapt(maximum=1)
        with pytest.raises(drmaapool.SubmitError, match=r"nowhere|partition"):
            client.submit(abs, -1).result()
        cluster.scale(1)
        with pytest.raises(drmaapool.SubmitError):
            cluster.wait_for_workers(1)


@on(SLURM)
def test_waits_give_the_queues_reason(route, here, caplog, monkeypatch):
    monkeypatch.setattr("drmaapool.cluster.waiting.QUIET_SECONDS", 0.1)
    with connected(native=route.hold, **route.options) as (cluster, client):
        future = client.submit(abs, -1)
        wait_until(lambda: "no workers are asked for" in caplog.text)
        cluster.scale(1)
        wait_until(lambda: "1 queued (JobHeldUser" in caplog.text)
        with pytest.raises(TimeoutError, match=r"0 of 2 .*JobHeldUser.*scale\(2\)"):
            cluster.wait_for_workers(2, timeout=0.1)
        assert future.status == "pending"


@pytest.mark.compat
def test_a_timeout_is_dasks_and_pythons(here):
    import distributed

    with connected(backend="local") as (_, client), pytest.raises(TimeoutError) as caught:
        client.wait_for_workers(1, timeout="10ms")
    assert isinstance(caught.value, distributed.TimeoutError)


def test_a_worker_that_dask_cannot_start_says_why(here):
    options = {"backend": "local", "worker_options": {"preload": ["no_such_preload"]}}
    with drmaapool.Cluster(1, **options) as cluster:
        job = wait_until(lambda: ids(cluster, "failed"))[0]
        assert "no_such_preload" in cluster.get_logs()[job].strip().splitlines()[-1]
