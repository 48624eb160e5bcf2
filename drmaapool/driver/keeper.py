"""A driver job's main process: it runs the script, and hands over before the walltime.

It goes by the clock and not by the batch system's signal, which may be SIGKILL, leaves only
seconds, and is the same when the user cancels the job.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from types import FrameType

from drmaapool.backends import Backend, JobInfo, QueueFull, Unavailable
from drmaapool.backends.shell import run_command
from drmaapool.driver.errand import Errand, Progress
from drmaapool.errors import Error
from drmaapool.submit.child import describe_exit
from drmaapool.submit.values import HELPER_MODULE
from drmaapool.units import format_duration
from drmaapool.worker import processes

OUT_OF_TIME = 124
"""The exit status when the script was unfinished and no further job was submitted."""

_TIDY_SECONDS = 30.0


def margin(limit: float) -> float:
    """How long before the walltime the script is stopped."""
    return min(limit / 2, 20 + limit / 100, 180)


class Keeper:
    """Runs the script once."""

    def __init__(self, errand: Errand, backend: Backend, job: JobInfo, began: float) -> None:
        self._errand = errand
        self._backend = backend
        self._job = job
        self._began = began
        self._script: subprocess.Popen[bytes] | None = None
        self._told_to_end = False
        self._jobs = self._jobs_so_far()

    def run(self) -> int:
        """Return the job's exit status."""
        errand, job = self._errand, self._job
        most = f" ({len(self._jobs)} of at most {errand.resubmit + 1})" if errand.resubmit else ""
        errand.note(f"Job {job.job_id}{most} started on {job.host or os.uname().nodename}.")
        limit = self._time_limit() if errand.resubmit else None
        for number in processes.END_SIGNALS:
            signal.signal(number, self._pass_on)
        try:
            python, *arguments = errand.command
            self._script = subprocess.Popen([os.path.expandvars(python), *arguments])
        except OSError as error:
            return self._finish(127, f"The script could not start: {error}")
        if limit is None or self._wait(self._began + limit - margin(limit)) or self._told_to_end:
            status = self._script.wait()
            why = "The job was told to end, and the" if self._told_to_end else "The"
            said = f"{why} script {describe_exit(status)}."
            return self._finish(status if status >= 0 else 128 - status, said)
        errand.note(f"The walltime of {format_duration(limit)} is near. Interrupting the script.")
        self._stop(margin(limit) / 4)
        if len(self._jobs) > errand.resubmit:
            return self._finish(OUT_OF_TIME, "The script is unfinished, and --resubmit is used up.")
        return self._hand_over(self._began + limit)

    def _jobs_so_far(self) -> list[str]:
        """Wait until whoever submitted this job has written it down, and will write no more."""
        deadline = time.monotonic() + 10
        while self._job.job_id not in (jobs := self._errand.progress().jobs):
            if time.monotonic() > deadline:
                return [*jobs, self._job.job_id]
            time.sleep(0.05)
        return jobs

    def _time_limit(self) -> int | None:
        limit = self._job.walltime or self._errand.request["walltime"]
        for pause in (1, 2, 0):
            try:
                # The site may have given a default, or less than was asked.
                limit = self._backend.time_limit(self._job.job_id, run_command) or limit
                break
            except Unavailable:
                time.sleep(pause)
        if limit is None:
            self._errand.note("No walltime is known for this job, so it will not be resubmitted.")
        return int(limit) if limit else None

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        self._told_to_end = True
        if self._script is None:
            sys.exit(self._finish(128 + number, "The job was told to end."))
        self._script.send_signal(number)

    def _wait(self, deadline: float) -> bool:
        """Return whether the script has ended by ``deadline``."""
        assert self._script
        while self._script.poll() is None and time.time() < deadline:
            time.sleep(0.1)
        return self._script.poll() is not None

    def _stop(self, grace: float) -> None:
        """Begin with Ctrl-C, on which a map closes its checkpoint and a pool ends its jobs."""
        assert self._script
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            self._script.send_signal(number)
            if self._wait(time.time() + grace):
                return
            grace /= 2

    def _hand_over(self, deadline: float) -> int:
        while not self._told_to_end:
            try:
                job_id = self._errand.submit(self._jobs)
            except (Error, Unavailable, QueueFull, OSError) as error:
                # The script's own jobs may count against the limit for a moment longer.
                if isinstance(error, Unavailable | QueueFull) and time.time() < deadline - 5:
                    time.sleep(2)
                    continue
                said = f"The script is unfinished, and this node could not submit a job: {error}"
                return self._finish(OUT_OF_TIME, said)
            self._errand.note(f"Submitted job {job_id} to go on.")
            return 0
        return self._finish(OUT_OF_TIME, "The job was told to end.")

    def _finish(self, status: int, text: str) -> int:
        self._errand.note(text)
        self._errand.tidy()
        self._errand.record(Progress(self._jobs, status))
        return status


def _outwait_helpers() -> None:
    """A pool whose script was killed cancels its jobs from a process that ends with this job."""
    import psutil

    def helping(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return any(HELPER_MODULE in word for word in process.cmdline())
        return False

    helpers = list(filter(helping, psutil.Process().children()))
    psutil.wait_procs(helpers, timeout=_TIDY_SECONDS)


def main(errand_path: str, age: str) -> None:
    """Run the job, which began ``age`` seconds ago, and exit."""
    began = time.time() - float(age)
    processes.adopt_orphans()
    errand = Errand.read(errand_path)
    backend = errand.backend()
    job = backend.job_info(os.environ)
    if job is None:
        sys.exit(f"This does not look like a {backend.name} job. Does `prologue` unset variables?")
    status = Keeper(errand, backend, job, began).run()
    _outwait_helpers()
    sys.exit(status)
