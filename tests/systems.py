"""Which batch systems this machine has, and how a test looks at their queues."""

import contextlib
import functools
import os
import subprocess
import time

import psutil
import pytest


def command(*words, environ=None):
    """Run a command and return its result; a missing one has status 127."""
    try:
        return subprocess.run(
            words, capture_output=True, text=True, timeout=60, env=environ, stdin=subprocess.DEVNULL
        )
    except FileNotFoundError as error:
        return subprocess.CompletedProcess(words, 127, "", str(error))


def _qstat_version():
    output = command("qstat", "--version")
    return output.stdout + output.stderr


_PROBES = {
    "local": lambda: True,
    "apptainer": lambda: command("apptainer", "--version").returncode == 0,
    "sge": lambda: "SGE_ROOT" in os.environ and command("qconf", "-sql").returncode == 0,
    "slurm": lambda: "UP" in command("scontrol", "ping").stdout,
    "ssh": lambda: "RIG_SSH" in os.environ and present("sge") and present("slurm"),
    "torque": lambda: _qstat_version().startswith("Version:"),
    "pbs": lambda: "pbs_version" in _qstat_version(),
    "slurm-drmaa": lambda: present("slurm") and _has_library("slurm"),
    "torque-drmaa": lambda: present("torque") and _has_library("torque"),
    "pbs-drmaa": lambda: present("pbs") and _has_library("pbs"),
}


def _has_library(backend):
    import drmaapool

    try:
        drmaapool.Pool(1, backend=backend, via="drmaa", host="127.0.0.1").terminate()
    except drmaapool.ConfigError:
        return False
    return True


@functools.cache
def present(system):
    return _PROBES[system]()


def require(system):
    """Skip the test without this system, or fail it where the system must be there."""
    if present(system):
        return
    if system in os.environ.get("DRMAAPOOL_TEST_REQUIRE", "").split(","):
        pytest.fail(f"{system} is required here, and does not answer")
    pytest.skip(f"{system} is not on this machine (see docs/contributing.md)")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, timeout=60):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(pause)
        pause = min(0.25, pause * 1.5)
    return value


def wait_until_empty(look):
    """As `wait_until`, and a failure shows what is left."""
    with contextlib.suppress(AssertionError):
        return wait_until(lambda: not look())
    left = look()
    assert not left, f"still there: {left}"
