"""One pool over Slurm and Grid Engine, each behind its own sshd and as another user."""

import collections
import contextlib
import importlib
import json
import os
import re
import signal
import sys

import psutil
import pytest

import drmaapool
from drmaapool.cli import main
from drmaapool.sites.several import opening
from drmaapool.ssh import login
from tests.drivers import Driver
from tests.ssh.test_breaks import site_process
from tests.ssh.test_commands import pretend
from tests.systems import wait_until

MODULE = """
import os, time, drmaapool

def analyse(item):
    while not os.path.exists(os.path.expanduser("~/go")):
        time.sleep(0.05)
    return drmaapool.job_info().backend, item * item
"""


@pytest.fixture
def analyse(here, monkeypatch):
    """A function from a module that only the driver can read."""
    (here / "own_analysis.py").write_text(MODULE)
    monkeypatch.syspath_prepend(here)
    yield importlib.import_module("own_analysis").analyse
    del sys.modules["own_analysis"]


def busy_sites(pool):
    return collections.Counter(each.job.partition(":")[0] for each in pool.status().running)


def assert_nothing_is_left(here, *sites):
    for site in sites:
        wait_until(lambda site=site: not site.leftovers(), 120)
    assert not list((here / "shared").iterdir())


def test_one_map_runs_on_both_and_outlasts_one_that_is_killed(here, ssh_sites, analyse, caplog):
    slurm, sge = ssh_sites
    sites = {"uni": {"ssh": slurm.alias}, "national": {"ssh": sge.alias}}
    sites = {name: {**site, "processes": 1, "host": "127.0.0.1"} for name, site in sites.items()}
    sites["uni"]["ship"] = "of_uni.txt"
    for name in ("of_uni.txt", "of_the_pool.txt"):
        (here / name).write_text(name)
    with drmaapool.Pool(2, sites=sites, ship="of_the_pool.txt") as pool:
        first = pool.map_async(analyse, range(20))
        wait_until(lambda: busy_sites(pool) == {"uni": 1, "national": 1}, 150)
        for site in ssh_sites:
            site.write("go", "")
        backends, squares = zip(*first.get(120), strict=True)
        assert (set(backends), squares) == ({"slurm", "sge"}, tuple(n * n for n in range(20)))
        assert {"of_uni.txt", "of_the_pool.txt"} <= set(pool.apply(os.listdir))

        for site in ssh_sites:
            site.run("rm go")
        second = pool.imap_unordered(analyse, range(20), chunksize=1)
        wait_until(lambda: busy_sites(pool) == {"uni": 1, "national": 1})
        slurm.run(f"kill -KILL {site_process(slurm)}")
        wait_until(lambda: pool.status().sites[0].state == "down", 120)
        sge.write("go", "")
        assert sorted(second) == [("sge", n * n) for n in range(20)]
    assert "uni is left out: The site on rig-slurm has ended" in caplog.text
    assert (pool.report().done, pool.report().failed) == (41, 0)
    assert_nothing_is_left(here, *ssh_sites)


def test_a_site_whose_queue_is_held_loses_its_jobs_to_the_other(here, ssh_sites, analyse):
    slurm, sge = ssh_sites
    held = {"ssh": slurm.alias, "native": slurm.route.hold}
    # Grid Engine's job waits to connect, so that the held one is seen in the queue first.
    late = {"ssh": sge.alias, "prologue": "until [ -e ~/start ]; do sleep 0.1; done"}
    with drmaapool.Pool(1, sites=[held, late], host="127.0.0.1") as pool:
        result = pool.map_async(analyse, range(20))
        wait_until(slurm.jobs, 120)
        sge.write("start", "")
        wait_until(lambda: busy_sites(pool) == {sge.alias: 1} and not slurm.jobs(), 120)
        sge.write("go", "")
        assert result.get(120) == [("sge", n * n) for n in range(20)]
    assert f"1 cancelled at {slurm.alias}: no longer needed" in repr(pool.report())
    assert_nothing_is_left(here, *ssh_sites)


def test_another_site_stands_in_while_a_connection_is_cut(here, ssh_site, analyse):
    proxy = ssh_site.proxy()
    near = {"env": {"HOME": str(here)}, "prologue": "until [ -e start ]; do sleep 0.1; done"}
    sites = {"far": {"ssh": ssh_site.alias, "backend": "slurm"}, "near": near}
    with drmaapool.Pool(1, sites=sites, backend="local", host="127.0.0.1") as pool:
        result = pool.map_async(analyse, range(10), chunksize=1)
        wait_until(lambda: busy_sites(pool) == {"far": 1}, 150)
        proxy.cut()
        for name in ("start", "go"):
            (here / name).touch()
        wait_until(lambda: pool.status().done == 9)
        assert "far: The connection to rig-slurm is broken" in repr(pool.status())
        ssh_site.write("go", "")
        proxy.restore()
        assert result.get(120) == [("slurm", 0), *(("local", n * n) for n in range(1, 10))]
        wait_until(lambda: pool.status().workers == 1)
    assert pool.report().retried == 0
    assert_nothing_is_left(here, ssh_site)


def test_a_site_with_workers_is_left_out_once_a_package_differs(here, ssh_site):
    pretend(ssh_site, "pandas", "0.25")
    script = f"""
import os, time, drmaapool

def user(_):
    time.sleep(0.05)
    return os.environ["HOME"]

sites = [{{"ssh": {ssh_site.alias!r}, "processes": 1}}, {{"processes": 1}}]
with drmaapool.Pool(2, sites=sites, backend="local", host="127.0.0.1") as pool:
    while len(set(pool.map(user, range(4), chunksize=1))) < 2:
        pass
    import pandas
    assert set(pool.map(user, range(8), chunksize=1)) == {{os.environ["HOME"]}}
"""
    with contextlib.closing(Driver(here, script)) as driver:
        assert re.search(r"(?s)rig-slurm is left out: .*pandas: 0.25 there", driver.finish())


def test_commands_go_on_to_the_next_site_when_one_is_down(here, ssh_sites, monkeypatch, capfd):
    down, other = ssh_sites
    down.proxy().cut()
    profiles = {"uni": {"ssh": down.alias}, "national": {"ssh": other.alias, "python": "~/none"}}
    config = {"drmaapool": {"sites": [*profiles, "local"], "profiles": profiles}}
    (here / "drmaapool.yaml").write_text(json.dumps(config))
    monkeypatch.setenv("DASK_CONFIG", str(here))
    other.run("mkdir -p .local/bin && ln -s /bin/false .local/bin/uv")
    for command in ("sync", "clean"):
        assert main([command]) == 1
        said = capfd.readouterr()
        assert re.findall("== (.*) ==", said.out) == ["uni", "national"]
        assert re.search(r"(?s)uni: `ssh rig-slurm` ended.*national: .*/none", said.err)


def logins():
    return [child for child in psutil.Process().children() if child.name() == "ssh"]


def test_a_site_that_does_not_answer_holds_up_no_other(here, ssh_sites, monkeypatch):
    monkeypatch.setattr(opening, "_GRACE", 1)
    # Without a terminal, no login waits for the turn of one that hangs.
    monkeypatch.setattr(login, "can_prompt", lambda: False)
    monkeypatch.setattr(opening, "can_prompt", lambda: False)
    monkeypatch.setattr(login, "_SLOW", 3600)
    silent, other = ssh_sites
    silent.proxy().black_hole()
    sites = [{"ssh": silent.alias}, {"ssh": other.alias, "backend": "local"}]
    with login._prompting, drmaapool.Pool(1, sites=sites, host="127.0.0.1") as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
        assert [site.state for site in pool.status().sites] == ["opening", "open"]
    wait_until(lambda: not logins())
    assert_nothing_is_left(here, *ssh_sites)


def test_ctrl_c_while_sites_open_leaves_nothing(here, ssh_sites):
    silent, starting = ssh_sites
    silent.proxy().black_hole()
    sites = [{"ssh": starting.alias}, {"ssh": silent.alias}]
    script = f"""
import drmaapool.sites.several.opening
drmaapool.sites.several.opening._GRACE = 120
drmaapool.Pool(1, sites={sites}, host="127.0.0.1")
"""
    with contextlib.closing(Driver(here, script)) as driver:
        driver.wait_for(lambda: len(starting.processes()) > 1 and silent.proxy().connections)
        children = psutil.Process(driver.process.pid).children()
        driver.process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in driver.finish(-signal.SIGINT)
        assert not psutil.wait_procs(children, 30)[1]
    wait_until(lambda: not starting.leftovers(), 60)
    assert not list((here / "shared").iterdir())
