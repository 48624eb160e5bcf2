"""What the helper needs of a way to run jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from drmaapool.backends.values import JobRequest, JobStatus, Unavailable
from drmaapool.errors import ConfigError
from drmaapool.submit.values import Library, Plan

Send = Callable[[], list[str]]
"""Makes one submission, and returns its jobs' ids."""


class PartlySubmitted(Exception):
    """Some jobs were accepted, and the answer for the next was lost."""

    def __init__(self, ids: list[str]) -> None:
        super().__init__(ids)
        self.ids = ids


class Router:
    """The routes of one backend. Several threads call it at once."""

    def plan(self, request: JobRequest) -> Plan:
        """Say how a request would be submitted."""
        raise NotImplementedError

    def prepare(self, request: JobRequest) -> Send:
        """Do all of a submission that cannot make a job, and return the rest."""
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

    def memory(self) -> dict[str, Any]:
        """What the next helper would need in `restore`, as JSON data. Must not block."""
        return {}

    def restore(self, memory: Mapping[str, Any]) -> None:
        """Take over from a helper that was killed."""

    def interrupt(self) -> None:
        """End a submission that hangs, as its jobs are no longer wanted. Must not block."""

    def close(self) -> None:
        """Let go of the batch system."""


class BrokenRouter(Router):
    """Stands in for a backend that did not load, so that the helper can say why and tidy up."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def plan(self, request: JobRequest) -> Plan:
        raise ConfigError(self._reason)

    def prepare(self, request: JobRequest) -> Send:
        raise ConfigError(self._reason)
