"""A pool's folder and environment, and a view of its jobs that does not go through drmaapool."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import uuid

import psutil

from drmaapool.backends import JobRequest, portable_environment
from drmaapool.backends.local import Local
from drmaapool.backends.sge import GridEngine
from drmaapool.backends.slurm import Slurm
from drmaapool.submit import Submitter
from drmaapool.submit.values import Timeouts
from tests.systems import require, wait_until

ROUTES = {
    "local": (Local, None),
    "sge-drmaa": (GridEngine, "drmaa"),
    "sge-commands": (GridEngine, "commands"),
    "slurm-commands": (Slurm, "commands"),
    "slurm-drmaa": (Slurm, "drmaa"),
}
# A loaded machine must not be taken for a batch system that is down.
PATIENT = Timeouts(answer=60, departure=90)


def output_of(*argv):
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


class Place:
    """Where one test submits from."""

    def __init__(self, root):
        self.root = root
        self.name = f"t{uuid.uuid4().hex[:9]}"
        self.folder = root / "private"
        self.logs = root / "drmaapool-logs" / "run"
        self.bin = root / "bin"
        for path in (self.folder, self.logs, self.bin):
            path.mkdir(parents=True)
        self.key = self.folder / "key.pem"
        self.key.write_text("secret")
        self.environ = {
            **portable_environment(os.environ, Local()),
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "TEST_PLACE": self.name,
        }
        self.system = "local"
        self.submitters = []

    def use(self, route):
        backend, via = ROUTES[route]
        if route != "local":
            require(route if route == "slurm-drmaa" else backend.name)
        self.system = backend.name
        return backend(), via

    def open(self, route, **timeouts):
        return self.open_with(*self.use(route), **timeouts)

    def open_with(self, backend, via, **timeouts):
        submitter = Submitter(
            backend,
            via=via,
            environ=self.environ,
            folder=str(self.folder),
            discard=[str(self.logs)],
            timeouts=PATIENT._replace(**timeouts),
        )
        self.submitters.append(submitter)
        return submitter

    def request(self, body="exec sleep 600", **fields):
        script = self.folder / f"job-{uuid.uuid4().hex[:6]}.sh"
        script.write_text(f"#!/bin/bash\nexport TEST_PLACE={self.name}\ncd {self.root}\n{body}\n")
        script.chmod(0o700)
        return JobRequest(self.name, str(script), **fields)

    def wrap(self, command, body):
        """Put a script in front of a command, which it can run as ``real``."""
        real = shlex.quote(shutil.which(command))
        draft = self.bin / "draft"
        draft.write_text(f'#!/bin/bash\ncd {self.root}\nreal() {{ {real} "$@"; }}\n{body}\n')
        draft.chmod(0o700)
        draft.rename(self.bin / command)

    def read(self, name):
        """Wait for a job to write a line to a file, and return the file's text."""
        path = self.root / name
        wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
        return path.read_text().strip()

    def record(self):
        return json.loads((self.folder / "jobs.json").read_text())

    def queued(self):
        """The lines that the batch system lists for this test's live jobs."""
        if self.system == "slurm":
            return output_of("squeue", "-hr", "-o", "%i", "-n", self.name).split()
        if self.system == "sge":
            return [row for row in output_of("qstat", "-g", "d").splitlines() if self.name in row]
        return [
            process for process in self.processes() if "DRMAAPOOL_JOB_ID" in process.info["environ"]
        ]

    def processes(self):
        """The helper, the library's process, commands and jobs."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_PLACE") == self.name
        ]

    def wait_until_clean(self):
        wait_until(lambda: not self.folder.exists(), timeout=120)
        assert not self.queued()
        assert not self.logs.parent.exists()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.processes())
        assert not [process.cmdline() for process in self.processes()]
