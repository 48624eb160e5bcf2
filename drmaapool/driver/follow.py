"""Watching an errand from outside its jobs."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time

from drmaapool.backends import Backend, JobRequest, JobStatus, Unavailable
from drmaapool.backends.shell import run_command
from drmaapool.cluster.job import FINAL_STATES
from drmaapool.driver.errand import Errand, Progress
from drmaapool.errors import Error, SubmitError
from drmaapool.submit.spawn import SpawnRouter, spawned_jobs

_SLOWEST_POLL = 30.0


def look(errand: Errand, backend: Backend, jobs: list[str]) -> JobStatus | None:
    """How the last of ``jobs`` stands; ``None`` if it is gone. One that is hopeless is an error."""
    job_id = jobs[-1]
    if SpawnRouter.suits(backend):
        return JobStatus("running") if job_id in spawned_jobs(errand.script(len(jobs))) else None
    try:
        status = backend.status([job_id], run_command).get(job_id)
    except Unavailable:
        return JobStatus("unknown", "the batch system does not answer")
    if status and status.hopeless:
        with contextlib.suppress(Unavailable):
            backend.cancel([job_id], run_command)
        errand.tidy()
        errand.record(Progress(jobs, 1))
        raise SubmitError(
            f"Job {job_id} can never run. The batch system says: {status.reason}\n"
            "Check --queue, --walltime and the resources against the site's limits."
        )
    return None if status is None or status.state in FINAL_STATES else status


def is_abandoned(errand: Errand) -> bool:
    """Whether its last job has gone without tidying up. Raises `Unavailable`."""
    count = len(errand.progress().jobs)
    # Another host may be on another cluster, whose queue says nothing of this errand.
    if not count or errand.host != socket.gethostname():
        return False
    backend = errand.backend()
    # In this order, since a job submits its successor before it ends.
    for script in (errand.script(count), errand.script(count + 1)):
        if SpawnRouter.suits(backend):
            if spawned_jobs(script):
                return False
        elif ids := backend.find(JobRequest("", script), run_command):
            statuses = backend.status(ids, run_command).values()
            if any(status.state not in FINAL_STATES for status in statuses):
                return False
    return True


def follow(errand: Errand, backend: Backend) -> int:
    """Copy the log to standard output until the errand is over, and return its exit status."""
    copied, absences, said = 0, 0, ""
    jobs: list[str] = []
    poll_at = gap = 0.0
    while True:
        progress = errand.progress()
        copied = _copy(errand.log, copied)
        if progress.status is not None:
            return progress.status
        if progress.jobs != jobs:
            jobs, absences, gap = progress.jobs, 0, 1.0
            poll_at = time.monotonic() + gap
        # More than once: a job may be listed late, and its files may reach this host late.
        if absences == 3:
            errand.tidy()
            raise Error(
                f"Job {jobs[-1]} ended without the script's exit status. It was cancelled or "
                f"killed, or its prologue failed. Its log is {errand.log}."
            )
        if time.monotonic() >= poll_at:
            status = look(errand, backend, jobs)
            absences = 0 if status else absences + 1
            if status and status.reason and status.reason != said:
                said = status.reason
                print(f"drmaapool: job {jobs[-1]} is {status.state}: {said}", file=sys.stderr)
            gap = min(_SLOWEST_POLL, gap * 1.5) if status else 1.0
            poll_at = time.monotonic() + gap
        time.sleep(0.2)


def _copy(path: str, start: int) -> int:
    # Opened anew each time, which makes NFS ask the server for its size.
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(min(start, os.fstat(file.fileno()).st_size))
        while data := file.read(1 << 16):
            sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return file.tell()
    return start
