"""Who can reach a cluster: other processes of its owner, a browser, and nobody else."""

import asyncio
import contextlib
import importlib.util
import json
import os
import re
import shutil
import socket
import ssl
import stat
import struct
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from distributed.comm import get_address_host_port

import drmaapool
from tests.browser import CHROMIUM_FLAGS
from tests.scripts import run_script


@pytest.fixture(scope="module")
def cluster():
    with drmaapool.Cluster(1, backend="local") as cluster:
        cluster.wait_for_workers(1)
        yield cluster


def status_of(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=120) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("DRMAAPOOL_TEST_REQUIRE") else pytest.skip)(f"needs {what}")


@pytest.mark.compat
def test_another_process_connects_by_file_or_address(cluster, tmp_path):
    path = tmp_path / "cluster.json"
    path.touch(0o666)
    cluster.write_connection_file(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert json.loads(path.read_text())["version"] == 1
    script = """
        import sys, drmaapool

        for where in sys.argv[1:]:
            with drmaapool.connect(where, name="guest") as client:
                print(client.submit(drmaapool.job_info).result().job_id)
    """
    result = run_script(tmp_path, script, path, cluster.scheduler_address)
    assert result.stdout.split() == [cluster.jobs()[0].id] * 2


def test_what_connect_cannot_use_is_named(cluster, here):
    with drmaapool.Cluster(backend="local") as other:
        other.write_connection_file("gone.json")
        other.write_connection_file("taken.json")
        cluster.write_connection_file("taken.json")
        shutil.copy("gone.json", "stale.json")
        with pytest.raises(drmaapool.ConfigError, match="Cannot write"):
            other.write_connection_file(here)
    drmaapool.connect("taken.json").close()
    fields = json.loads((here / "stale.json").read_text())
    (here / "later.json").write_text(json.dumps({**fields, "version": 2}))
    (here / "dasks.json").write_text('{"address": "tcp://127.0.0.1:1"}')
    (here / "binary").write_bytes(b"\xff\x00")
    for where, message in [
        ("gone.json", "No such file"),
        ("later.json", "version 2"),
        ("dasks.json", "not a connection file"),
        ("binary", "not a connection file"),
        (other.scheduler_address, "No cluster"),
    ]:
        with pytest.raises(drmaapool.ConfigError, match=message):
            drmaapool.connect(where)
    with pytest.raises(ConnectionError, match="has closed"):
        drmaapool.connect("stale.json")


@pytest.mark.compat
def test_a_connection_that_is_reset_takes_no_other_with_it(cluster):
    context = cluster.security.get_connection_args("client")["ssl_context"]
    with cluster.get_client() as client:
        for number in range(5):
            plain = socket.create_connection(("127.0.0.1", cluster.scheduler.port), 60)
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with context.wrap_socket(plain) as link:
                link.recv(1)
            assert client.submit(abs, -number).result(60) == number
    assert [job.state for job in cluster.jobs()] == ["running"]


@pytest.mark.compat
def test_a_client_without_the_keys_is_refused(cluster, here):
    from distributed import Client, Security

    def borrowing(trusted, owner):
        """It trusts the right scheduler, so that only the scheduler can refuse."""
        own = {"tls_client_cert": owner.tls_client_cert, "tls_client_key": owner.tls_client_key}
        return Security(tls_ca_file=trusted.tls_ca_file, require_encryption=True, **own)

    with drmaapool.Pool(1, backend="local") as pool:
        for target, other in [(cluster, pool.cluster), (pool.cluster, cluster)]:
            address, keys = target.scheduler_address, target.security
            Client(address, security=borrowing(keys, keys)).close()
            for where, security in [
                (address.replace("tls://", "tcp://"), None),
                (address, other.security),
                (address, borrowing(keys, other.security)),
            ]:
                with pytest.raises(OSError):
                    Client(where, security=security, timeout=0.5)
            context = ssl.create_default_context(cafile=keys.tls_ca_file)
            context.check_hostname = False
            with (
                socket.create_connection(("127.0.0.1", target.scheduler.port), 60) as plain,
                contextlib.suppress(ssl.SSLError, ConnectionError),
                context.wrap_socket(plain) as keyless,
            ):
                assert keyless.recv(1) == b"", "The scheduler greeted a client with no key."
        assert pool.apply(abs, (-1,)) == 1


def test_http_is_on_loopback_and_does_nothing(cluster):
    need(importlib.util.find_spec("bokeh"), "bokeh")
    root = cluster.dashboard_link.removesuffix("/status")
    assert status_of(f"{root}/status") == status_of(f"{root}/workers") == 200
    assert status_of(f"{root}/hardware") == status_of(f"{root}/hardware/ws") == 403
    for path in ("api/v1/get_workers", "proxy/1/127.0.0.1/", "info/main/logs.html"):
        assert status_of(f"{root}/{path}") == 404
    with cluster.get_client() as client:
        (worker,) = client.run(lambda dask_worker: dask_worker.http_server.address).values()
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert int(root.rpartition(":")[2]) in [address.port for address in listening]
    assert {worker, *(address.ip for address in listening)} == {"127.0.0.1"}


def test_a_pool_loads_the_dashboard_only_when_asked(here):
    need(importlib.util.find_spec("bokeh"), "bokeh")
    script = """
        import sys, drmaapool
        from tests.cluster.test_access import status_of

        with drmaapool.Pool(1, backend="local") as pool:
            port = pool.cluster.scheduler.http_server.port
            print(status_of(f"http://127.0.0.1:{port}/status"), "bokeh.server" in sys.modules)
            print(status_of(pool.cluster.dashboard_link), "bokeh.server" in sys.modules)
    """
    assert run_script(here, script).stdout.split() == ["404", "False", "200", "True"]


def test_the_dashboard_can_be_off_or_under_a_prefix(here):
    need(importlib.util.find_spec("bokeh"), "bokeh")
    with drmaapool.Cluster(backend="local", scheduler_options={"dashboard": False}) as cluster:
        assert cluster.dashboard_link == ""
    # In a process of its own: bokeh keeps global state, which two dashboards' threads race for.
    script = """
        import drmaapool
        from tests.cluster.test_access import status_of

        options = {"dashboard_address": ":0", "http_prefix": "/mine"}
        with drmaapool.Cluster(backend="local", scheduler_options=options) as cluster:
            print(status_of(cluster.dashboard_link), cluster.dashboard_link)
    """
    shown = run_script(here, script).stdout
    assert re.fullmatch(r"200 http://127\.0\.0\.1:\d+/mine/status\n", shown)


def test_the_dashboard_shows_the_worker_in_a_browser(cluster):
    need(shutil.which("chromium") and importlib.util.find_spec("playwright"), "chromium")
    from playwright.sync_api import sync_playwright

    # A thread of its own, because dask takes Playwright's event loop for the caller's.
    def visit(link, job):
        with sync_playwright() as playwright:
            program = shutil.which("chromium")
            page = playwright.chromium.launch(
                executable_path=program, args=CHROMIUM_FLAGS
            ).new_page()
            page.set_default_timeout(120_000)
            page.goto(link)
            page.locator("canvas").first.wait_for()
            title = page.title()
            page.get_by_role("link", name="Workers", exact=True).first.click()
            page.get_by_text(job).first.wait_for()
            return title

    with ThreadPoolExecutor(1) as thread:
        title = thread.submit(visit, cluster.dashboard_link, cluster.jobs()[0].id).result()
    assert title == "Dask: Status"


def test_a_handshake_that_is_cut_off_while_the_scheduler_closes_is_no_error(here, caplog):
    with drmaapool.Cluster(backend="local") as cluster:
        address = get_address_host_port(cluster.scheduler_address)
        with socket.create_connection(address) as caller, cluster.get_client():

            async def stop_listening():
                (listener,) = cluster.scheduler.listeners
                listener.stop()

            # The client connected later, so the caller has been accepted.
            cluster.sync(stop_listening)
            caller.shutdown(socket.SHUT_WR)
            while caller.recv(1024):
                pass
            for _ in range(3):
                cluster.sync(asyncio.sleep, 0)
    assert "non-started TCPListener" not in caplog.text
