"""The connection breaks, the site is killed, or the driver is."""

import os
import signal
import time

import psutil
import pytest

import drmaapool
from drmaapool.cluster import remote
from drmaapool.ssh import link
from tests.routes import SGE, SLURM
from tests.systems import wait_until


def noted(item):
    """Note the run at the site. Items from 100 on wait for the file `go`."""
    with open("runs", "a") as file:
        file.write(f"{item}\n")
    while item >= 100 and not os.path.exists("go"):
        time.sleep(0.05)
    return item, bytes(100_000)


def runs(site):
    return sorted(map(int, site.run("cat runs", check=False).stdout.split()))


def site_process(site):
    """The process that has started the helper."""
    processes = site.processes()
    (helper,) = (pid for pid, words in processes.items() if "submit.helper" in words)
    return psutil.Process(helper).ppid()


def assert_nothing_is_left(site, here):
    wait_until(lambda: not site.leftovers(), 120)
    assert not list(here.glob("shared/*"))


def test_a_cut_of_thirty_seconds_loses_no_result_and_no_queued_job(ssh_site, here, caplog):
    proxy = ssh_site.proxy()
    with drmaapool.Pool(3, ssh=ssh_site.alias) as pool:
        later = pool.apply_async(drmaapool.resources(native=ssh_site.route.hold)(abs), (-1,))
        (queued,) = wait_until(ssh_site.jobs)
        result = pool.map_async(noted, range(200))
        wait_until(lambda: max(runs(ssh_site), default=0) >= 100, 120)
        proxy.cut()
        until = time.monotonic() + 30
        ssh_site.write("go", "")
        wait_until(lambda: "being dialled again" in " ".join(pool.status().problems))
        wait_until(lambda: time.monotonic() > until)
        assert queued in ssh_site.jobs()
        proxy.restore()
        assert result.get(120) == [(item, bytes(100_000)) for item in range(200)]
        ssh_site.run(f"scontrol release {queued}")
        assert later.get(120) == 1
    assert runs(ssh_site) == list(range(200))
    assert "The connection to rig-slurm broke. Dialling again" in caplog.text
    assert "Connected to rig-slurm again" in caplog.text
    assert_nothing_is_left(ssh_site, here)


@pytest.mark.parametrize("ssh_site", [SGE], indirect=True, ids=["sge"])
def test_a_connection_that_falls_silent_is_replaced(ssh_site, here):
    proxy = ssh_site.proxy()
    with drmaapool.Pool(1, ssh=ssh_site.alias) as pool:
        result = pool.map_async(noted, range(200))
        wait_until(lambda: 100 in runs(ssh_site), 120)
        proxy.black_hole()
        proxy.restore(only_new=True)
        ssh_site.write("go", "")
        assert [item for item, _ in result.get(150)] == list(range(200))
    assert runs(ssh_site) == list(range(200))
    proxy.cut()
    assert_nothing_is_left(ssh_site, here)


def test_a_site_whose_driver_stays_away_removes_itself(ssh_site, here):
    proxy = ssh_site.proxy()
    with drmaapool.Pool(1, ssh=ssh_site.alias, reconnect_timeout="2s") as pool:
        result = pool.map_async(noted, [100])
        wait_until(lambda: runs(ssh_site), 120)
        proxy.cut()
        assert_nothing_is_left(ssh_site, here)
        with pytest.raises(drmaapool.Error, match="reconnect_timeout="):
            result.get(60)


def test_a_killed_site_fails_the_map_and_a_checkpoint_resumes_it(ssh_site, here):
    with drmaapool.Pool(1, ssh=ssh_site.alias) as pool:
        results = pool.imap(noted, [1, 2, 100], chunksize=1, checkpoint="stored")
        assert [next(results)[0], next(results)[0]] == [1, 2]
        wait_until(lambda: 100 in runs(ssh_site))
        ssh_site.run(f"kill -KILL {site_process(ssh_site)}")
        with pytest.raises(drmaapool.Error, match="The site on rig-slurm has ended"):
            next(results)
    assert_nothing_is_left(ssh_site, here)
    ssh_site.write("go", "")
    with drmaapool.Pool(1, ssh=ssh_site.alias) as pool:
        assert [r[0] for r in pool.map(noted, [1, 2, 100], checkpoint="stored")] == [1, 2, 100]
    assert runs(ssh_site) == [1, 2, 100, 100]


def test_a_cluster_whose_site_is_killed_has_failed(ssh_site, here):
    with drmaapool.Cluster(1, ssh=ssh_site.alias) as cluster:
        cluster.wait_for_workers(1, timeout=120)
        assert cluster.status.name == "running"
        ssh_site.run(f"kill -KILL {site_process(ssh_site)}")
        wait_until(lambda: cluster.status.name == "failed")
        with pytest.raises(drmaapool.Error, match="The site on rig-slurm has ended"):
            cluster.scale(2)
    assert cluster.status.name == "closed"
    assert_nothing_is_left(ssh_site, here)


DRIVER = """
    import drmaapool
    from tests.ssh.test_breaks import noted

    with drmaapool.Pool(2, ssh={alias!r}, reconnect_timeout={timeout!r}) as pool:
        pool.apply_async(drmaapool.resources(native={hold!r})(abs), (1,))
        pool.map(noted, [100])
"""


def start_busy_driver(start_driver, site, timeout="1h"):
    """One of its jobs runs an item, and the other is queued."""
    driver = start_driver(DRIVER.format(alias=site.alias, hold=site.route.hold, timeout=timeout))
    driver.wait_for(lambda: runs(site) and len(site.jobs()) == 2)
    return driver


@pytest.mark.parametrize(
    ("ssh_site", "number"),
    [(SLURM, signal.SIGKILL), (SGE, signal.SIGKILL), (SLURM, signal.SIGINT)],
    indirect=["ssh_site"],
    ids=["slurm-kill", "sge-kill", "ctrl-c"],
)
def test_the_site_ends_with_the_driver_s_process(ssh_site, here, start_driver, number):
    driver = start_busy_driver(start_driver, ssh_site)
    driver.process.send_signal(number)
    driver.finish(-number)
    assert_nothing_is_left(ssh_site, here)
    wait_until(lambda: not driver.processes())
    assert not (here / "drmaapool-logs").exists()


def test_a_driver_that_dies_with_its_machine_is_waited_for_no_longer(ssh_site, here, start_driver):
    proxy = ssh_site.proxy()
    driver = start_busy_driver(start_driver, ssh_site, "3s")
    processes = driver.processes()
    for process in processes:
        process.suspend()
    proxy.cut()
    for process in processes:
        process.kill()
    assert_nothing_is_left(ssh_site, here)


UPLOADING_DRIVER = """
    import os
    import drmaapool
    from tests.systems import wait_until

    os.setsid()  # As a notebook's kernel is started.
    with drmaapool.Pool(1, ssh={alias!r}, backend="local") as pool:
        pool.apply(abs, (1,))
        if os.fork() == 0:
            os.setsid()
            wait_until(lambda: os.path.exists("over"), 300)
            os._exit(0)
        print("ready")
        wait_until(lambda: os.path.exists("go"), 300)
        pool.apply(len, (bytes(30_000_000),))
"""


def is_sending_blocked(pid):
    """Whether the driver has filled the socket that is its ssh's standard input."""
    (ssh,) = (child for child in psutil.Process(pid).children() if child.name() == "ssh")
    with open(f"/proc/{ssh.pid}/io") as file:
        return int(file.readline().split()[1]) > 2_000_000


def test_the_site_ends_with_a_kernel_that_has_forked_and_is_sending(ssh_site, here, start_driver):
    proxy = ssh_site.proxy()
    driver = start_driver(UPLOADING_DRIVER.format(alias=ssh_site.alias))
    try:
        driver.wait_for(lambda: "ready" in driver.output)
        proxy.black_hole()
        (here / "go").touch()
        driver.wait_for(lambda: is_sending_blocked(driver.process.pid))
        os.killpg(driver.process.pid, signal.SIGKILL)
        wait_until(lambda: not (here / "drmaapool-logs").exists())
        proxy.restore()
        assert_nothing_is_left(ssh_site, here)
    finally:
        (here / "over").touch()


def test_closing_does_not_wait_for_an_upload(ssh_site, here):
    proxy = ssh_site.proxy()
    with drmaapool.Pool(1, ssh=ssh_site.alias, backend="local", log_dir="logs") as pool:
        pool.apply(abs, (1,))
        proxy.delay, before = 0.05, proxy.sent
        pool.apply_async(len, (bytes(200_000_000),))
        wait_until(lambda: proxy.sent > before + 1_000_000)
    assert proxy.sent < before + 100_000_000
    assert_nothing_is_left(ssh_site, here)


def test_a_site_whose_driver_leaves_before_it_has_joined_ends_at_once(ssh_site, here, monkeypatch):
    def interrupt(*arguments):
        assert ssh_site.folders()
        raise KeyboardInterrupt

    monkeypatch.setattr(link.Link, "_join", interrupt)
    with pytest.raises(KeyboardInterrupt):
        drmaapool.Cluster(1, ssh=ssh_site.alias)
    wait_until(lambda: not ssh_site.leftovers(), 60)


def test_while_it_dials_again_a_cluster_says_why_and_keeps_its_timeouts(
    ssh_site, here, monkeypatch
):
    monkeypatch.setattr(link, "_CLOSE_OFFLINE", 0)
    monkeypatch.setattr(remote, "_REFRESH", 0.1)
    proxy, config = ssh_site.proxy(), ssh_site.config.read_text()
    with drmaapool.Cluster(ssh=ssh_site.alias) as cluster:
        ssh_site.config.write_text(config + "HostKeyAlias unheard-of\n")
        proxy.cut()
        proxy.restore()
        wait_until(lambda: "Host key verification failed" in cluster.status_report().summary)
        with pytest.raises(TimeoutError, match="is being dialled again"):
            cluster.wait_for_workers(1, timeout=0.1)
        proxy.black_hole()
        connections = proxy.connections
        wait_until(lambda: proxy.connections > connections)
    children = psutil.Process().children()
    assert not [child for child in children if ssh_site.alias in child.cmdline()]
