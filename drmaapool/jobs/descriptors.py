"""The limit on open files, which limits how many jobs can connect, and the runners of a job."""

from __future__ import annotations

import contextlib
import resource

import psutil

# Kept free for the user's own files, dask's, and connections that are being replaced.
_RESERVE = 64


class DescriptorLimit:
    """Raises the soft limit as far as the jobs need it.

    Not further, since child processes inherit it, and some fail with a very high one.
    """

    def __init__(self, per_job: int) -> None:
        self._per_job = per_job
        self._taken = psutil.Process().num_fds() + _RESERVE

    def make_room(self, jobs: int) -> int:
        """Return how many of so many jobs can connect; always at least one."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Twice the need, for other pools of this process and for jobs that overlap at a walltime.
        wanted = 2 * (self._taken + self._per_job * jobs)
        if hard != resource.RLIM_INFINITY:
            wanted = min(wanted, hard)
        if 0 <= soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
        return jobs if soft < 0 else min(jobs, max(1, (soft - self._taken) // self._per_job))

    def warning(self, wanted: int, possible: int) -> str:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"Only {possible} of {wanted} jobs are submitted: each takes {self._per_job} of the "
            f"{limit} files that this process may have open (ulimit -Hn). Raise `workers_per_job` "
            "to get the same workers from fewer jobs, or have the limit raised."
        )
