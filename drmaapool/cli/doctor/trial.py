"""One real job, followed step by step.

Lines around the user's prologue leave marks in a shared folder, so that a job which never
connects still shows how far it got.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import socket
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import drmaapool
from drmaapool.cli.doctor import probe
from drmaapool.errors import Error, SubmitError
from drmaapool.jobs.job import FINAL_STATES, Job
from drmaapool.jobs.manager import JobManager
from drmaapool.jobs.script import export_lines, quote_program
from drmaapool.pool.results import AsyncResult
from drmaapool.system.polling import wait_until
from drmaapool.units import format_duration

STEPS = ("accepted", "started", "shared folder", "prologue", "python", "connected", "result")

_ENTERED, _PREPARED, _PROBED = "entered", "prepared", "probed"
_LOG_LINES = 15


class Step(NamedTuple):
    """How one step went. ``ok`` is ``None`` if it was not reached."""

    name: str
    ok: bool | None
    detail: str = ""
    fix: str = ""


class _StepFailed(Exception):
    def __init__(self, detail: str, fix: str) -> None:
        super().__init__(detail)
        self.fix = fix


class TrialJob:
    """Submits a job as a pool with these options would.

    Args:
        manager: Used only for its folders, which are removed however this process ends.
        given: The options from the command line.
        timeout: How many seconds all the steps may take.
        on_wait: Called with each new reason for which the job waits.
    """

    def __init__(
        self,
        manager: JobManager,
        given: Mapping[str, Any],
        timeout: float,
        on_wait: Callable[[str], None],
    ) -> None:
        self._manager = manager
        self._given = given
        self._timeout = timeout
        self._on_wait = on_wait
        self._reason = ""
        self._exits = contextlib.ExitStack()
        self._pool: drmaapool.Pool
        self._answer: AsyncResult[str]
        self._deadline: float

    def run(self, on_step: Callable[[Step], None]) -> None:
        """Report each step as it ends, up to the first that fails."""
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
                    on_step(Step(name, True, check()))
                except _StepFailed as failure:
                    if name != "accepted" and (name == "result" or self._job().state == "failed"):
                        self._manager.keep_logs()
                    on_step(Step(name, False, str(failure), failure.fix))
                    return

    def _check_accepted(self) -> str:
        fix = "Check `queue`, `account`, `walltime` and the resources against what the site offers."
        options: dict[str, Any] = {
            **self._given,
            "backend": self._manager.backend,
            "prologue": self._prologue(),
            "processes": self._manager.options.fewest_per_job,
            "retries": 0,
            "progress": False,
            "log_dir": self._manager.logs.path,
        }
        try:
            self._pool = drmaapool.Pool(**options)
            if run := self._pool.report().run:  # Or it would be the user's latest run.
                self._exits.callback(shutil.rmtree, run.path, ignore_errors=True)
            self._exits.enter_context(self._pool)
            self._answer = self._pool.apply_async(socket.gethostname)
        except Error as error:
            raise _StepFailed(str(error), fix) from None
        self._deadline = time.monotonic() + self._timeout
        if not self._wait_for(lambda: self._pool.status().jobs):
            status, raised = self._pool.status(), self._error()
            errors = [raised] if raised else status.errors
            if any(isinstance(e, SubmitError) and e.cause == "unavailable" for e in errors):
                fix = "See that the batch system's own commands work on this host, or try later."
            raise _StepFailed(str(raised or f"{self._time_is_up()} {status.summary}"), fix)
        return f"job {self._job().id}"

    def _check_started(self) -> str:
        if self._wait_for(lambda: self._job().host or self._job().state == "running"):
            return f"on {self._job().host}" if self._job().host else "the job runs"
        job = self._job()
        if job.state not in FINAL_STATES:
            raise _StepFailed(
                f"{self._time_is_up()} Job {job.id} waits: {job.reason or 'no reason is given'}.",
                "If the cluster is only busy, raise --timeout. Otherwise try another `queue`, or "
                "a shorter `walltime` and less `memory`.",
            )
        if self._start_cause() != "vanished":
            raise _StepFailed(
                f"Job {job.id} did not start: {job.reason}",
                "Check `queue`, `walltime` and the resources against the site's limits, and that "
                "the nodes see `shared_dir`.",
            )
        return f"the job {job.reason}"

    def _check_shared_folder(self) -> str:
        shared_dir = os.path.dirname(self._manager.folder.path)
        if self._wait_for(lambda: self._has_mark(_ENTERED)):
            return f"the node reads and writes {shared_dir}"
        if self._job().host:
            raise _StepFailed(
                self._ending_and_log(),
                f"The node must see the working directory, {os.getcwd()}, and `log_dir`. Start "
                "from a folder that the nodes share, such as your home.",
            )
        raise _StepFailed(
            f"The job left no trace in {shared_dir}.",
            "Set `shared_dir` to a folder that the nodes can read and write. /tmp is rarely one.",
        )

    def _check_prologue(self) -> str:
        if not self._wait_for(lambda: self._has_mark(_PREPARED)):
            raise _StepFailed(
                f"The prologue did not get to its end. {self._ending_and_log()}",
                "Correct `prologue`: each line must succeed in bash on the node. If `module` is "
                "not found there, put `source /etc/profile` first.",
            )
        return "it ran to its end" if self._manager.options.prologue else "there is none"

    def _check_python(self) -> str:
        fix = (
            "Set `python` to an interpreter that the nodes can run and that has the driver's "
            f"versions. If they see {sys.executable}, leave `python` out; it may need its module "
            "in `prologue`."
        )
        if image := self._manager.options.container:
            fix = (
                "The nodes must see `container`, and have apptainer or singularity after "
                "`prologue`. The image needs a Python of the driver's minor version: `python3` on "
                "its PATH, or the one that `python` names."
            )
        if not self._wait_for(lambda: self._has_mark(_PROBED)):
            raise _StepFailed(self._ending_and_log(), fix)
        output = Path(self._manager.folder.join(_PROBED)).read_text(errors="replace")
        try:
            # A container's runtime may add lines of its own.
            found = json.loads([line for line in output.splitlines() if line[:1] == "{"][-1])
            executable, theirs = found["executable"], found["versions"]
        except (ValueError, LookupError, TypeError):
            text = f"{self._interpreter()} does not run as Python in the job:{_indented(output)}"
            raise _StepFailed(text, fix) from None
        differences = _differences(probe.versions(), theirs)
        if image:  # It is meant to have other packages.
            return "; ".join([f"Python {theirs['Python']} in {image}", *differences])
        if differences:
            listed = _indented("\n".join(differences))
            raise _StepFailed(f"The job's {executable} is not like the driver's:{listed}", fix)
        return f"Python {theirs['Python']} and dask {theirs['dask']}, as the driver has"

    def _check_connected(self) -> str:
        cluster = self._pool.cluster
        if self._wait_for(lambda: cluster.scheduler.workers or self._succeeded()):
            return f"to {cluster.scheduler_address}"
        detail = self._ending_and_log()
        fix = "The log should say why. The job's main process needs memory too: try more `memory`."
        if self._start_cause() == "unreachable" or self._job().state not in FINAL_STATES:
            fix = (
                "The node cannot reach the driver's port. Ask which ports the firewall lets "
                "through, and set `port` to that range; set `interface` to the network that the "
                "nodes are on; or run the driver as a job, with `drmaapool run`."
            )
        raise _StepFailed(detail, fix)

    def _check_result(self) -> str:
        if self._wait_for(self._succeeded):
            return f"a call returned from {self._answer.get()}"
        raise _StepFailed(
            str(self._error() or self._ending_and_log()),
            "The worker connected, but could not run a call. Try more `memory` and `walltime`.",
        )

    def _prologue(self) -> list[str]:
        folder, options = self._manager.folder, self._manager.options
        entered, prepared, probed = (
            shlex.quote(folder.join(mark)) for mark in (_ENTERED, _PREPARED, _PROBED)
        )
        source = folder.write("probe.py", Path(probe.__file__).read_bytes())
        template, shape = self._manager.template, self._manager.shape
        spec = template.spec(shape)
        program, *arguments = template.python_command(shape, [source, *spec.path_first, *spec.path])
        command = f"{quote_program(program)} {shlex.join([*arguments, '--', *spec.path_last])}"
        script = folder.write("probe.sh", f"{export_lines(options.env)}exec {command}\n")
        first, *rest = options.prologue or [""]
        return [
            f": > {entered}; {first}",  # One line, so that the user's line numbers stay right.
            *rest,
            f": > {prepared}",
            f"(. {shlex.quote(script)}) > {probed}.new 2>&1 || true",
            f"command -p mv {probed}.new {probed}",
        ]

    def _interpreter(self) -> str:
        options = self._manager.options
        if options.container:
            return f"{options.python or 'python3'} in {options.container}"
        return options.python or sys.executable

    def _has_mark(self, name: str) -> bool:
        # Listing the folder makes NFS drop its note that the file does not exist.
        return name in os.listdir(self._manager.folder.path)

    def _job(self) -> Job:
        return self._pool.status().jobs[0]

    def _succeeded(self) -> bool:
        return self._answer.ready() and self._answer.successful()

    def _wait_for(self, condition: Callable[[], object]) -> bool:
        """Whether the condition comes true before the job, the call or our time ends."""

        def settled() -> bool:
            jobs = self._pool.status().jobs[:1]
            for job in jobs:
                if job.state == "pending" and job.reason not in ("", self._reason):
                    self._reason = job.reason
                    self._on_wait(job.reason)
            over = self._answer.ready() or any(job.state in FINAL_STATES for job in jobs)
            return over or bool(condition())

        wait_until(settled, self._deadline - time.monotonic(), longest=0.05)
        return bool(condition())

    def _error(self) -> Exception | None:
        """What the call has raised, if it has."""
        try:
            if self._answer.ready():
                self._answer.get()
        except Exception as error:
            return error
        return None

    def _start_cause(self) -> str | None:
        """Why the job ended before it connected, if it did."""
        status = self._pool.status()
        return next((e.cause for e in status.errors if e.job == status.jobs[0].id), None)

    def _time_is_up(self) -> str:
        return f"The time is up after {format_duration(self._timeout)} (--timeout)."

    def _ending_and_log(self) -> str:
        job = self._job()
        ending = f"Job {job.id} {job.reason}." if job.state in FINAL_STATES else self._time_is_up()
        self._manager.keep_logs()
        return f"{ending} {self._manager.logs.quote(job.id)}"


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
