"""Stand-ins for the commands of Torque, PBS and LSF. They really run the job, on this machine.

The Torque and PBS ones keep the quirks in ``tests/backends/recordings``. The LSF ones follow its
manuals. Each has one node with 64 CPUs and 2 GPUs, and the queues ``batch`` and ``short`` (one
minute at most). There is no daemon: each job has a process that ends with it.
"""

import os
import shlex
import sys
from pathlib import Path

from tests.standins.spool import Spool
from tests.systems import wait_until

_COMMANDS = {
    "torque": ("qsub", "qstat", "qdel"),
    "pbs": ("qsub", "qstat", "qdel"),
    "lsf": ("bsub", "bjobs", "bkill", "bqueues", "bparams"),
}
SYSTEMS = tuple(_COMMANDS)


def install(system, folder):
    """Set up ``system`` in ``folder``, and return the variables with which a client finds it."""
    folder = Path(folder).absolute()
    (folder / "bin").mkdir(parents=True)
    (folder / "jobs").mkdir()
    configure(folder)
    main = Path(__file__).with_name("main.py")
    for name in _COMMANDS[system]:
        start = shlex.join([sys.executable, "-BES", str(main), system, str(folder), name])
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {start} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    variables = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    if system == "lsf":
        (folder / "lsf.conf").touch()
        variables["LSF_ENVDIR"] = str(folder)
    return variables


def configure(folder, *, down=False, paused=False, history=True, max_jobs=None, max_array=None):
    """Replace the server's settings. While it is ``paused``, no job starts."""
    settings = {"down": down, "paused": paused, "history": history}
    Spool(folder).configure({**settings, "max_jobs": max_jobs, "max_array": max_array})


def jobs(folder):
    """Every job so far, as a dict: ``id``, ``state`` (waiting, running, ended), ``resources``..."""
    return Spool(folder).jobs()


def live_jobs(folder):
    return [job["id"] for job in jobs(folder) if job["state"] != "ended"]


def stop(folder):
    """Delete the jobs that are left, and wait until they are gone."""
    spool = Spool(folder)
    for job in spool.jobs():
        spool.delete(job)
    wait_until(lambda: not live_jobs(folder))
