"""Running a user's script as a job of its own, with the batch system's own commands."""

import glob
import importlib.util
import json
import os
import shlex
import shutil
import sys

import pytest

from tests.scripts import write_script
from tests.systems import command, is_alive, wait_until


def need(present, what):
    if not present:
        if os.environ.get("DRMAAPOOL_TEST_REQUIRE"):
            pytest.fail(f"{what} must be here")
        pytest.skip(f"this needs {what}")


def in_a_job(route, folder, text, *options, before=""):
    """Run a script in a job with these submit options. Return the job's id and its output."""
    script = write_script(folder, text)
    line = f"{before} {shlex.join([sys.executable, str(script)])}"
    job = write_script(folder, f"#!/bin/bash\n{line} > out 2>&1\ntouch ended\n", "job.sh")
    if route.backend == "slurm":
        submit = ["sbatch", "--parsable", "-o", "/dev/null"]
    else:
        submit = ["qsub", "-terse", "-V", "-cwd", "-S", "/bin/bash", "-j", "y", "-o", "/dev/null"]
    submitted = command(*submit, *options, str(job))
    assert submitted.returncode == 0, submitted.stderr
    job_id = submitted.stdout.strip()
    try:
        wait_until((folder / "ended").exists, timeout=300)
    finally:
        route.cancel(job_id)
    return job_id, (folder / "out").read_text()


def last_json(output):
    assert "Traceback" not in output, output
    return json.loads(output.splitlines()[-1])


def living(pids):
    return list(filter(is_alive, pids))


@pytest.fixture(scope="module")
def nodes_on_this_machine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # The rig's nodes are one machine, and their names are in no DNS.
        patch.setenv("UCX_TLS", "self,tcp")
        patch.setenv("UCX_NET_DEVICES", "lo")
        patch.setenv("RES_OPTIONS", "attempts:0")
        # mpi4py's wheels look for MPICH under its usual name, and Debian gives it another.
        for library in glob.glob("/usr/lib/*/libmpich.so.12"):
            folder = tmp_path_factory.mktemp("mpi")
            (folder / "libmpi.so.12").symlink_to(library)
            patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture
def mpi():
    need(shutil.which("mpiexec") and importlib.util.find_spec("mpi4py"), "mpiexec and mpi4py")
