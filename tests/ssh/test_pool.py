"""What crosses the one connection, and what stays on its own side."""

import functools
import os
import signal
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest

import drmaapool
from tests.systems import wait_until

MB = 1024**2


def test_calls_have_the_site_s_folder_and_variables(ssh_site, here, monkeypatch):
    monkeypatch.setenv("ONLY_ON_THE_LAPTOP", "1")
    ssh_site.run("mkdir study; echo 'export FROM_LOGIN=yes' >>~/.profile")
    with pytest.raises(PermissionError):
        os.listdir(ssh_site.home)
    awkward = "a=b, 'c' \"d\" $HOME `id` \\ \né"
    options = {"prologue": "cd study", "env": {"FROM_ENV": awkward}, "log_dir": "logs"}
    with drmaapool.Pool(1, ssh=ssh_site.alias, **options) as pool:
        folder, seen = pool.apply(lambda: (os.getcwd(), dict(os.environ)))
        assert not pool.apply(os.access, (here, os.R_OK))
        pool.apply(print, ("said at the site",))
        listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert folder == f"{ssh_site.home}/study"
    assert (seen["FROM_LOGIN"], seen["FROM_ENV"], seen["USER"]) == ("yes", awkward, ssh_site.user)
    assert "ONLY_ON_THE_LAPTOP" not in seen
    assert str(here) not in str(seen)
    assert not listening
    (job,) = pool.report().jobs
    assert "said at the site" in (here / f"logs/{job.id}.log").read_text()
    wait_until(lambda: not ssh_site.leftovers())
    assert not ssh_site.run("find ~ -name '*.log'").stdout


def test_prints_reach_the_driver(ssh_site, here, capsys):
    with drmaapool.Pool(1, ssh=ssh_site.alias, output="driver") as pool:
        pool.map(print, ["first line", "second line"])
    said = capsys.readouterr().out
    assert said.index("first line") < said.index("second line")


def meet(ballast, folder, item):
    os.makedirs(f"{folder}/{item}")
    while len(os.listdir(folder)) < 3:
        time.sleep(0.05)
    return len(ballast), drmaapool.job_info().job_id


def test_a_large_function_crosses_once_for_all_jobs_and_later_pools(ssh_site, here):
    proxy, function = ssh_site.proxy(), functools.partial(meet, os.urandom(8 * MB), "met")
    sent = []
    for _ in range(2):
        with drmaapool.Pool(3, ssh=ssh_site.alias) as pool:
            before = proxy.sent
            sizes, jobs = zip(*pool.map(function, range(3), chunksize=1), strict=True)
            sent.append(proxy.sent - before)
        assert (set(sizes), len(set(jobs))) == ({8 * MB}, 3)
        ssh_site.run("rm -r met")
    assert 8 * MB < sent[0] < 10 * MB
    assert sent[1] < 2 * MB
    assert proxy.connections == 2


def test_a_cluster_and_its_client_wait_for_workers(ssh_site, here):
    with drmaapool.Cluster(ssh=ssh_site.alias) as cluster, cluster.get_client() as client:
        for count, waiter in (1, cluster), (2, client):
            cluster.scale(count)
            waiter.wait_for_workers(count, timeout=120)
            assert len(client.nthreads()) == count
        wait_until(lambda: len(cluster.scheduler_info["workers"]) == 2)


def test_a_cluster_and_its_dashboard_are_on_loopback_and_outlast_a_break(ssh_site, here):
    proxy = ssh_site.proxy()
    with drmaapool.Cluster(1, ssh=ssh_site.alias) as cluster, cluster.get_client() as client:
        held = client.submit(sum, [1, 2, 3])
        assert held.result() == 6
        assert cluster.scheduler_address.startswith("tls://127.0.0.1:")
        assert cluster.dashboard_link.startswith("http://127.0.0.1:")
        proxy.cut()
        wait_until(lambda: cluster.status_report().problems)
        proxy.restore()
        assert client.submit(abs, held).result(60) == 6
        with urllib.request.urlopen(cluster.dashboard_link, timeout=60) as page:
            assert b"Dask" in page.read()
    wait_until(lambda: not ssh_site.leftovers())


def test_on_a_slow_link_a_worker_has_its_next_batch_at_hand(ssh_site, here):
    ssh_site.proxy(delay=0.025)
    with drmaapool.Pool(1, ssh=ssh_site.alias, backend="local") as pool:
        pool.map_async(time.sleep, [0.01] * 100_000)
        (job,) = wait_until(lambda: list(pool._engine._dispatcher.jobs.values()), 120)
        wait_until(lambda: len(job.batches) == 2)


def test_an_executor(ssh_site, here):
    with drmaapool.Executor(1, ssh=ssh_site.alias) as executor:
        user = executor.submit(subprocess.check_output, ["id", "-un"], text=True)
        assert user.result(120).strip() == ssh_site.user
        assert executor.status().backend == f"slurm at {ssh_site.alias}"


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_call_that_cannot_reach_the_site_leaves_the_cluster_open(ssh_site, here):
    with drmaapool.Cluster(ssh=ssh_site.alias) as cluster:
        with pytest.raises(drmaapool.Error, match="No module named 'tests'"):
            cluster.adapt(worker_key=meet)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            try:
                cluster.scale(1)
            finally:
                os._exit("forked child" not in str(sys.exc_info()[1]))
        assert os.waitpid(child, 0)[1] == 0
        assert cluster.workers == {}


def test_setting_the_laptop_s_clock_does_not_end_jobs(ssh_site, here, monkeypatch):
    wall = time.time
    with drmaapool.Pool(1, ssh=ssh_site.alias, walltime="10m") as pool:
        monkeypatch.setattr(time, "time", lambda: wall() + 3600)
        jobs = {pool.apply(drmaapool.job_info).job_id for _ in range(3)}
        assert len(jobs) == 1
        assert 400 < pool.apply(drmaapool.time_left) < 600
