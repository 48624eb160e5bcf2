"""The part of a `Status` that pools and clusters share: the options and the jobs. No dask."""

from __future__ import annotations

import dataclasses
from collections import Counter

from drmaapool.config.options import Options
from drmaapool.jobs.job import FINAL_STATES
from drmaapool.jobs.manager import JobManager
from drmaapool.needs import Resources
from drmaapool.status import Status


def status_of_options(options: Options, backend: str) -> Status:
    """The status of something that has no job and no work yet."""
    resources = Resources(
        cpus=options.cpus, memory=options.memory, gpus=options.gpus, queue=options.queue
    )
    shared = options.cluster is not None
    return Status("new", backend, shared, resources, options.walltime, options.item_timeout)


def status_of_jobs(manager: JobManager, *, brief: bool = False) -> Status:
    """What the manager knows already. With ``brief``, single jobs are left out, to save time."""
    closed = manager.closed  # First, so that the status of something closed is its last state.
    overview = manager.overview()
    jobs = () if brief else tuple(manager.jobs())
    problems = () if closed else tuple(overview.problems)
    reasons = Counter(
        (job.state, job.reason)
        for job in jobs
        if job.state not in FINAL_STATES and (job.state != "running" or job.reason)
    )
    waits = [
        f"Jobs {state}: {count:,}" + (f" ({reason})." if reason else ".")
        for (state, reason), count in reasons.most_common()
    ]
    return dataclasses.replace(
        status_of_options(manager.options, manager.backend.name),
        state="closed" if closed else "open",
        workers=overview.workers,
        jobs=jobs,
        summary=manager.summary(),
        waiting=(*problems, *waits),
        problems=problems,
        errors=() if brief else tuple(manager.start_errors()),
    )
