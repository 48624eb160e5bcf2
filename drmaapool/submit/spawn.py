"""The route for a backend with no queue: a job is a process that the helper starts."""

from __future__ import annotations

import functools
import itertools
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

from drmaapool.backends.base import Backend
from drmaapool.backends.shell import run_command
from drmaapool.backends.values import JobRequest, JobStatus, Output
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.submit import processes
from drmaapool.submit.child import describe_exit
from drmaapool.submit.router import Router, Send
from drmaapool.submit.values import Plan, Setup

_JOB_ID = "DRMAAPOOL_JOB_ID"
_ARRAY_INDEX = "DRMAAPOOL_ARRAY_INDEX"


def spawned_jobs(script: str) -> list[str]:
    """The ids of the jobs on this machine that run ``script``, whoever spawned them."""
    return list(processes.leaders_running(script, _JOB_ID))


class _Job:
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
            processes.wait_for(self.pid)
        cancelled = self._cancelled
        self.end()
        said = ""
        if self._stderr:
            with self._stderr as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 500))
                said = "; ".join(file.read().decode(errors="replace").strip().splitlines())
        if cancelled:
            self.status = JobStatus("cancelled", ended_by="cancel")
        elif code is None:
            self.status = None  # Only its parent could have learnt how it ended.
        else:
            reason = describe_exit(code) + (f": {said}" if said else "")
            self.status = JobStatus("failed" if code else "done", reason)


class SpawnRouter(Router):
    """Runs `Backend.spawn_command`, each job in a session of its own."""

    _id_variable = _JOB_ID

    def __init__(self, backend: Backend, setup: Setup) -> None:
        self._backend = backend
        self._setup = setup
        self._jobs: dict[str, _Job] = {}
        self._leaving: list[_Job] = []
        self._serials = itertools.count(1)

    @staticmethod
    def suits(backend: Backend) -> bool:
        """Whether a backend's jobs are spawned."""
        return backend.spawn_command(JobRequest("probe", os.devnull), 1) is not None

    def plan(self, request: JobRequest) -> Plan:
        return Plan("spawn", shlex.join(self._commands(request)[0]))

    def prepare(self, request: JobRequest) -> Send:
        return functools.partial(self._spawn_all, self._commands(request))

    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        jobs = dict(self._jobs)
        return {key: status for key in ids if key in jobs and (status := jobs[key].status)}

    def cancel(self, ids: Sequence[str]) -> None:
        for key in ids:
            if job := self._jobs.get(key):
                job.cancel()

    def find(self, request: JobRequest) -> list[str]:
        found = processes.leaders_running(request.script, self._id_variable)
        for key, pid in found.items():
            if key not in self._jobs:
                self._jobs[key] = _Job(pid, processes.start_time(pid), None)
        return list(found)

    def forget(self, ids: Iterable[str]) -> None:
        for key in ids:
            # A job may report its own end while some of its processes still run.
            if job := self._jobs.pop(key, None):
                self._leaving = [one for one in (*self._leaving, job) if one.is_running()]

    def disown(self, ids: Iterable[str]) -> None:
        for key in ids:
            self._jobs.pop(key, None)

    def memory(self) -> dict[str, Any]:
        return {"processes": {key: [job.pid, job.started] for key, job in dict(self._jobs).items()}}

    def restore(self, memory: Mapping[str, Any]) -> None:
        for key, (pid, started) in memory.get("processes", {}).items():
            # A number is not used again while the session that it names has members.
            if processes.start_time(pid) in (started, None):
                self._jobs[key] = _Job(pid, started, None)

    def close(self) -> None:
        for job in self._leaving:
            if job.is_running():
                job.end()

    def _run(self, argv: Sequence[str]) -> Output:
        return run_command(argv, self._setup.environ, timeout=self._setup.timeouts.command)

    def _commands(self, request: JobRequest) -> list[list[str]]:
        if self._setup.via == "drmaa":
            raise ConfigError(
                f'via="drmaa" cannot be honoured: the {self._backend.name} backend has no queue. '
                "Leave `via` out, or name a batch system with `backend`."
            )
        request = self._backend.resolve(request, self._run)
        indices = range(1, request.count + 1)
        return [self._backend.spawn_command(request, index) or [] for index in indices]

    def _spawn_all(self, commands: list[list[str]]) -> list[str]:
        jobs = {}
        for index, argv in enumerate(commands, 1):
            # Our own number keeps the ids of pools that are open together apart.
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
                stderr = tempfile.TemporaryFile()  # noqa: SIM115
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
            self._jobs[key] = _Job(child.pid, processes.start_time(child.pid), child, errors)
        return list(children)
