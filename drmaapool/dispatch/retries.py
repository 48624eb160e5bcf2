"""What follows from each thing that can happen to a batch: a result, another run, or an error."""

from __future__ import annotations

import contextlib
import pickle
import re
import signal
import textwrap
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol

from drmaapool.dispatch import restarts
from drmaapool.dispatch.spans import Span
from drmaapool.dispatch.work import Work
from drmaapool.dispatch.workers import ConnectedJob, RunningBatch
from drmaapool.errors import Error, ItemCrashed, ItemTimeout
from drmaapool.jobs.events import JobLost
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.jobs.template import ASSUMED_MEMORY, OVERHEAD
from drmaapool.protocol.messages import Died, Failure, Frame, Overdue, Results, Returned, Usage
from drmaapool.protocol.packing import size_of
from drmaapool.sites.shape_at_sites import elsewhere, with_memory
from drmaapool.sources.tracebacks import with_source_lines
from drmaapool.units import Size, format_duration

# An item fails after this many jobs have died, with no known cause, while they ran it.
_DEATHS = 3
# It also fails after this many jobs have been lost, for any reason, while they ran it.
_LOSSES = 10
_OUTPUT_HEADING = "\nIts output ends:\n"
# The innermost of the user's frames in what `faulthandler` prints.
_CRASHED_FRAMES = re.compile(r"Current thread .*((?:\n  File (?!.*/worker/runner\.py).*){1,5})")

_SIGNAL_CAUSES = {
    signal.SIGKILL: "It most likely ran out of memory: raise `memory`, or set `max_memory`.",
    signal.SIGSEGV: "That is a fault in compiled code, or an allocation that failed.",
    signal.SIGBUS: "A mapped file may have shrunk, or /dev/shm may be full.",
    signal.SIGABRT: "Compiled code gave up, often for a failed assertion or allocation.",
    signal.SIGILL: "Compiled code may have been built for a newer CPU than this node's.",
    signal.SIGXCPU: "It reached the site's limit on CPU time.",
    signal.SIGXFSZ: "It reached the site's limit on file size.",
}


class RemoteTraceback(Exception):
    """The cause of an exception that a worker raised: where, its traceback and its output."""

    in_initializer = False
    output = ""
    in_worker = True


def cause_to_keep(error: BaseException) -> BaseException | None:
    """A failed item's cause. If it failed in this process, a text stands for the frames."""
    if error.__traceback__ is None or getattr(error.__cause__, "in_worker", False):
        return error.__cause__
    below: TracebackType | None = error.__traceback__
    while below and below.tb_frame.f_globals.get("__name__", "").startswith("drmaapool."):
        below = below.tb_next
    text = with_source_lines("".join(traceback.format_exception(type(error), error, below)))
    return RemoteTraceback(f"It failed in the driver:\n{text.rstrip()}")


def traceback_of(error: BaseException) -> str:
    """Where a failed item ran and its traceback there, without its output."""
    cause = cause_to_keep(error)
    return str(cause).partition(_OUTPUT_HEADING)[0] if isinstance(cause, RemoteTraceback) else ""


class Observer(Protocol):
    """Is told what becomes of items. None of its methods may wait."""

    def succeeded(self, items: int) -> None: ...

    def retried(self, items: int, *, after_failure: bool = False) -> None: ...

    def escalated(self, index: int, memory: Size, new_memory: Size) -> None: ...

    def batch_ended(self, batch: RunningBatch, usage: Usage) -> None: ...

    def failed(
        self, work: Work, span: Span, error: BaseException, job: ConnectedJob | None, quote: bool
    ) -> None:
        """Fail the span's one item for good; with ``quote``, add the end of the job's log."""


def _where(batch: RunningBatch) -> str:
    return f"in job {batch.job.id} on {batch.job.host}"


def _ends_with_its_job(batch: RunningBatch, now: float) -> bool:
    """True if a resumable call that fails now may have been hit by the signals of its walltime."""
    return batch.span.history.resumable and now >= batch.job.limit.deadline


def _rebuild(failure: Failure, where: str) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(failure.pickled or b"")
    except Exception:
        error = RuntimeError(f"{failure.summary} (the exception itself could not be sent back)")
    _drop_tracebacks(error)
    if failure.requeue:
        error = restarts.requeue_outside_call()
    who = "The initializer" if failure.in_initializer else "Item"
    text = f"{who} {where}:\n{with_source_lines(failure.traceback).rstrip()}"
    add_cause(error, text, failure.output).in_initializer = failure.in_initializer
    return error


def _drop_tracebacks(error: BaseException) -> None:
    """A runner that has imported dask sends them. Rebuilt, they hold this thread's variables."""
    waiting: list[object] = [error]
    seen: set[int] = set()
    while waiting:
        if isinstance(each := waiting.pop(), BaseException) and id(each) not in seen:
            seen.add(id(each))
            BaseException.with_traceback(each, None)
            members = each.args[1] if len(each.args) == 2 else None  # As in an ExceptionGroup.
            waiting += [
                each.__cause__,
                each.__context__,
                *(members if type(members) is list else ()),
            ]


def add_cause(error: BaseException, text: str, output: str) -> RemoteTraceback:
    if output:
        text += _OUTPUT_HEADING + textwrap.indent(output.rstrip(), "    ")
    cause = RemoteTraceback(text)
    cause.output = output
    # Not plain assignment, which a frozen dataclass refuses.
    BaseException.__setattr__(error, "__cause__", cause)
    with contextlib.suppress(Exception):
        # An error keeps an `output` of its own, as `CalledProcessError` has.
        if not hasattr(error, "output") or (output and isinstance(error, Error)):
            BaseException.__setattr__(error, "output", output)
    return cause


def _crash(batch: RunningBatch, index: int, status: int, output: str) -> ItemCrashed:
    head = f"Item {index} crashed {_where(batch)}: its process"
    if status >= 0:
        text = f"{head} exited with status {status} in the middle of the call."
        return ItemCrashed(text, index, exit_code=status)
    number = next((known for known in signal.Signals if known == -status), None)
    name = number.name if number else f"signal {-status}"
    cause = _SIGNAL_CAUSES.get(number, "") if number else ""
    if frames := _CRASHED_FRAMES.findall(output):
        cause += f"\nIt crashed here, most recent call first:{frames[-1]}"
    return ItemCrashed(f"{head} was killed by {name}. {cause}", index, number or -status)


class RetryPolicy:
    """Delivers items, fails them or puts them back in line, as word of their batches comes in."""

    def __init__(self, observer: Observer, hosts: HostPolicy, max_memory: int | None) -> None:
        self._observer = observer
        self._hosts = hosts
        self._max_memory = max_memory

    def results(
        self, batch: RunningBatch, message: Results, frames: list[Frame], now: float
    ) -> None:
        work, failures = batch.work, message.failures
        count, size = sum(part[0] for part in message.parts), size_of(frames)
        runs = [] if work.over else work.unpack(message.parts, frames)
        frames.clear()
        start, batch.settled = batch.settled, batch.settled + count
        if (usage := message.usage) is not None:
            # Before the results, so that the report is whole when a map returns.
            self._observer.batch_ended(batch, usage)
        for length, values in runs:
            span = batch.span.part(start, start + length)
            if isinstance(values, BaseException):
                self._unreadable_result(batch, span, values)
            else:
                own = {at - start: f for at, f in failures.items() if 0 <= at - start < length}
                self._settle(batch, span, values, own, size * length // count, now)
            start += length
        if count:
            failed = 0
            for failure in failures.values():
                size += len(failure.pickled or b"") + len(failure.traceback) + len(failure.output)
                failed += not failure.requeue
            work.sizer.received(count, size)
            self._hosts.items_ended(batch.job.host, count - len(failures), failed, now)
        if usage is not None:
            if batch.settled:
                work.sizer.timed(batch.settled, usage.seconds)
            if batch.settled < len(batch.span):
                work.put_back(batch.shape, batch.rest)

    def overdue(self, batch: RunningBatch, message: Overdue) -> None:
        batch.work.put_back(batch.shape, batch.span.part(message.keep))
        batch.span = batch.span.part(0, message.keep)
        batch.overdue, batch.at_last_item = True, message.exact
        batch.work.sizer.stuck(message.seconds)

    def returned(self, batch: RunningBatch, message: Returned) -> None:
        rest = batch.rest
        if message.unreadable is None:
            batch.work.put_back(batch.shape, rest)
        elif batch.size > 1:
            batch.work.put_back(batch.shape, rest.marked(cap=max(1, len(rest) // 2)))
        else:
            where = f"{rest.indices[0]} could not be unpacked {_where(batch)}"
            self._failed(batch, rest, _rebuild(message.unreadable, where))

    def died(self, batch: RunningBatch, message: Died, now: float) -> None:
        work, rest = batch.work, batch.rest
        if message.position is None and batch.size > 1:
            work.put_back(batch.shape, rest.marked(cap=max(1, len(rest) // 2), singly=True))
            return
        at = 0 if message.position is None else message.position - batch.settled
        if not 0 <= at < len(rest):  # It died between two items.
            work.put_back(batch.shape, rest)
            return
        work.put_back(batch.shape, rest.part(0, at))
        work.put_back(batch.shape, rest.part(at + 1))
        span = rest.part(at, at + 1).marked(cap=1)
        index = span.indices[0]
        if _ends_with_its_job(batch, now) and not message.timed_out:
            self._cut_off(batch, span, now)
            return
        self._hosts.items_ended(batch.job.host, 0, 1, now)
        if message.timed_out:
            text = f"Item {index} was stopped {_where(batch)}: it ran past `item_timeout`"
            error: Error = ItemTimeout(f"{text} ({work.settings.timeout:g} s).", index)
        else:
            status = -getattr(signal, message.signal, -message.status)
            error = _crash(batch, index, status, message.output)
        if message.output:
            add_cause(error, f"Item {index} ran {_where(batch)}.", message.output)
        crashed, killed = not message.timed_out, message.status == -signal.SIGKILL
        quote = crashed and not message.output  # The log would end with that output.
        self._failed(batch, span, error, out_of_memory=crashed and killed, quote=quote)

    def lost(self, batch: RunningBatch, event: JobLost, now: float) -> None:
        """The batch's job has gone."""
        rest = batch.rest
        if batch.at_last_item:
            batch.work.put_back(batch.shape, rest.part(0, -1))
            rest = rest.part(-1)
        if not rest or batch.aborted:
            batch.work.put_back(batch.shape, rest)
        elif event.ended_by == "site":
            self._observer.retried(len(rest))
            batch.work.put_back(batch.shape, rest)
        elif event.ended_by == "walltime":
            self._cut_off(batch, rest, now)
        else:
            self._interrupted(batch, rest, event, now)

    def reject(self, work: Work, span: Span, error_for: Callable[[int], BaseException]) -> None:
        """Fail items that no worker will run, each with the error for its index."""
        for at, index in enumerate(span.indices):
            if work.over:
                return
            self._observer.failed(work, span.part(at, at + 1), error_for(index), None, False)

    def _settle(
        self,
        batch: RunningBatch,
        span: Span,
        values: list[Any],
        failures: dict[int, Failure],
        size: int,
        now: float,
    ) -> None:
        good = span
        if failures:
            positions = [at for at in range(len(span)) if at not in failures]
            good, values = span.pick(positions), [values[at] for at in positions]
        if good:
            self._observer.succeeded(len(good))
            batch.work.deliver(good.indices, values, size)
            if batch.job.host not in span.history.failed_on:
                for host in span.history.failed_on:
                    self._hosts.blame(host, len(good), now)
        for at, failure in sorted(failures.items()):
            item = span.part(at, at + 1)
            if failure.requeue and not failure.in_initializer:
                self._out_of_time(batch, item, "raised Requeue", now, failure)
            elif _ends_with_its_job(batch, now):
                self._out_of_time(batch, item, "failed at the walltime", now, failure)
            else:
                number = "" if failure.in_initializer else f"{span.indices[at]} "
                error = _rebuild(failure, f"{number}failed {_where(batch)}")
                self._failed(batch, item, error, out_of_memory=failure.out_of_memory)

    def _unreadable_result(self, batch: RunningBatch, span: Span, error: BaseException) -> None:
        if len(span) > 1:
            self._observer.retried(len(span))
            batch.work.put_back(batch.shape, span.marked(singly=True))
            return
        text = f"Item {span.indices[0]} returned {_where(batch)}, but its result cannot be read."
        add_cause(error, text, "")
        self._failed(batch, span, error)

    def _failed(
        self,
        batch: RunningBatch,
        span: Span,
        error: BaseException,
        *,
        out_of_memory: bool = False,
        quote: bool = False,
    ) -> None:
        work, history = batch.work, span.history
        if work.over or (out_of_memory and self._escalate(batch, span)):
            return
        host, spare = batch.job.host, work.settings.retries - history.attempts
        if spare < 0:
            for suspect in history.failed_on - {host}:
                self._hosts.clear_suspicion(suspect)
        elif spare == 0 and history.failed_on <= {host}:
            spare = self._hosts.wants_comparison(batch.shape, host)
        if spare <= 0:
            self._observer.failed(work, span, error, batch.job, quote)
            return
        self._observer.retried(1, after_failure=True)
        failed_on = history.failed_on | {batch.job.host}
        work.put_back(batch.shape, span.marked(attempts=history.attempts + 1, failed_on=failed_on))

    def _escalate(self, batch: RunningBatch, span: Span) -> bool:
        """Put an item that ran out of memory in line for more, if it may have more."""
        shape, most, granted = batch.shape, self._max_memory, batch.job.facts.memory
        asked = batch.asked.memory
        had = asked or (max(granted - OVERHEAD, granted // 2) if granted else ASSUMED_MEMORY)
        if most is None or had >= most:
            return False
        self._observer.retried(len(span))
        if batch.size > 1:
            # The results held for the rest of its batch may be what filled the memory.
            batch.work.put_back(shape, span.marked(cap=max(1, len(span) // 16)))
            return True
        memory = Size(min(most, 2 * had))
        self._observer.escalated(span.indices[0], Size(had), memory)
        batch.work.put_back(with_memory(shape, memory), span.marked(cap=1, deaths=0))
        return True

    def _cut_off(self, batch: RunningBatch, span: Span, now: float) -> None:
        """These items were, or may have been, running when their job reached its walltime."""
        limit, index, known = batch.job.limit.walltime or 0, span.indices[0], len(span) == 1
        work, history = batch.work, span.history
        if history.resumable:
            self._out_of_time(batch, span, "was cut off by the walltime", now)
            return
        had_whole_job = known and (batch.on_fresh_worker or now - batch.began > 0.9 * limit)
        if had_whole_job and (other := elsewhere(batch.shape, batch.job.facts.site, limit)):
            self._observer.retried(1)
            work.put_back(other, span.marked(cap=1))
            return
        if had_whole_job and history.attempts >= work.settings.retries:
            text = (
                f"Item {index} cannot fit in a job. It had run for {now - batch.began:.0f} s "
                f"{_where(batch)} when that reached its walltime of {format_duration(limit)}. "
                "Raise `walltime`, or split the item. If the call saves its state and goes on "
                "from there, declare it with @resources(resumable=True)."
            )
            self._observer.failed(work, span, ItemTimeout(text, index), batch.job, False)
            return
        self._observer.retried(len(span), after_failure=had_whole_job)
        if known:
            attempts = history.attempts + had_whole_job
            span = span.marked(outlived=True, cap=1, attempts=attempts)
        work.put_back(batch.shape, span)

    def _out_of_time(
        self, batch: RunningBatch, span: Span, how: str, now: float, failure: Failure | None = None
    ) -> None:
        """Put a call that is not done in line for a job with more time, if jobs have a limit."""
        batch.job.requeued.add(batch.work.name)
        span = span.marked(deaths=0, least_time=restarts.more_time(batch.job.limit, now))
        self._restart(batch, span, how, now, failure)

    def _restart(
        self, batch: RunningBatch, span: Span, how: str, now: float, failure: Failure | None = None
    ) -> None:
        if again := restarts.restarted(span, batch.work.settings.retries):
            self._observer.retried(1)
            batch.work.put_back(batch.shape, again)
            return
        ran = f"ran {_where(batch)}"
        error = restarts.too_many_restarts(span, f"{ran} for {now - batch.began:.0f} s, and {how}")
        if failure is not None:
            trace = with_source_lines(failure.traceback).rstrip()
            add_cause(error, f"Item {span.indices[0]} {ran}:\n{trace}", failure.output)
        self._observer.failed(batch.work, span, error, batch.job, False)

    def _interrupted(self, batch: RunningBatch, span: Span, event: JobLost, now: float) -> None:
        """These items were, or may have been, running when their job died."""
        job, history, index = batch.job, span.history, span.indices[0]
        unexplained = event.ended_by not in ("signal", "cancel", "node")
        history = history._replace(deaths=history.deaths + unexplained, losses=history.losses + 1)
        if (event.ended_by == "memory" or history.alone) and self._escalate(batch, span):
            return
        if history.resumable and event.ended_by != "memory":
            # Not every batch system says that it has preempted a job.
            self._restart(batch, span.marked(deaths=history.deaths), f"the job {event.reason}", now)
            return
        if len(span) == 1 and (history.deaths >= _DEATHS or history.losses >= _LOSSES):
            text = (
                f"Item {index} was running each time when {history.losses} jobs died, so it is "
                f"the likely cause. The last, {job.id} on {job.host}, {event.reason}. If the "
                "item needs more memory, raise `memory`."
            )
            self._observer.failed(batch.work, span, ItemCrashed(text, index), job, True)
            return
        self._observer.retried(len(span))
        # Each death narrows down which of the items it can be.
        cap = max(1, len(span) // 16) if unexplained else history.cap
        batch.work.put_back(batch.shape, Span(span.indices, span.items, history._replace(cap=cap)))
