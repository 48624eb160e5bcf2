"""The stand-ins' jobs: a folder for each, and a process that runs it."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import time
from pathlib import Path

CPUS, GPUS = 64, 2
QUEUES = {"batch": None, "short": 60}
HOST = os.uname().nodename
_POLL = 0.05


class Refusal(Exception):
    """Ends a command with a message on stderr and a status."""


class Spool:
    def __init__(self, folder):
        self.folder = Path(folder)

    @property
    def settings(self):
        return json.loads((self.folder / "settings.json").read_text())

    def configure(self, settings):
        _write(self.folder / "settings.json", settings)

    def jobs(self):
        jobs = [json.loads(path.read_text()) for path in self.folder.glob("jobs/*/job.json")]
        return sorted(jobs, key=lambda job: (job["number"], job["index"] or 0))

    def is_full(self, count):
        limit = self.settings["max_jobs"]
        return limit is not None and sum(j["state"] != "ended" for j in self.jobs()) + count > limit

    def is_too_large(self, count):
        return count > (self.settings["max_array"] or count)

    def next_number(self):
        with open(self.folder / "counter", "a") as counter:
            fcntl.flock(counter, fcntl.LOCK_EX)
            counter.write(".")
            counter.flush()
            return os.fstat(counter.fileno()).st_size

    def home(self, number, index):
        path = self.folder / "jobs" / f"{number}-{index or 0}"
        path.mkdir(exist_ok=True)
        return path

    def delete(self, job):
        (self.home(job["number"], job["index"]) / "deleted").touch()

    def start(self, job, argv, environ, cwd, grace):
        """Queue a job. ``grace`` is the time between SIGTERM and SIGKILL."""
        job = {**job, "state": "waiting", "ran": False, "exit": None, "cause": None}
        home = self.home(job["number"], job["index"])
        _write(home / "job.json", job)
        if os.fork():
            return
        try:
            os.setsid()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            while not _is_deleted(home) and (job["blocked"] or self.settings["paused"]):
                time.sleep(_POLL)
            if not _is_deleted(home):
                _run(job, home, argv, environ, cwd, grace)
        finally:
            with contextlib.suppress(OSError):
                _write(home / "job.json", {**job, "state": "ended"})
            os._exit(0)


def _run(job, home, argv, environ, cwd, grace):
    process = subprocess.Popen(argv, env=environ, cwd=cwd, start_new_session=True, umask=0o077)
    try:
        job.update(state="running", ran=True)
        _write(home / "job.json", job)
        deadline = time.monotonic() + (job["walltime"] or float("inf"))
        while process.poll() is None and not job["cause"]:
            time.sleep(_POLL)
            if _is_deleted(home) or time.monotonic() > deadline:
                job["cause"] = "deleted" if _is_deleted(home) else "walltime"
                os.killpg(process.pid, signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(grace)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        job["exit"] = process.wait()


def _is_deleted(home):
    return (home / "deleted").exists() or not home.exists()


def _write(path, value):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)
