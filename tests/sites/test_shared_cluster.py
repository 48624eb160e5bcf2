"""``Pool(cluster=...)``: a pool on a dask cluster that stays its owner's."""

import asyncio
import os
import signal
import sys
import threading
import time

import pytest

import drmaapool
from drmaapool import Resources
from tests.dask_clusters import local_cluster, scheduler_by_command, worker_by_command
from tests.drivers import Driver
from tests.pool import functions as f
from tests.pool.outcomes import alive
from tests.resets import connections, port_of, reset
from tests.routes import SLURM, on
from tests.systems import wait_until

# dask's command, in a Python that cannot import drmaapool.
WITHOUT = (
    sys.executable,
    "-c",
    "import sys; sys.modules['drmaapool'] = None; from dask.__main__ import main; main()",
)


@pytest.fixture(scope="module")
def client():
    from distributed import Client

    cluster = local_cluster(2, resources={"GPU": 1})
    with (
        cluster,
        Client(cluster, set_as_default=False) as client,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("drmaapool.cluster.shared_relay._LATE_CALLS", 0)
        yield client


def state_of(client):
    scheduler = client.cluster.scheduler
    children = client.run(lambda: len(__import__("psutil").Process().children()))
    clients = {name for name in scheduler.clients.copy() if "drmaapool" in name}
    return set(scheduler.plugins), set(scheduler.handlers), len(scheduler.tasks), children, clients


@pytest.mark.compat
@pytest.mark.parametrize("given", ["client", "cluster", "address"])
def test_the_cluster_is_left_as_it_was_found(client, here, given):
    before = state_of(client)
    cluster = {"client": client, "cluster": client.cluster, "address": client.scheduler.address}
    with drmaapool.Pool(cluster=cluster[given]) as pool:
        assert pool.map(f.square, range(1000)) == [x * x for x in range(1000)]
        pool.apply_async(f.hang_with_children, [here / "pids"])
        pids = wait_until(lambda: f.notes(here / "pids"))[0].split()
        assert "up to 2 workers on tcp://127.0.0.1" in repr(pool)
        assert "127.0.0.1" in pool._repr_html_()
    wait_until(lambda: state_of(client) == before and not alive(pids))
    assert (pool.report().jobs, client.submit(f.square, 3).result()) == ((), 9)
    assert [path.name for path in here.iterdir()] == ["pids"]


def test_a_worker_that_calls_after_the_pool_has_closed_logs_no_error(monkeypatch, caplog):
    from drmaapool.worker import guest

    async def connect_late(*arguments, connect=guest.connect, **options):
        await asyncio.to_thread(closed.wait, 60)
        return await connect(*arguments, **options)

    closed = threading.Event()
    monkeypatch.setattr(guest, "connect", connect_late)
    monkeypatch.setattr("drmaapool.cluster.shared_relay._LATE_CALLS", 60)
    with local_cluster(1, processes=False, silence_logs=False) as cluster:
        with drmaapool.Pool(cluster=cluster) as pool:
            pool.map_async(abs, [1])
            wait_until(lambda: guest._guests)
        closed.set()
        wait_until(lambda: not guest._guests)
    assert "No handler" not in caplog.text


def test_a_killed_driver_leaves_nothing_either(client, here):
    before = state_of(client)
    script = f"""
        import drmaapool
        from tests.pool import functions as f

        with drmaapool.Pool(cluster="{client.scheduler.address}") as pool:
            pool.apply(f.hang_with_children, ["{here}/pids"])
    """
    driver = Driver(here, script)
    try:
        pids = driver.wait_for(lambda: f.notes(here / "pids"))[0].split()
    finally:
        driver.close()
    wait_until(lambda: state_of(client) == before and not alive(pids))


def test_a_stopped_driver_keeps_only_the_threads_of_its_running_calls(client, here, monkeypatch):
    monkeypatch.setattr("drmaapool.cluster.shared_relay.silence_limit", lambda: 2)
    script = f"""
        import drmaapool
        from pathlib import Path
        from tests.pool import functions as f

        with drmaapool.Pool(cluster="{client.scheduler.address}") as pool:
            print(*pool.map(f.announce_and_wait, [Path("{here}", name) for name in "abb"]))
    """
    driver = Driver(here, script)
    try:
        driver.wait_for(lambda: f.notes(here / "a.started") and f.notes(here / "b.started"))
        driver.process.send_signal(signal.SIGSTOP)
        (here / "b").touch()
        # One for each worker, since dask may put a task behind the call that is still running.
        tasks = [client.submit(abs, -1, workers=[each], pure=False) for each in client.nthreads()]
        wait_until(lambda: any(task.done() for task in tasks))
        assert not all(task.done() for task in tasks)
        (here / "a").touch()
        assert [task.result(60) for task in tasks] == [1, 1]
        driver.process.send_signal(signal.SIGCONT)
        assert driver.finish() == "released released released\n"
        assert [len(f.notes(here / f"{name}.started")) for name in "ab"] == [1, 2]
    finally:
        driver.close()


def test_an_executor_with_an_initializer(client):
    with drmaapool.Executor(
        initializer=f.remember, initargs=["set up"], cluster=client
    ) as executor:
        assert executor.submit(f.recall).result() == "set up"
        assert executor.cluster is client.cluster


def test_other_tasks_run_beside_an_endless_map_and_it_beside_them(client):
    import dask.array as da

    with drmaapool.Pool(cluster=client) as pool:
        endless = pool.map_async(time.sleep, [0.01] * 1_000_000)
        wait_until(lambda: all(client.processing().values()))
        assert client.submit(f.square, 4).result(30) == 16
        assert client.compute(da.ones(4000, chunks=100).sum()).result(60) == 4000
        done = pool.report().done
        wait_until(lambda: pool.report().done > done)
        assert not endless.ready()


def test_the_ceiling_leaves_the_other_workers_alone(client):
    with drmaapool.Pool(1, cluster=client) as pool:
        spans = pool.map(lambda _: (time.time(), time.sleep(0.05), time.time()), range(20))
    spans.sort()
    assert all(spans[at][2] <= spans[at + 1][0] for at in range(19))


def test_needs_are_dask_resources(client, here, caplog):
    with drmaapool.Pool(cluster=client, memory="100MB") as pool:
        result = pool.map_async(f.announce_and_wait, [here / "go"], resources=Resources(gpus=1))
        wait_until((here / "go.started").exists)
        tasks = client.cluster.scheduler.tasks.copy().values()
        assert [task.resource_restrictions for task in tasks] == [{"GPU": 1}]
        (here / "go").touch()
        result.get()
        result = pool.map_async(f.identity, [1], resources=Resources(gpus=2))
        wait_until(lambda: "no dask worker has the resources {'GPU': 2.0}" in caplog.text)
        with worker_by_command(client.scheduler.address, "--resources", "GPU=2"):
            assert result.get(60) == [1]
    wait_until(lambda: len(client.nthreads()) == 2)


def test_a_call_made_before_any_worker_is_known_asks_for_the_resources_they_declare(caplog):
    cluster = local_cluster(0, 2, processes=False, resources={"gpus": 1, "MEMORY": 10**9})
    with cluster, drmaapool.Pool(cluster=cluster) as pool:
        fits = pool.map_async(abs, [-1], resources=Resources(gpus=1))
        too_large = pool.map_async(abs, [-1], resources=Resources(memory="5GB"))
        wait_until(lambda: len(cluster.scheduler.tasks) == 2)
        cluster.scale(1)
        assert fits.get(30) == [1]
        wait_until(lambda: "no dask worker has the resources {'MEMORY'" in caplog.text)
        assert not too_large.ready()


def test_undeclared_cpus_count_against_a_workers_threads(here):
    def span(_):
        return time.time(), time.sleep(0.2), time.time(), os.environ["OMP_NUM_THREADS"]

    with local_cluster(1, 4, processes=False) as cluster, drmaapool.Pool(cluster=cluster) as pool:
        spans = sorted(pool.map(span, range(6), resources=Resources(cpus=3)))
    assert all(spans[at][2] <= spans[at + 1][0] for at in range(5))
    assert {each[3] for each in spans} == {"3"}


def test_small_calls_do_not_keep_a_large_one_out(here):
    large = drmaapool.resources(cpus=2)(f.square)
    with local_cluster(1, 2, processes=False) as cluster, drmaapool.Pool(cluster=cluster) as pool:
        endless = pool.map_async(time.sleep, [0.01] * 1_000_000, resources=Resources(cpus=1))
        wait_until(lambda: len(pool.status().running) == 2)
        assert pool.apply_async(large, [3]).get(30) == 9
        assert not endless.ready()


def test_a_call_that_no_worker_can_run_holds_up_no_other(client, caplog):
    with drmaapool.Pool(1, cluster=client) as pool:
        pool.apply_async(drmaapool.resources(gpus=8)(int))
        wait_until(lambda: "no dask worker has the resources" in caplog.text)
        assert pool.map_async(abs, [-1]).get(30) == [1]


def test_what_a_call_has_started_ends_with_its_runner(client, here):
    def leave_a_child(crash):
        import subprocess

        f.note(here / "pids", subprocess.Popen(["sleep", "600"]).pid)
        return crash and os._exit(1)

    with drmaapool.Pool(1, cluster=client) as pool:
        pool.map(leave_a_child, [True, False], errors="return")
    assert len(f.notes(here / "pids")) == 2
    wait_until(lambda: not alive(f.notes(here / "pids")))


def test_workers_come_and_go(here):
    def once(item):
        if item == 5 and not (here / "pid").exists():
            f.note(here / "pid", os.getppid())
            time.sleep(600)
        return os.getppid()

    with scheduler_by_command(here) as address, drmaapool.Pool(cluster=address) as pool:
        result = pool.map_async(once, range(20))
        with worker_by_command(address) as first:
            wait_until(lambda: f.notes(here / "pid"))
        with worker_by_command(address) as second:
            pids = result.get(60)
    assert (pids[0], pids[5]) == (first.pid, second.pid)
    assert pool.report().retried >= 1


def test_an_adaptive_cluster_grows_for_the_pool(here):
    def meet(_):
        f.note(here / "met", os.getppid())
        while len(f.notes(here / "met")) < 3:
            time.sleep(0.02)

    with local_cluster(0) as cluster, drmaapool.Pool(cluster=cluster) as pool:
        cluster.adapt(maximum=3, interval="200ms", target_duration="500ms")
        pool.map_async(meet, range(3)).get(90)
    assert len(set(f.notes(here / "met"))) == 3


def test_the_drivers_connections_may_be_reset(here):
    with (
        scheduler_by_command(here) as address,
        worker_by_command(address),
        drmaapool.Pool(cluster=address) as pool,
    ):
        slow = pool.apply_async(f.announce_and_wait, [here / "go"])
        wait_until((here / "go.started").exists)
        for connection in connections(port_of(address), own_end="raddr"):
            reset(connection)
        (here / "go").touch()
        assert (slow.get(60), pool.apply_async(f.square, [3]).get(60)) == ("released", 9)
    assert len(f.notes(here / "go.started")) == 1


def test_the_driver_connects_to_the_scheduler_alone(here):
    import psutil

    def peers():
        process = psutil.Process()
        found = (getattr(process, "net_connections", None) or process.connections)("tcp")
        return {(each.laddr.port, each.raddr.port if each.raddr else None) for each in found}

    before = peers()
    with (
        scheduler_by_command(here) as address,
        worker_by_command(address),
        drmaapool.Pool(cluster=address) as pool,
    ):
        assert pool.map(lambda block: block * 2, [bytes(10**7)]) == [bytes(2 * 10**7)]
        assert {remote for _, remote in peers() - before} == {port_of(address)}


@pytest.mark.parametrize("how", ["closes", "is killed"])
def test_a_scheduler_that_goes_ends_the_map(here, how):
    from distributed import Client

    with scheduler_by_command(here) as address, drmaapool.Pool(cluster=address) as pool:
        result = pool.map_async(abs, [1])
        with Client(address, set_as_default=False, timeout=5) as client:
            pid = client.run_on_scheduler(os.getpid)
        os.kill(pid, signal.SIGINT if how == "closes" else signal.SIGKILL)
        with pytest.raises(drmaapool.Error, match=r"was closed|is gone"):
            result.get(90)
        with pytest.raises(ValueError, match=r"Pool not running: .*(was closed|is gone)"):
            pool.map(abs, [1])


def test_a_scheduler_without_drmaapool_says_so(here):
    with (
        scheduler_by_command(here, python=WITHOUT) as address,
        pytest.raises(drmaapool.ConfigError, match=r"scheduler at .* does not have drmaapool"),
    ):
        drmaapool.Pool(cluster=address)


def test_a_worker_without_drmaapool_says_so_and_lives_on(here):
    with (
        scheduler_by_command(here) as address,
        worker_by_command(address, python=WITHOUT),
        drmaapool.Pool(cluster=address) as pool,
    ):
        with pytest.raises(
            drmaapool.WorkerStartError, match=r"worker at .* does not have drmaapool"
        ):
            pool.map(abs, [1])
        assert pool.cluster.submit(abs, -1).result() == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster": "slurm"}, "submitit's word. Use `backend`"),
        ({"cluster": 3}, "must be a dask Client"),
        *(
            (
                {"cluster": "tcp://127.0.0.1:1", name: value},
                f"`{name}` needs jobs of the pool's own",
            )
            for name, value in {"walltime": "1h", "backend": "local", "max_memory": "1GB"}.items()
        ),
    ],
)
def test_what_needs_jobs_is_refused(options, words):
    with pytest.raises(drmaapool.ConfigError, match=words):
        drmaapool.Pool(**options)


def test_the_sites_settings_for_jobs_are_left_out_and_ranks_refused(client, monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_QUEUE", "main")
    with drmaapool.Pool(cluster=client) as pool:
        assert pool.apply(abs, [-1]) == 1
        with pytest.raises(drmaapool.ConfigError, match="`ranks` needs jobs"):
            pool.map(abs, [1], resources=Resources(ranks=2))


def test_joblib_runs_on_it(client):
    import joblib

    import drmaapool.joblib

    with drmaapool.Pool(cluster=client) as pool, joblib.parallel_config("drmaapool", pool=pool):
        assert joblib.Parallel()(joblib.delayed(f.square)(n) for n in range(9))[-1] == 64


@on(SLURM)
def test_one_drmaapool_cluster_serves_an_array_and_a_pool_at_once(route, here):
    import dask.array as da

    with (
        drmaapool.Cluster(2, **route.options) as cluster,
        cluster.get_client() as client,
        drmaapool.Pool(cluster=cluster.scheduler_address) as pool,
    ):
        stream = pool.map_async(time.sleep, [0.01] * 1_000_000)
        wait_until(lambda: pool.report().done)
        assert client.compute(da.ones((2000, 2000), chunks=250).sum()).result(90) == 4e6
        assert pool.apply(drmaapool.job_info).job_id in {job.id for job in cluster.jobs()}
        assert not stream.ready()
