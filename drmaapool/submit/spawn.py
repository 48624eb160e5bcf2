"""The route for a backend with no queue: a job is a process that the helper starts."""

from __future__ import annotations

import functools
import itertools
import os
import shlex
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

from drmaapool.backends.base import Backend
from drmaapool.backends.values import JobRequest, JobStatus
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.submit.router import Router, Send
from drmaapool.submit.values import HelperSetup, Plan
from drmaapool.system import processes
from drmaapool.system.files import read_tail, unnamed_file

_JOB_ID = "DRMAAPOOL_JOB_ID"
_ARRAY_INDEX = "DRMAAPOOL_ARRAY_INDEX"


def spawned_jobs(script: str) -> list[str]:
    """The ids of the jobs on this machine that run ``script``, whoever spawned them."""
    return list(processes.session_leaders(script, _JOB_ID))


class _SpawnedJob:
    """A session of processes. ``child`` is its leader, unless an earlier helper started that."""

    def __init__(
        self,
        pid: int,
        started: float | None,
        child: subprocess.Popen[bytes] | None,
        stderr: IO[bytes] | None = None,
    ) -> None:
        self.pid = pid
        self.started = started
        self.status: JobStatus | None = JobStatus("running")
        self._child = child
        self._stderr = stderr
        self._cancelled = False
        self._ending = threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    def is_running(self) -> bool:
        return self.status is not None and self.status.state == "running"

    def cancel(self) -> None:
        if not self._cancelled and self.is_running():
            self._cancelled = True
            threading.Thread(target=self.end, daemon=True).start()

    def end(self) -> None:
        with self._ending:
            processes.end_session(self.pid)

    def _watch(self) -> None:
        code = None
        if self._child:
            code = self._child.wait()
        else:
            processes.wait_for_exit(self.pid)
        cancelled = self._cancelled
        self.end()
        output = ""
        if self._stderr:
            with self._stderr as file:
                output = "; ".join(read_tail(file, 500).strip().splitlines())
        if cancelled:
            self.status = JobStatus("cancelled", ended_by="cancel")
        elif code is None:
            self.status = None  # Only its parent could know how it ended.
        else:
            reason = processes.describe_exit(code) + (f": {output}" if output else "")
            self.status = JobStatus("failed" if code else "done", reason)


class SpawnRouter(Router):
    """Runs `Backend.spawn_command`, each job in a session of its own."""

    _id_variable = _JOB_ID

    def __init__(self, backend: Backend, setup: HelperSetup) -> None:
        super().__init__(backend, setup)
        self._jobs: dict[str, _SpawnedJob] = {}
        self._forgotten: list[_SpawnedJob] = []
        self._serials = itertools.count(1)

    @staticmethod
    def suits(backend: Backend) -> bool:
        """Whether a backend's jobs are spawned."""
        return backend.spawn_command(JobRequest("probe", os.devnull), 1) is not None

    def prepare(self, request: JobRequest) -> tuple[Plan, Send]:
        if self._setup.via == "drmaa":
            raise ConfigError(
                f'via="drmaa" cannot be honoured: the {self._backend.name} backend has no queue. '
                "Leave `via` out, or name a batch system with `backend`."
            )
        request = self._backend.resolve(request, self._run)
        indices = range(1, request.count + 1)
        commands = [self._backend.spawn_command(request, index) or [] for index in indices]
        return Plan("spawn", shlex.join(commands[0])), functools.partial(self._spawn_all, commands)

    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        jobs = dict(self._jobs)
        return {key: status for key in ids if key in jobs and (status := jobs[key].status)}

    def cancel(self, ids: Sequence[str]) -> None:
        for key in ids:
            if job := self._jobs.get(key):
                job.cancel()

    def find(self, request: JobRequest) -> list[str]:
        found = processes.session_leaders(request.script, self._id_variable)
        for key, pid in found.items():
            if key not in self._jobs:
                self._jobs[key] = _SpawnedJob(pid, processes.start_time(pid), None)
        return list(found)

    def forget(self, ids: Iterable[str]) -> None:
        for key in ids:
            # A job may report its own end while some of its processes still run.
            if job := self._jobs.pop(key, None):
                self._forgotten = [one for one in (*self._forgotten, job) if one.is_running()]

    def disown(self, ids: Iterable[str]) -> None:
        for key in ids:
            self._jobs.pop(key, None)

    def state(self) -> dict[str, Any]:
        return {"processes": {key: [job.pid, job.started] for key, job in dict(self._jobs).items()}}

    def restore(self, state: Mapping[str, Any]) -> None:
        for key, (pid, started) in state.get("processes", {}).items():
            # A leader that has ended counts too: its pid is not reused while its session lives.
            if processes.start_time(pid) in (started, None):
                self._jobs[key] = _SpawnedJob(pid, started, None)

    def close(self) -> None:
        for job in self._forgotten:
            if job.is_running():
                job.end()

    def _spawn_all(self, commands: list[list[str]]) -> list[str]:
        jobs = {}
        for index, argv in enumerate(commands, 1):
            # The helper's pid keeps ids unique across pools that are open together.
            key = f"{self._backend.name}-{os.getpid()}{next(self._serials):03}"
            environ = {**self._setup.environ, _JOB_ID: key}
            environ.pop(_ARRAY_INDEX, None)
            if len(commands) > 1:
                environ[_ARRAY_INDEX] = str(index)
            jobs[key] = argv, environ
        return self._start(jobs)

    def _start(self, jobs: Mapping[str, tuple[list[str], dict[str, str]]]) -> list[str]:
        """Start each command in its environment, and return the ids of those that started."""
        children: dict[str, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
        for key, (argv, environ) in jobs.items():
            try:
                # A launcher that cannot start the script says why only here.
                stderr = unnamed_file()
                child = subprocess.Popen(
                    argv,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    env=environ,
                    start_new_session=True,
                )
            except OSError as error:
                if children:
                    break
                raise SubmitError(f"`{shlex.join(argv)}` could not start: {error}") from None
            children[key] = child, stderr
        for key, (child, errors) in children.items():
            self._jobs[key] = _SpawnedJob(child.pid, processes.start_time(child.pid), child, errors)
        return list(children)
