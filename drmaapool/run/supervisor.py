"""The main process of a run's job: it runs the script, and resubmits it before the walltime.

It uses the clock rather than the batch system's signal. That signal may be SIGKILL, leaves only
seconds, and is also sent when the user cancels the job.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from types import FrameType

from drmaapool.backends import Backend, JobInfo, QueueFull, Unavailable
from drmaapool.backends.shell import run_command
from drmaapool.errors import Error
from drmaapool.jobs import requests
from drmaapool.jobs.spec import RUN_VARIABLE
from drmaapool.run.script_run import RunState, ScriptRun
from drmaapool.submit.values import HELPER_MODULE
from drmaapool.system import processes
from drmaapool.system.polling import wait_until
from drmaapool.units import format_duration

OUT_OF_TIME = 124
"""The exit status when the script was unfinished and no further job was submitted."""

_HELPER_WAIT_SECONDS = 30.0


def margin(limit: float) -> float:
    """How long before the walltime the script is stopped."""
    return min(limit / 2, 20 + limit / 100, 180)


class ScriptSupervisor:
    """Runs the script in this job, and submits the next job if time runs out."""

    def __init__(self, run: ScriptRun, backend: Backend, job: JobInfo, began: float) -> None:
        self._run = run
        self._backend = backend
        self._job = job
        self._began = began
        self._script: subprocess.Popen[bytes] | None = None
        self._told_to_end = False
        self._jobs = self._jobs_so_far()

    def run(self) -> int:
        """Return the job's exit status."""
        run, job = self._run, self._job
        most = f" ({len(self._jobs)} of at most {run.resubmit + 1})" if run.resubmit else ""
        run.write_log(f"Job {job.job_id}{most} started on {job.host or os.uname().nodename}.")
        if requests.is_stopped(run.folder):
            return self._finish(1, "The run was stopped, so the script is not started.")
        os.environ[requests.RUN_FOLDER_VARIABLE] = run.folder
        threading.Thread(target=self._take_requests, daemon=True).start()
        limit = self._time_limit() if run.resubmit else None
        for number in processes.END_SIGNALS:
            signal.signal(number, self._forward_signal)
        try:
            python, *arguments = run.command
            os.environ[RUN_VARIABLE] = " ".join([os.path.basename(run.folder), *self._jobs])
            self._script = subprocess.Popen([os.path.expandvars(python), *arguments])
        except OSError as error:
            return self._finish(127, f"The script could not start: {error}")
        if limit is None or self._wait(self._began + limit - margin(limit)) or self._told_to_end:
            status = self._script.wait()
            why = "The job was told to end, and the" if self._told_to_end else "The"
            said = f"{why} script {processes.describe_exit(status)}."
            return self._finish(status if status >= 0 else 128 - status, said)
        run.write_log(f"The walltime of {format_duration(limit)} is near. Interrupting the script.")
        self._stop(margin(limit) / 4)
        if len(self._jobs) > run.resubmit:
            return self._finish(OUT_OF_TIME, "The script is unfinished, and --resubmit is used up.")
        return self._resubmit(self._began + limit)

    def _take_requests(self) -> None:
        """Pass ``drmaapool stop`` on to the script's pools, those yet to be opened too."""
        while True:
            if any(request.action == "stop" for request in requests.take(self._run.folder)):
                requests.mark_stopped(self._run.folder)
                self._run.write_log("`drmaapool stop`: the script starts no more items.")
            time.sleep(requests.POLL_SECONDS)

    def _jobs_so_far(self) -> list[str]:
        """Wait until the submitter has stored this job's id, so that it cannot overwrite ours."""
        job_id = self._job.job_id
        wait_until(lambda: job_id in self._run.state().jobs, 10)
        jobs = self._run.state().jobs
        return jobs if job_id in jobs else [*jobs, job_id]

    def _time_limit(self) -> int | None:
        limit = self._job.walltime or self._run.request["walltime"]
        for pause in (1, 2, 0):
            try:
                # The site may have given a default, or less than was asked.
                limit = self._backend.time_limit(self._job.job_id, run_command) or limit
                break
            except Unavailable:
                time.sleep(pause)
        if limit is None:
            self._run.write_log("No walltime is known for this job, so it will not be resubmitted.")
        return int(limit) if limit else None

    def _forward_signal(self, number: int, frame: FrameType | None) -> None:
        self._told_to_end = True
        if self._script is None:
            sys.exit(self._finish(128 + number, "The job was told to end."))
        self._script.send_signal(number)

    def _wait(self, deadline: float) -> bool:
        """Return whether the script has ended by ``deadline``."""
        script = self._script
        assert script
        return wait_until(lambda: script.poll() is not None, deadline - time.time(), longest=0.1)

    def _stop(self, grace: float) -> None:
        """Stop the script. SIGINT is first: it lets maps close checkpoints and pools end jobs."""
        assert self._script
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            self._script.send_signal(number)
            if self._wait(time.time() + grace):
                return
            grace /= 2

    def _resubmit(self, deadline: float) -> int:
        while not self._told_to_end:
            if requests.is_stopped(self._run.folder):
                return self._finish(OUT_OF_TIME, "The run was stopped, so it is not resubmitted.")
            try:
                job_id = self._run.submit(self._jobs)
            except (Error, Unavailable, QueueFull, OSError) as error:
                # The script's own jobs may count against the limit for a moment longer.
                if isinstance(error, Unavailable | QueueFull) and time.time() < deadline - 5:
                    time.sleep(2)
                    continue
                said = f"The script is unfinished, and this node could not submit a job: {error}"
                return self._finish(OUT_OF_TIME, said)
            self._run.write_log(f"Submitted job {job_id} to go on.")
            return 0
        return self._finish(OUT_OF_TIME, "The job was told to end.")

    def _finish(self, status: int, text: str) -> int:
        self._run.write_log(text)
        self._run.remove_folder()
        self._run.save_state(RunState(self._jobs, status))
        return status


def _wait_for_helpers() -> None:
    """Give the helpers of a killed script's pools time to cancel jobs. They die with this job."""
    import psutil

    def is_helper(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return HELPER_MODULE in processes.command_line(process.pid)
        return False

    helpers = list(filter(is_helper, psutil.Process().children()))
    psutil.wait_procs(helpers, timeout=_HELPER_WAIT_SECONDS)


def main(run_path: str, age: str) -> None:
    """Run the job, which began ``age`` seconds ago, and exit."""
    began = time.time() - float(age)
    processes.adopt_orphans()
    run = ScriptRun.read(run_path)
    backend = run.backend()
    job = backend.job_info(os.environ)
    if job is None:
        sys.exit(f"This does not look like a {backend.name} job. Does `prologue` unset variables?")
    status = ScriptSupervisor(run, backend, job, began).run()
    _wait_for_helpers()
    sys.exit(status)
