"""One real job, followed step by step.

Lines around the user's prologue leave marks in a shared folder, so that a job which never
connects still shows how far it came.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import sys
import time
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import drmaapool
from drmaapool.cli.doctor import probe
from drmaapool.cluster.fleet import Fleet
from drmaapool.cluster.job import FINAL_STATES, Job
from drmaapool.cluster.script import export_lines, quote_program
from drmaapool.errors import Error
from drmaapool.pool.results import AsyncResult
from drmaapool.units import format_duration

STEPS = ("accepted", "started", "shared folder", "prologue", "python", "connected", "result")

_ENTERED, _PREPARED, _PROBED = "entered", "prepared", "probed"
_LOOK_EVERY = 0.05
_LOG_LINES = 15


class Step(NamedTuple):
    """How one step went. ``ok`` is ``None`` if it was not reached."""

    name: str
    ok: bool | None
    detail: str = ""
    fix: str = ""


class _Failed(Exception):
    def __init__(self, detail: str, fix: str) -> None:
        super().__init__(detail)
        self.fix = fix


class Trial:
    """Submits a job as a pool with these options would.

    Args:
        fleet: Submits nothing. It lends its folder, which goes however this process ends.
        given: The options from the command line.
        timeout: How many seconds all the steps may take.
        on_wait: Told each new reason for which the job waits.
    """

    def __init__(
        self,
        fleet: Fleet,
        given: Mapping[str, Any],
        timeout: float,
        on_wait: Callable[[str], None],
    ) -> None:
        self._fleet = fleet
        self._given = given
        self._timeout = timeout
        self._on_wait = on_wait
        self._reason = ""
        self._exits = contextlib.ExitStack()
        self._pool: drmaapool.Pool
        self._answer: AsyncResult[str]
        self._deadline: float

    def steps(self) -> Generator[Step, None, None]:
        """Yield each step as it ends, up to the first that fails."""
        checks = (
            self._check_accepted,
            self._check_started,
            self._check_shared_folder,
            self._check_prologue,
            self._check_python,
            self._check_connected,
            self._check_result,
        )
        with self._exits:
            for name, check in zip(STEPS, checks, strict=True):
                try:
                    yield Step(name, True, check())
                except _Failed as failure:
                    yield Step(name, False, str(failure), failure.fix)
                    return

    def _check_accepted(self) -> str:
        fix = "Check `queue`, `account`, `walltime` and the resources against what the site offers."
        options: dict[str, Any] = {
            **self._given,
            "backend": self._fleet.backend,
            "prologue": self._prologue(),
            "processes": self._fleet.options.workers_per_job,
            "retries": 0,
            "progress": False,
        }
        try:
            self._pool = self._exits.enter_context(drmaapool.Pool(**options))
            self._answer = self._pool.apply_async(socket.gethostname)
        except Error as error:
            raise _Failed(str(error), fix) from None
        self._deadline = time.monotonic() + self._timeout
        if not self._wait_for(self._pool.cluster.jobs):
            late = f"{self._lateness()} {self._pool.cluster._fleet.summary()}"
            said = self._error() if self._answer.ready() else late
            if "does not answer" in said:
                fix = "See that the batch system's own commands work on this host, or try later."
            raise _Failed(said, fix)
        return f"job {self._job().id}"

    def _check_started(self) -> str:
        if self._wait_for(lambda: self._job().host or self._job().state == "running"):
            return f"on {self._job().host}" if self._job().host else "the job runs"
        job = self._job()
        if job.state not in FINAL_STATES:
            raise _Failed(
                f"{self._lateness()} Job {job.id} waits: {job.reason or 'no reason is given'}.",
                "If the cluster is only busy, raise --timeout. Otherwise try another `queue`, or "
                "a shorter `walltime` and less `memory`.",
            )
        if not job.reason.startswith(("left the queue", "ended")):
            raise _Failed(
                f"Job {job.id} did not start: {job.reason}",
                "Check `queue`, `walltime` and the resources against the site's limits, and that "
                "the nodes see `shared_dir`.",
            )
        return f"the job {job.reason}"

    def _check_shared_folder(self) -> str:
        shared_dir = self._fleet.options.shared_dir
        if self._wait_for(lambda: self._has_mark(_ENTERED)):
            return f"the node reads and writes {shared_dir}"
        if self._job().host:
            raise _Failed(
                self._evidence(),
                f"The node must see the working directory, {os.getcwd()}, and `log_dir`. Start "
                "from a folder that the nodes share, such as your home.",
            )
        raise _Failed(
            f"The job left no trace in {shared_dir}.",
            "Set `shared_dir` to a folder that the nodes can read and write. /tmp is rarely one.",
        )

    def _check_prologue(self) -> str:
        if not self._wait_for(lambda: self._has_mark(_PREPARED)):
            raise _Failed(
                f"The prologue did not get to its end. {self._evidence()}",
                "Correct `prologue`: each line must succeed in bash on the node. If `module` is "
                "not found there, put `source /etc/profile` first.",
            )
        return "it ran to its end" if self._fleet.options.prologue else "there is none"

    def _check_python(self) -> str:
        fix = (
            "Set `python` to an interpreter that the nodes can run and that has the driver's "
            f"versions. If they see {sys.executable}, leave `python` out; it may need its module "
            "in `prologue`."
        )
        if not self._wait_for(lambda: self._has_mark(_PROBED)):
            raise _Failed(self._evidence(), fix)
        said = Path(self._fleet.folder.join(_PROBED)).read_text(errors="replace")
        try:
            found = json.loads(said.splitlines()[-1])
            executable, theirs = found["executable"], found["versions"]
        except (ValueError, LookupError, TypeError):
            text = f"{self._interpreter()} does not run as Python in the job:{_indented(said)}"
            raise _Failed(text, fix) from None
        if differences := _differences(probe.versions(), theirs):
            listed = _indented("\n".join(differences))
            raise _Failed(f"The job's {executable} is not like the driver's:{listed}", fix)
        return f"Python {theirs['Python']} and dask {theirs['dask']}, as the driver has"

    def _check_connected(self) -> str:
        cluster = self._pool.cluster
        if self._wait_for(lambda: cluster.scheduler.workers or self._succeeded()):
            return f"to {cluster.scheduler_address}"
        evidence = self._evidence()
        fix = "The log should say why. The job's main process needs memory too: try more `memory`."
        if "Cannot connect" in evidence or self._job().state not in FINAL_STATES:
            fix = (
                "The node cannot reach the driver's port. Ask which ports the firewall lets "
                "through, and set `port` to that range; set `interface` to the network that the "
                "nodes are on; or run the driver as a job, with `drmaapool run`."
            )
        raise _Failed(evidence, fix)

    def _check_result(self) -> str:
        if self._wait_for(self._succeeded):
            return f"a call returned from {self._answer.get()}"
        raise _Failed(
            self._error() if self._answer.ready() else self._evidence(),
            "The worker connected, but could not run a call. Try more `memory` and `walltime`.",
        )

    def _prologue(self) -> list[str]:
        folder, options = self._fleet.folder, self._fleet.options
        entered, prepared, probed = (
            shlex.quote(folder.join(mark)) for mark in (_ENTERED, _PREPARED, _PROBED)
        )
        source = folder.write("probe.py", Path(probe.__file__).read_bytes())
        arguments = shlex.join([source, *self._fleet.blueprint.import_path()])
        command = f"{quote_program(self._interpreter())} {arguments}"
        script = folder.write("probe.sh", f"{export_lines(options.env)}exec {command}\n")
        first, *rest = options.prologue or [""]
        return [
            f": > {entered}; {first}",  # On one line, so that a failure gives the user's number.
            *rest,
            f": > {prepared}",
            f"(. {shlex.quote(script)}) > {probed}.new 2>&1 || true",
            f"command -p mv {probed}.new {probed}",
        ]

    def _interpreter(self) -> str:
        return self._fleet.options.python or sys.executable

    def _has_mark(self, name: str) -> bool:
        # Listing the folder makes NFS drop its note that the file does not exist.
        return name in os.listdir(self._fleet.folder.path)

    def _job(self) -> Job:
        return self._pool.cluster.jobs()[0]

    def _succeeded(self) -> bool:
        return self._answer.ready() and self._answer.successful()

    def _wait_for(self, condition: Callable[[], object]) -> bool:
        """Whether the condition comes true before the job, the call or our time ends."""
        while True:
            jobs = self._pool.cluster.jobs()[:1]
            over = self._answer.ready() or any(job.state in FINAL_STATES for job in jobs)
            if condition():
                return True
            if over or time.monotonic() > self._deadline:
                return False
            for job in jobs:
                if job.state == "pending" and job.reason not in ("", self._reason):
                    self._reason = job.reason
                    self._on_wait(job.reason)
            time.sleep(_LOOK_EVERY)

    def _error(self) -> str:
        try:
            return self._answer.get()
        except Exception as error:
            return str(error)

    def _lateness(self) -> str:
        return f"The time is up after {format_duration(self._timeout)} (--timeout)."

    def _evidence(self) -> str:
        job = self._job()
        fate = f"Job {job.id} {job.reason}." if job.state in FINAL_STATES else self._lateness()
        self._pool.cluster._fleet.keep_logs()
        return f"{fate} {self._pool.cluster._fleet.journal.quote(job.id)}"


def _indented(text: str) -> str:
    lines = text.rstrip().splitlines()[-_LOG_LINES:] or ["(it said nothing)"]
    return "".join(f"\n    {line}" for line in lines)


def _differences(ours: Mapping[str, str | None], theirs: Mapping[str, str | None]) -> list[str]:
    def matters(name: str) -> bool:
        here, there = ours[name], theirs.get(name)
        if name == "Python":
            return str(here).split(".")[:2] != str(there).split(".")[:2]
        return here != there and (name in probe.NEEDED or None not in (here, there))

    return [
        f"{name}: {theirs.get(name) or 'missing'} in the job, {ours[name] or 'missing'} here"
        for name in filter(matters, ours)
    ]
