"""A user's script that runs beside the test, which breaks things under it."""

import contextlib
import os
import secrets
import subprocess
import sys

import psutil
import pytest

from tests.scripts import write_script
from tests.systems import wait_until

_MARK = "TEST_DRIVER_MARK"


def lacking(what):
    """Skip the test, or fail it where every program must be there."""
    (pytest.fail if os.environ.get("DRMAAPOOL_TEST_REQUIRE") else pytest.skip)(what)


def helper_of(pid):
    """The process that submits a driver's jobs."""
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "drmaapool.submit.helper" in " ".join(child.cmdline()):
                return child
    return None


class Driver:
    def __init__(self, folder, text, python=(sys.executable,), variables=None):
        self._mark = secrets.token_hex(8)
        self._output = folder / f"driver-{self._mark}.out"
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*python, "-u", write_script(folder, text, f"driver-{self._mark}.py")],
                cwd=folder,
                env={**os.environ, **(variables or {}), _MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self._output.read_text()

    def wait_for(self, condition):
        """Return the condition's first true value, unless the script ends first."""
        wait_until(lambda: condition() or self.process.poll() is not None, 150)
        value = condition()
        assert value, self.output
        return value

    def finish(self, status=0):
        """Wait for the script's end, and return what it printed."""
        wait_until(lambda: self.process.poll() is not None, 150)
        assert self.process.returncode == status, self.output
        return self.output

    def die_with_the_machine(self):
        """Kill the driver and its helper so that neither can act on the other's end."""
        both = [psutil.Process(self.process.pid), helper_of(self.process.pid)]
        for process in both:
            process.suspend()
        for process in both:
            process.kill()
        self.process.wait()

    def processes(self):
        """The driver and all that it caused, which inherit its environment."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == self._mark
        ]

    def close(self):
        self.process.kill()
        self.process.wait()
        # The helper gets time to cancel the jobs first.
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.processes(), 30)
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
