"""Following a run from outside its jobs: its log, its status, and whether it was abandoned."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time

from drmaapool.backends import Backend, JobRequest, JobStatus, Unavailable
from drmaapool.backends.shell import run_command
from drmaapool.backends.values import Run
from drmaapool.errors import Error, SubmitError
from drmaapool.jobs.job import FINAL_STATES
from drmaapool.jobs.ledger import LISTING_SECONDS
from drmaapool.run.script_run import RunState, ScriptRun
from drmaapool.submit.spawn import SpawnRouter, spawned_jobs
from drmaapool.system.polling import back_off

_SLOWEST_POLL = 30.0


def last_job_status(run: ScriptRun, backend: Backend, jobs: list[str]) -> JobStatus | None:
    """The status of the last of ``jobs``, or ``None`` if it is not listed.

    A job that can never run is cancelled, and raises `SubmitError`.
    """
    job_id = jobs[-1]
    if SpawnRouter.suits(backend):
        return JobStatus("running") if job_id in spawned_jobs(run.script(len(jobs))) else None
    try:
        status = backend.status([job_id], run_command).get(job_id)
    except Unavailable:
        return JobStatus("unknown", "the batch system does not answer")
    # A job that failed to launch may be held in the queue.
    if status and (status.hopeless or status.state == "failed"):
        with contextlib.suppress(Unavailable):
            backend.cancel([job_id], run_command)
    if status and status.hopeless:
        run.remove_folder()
        run.save_state(RunState(jobs, 1))
        raise SubmitError(
            f"Job {job_id} can never run. The batch system says: {status.reason}\n"
            "Check --queue, --walltime and the resources against the site's limits."
        )
    return status


def is_abandoned(run: ScriptRun) -> bool:
    """True if the run's last job ended and left the folder behind. Raises `Unavailable`."""
    # Another host may be on another cluster, whose queue says nothing of this run.
    return bool(run.state().jobs) and run.host == socket.gethostname() and not live_jobs(run)


def live_jobs(run: ScriptRun, ask: Run = run_command) -> dict[str, JobStatus]:
    """The run's job, if this host sees one that has not ended. Raises `Unavailable`."""
    count, backend, native = len(run.state().jobs), run.backend(), tuple(run.request["native"])
    # The last job first: it submits its successor before it ends, so one of the two is seen.
    for script in (run.script(count), run.script(count + 1)):
        statuses: dict[str, JobStatus] = {}
        if SpawnRouter.suits(backend):
            statuses = dict.fromkeys(spawned_jobs(script), JobStatus("running"))
        elif ids := backend.find(JobRequest("", script, native=native), ask):
            statuses = backend.status(ids, ask)
        if live := {job: each for job, each in statuses.items() if each.state not in FINAL_STATES}:
            return live
    return {}


def follow(run: ScriptRun, backend: Backend) -> int:
    """Copy the log to standard output until the run is over, and return its exit status."""
    copied, absences, last_reason = 0, 0, ""
    jobs: list[str] = []
    poll_at = gap = listed_by = 0.0
    while True:
        state = run.state()
        copied = copy_to_stdout(run.log, copied)
        if state.status is not None:
            return state.status
        if state.jobs != jobs:
            jobs, absences, gap = state.jobs, 0, 1.0
            listed_by = time.monotonic() + LISTING_SECONDS
            poll_at = time.monotonic() + gap
        # One absence is not enough: a job may be listed late, and its files may arrive late.
        if absences == 3:
            run.remove_folder()
            raise Error(
                f"Job {jobs[-1]} ended without the script's exit status. It was cancelled or "
                f"killed, or its prologue failed. Its log is {run.log}."
            )
        if time.monotonic() >= poll_at:
            status = last_job_status(run, backend, jobs)
            if status or run.has_ended(jobs[-1]):
                listed_by = 0.0
            if status and status.state in FINAL_STATES:
                status = None
            absences = 0 if status or time.monotonic() < listed_by else absences + 1
            if status and status.reason and status.reason != last_reason:
                last_reason = status.reason
                print(
                    f"drmaapool: job {jobs[-1]} is {status.state}: {last_reason}", file=sys.stderr
                )
            gap = back_off(gap, first=1, longest=_SLOWEST_POLL, factor=1.5) if not absences else 1.0
            poll_at = time.monotonic() + gap
        time.sleep(0.2)


def copy_to_stdout(path: str, start: int) -> int:
    """Copy a log from the offset ``start``, and return the offset of its end."""
    # Opened anew each time, which makes NFS ask the server for its size.
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(min(start, os.fstat(file.fileno()).st_size))
        while data := file.read(1 << 16):
            sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return file.tell()
    return start
