"""The rig's login nodes, which `ssh rig-slurm` and `ssh rig-sge` reach as other users.

Each use of `reachable_sites` has an empty home of its own at each site. So tests that run at the
same time do not meet, and whatever names that home belongs to one test.
"""

import contextlib
import json
import os
import re
import secrets
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.routes import SGE, SLURM
from tests.ssh_proxy import Proxy
from tests.systems import command, require

_SSH = "/usr/bin/ssh"
_LIST_PROCESSES = """
import json, os, psutil
home, found = os.environ["HOME"], {}
for process in psutil.process_iter(["uids"]):
    if process.info["uids"].real != os.getuid():
        continue
    try:
        environ, words, cwd = process.environ(), process.cmdline(), process.cwd()
    except psutil.Error:
        continue
    if "RIG_QUIET" not in environ and home in " ".join([cwd, *words, *environ.values()]):
        found[process.pid] = " ".join(words)
print(json.dumps(found))
"""


class SshSite:
    """One login node.

    Attributes:
        alias: What `ssh` takes: ``rig-slurm`` or ``rig-sge``.
        route: Its batch system. The tester can see the site's jobs, but not cancel them.
        user: Who it logs in as.
        home: ``$HOME`` there, and where commands start. The tester cannot read it.
        python: The interpreter that is first on its ``PATH``.
        config: This site's part of ssh's configuration. Lines may be added to it.
    """

    def __init__(self, route, folder):
        rig = Path(os.environ["RIG_SSH"])
        self.route, self.alias = route, f"rig-{route.backend}"
        self.user = (rig / f"{route.backend}.user").read_text().strip()
        self._name = f"test-{secrets.token_hex(4)}"
        self.home = f"{rig}/home/{route.backend}/{self._name}"
        self.python = f"{rig}/python/bin/python"
        self.config = folder / f"{self.alias}.config"
        self.config.write_text(f"Host {self.alias}\nSetEnv RIG_HOME={self._name}\n")
        self._rig_config = rig / "ssh_config"
        daemon = (rig / f"{route.backend}.sshd_config").read_text()
        self.port = int(re.search(r"ListenAddress \S+:(\d+)", daemon)[1])
        self._proxy = None

    def run(self, script, *, input="", check=True):
        """Run a shell script as the site's user, with no noise and past any proxy."""
        quiet = ["-o", f"SetEnv RIG_HOME={self._name} RIG_QUIET=1", "-o", "LogLevel ERROR"]
        words = [_SSH, "-F", self._rig_config, *quiet, self.alias, script]
        result = subprocess.run(words, input=input, capture_output=True, text=True, timeout=150)
        assert not (check and result.returncode), f"{script}\n{result.stdout}{result.stderr}"
        return result

    def write(self, path, text):
        """Write a file at the site. A relative path starts at `home`."""
        path = shlex.quote(path)
        self.run(f'mkdir -p "$(dirname {path})" && cat >{path}', input=text)

    def proxy(self, delay=0.0):
        """Send this site's new connections through a `Proxy`, and return it."""
        if self._proxy is None:
            self._proxy = Proxy(self.port)
            with self.config.open("a") as file:
                file.write(f"Port {self._proxy.port}\n")
        self._proxy.delay = delay
        return self._proxy

    def jobs(self):
        """The ids of the waiting and running jobs whose script or folder is in `home`."""
        if self.route is SLURM:
            rows = command("squeue", "-h", "-r", "-u", self.user, "-o", "%i %Z %o").stdout
            return [row.split()[0] for row in rows.splitlines() if self.home in row]
        rows = command("qstat", "-g", "d", "-u", self.user).stdout.splitlines()[2:]
        # The last column is the task's number, or without one the number of slots.
        tasks = [(row.split()[0], row.split()[-1]) for row in rows]
        details = {job: command("qstat", "-j", job).stdout for job in dict(tasks)}
        return [
            f"{job}.{task}" if "job-array tasks" in details[job] else job
            for job, task in tasks
            if self.home in details[job]
        ]

    def cancel(self, ids):
        program = "scancel" if self.route is SLURM else "qdel"
        self.run(shlex.join([program, *ids]), check=False)

    def processes(self):
        """The command lines, by process id, of what runs in `home`, but for what `run` started."""
        found = json.loads(self.run("python -", input=_LIST_PROCESSES).stdout)
        return {int(pid): words for pid, words in found.items()}

    def folders(self):
        """The pools' private folders in `home`."""
        pools = r"-regextype egrep -regex '.*/[0-9]{8}-[0-9]{6}-[0-9a-f]{6}'"
        script = f"find ~ -name drmaapool-logs -prune -o -type d {pools} -print -prune"
        return self.run(script, check=False).stdout.splitlines()

    def leftovers(self):
        """The jobs, processes and private folders that are still there. Empty if none is."""
        found = {"jobs": self.jobs(), "processes": self.processes(), "folders": self.folders()}
        return {kind: things for kind, things in found.items() if things}

    def close(self):
        if self._proxy is not None:
            self._proxy.close()
        if pids := self.processes():
            self.run(f"kill -KILL {' '.join(map(str, pids))}", check=False)
        if jobs := self.jobs():
            self.cancel(jobs)
        self.run(f"rm -rf {self.home}", check=False)


class SshSites(NamedTuple):
    slurm: SshSite
    sge: SshSite


@contextlib.contextmanager
def reachable_sites(*routes):
    """Put an `ssh` on PATH that knows the sites of these routes, and yield a list of them.

    The system's ssh reads the configuration in the user's real home whatever $HOME says, so this
    one is a script that adds ``-F``. Whatever is left at the sites is removed at the end.
    """
    require("ssh")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ssh-")))
        sites = [stack.enter_context(contextlib.closing(SshSite(r, folder))) for r in routes]
        parts = [*(site.config for site in sites), Path(os.environ["RIG_SSH"], "ssh_config")]
        (folder / "config").write_text("".join(f"Include {part}\n" for part in parts))
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {_SSH} -F {folder}/config "$@"\n')
        for file in folder.iterdir():
            file.chmod(0o700)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        yield sites


@pytest.fixture
def ssh_sites():
    """Both login nodes, as ``.slurm`` and ``.sge``."""
    with reachable_sites(SLURM, SGE) as sites:
        yield SshSites(*sites)


@pytest.fixture
def ssh_site(request):
    """Slurm's login node, or that of the route with which the test is indirectly parametrized."""
    with reachable_sites(getattr(request, "param", SLURM)) as [site]:
        yield site
