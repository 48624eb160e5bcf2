"""The interface through which the helper submits, polls and cancels jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from drmaapool.backends.base import Backend
from drmaapool.backends.shell import run_command
from drmaapool.backends.values import JobRequest, JobStatus, Output, Unavailable
from drmaapool.errors import ConfigError
from drmaapool.submit.values import HelperSetup, Library, Plan

Send = Callable[[], list[str]]
"""Makes one submission, and returns its jobs' ids."""


class PartlySubmitted(Exception):
    """Some jobs were accepted, and the answer for the next was lost."""

    def __init__(self, ids: list[str]) -> None:
        super().__init__(ids)
        self.ids = ids


class Router:
    """Submits, polls and cancels one backend's jobs. Several threads call it at once."""

    def __init__(self, backend: Backend, setup: HelperSetup) -> None:
        self._backend = backend
        self._setup = setup

    def prepare(self, request: JobRequest) -> tuple[Plan, Send]:
        """Do the steps that cannot create a job. Return the plan, and a function that submits."""
        raise NotImplementedError

    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        """As `Backend.status`."""
        raise Unavailable

    def cancel(self, ids: Sequence[str]) -> None:
        """As `Backend.cancel`."""
        raise Unavailable

    def find(self, request: JobRequest) -> list[str]:
        """As `Backend.find`."""
        raise Unavailable

    def cancel_unknown(self) -> bool:
        """Cancel all of the pool's jobs without their ids, and return whether that worked."""
        return False

    def time_limit(self, job_id: str) -> int | None:
        """As `Backend.time_limit`."""
        return None

    def libraries(self) -> list[Library]:
        """Each libdrmaa that was tried."""
        return []

    def forget(self, ids: Iterable[str]) -> None:
        """Drop what is known of jobs that have ended. Must not block."""

    def disown(self, ids: Iterable[str]) -> None:
        """Leave jobs to run on after `close`. Must not block."""

    def state(self) -> dict[str, Any]:
        """What the next helper would need in `restore`, as JSON data. Must not block."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take over from a helper that was killed."""

    def interrupt(self) -> None:
        """End a submission that hangs, as its jobs are no longer wanted. Must not block."""

    def close(self) -> None:
        """Release the connection to the batch system, if there is one."""

    def _run(self, argv: Sequence[str]) -> Output:
        return run_command(argv, self._setup.environ, timeout=self._setup.timeouts.command)


class BrokenRouter(Router):
    """Replaces a backend that did not load, so that the helper can report why and clean up."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def prepare(self, request: JobRequest) -> tuple[Plan, Send]:
        raise ConfigError(self._reason)
