"""What follows from each thing that can happen to a batch: a result, another run, or an error."""

from __future__ import annotations

import dataclasses
import pickle
import signal
from typing import Any

from drmaapool.cluster.blueprint import ASSUMED_MEMORY, OVERHEAD
from drmaapool.cluster.fleet import Fleet
from drmaapool.errors import ItemCrashed, ItemTimeout
from drmaapool.needs import Resources
from drmaapool.pool.hosts import HostHealth
from drmaapool.pool.report import Recorder
from drmaapool.pool.seats import Flight, Post
from drmaapool.pool.spans import Span
from drmaapool.pool.work import Work
from drmaapool.units import Size, format_duration, format_size
from drmaapool.worker.messages import Died, Failure, Frame, Overdue, Results, Returned
from drmaapool.worker.packing import describe, size_of, unpack

_DEATHS = 3
_LOSSES = 10
_LOGGED_FAILURES = 20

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
    """The cause of an exception that a worker raised: where, and the traceback there."""

    in_initializer = False


def _where(flight: Flight) -> str:
    return f"in job {flight.seat.post.id} on {flight.seat.post.host}"


def _rebuild(failure: Failure, where: str) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(failure.pickled or b"")
    except Exception:
        error = RuntimeError(f"{failure.summary} (the exception itself could not be sent back)")
    who = "The initializer" if failure.in_initializer else "Item"
    cause = RemoteTraceback(f"{who} {where}:\n{failure.traceback.rstrip()}")
    cause.in_initializer = failure.in_initializer
    # Not plain assignment, which a frozen dataclass refuses.
    BaseException.__setattr__(error, "__cause__", cause)
    return error


class Verdicts:
    """Settles items, or puts them back, as word of their batches comes in."""

    def __init__(self, fleet: Fleet, recorder: Recorder, health: HostHealth) -> None:
        self._fleet = fleet
        self._recorder = recorder
        self._health = health

    def results(self, flight: Flight, message: Results, frames: list[Frame], now: float) -> None:
        work, host = flight.work, flight.seat.post.host
        first, size = flight.settled, size_of(frames)
        successes = 0
        for count, frame_count in message.parts:
            span = flight.span.part(flight.settled, flight.settled + count)
            offset = flight.settled - first
            flight.settled += count
            part, frames[:frame_count] = frames[:frame_count], []
            if work.over:
                continue
            try:
                values = unpack(part)
            except BaseException as error:
                self._unreadable_result(flight, span, error)
                continue
            failures = {
                at: message.failures[offset + at]
                for at in (range(count) if message.failures else ())
                if offset + at in message.failures
            }
            successes += count - len(failures)
            self._settle(flight, span, values, failures)
        if flight.settled > first:
            work.sizer.received(flight.settled - first, size)
        self._health.record(host, successes, len(message.failures), now)
        if message.usage is not None:
            if flight.settled:
                work.sizer.timed(flight.settled, message.usage.seconds)
            self._recorder.used(flight, message.usage)
            work.put_back(flight.shape, flight.rest)
            if message.usage.loaded:
                self._warn_of_edits(flight)

    def overdue(self, flight: Flight, message: Overdue) -> None:
        flight.overdue = True
        flight.work.put_back(flight.shape, flight.span.part(message.keep))
        flight.span = flight.span.part(0, message.keep)
        flight.work.sizer.stuck(message.seconds)

    def returned(self, flight: Flight, message: Returned) -> None:
        rest = flight.rest
        if message.unreadable is None:
            flight.work.put_back(flight.shape, rest)
        elif flight.size > 1:
            flight.work.put_back(flight.shape, rest.marked(cap=max(1, len(rest) // 2)))
        else:
            where = f"{rest.indices[0]} could not be unpacked {_where(flight)}"
            self._failed(flight, rest, _rebuild(message.unreadable, where))

    def died(self, flight: Flight, message: Died, now: float) -> None:
        work, rest = flight.work, flight.rest
        if message.position is None and flight.size > 1:
            work.put_back(flight.shape, rest.marked(cap=max(1, len(rest) // 2)))
            return
        at = 0 if message.position is None else message.position - flight.settled
        if not 0 <= at < len(rest):  # It died between two items.
            work.put_back(flight.shape, rest)
            return
        work.put_back(flight.shape, rest.part(0, at))
        work.put_back(flight.shape, rest.part(at + 1))
        span = rest.part(at, at + 1).marked(cap=1)
        index = span.indices[0]
        self._health.record(flight.seat.post.host, 0, 1, now)
        if message.timed_out:
            text = f"Item {index} was stopped {_where(flight)}: it ran past `item_timeout`"
            self._failed(flight, span, ItemTimeout(f"{text} ({work.settings.timeout:g} s).", index))
        else:
            crash = self._crash(flight, index, message.status)
            self._failed(flight, span, crash, out_of_memory=crash.signal == signal.SIGKILL)

    def lost(self, post: Post, now: float) -> None:
        """A job has gone. ``now`` is when."""
        for seat in post.seats:
            for waiting in seat.flights[1:]:
                waiting.work.put_back(post.shape, waiting.rest)
            for flight in seat.flights[:1]:
                rest = flight.rest
                if flight.overdue:
                    flight.work.put_back(post.shape, rest.part(0, -1))
                    rest = rest.part(-1)
                if rest and not flight.aborted:
                    self._interrupted(flight, rest, now)
                else:
                    flight.work.put_back(post.shape, rest)

    def reject(
        self, work: Work, span: Span, error: BaseException, post: Post | None = None
    ) -> None:
        """Fail one item for good."""
        if work.over:
            return
        index = span.indices[0]
        self._recorder.failed(index, work.item(span, 0), post, error)
        self._fleet.keep_logs()
        if work.tally.failed < _LOGGED_FAILURES:
            cause = f"\n{error.__cause__}" if error.__cause__ else ""
            self._fleet.journal.info(
                f"Item {index} of {work.tally.label} failed: {describe(error)}{cause}"
            )
        work.fail(index, error)

    def _settle(
        self, flight: Flight, span: Span, values: list[Any], failures: dict[int, Failure]
    ) -> None:
        good = span
        if failures:
            positions = [at for at in range(len(span)) if at not in failures]
            good, values = span.pick(positions), [values[at] for at in positions]
        if good:
            self._recorder.done += len(good)
            flight.work.deliver(good.indices, values)
            if flight.seat.post.host not in span.history.failed_on:
                for host in span.history.failed_on:
                    self._health.blame(host, len(good))
        for at, failure in failures.items():
            number = "" if failure.in_initializer else f"{span.indices[at]} "
            error = _rebuild(failure, f"{number}failed {_where(flight)}")
            self._failed(flight, span.part(at, at + 1), error, out_of_memory=failure.out_of_memory)

    def _unreadable_result(self, flight: Flight, span: Span, error: BaseException) -> None:
        if len(span) > 1:
            self._recorder.retried += len(span)
            flight.work.put_back(flight.shape, span.marked(singly=True))
            return
        text = f"Item {span.indices[0]} returned {_where(flight)}, but its result cannot be read."
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(text))
        self._failed(flight, span, error)

    def _failed(
        self, flight: Flight, span: Span, error: BaseException, *, out_of_memory: bool = False
    ) -> None:
        work, post, history = flight.work, flight.seat.post, span.history
        if out_of_memory and self._escalate(flight, span):
            return
        if history.attempts >= work.settings.retries:
            self.reject(work, span, error, post)
            return
        self._recorder.retried += 1
        self._fleet.keep_logs()
        again = span.marked(
            attempts=history.attempts + 1, failed_on=history.failed_on | {post.host}
        )
        work.put_back(post.shape, again)

    def _escalate(self, flight: Flight, span: Span) -> bool:
        """Put an item that ran out of memory in line for more, if it may have more."""
        shape, most = flight.shape, self._fleet.options.max_memory
        granted = flight.seat.post.entry.memory
        had = shape.memory or (max(granted - OVERHEAD, granted // 2) if granted else ASSUMED_MEMORY)
        if most is None or had >= most:
            return False
        self._recorder.retried += len(span)
        if flight.size > 1:
            # The results held for the rest of its batch may be what filled the memory.
            flight.work.put_back(shape, span.marked(cap=max(1, len(span) // 16)))
            return True
        larger: Resources = dataclasses.replace(shape, memory=Size(min(most, 2 * had)))
        self._recorder.escalated(span.indices[0], Size(had), Size(min(most, 2 * had)))
        self._fleet.journal.info(
            f"Item {span.indices[0]} ran out of memory with {format_size(had)}, "
            f"and runs again with {larger.memory!r}."
        )
        flight.work.put_back(larger, span.marked(cap=1, deaths=0))
        return True

    def _crash(self, flight: Flight, index: int, status: int) -> ItemCrashed:
        log = self._fleet.journal.quote(flight.seat.post.id)
        head = f"Item {index} crashed {_where(flight)}: its process"
        if status >= 0:
            text = f"{head} exited with status {status} in the middle of the call.\n{log}"
            return ItemCrashed(text, index, exit_code=status)
        number = next((known for known in signal.Signals if known == -status), None)
        name = number.name if number else f"signal {-status}"
        cause = _SIGNAL_CAUSES.get(number, "") if number else ""
        return ItemCrashed(f"{head} was killed by {name}. {cause}\n{log}", index, number or -status)

    def _interrupted(self, flight: Flight, span: Span, now: float) -> None:
        """These items were, or may have been, running when their job ended."""
        work, post, history = flight.work, flight.seat.post, span.history
        entry, index, known = post.entry, span.indices[0], len(span) == 1
        if entry.ended_by == "walltime":
            limit = entry.limit or 0
            if known and (flight.on_fresh_seat or now - flight.began > 0.9 * limit):
                text = (
                    f"Item {index} cannot fit in a job. It had run for {now - flight.began:.0f} s "
                    f"{_where(flight)} when that reached its walltime of {format_duration(limit)}. "
                    "Raise `walltime`, or split the item."
                )
                self.reject(work, span, ItemTimeout(text, index), post)
                return
            self._recorder.retried += len(span)
            work.put_back(post.shape, span.marked(outlived=True, cap=1) if known else span)
            return
        unexplained = entry.ended_by not in ("signal", "cancel", "node")
        history = history._replace(deaths=history.deaths + unexplained, losses=history.losses + 1)
        if (entry.ended_by == "memory" or history.alone) and self._escalate(flight, span):
            return
        if known and (history.deaths >= _DEATHS or history.losses >= _LOSSES):
            text = (
                f"Item {index} was running each time when {history.losses} jobs died, so it is "
                f"the likely cause. The last, {post.id} on {post.host}, {entry.reason}. If the "
                f"item needs more memory, raise `memory`.\n{self._fleet.journal.quote(post.id)}"
            )
            self.reject(work, span, ItemCrashed(text, index), post)
            return
        self._recorder.retried += len(span)
        # Each death narrows down which of the items it can be.
        cap = max(1, len(span) // 16) if unexplained else history.cap
        work.put_back(post.shape, Span(span.indices, span.items, history._replace(cap=cap)))

    def _warn_of_edits(self, flight: Flight) -> None:
        for path in flight.work.tally.sources.newly_edited():
            self._fleet.journal.warning(
                f"{path} was edited after the map of {flight.work.tally.label} began. Workers "
                f"that start later, as in job {flight.seat.post.id}, run the new code."
            )
