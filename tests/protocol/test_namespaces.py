"""The driver and its workers on different hosts, with the network against them."""

import contextlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.drivers import lacking
from tests.protocol.lab import FIRST, SECOND, Lab
from tests.systems import wait_until

# The least that dask takes.
SHORT_TCP_TIMEOUT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s"}

ONE_MAP = """
    import socket, drmaapool

    with drmaapool.Pool(1, **options, **{}) as pool:
        assert pool.map(lambda _: socket.gethostname(), range(50)) == ["node7"] * 50
        assert len(pool.cluster.jobs()) == 1
"""

# Item 20 waits for the file "go", so the test can strike in mid-map.
HELD_MAP = """
    import os, time, drmaapool

    def square(x):
        if x == 20:
            open("held", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.05)
        return x * x

    with drmaapool.Pool(1, **options) as pool:
        assert list(pool.imap(square, range(40))) == [x * x for x in range(40)]
        print("jobs:", len(pool.cluster.jobs()))
"""


@pytest.fixture
def lab(here):
    with contextlib.ExitStack() as stack:
        try:
            lab = Lab(here, stack)
        except (OSError, subprocess.CalledProcessError) as error:
            lacking(f"needs user namespaces, ip and nft: {error}")
        yield lab


def joined(here):
    """The addresses and ports at which jobs reached the driver."""
    logs = "".join(path.read_text() for path in (here / "logs").iterdir())
    return [(host, int(port)) for host, port in re.findall(r"joined tls://(.*):(\d+)", logs)]


@pytest.mark.parametrize("fault", ["dropped", "no route"])
def test_of_two_networks_the_one_that_works_is_used(lab, here, fault):
    if fault == "dropped":
        lab.login.block(f"ip daddr {FIRST}")
    else:
        lab.node.run("ip address flush dev ib0")
    lab.start(ONE_MAP.format({})).finish()
    assert [host for host, _ in joined(here)] == [SECOND]
    assert fault != "dropped" or lab.login.has_dropped()


def test_another_cluster_at_one_of_the_addresses_is_passed_over(lab, here):
    # As with a container bridge, which has the same address on every host.
    lab.node.run(f"ip address add {FIRST}/32 dev lo")
    script = f"""
        import time, drmaapool

        with drmaapool.Cluster(backend=OnNode(), host="{FIRST}", port=9000):
            time.sleep(600)
    """
    stranger = lab.start(script, host=lab.node)
    stranger.wait_for(lambda: (FIRST, 9000) in lab.node.listening())
    lab.start(ONE_MAP.format({"port": 9000})).finish()
    assert joined(here) == [(SECOND, 9000)]


@pytest.mark.parametrize(("interface", "own"), [(None, "10.1.0.2"), ("eno2", "10.2.0.2")])
def test_a_launch_listens_toward_the_driver_on_a_port_of_the_range(lab, interface, own):
    lab.node.run(
        "ip link add out type veth; ip address add 10.9.0.2/24 dev out; ip link set out up"
    )
    script = f"""
        import json, os, sys, drmaapool

        @drmaapool.resources(ranks=2)
        def solve():
            from drmaapool.ranks.spec import RESOURCES_VARIABLE

            # A second node, whose rank the backend starts on the first.
            given = json.loads(os.environ[RESOURCES_VARIABLE])
            layout = {{drmaapool.job_info().host: 1, "node8": 1}}
            os.environ[RESOURCES_VARIABLE] = json.dumps(given | {{"layout": layout}})
            wait = "touch up-$RANK; until [ -e go ]; do sleep 0.05; done"
            return drmaapool.launch(["sh", "-c", wait], mpi=False).returncode

        with drmaapool.Pool(1, port=9000, interface={interface!r}, **options) as pool:
            assert pool.apply(solve) == 0
    """
    driver = lab.start(script)
    driver.wait_for(lambda: Path("up-0").exists() and Path("up-1").exists())
    addresses = {address for address, port in lab.node.listening() if port == 9000}
    assert addresses == ({own} if interface else {own, "10.2.0.2"})
    assert {address for address, _ in lab.node.listening()} <= addresses | {"127.0.0.1"}
    Path("go").touch()
    driver.finish()


def test_a_blocked_driver_is_an_error_that_names_the_addresses_and_the_node(lab):
    lab.login.block(f"ip daddr {FIRST} tcp dport 9000")
    lab.login.block("tcp dport 9000", "reject with tcp reset")
    driver = lab.start(ONE_MAP.format({"port": 9000}))
    error = driver.finish(status=1).partition("WorkerStartError: ")[2]
    assert "Cannot connect from node7 to the driver on login" in error
    assert f"tls://{FIRST}:9000: no answer" in error
    assert f"tls://{SECOND}:9000: Connection refused" in error
    assert "give `port` a range that is open" in error
    wait_until(lambda: not driver.processes())


def test_the_driver_never_dials_a_node(lab):
    lab.node.block("tcp flags & (syn | ack) == syn")
    script = """
        import os, drmaapool

        table = os.urandom(20_000_000)
        items = [os.urandom(10_000_000) for _ in range(4)]
        with drmaapool.Pool(2, **options) as pool:
            pool.cluster.scale(2)
            pool.cluster.wait_for_workers(2)
            assert pool.map(abs, range(-2000, 0)) == list(range(2000, 0, -1))
            results = pool.map(lambda item: item + table, items)
            assert results == [item + table for item in items]
    """
    assert lab.start(script).finish() == ""
    assert not lab.node.has_dropped()


def test_a_job_that_is_cut_off_is_replaced_and_the_map_is_whole(lab, here):
    driver = lab.start(HELD_MAP, **SHORT_TCP_TIMEOUT)
    driver.wait_for((here / "held").exists)
    lab.login.block()
    lab.node.block()
    driver.wait_for(lambda: "Lost job" in driver.output)
    (here / "go").touch()
    lab.login.unblock()
    lab.node.unblock()
    assert int(driver.finish().rpartition("jobs:")[2]) >= 2
    wait_until(lambda: not driver.processes())


def test_a_brief_cut_loses_no_job(lab, here):
    driver = lab.start(HELD_MAP)
    driver.wait_for((here / "held").exists)
    lab.login.block()
    (here / "go").touch()
    wait_until(lab.login.has_dropped)
    lab.login.unblock()
    assert driver.finish() == "jobs: 1\n"


def test_a_worker_exits_when_the_drivers_machine_falls_silent(lab, here):
    driver = lab.start(HELD_MAP, **SHORT_TCP_TIMEOUT)
    driver.wait_for((here / "held").exists)
    lab.node.block()
    driver.die_with_the_machine()
    wait_until(lambda: not driver.processes())
    (log,) = here.glob("logs/local-*.log")
    # Either of its connections, ours or dask's, may be the first to time out.
    assert "so this job ends" in log.read_text()


def test_only_ports_of_the_range_are_open_to_the_network(lab, here):
    lab.login.block("tcp dport != 9000-9001")
    drivers = [lab.start(HELD_MAP, DRMAAPOOL_PORT="9000-9001") for _ in range(2)]
    for driver in drivers:
        driver.wait_for(lambda: len(joined(here) if (here / "logs").exists() else ()) == 2)
    outward = {pair for pair in lab.login.listening() if pair[0] != "127.0.0.1"}
    assert outward == {(host, port) for host in (FIRST, SECOND) for port in (9000, 9001)}
    third = lab.start(ONE_MAP.format({"port": "9000-9001"}))
    assert "ConfigError: No port from 9000 to 9001 is free" in third.finish(status=1)
    (here / "go").touch()
    for driver in drivers:
        driver.finish()
    assert not lab.login.has_dropped()


def test_an_interface_narrows_where_the_driver_listens(lab, here):
    driver = lab.start(HELD_MAP, DRMAAPOOL_INTERFACE="eno2")
    driver.wait_for((here / "held").exists)
    assert {host for host, _ in lab.login.listening()} - {"127.0.0.1"} == {SECOND}
    assert {host for host, _ in lab.node.listening()} - {"127.0.0.1"} == {"10.2.0.2"}
    (here / "go").touch()
    driver.finish()


def test_a_node_whose_clock_is_hours_behind_connects(lab, here):
    if not shutil.which("gcc"):
        lacking("needs gcc")
    source, library = Path(__file__).with_name("slow_clock.c"), here / "slow_clock.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-DLAG=36000", "-o", library, source], check=True)
    script = f"""
        import time, drmaapool

        env = {{"LD_PRELOAD": "{library}"}}
        with drmaapool.Pool(1, env=env, walltime="1h", **options) as pool:
            before = time.time()
            assert before <= pool.apply(time.time) + 36000 <= time.time()
            (job,) = pool.cluster.jobs()
            assert job.state == "running" and abs(job.started - job.submitted) < 600
    """
    lab.start(script).finish()
