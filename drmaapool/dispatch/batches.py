"""Which items a worker may take next."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

from drmaapool.dispatch.restarts import least_time
from drmaapool.dispatch.retries import RetryPolicy
from drmaapool.dispatch.sizing import batch_bytes
from drmaapool.dispatch.spans import History, Span
from drmaapool.dispatch.work import Work
from drmaapool.dispatch.workers import ConnectedJob, Queue, Worker
from drmaapool.errors import ItemTimeout
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.needs import Resources
from drmaapool.protocol.functions import PackedFunction
from drmaapool.protocol.handles import References
from drmaapool.protocol.messages import Frame
from drmaapool.protocol.packing import SMALL_MESSAGE, TooLarge, size_of
from drmaapool.sites.shape_at_sites import elsewhere
from drmaapool.units import format_duration

# How fast a function is taken to get into a runner.
_BYTES_PER_SECOND = 200e6
# Transfers shorter than this many seconds are not delayed.
_NEGLIGIBLE = 0.02
# The jobs that hold a large function have its map to themselves for this many transfers' time.
_HEAD_START = 3


class BatchPicker:
    """Takes a batch from a piece of work, for one worker. No call takes longer in a larger pool."""

    def __init__(self, hosts: HostPolicy, retries: RetryPolicy) -> None:
        self._hosts = hosts
        self._retries = retries

    def most_items(self, job: ConnectedJob, shape: Resources, now: float) -> float:
        """How many items a batch in this job may have just now, whatever its work."""
        if job.draining or (job.capacity and not job.capacity.ask(shape, now)):
            return 0
        if len(job.batches) == 1 and next(iter(job.batches.values())).span.history.alone:
            return 0
        return self._hosts.most_items(shape, job.host, now)

    def take(
        self, work: Work, queue: Queue, worker: Worker, most: float, workers: int, now: float
    ) -> tuple[Span, list[PackedFunction], list[PackedFunction], list[Frame]] | None:
        """Items, their functions, the values of ``put`` in them, and their pickle.

        A batch that will not pickle is cut smaller.
        """
        shape, job, sizer = queue.shape, worker.job, work.sizer
        if _better_left_to_others(work, shape, job, now):
            return None
        backlog, left = work.backlogs[shape], job.limit.deadline - now
        accepts = functools.partial(self._accepts, worker, work, shape, now)
        while waiting := work.waiting(shape):
            idle = min(workers, queue.coming + 1)
            size = min(most, sizer.size(waiting, workers, idle, job.facts.round_trip))
            if sizer.seconds and left < 2 * size * sizer.seconds:
                size = max(1, left / (2 * sizer.seconds))
            if (span := backlog.take(int(size), accepts)) is None:
                self._reject_too_long(work, shape, worker, now)
                return None
            if not (span := work.claim(span)):
                continue
            try:
                limit = 2 * batch_bytes(workers) if len(span) > 1 else math.inf
                with References() as shared:
                    functions, frames = work.pack(span, limit)
                new_bytes = _count_new_values(job, shared, limit) if shared else 0
            except TooLarge:
                sizer.packed(len(span), 4 * int(limit))
                work.put_back(shape, span)
                most = max(1, len(span) // 4)
            except BaseException as error:
                if len(span) > 1:
                    work.put_back(shape, span.marked(cap=len(span) // 2))
                else:
                    self._retries.reject(work, span, lambda _, error=error: error)  # type: ignore[misc]
            else:
                sizer.packed(len(span), size_of(frames) + new_bytes)
                if work.function is not None and _transfer_time(work.function):
                    job.functions.add(work.function.id)
                return span, functions, list(shared), frames
        return None

    def _accepts(
        self, worker: Worker, work: Work, shape: Resources, now: float, history: History
    ) -> bool:
        job = worker.job
        if history.alone and job.batches:
            return False
        if history.failed_on and self._has_better_host(job, shape, history.failed_on):
            return False
        resumes = history.resumable or history.restarts
        if (history.duration or resumes) and not job.limit.confirmed:
            return False
        if (left := job.limit.deadline - now) == math.inf:
            return True
        if work.name in job.requeued or history.duration > max(0, left):
            fits = False
        elif resumes and not history.outlived:
            fits = least_time(history, job.limit) <= left or worker.is_fresh(now)
        elif history.duration:
            fits = True
        else:
            # A guess must not keep an item from the best that any job can offer.
            fits = (not history.outlived and work.sizer.longest < left) or worker.is_fresh(now)
        if not fits:
            job.too_short.add(worker)
        return fits

    def _has_better_host(
        self, job: ConnectedJob, shape: Resources, failed_on: Collection[str]
    ) -> bool:
        """True if a failed item should run again elsewhere than in this job."""
        if job.facts.site:
            # What one host lacks, such as a file or a package, its whole site may lack.
            sites = tuple(f"{host.partition(':')[0]}:" for host in failed_on)
            if job.host.startswith(sites) and self._hosts.has_host_outside(shape, sites):
                return True
        return job.host in failed_on and self._hosts.has_host_besides(shape, failed_on)

    def _reject_too_long(self, work: Work, shape: Resources, worker: Worker, now: float) -> None:
        """Fail, or leave to other sites, the items that need more time than this new job has."""
        job, backlog = worker.job, work.backlogs[shape]
        if not (worker in job.too_short and not job.batches and worker.is_fresh(now)):
            return
        left = job.limit.deadline - now

        def error_for(duration: float, index: int) -> ItemTimeout:
            return ItemTimeout(
                f"Item {index} cannot fit in a job. It needs {format_duration(duration)}, and a "
                f"new job has {left:.0f} s left of its walltime of "
                f"{format_duration(job.limit.walltime or 0)}. Raise `walltime`.",
                index,
            )

        while span := backlog.take(len(backlog), lambda history: history.duration > max(0, left)):
            if other := elsewhere(shape, job.facts.site, job.limit.walltime or 0):
                work.put_back(other, span)
            else:
                error = functools.partial(error_for, span.history.duration)
                self._retries.reject(work, span, error)
            job.too_short.discard(worker)


def _count_new_values(job: ConnectedJob, values: References, limit: float) -> int:
    """Note that the job gets these values, and return the bytes of those that are new to it.

    Items that each have a large value of their own must not all go to one job. The largest is left
    out, since all items may have the same.
    """
    new = {each.id: each.size for each in values if each.id not in job.functions}
    size = sum(new.values()) - max(new.values(), default=0)
    if size > limit:
        raise TooLarge
    job.functions.update(key for key in new if new[key] >= SMALL_MESSAGE)
    return int(size)


def _transfer_time(function: PackedFunction) -> float:
    seconds = function.size / _BYTES_PER_SECOND
    return seconds if seconds >= _NEGLIGIBLE else 0.0


def _better_left_to_others(work: Work, shape: Resources, job: ConnectedJob, now: float) -> bool:
    """True if the jobs that hold a large function may be done before this one could have it."""
    function = work.function
    if function is None or not work.batches or function.id in job.functions:
        return False
    transfer = _transfer_time(function)
    if not transfer or now - work.counts.began > _HEAD_START * transfer:
        return False
    return (work.sizer.seconds or 0) * work.waiting(shape) <= transfer
