"""`drmaapool sync`, from a small environment to a site whose only index is a folder of wheels."""

import http.server
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest

from drmaapool import Error
from drmaapool.cli import main
from drmaapool.ssh.uv import Uv
from rig import site_python
from tests.cli.running import COMMAND, running
from tests.routes import SLURM
from tests.ssh import wheels
from tests.ssh_sites import reachable_sites
from tests.systems import require, wait_until

ENVIRONMENTS = "~/.cache/drmaapool/environments"
POOL = """
import shutil, sys, drmaapool
def look(_):
    import tool, needed_there
    return tool.VERSION, sys.executable, shutil.which("dask")
with drmaapool.Pool(1, ssh="rig-slurm") as pool:
    print(*pool.map(look, [0])[0])
"""


class Laptop:
    """An environment with drmaapool's dependencies, and a folder of their wheels."""

    def __init__(self, folder, index):
        self.index, self.executable = index, folder / "bin" / "python"
        distributions, self.packages = site_python.make(folder, [])
        for distribution in distributions:
            wheels.repack(distribution, index)
        wheels.repack(metadata.distribution("uv"), index, programs=["uv"])

    def python(self, *arguments):
        words = [self.executable, *arguments]
        return subprocess.run(words, capture_output=True, text=True, input="", timeout=170)

    def sync(self, *flags):
        return self.python("-m", "drmaapool", "sync", "--ssh", "rig-slurm", *flags)


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    require("ssh")
    with tempfile.TemporaryDirectory(prefix="wheels-") as index:
        os.chmod(index, 0o755)
        yield Laptop(tmp_path_factory.mktemp("laptop"), Path(index))


def without_network(site, index):
    """Only pip is told, as at a site with a mirror. The rest keeps uv at home if it is not."""
    site.write(".config/pip/pip.conf", f"[global]\nno-index = true\nfind-links = {index}\n")
    site.write(".config/uv/uv.toml", 'offline = true\npython-downloads = "never"\n')


def test_a_site_gets_uv_and_the_packages_and_a_pool_finds_them(laptop):
    wheels.install(laptop.packages, "tool", "1.0")
    wheels.install(laptop.packages, "built", "2.0+cpu")
    wheels.install(laptop.packages, "nowhere", "1.0", installer="conda")
    wheels.install(laptop.packages, "mine", "1.0", origin={"url": "file:///src", "dir_info": {}})
    wheels.offer(laptop.index, "tool", "1.0", ["needed-there", "mine", "built<2", "drmaapool"])
    for name in ("tool", "built", "needed-there", "mine"):
        wheels.offer(laptop.index, name, "2.0")
    with reachable_sites(SLURM) as [site]:
        without_network(site, laptop.index)
        first = laptop.sync()
        assert first.returncode == 0, first.stderr
        assert re.search(r"Left out:\n  mine: it was installed from /src\n", first.stdout)
        assert re.search(r"Not installed:\n  nowhere: .*not found", first.stdout)
        assert "built: 2.0 there, 2.0+cpu here" in first.stdout

        again = laptop.sync()
        [python] = re.findall(r"(\S+) was up to date", again.stdout)
        site.run(f"! {python} -c 'import mine'")
        pool = laptop.python("-c", POOL)
        assert pool.stdout.split() == ["1.0", python, f"{os.path.dirname(python)}/dask"], (
            pool.stderr
        )

        # A build that fails changes nothing.
        before = site.run(f"ls {ENVIRONMENTS}; readlink {ENVIRONMENTS}/python*").stdout
        without_network(site, site.home)
        failed = laptop.sync()
        assert failed.returncode == 1 and "which drmaapool needs" in failed.stderr
        assert site.run(f"ls {ENVIRONMENTS}; readlink {ENVIRONMENTS}/python*").stdout == before

        # New builds, two at once, leave the last to running pools, and remove any long unused.
        without_network(site, laptop.index)
        site.run(f"cd {ENVIRONMENTS} && mkdir build-old && touch -d '2 months ago' build-*")
        shutil.rmtree(laptop.packages / "tool-1.0.dist-info")
        wheels.install(laptop.packages, "tool", "2.0")
        with ThreadPoolExecutor() as threads:
            both = [threads.submit(laptop.sync) for _ in range(2)]
        assert [each.result().returncode for each in both] == [0, 0]
        newer = f"{ENVIRONMENTS}/python*/bin/python"
        show = "-c 'import tool; print(tool.VERSION)'"
        assert site.run(f"{python} {show}; {newer} {show}").stdout.split() == ["1.0", "2.0"]
        assert "build-old" not in site.run(f"ls {ENVIRONMENTS}").stdout


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_an_index_in_trouble_is_not_taken_for_a_missing_package(tmp_path, monkeypatch, status):
    """Or a good environment would be replaced by one without that package."""

    class Index(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404 if "absent" in self.path else status)

    with http.server.HTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("UV", pytest.importorskip("uv").find_uv_bin())
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        monkeypatch.setenv("UV_NO_CACHE", "1")
        monkeypatch.setenv("UV_NO_CONFIG", "1")
        try:
            uv = Uv(str(tmp_path))
            assert "not found" in uv.install(["absent"])
            with pytest.raises(Error, match=rf"(?s){status}.*Nothing was changed"):
                uv.install(["present"])
        finally:
            server.shutdown()


def test_an_interrupted_sync_ends_at_the_site_too(ssh_site, here):
    slow = f'[ "$1" = python ] && exec echo {ssh_site.python}; touch ~/building; exec sleep 600'
    ssh_site.write(".local/bin/uv", f"#!/bin/sh\n{slow}\n")
    ssh_site.run("chmod +x .local/bin/uv")
    with running(*COMMAND, "sync", "--ssh", ssh_site.alias) as sync:
        wait_until(lambda: "building" in ssh_site.run("ls").stdout)
        sync.send_signal(signal.SIGINT)
        assert sync.wait() == 130
    wait_until(lambda: not ssh_site.leftovers())
    assert not ssh_site.run(f"ls {ENVIRONMENTS}").stdout


def test_an_interpreter_that_is_not_there_is_named(ssh_site, capsys):
    ssh_site.run("mkdir -p .local/bin && ln -s /bin/false .local/bin/uv")
    assert main(["sync", "--ssh", ssh_site.alias, "--python", "~/no such; python"]) == 1
    assert f"{ssh_site.home}/no such; python is no Python 3." in capsys.readouterr().err
    assert main(["sync", "--ssh", ssh_site.alias]) == 1
    assert "uv cannot get one" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "give --ssh HOST"),
        (["--ssh=unused", "--without=dask"], "drmaapool needs it"),
        (["--ssh=unused", "--without=no-such"], "no such package"),
    ],
)
def test_a_mistake_is_refused_before_any_login(capsys, flags, said):
    assert main(["sync", *flags]) == 2
    assert said in capsys.readouterr().err


def test_a_dry_run_lists_the_packages(capsys):
    assert main(["sync", "--dry-run"]) == 0
    assert f"\ndask=={metadata.version('dask')}\n" in capsys.readouterr().out
