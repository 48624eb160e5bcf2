"""The duty to leave no job behind: know every job, and cancel until it has worked."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable

from drmaapool.backends.values import ArrayTooLarge, JobRequest, QueueFull, Unavailable
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.submit import record
from drmaapool.submit.router import PartlySubmitted, Router
from drmaapool.submit.values import Setup

# A busy controller may act on a submission well after its client has given up.
_SEARCH_FOR = 300.0
_SEARCH_FOR_WHEN_CLOSING = 5.0
_CANCEL_AGAIN_AFTER = 5.0
_LINGER_WHEN_SIGNALLED = 60.0
_LONGEST_PAUSE = 30.0


@dataclasses.dataclass
class _Lost:
    """A submission that may have made jobs whose ids we never learnt."""

    request: JobRequest
    since: float = dataclasses.field(default_factory=time.monotonic)


class Custody:
    """The jobs of one pool, mirrored in its record so that another helper can take over."""

    def __init__(self, setup: Setup, router: Router) -> None:
        self._setup = setup
        self._router = router
        self._changed = threading.Condition()
        self._discard = list(setup.discard)
        self._live = set(setup.held | setup.unwanted)
        self._in_flight: list[JobRequest] = []
        self._lost: list[_Lost] = []
        self._closing = False
        self._closed_at = 0.0
        self._news = False
        self._failing = False
        self._cancel_failing = False
        self._cancelled_at = 0.0
        self._removed = False
        if earlier := record.read(setup.folder):
            router.restore(earlier["route"])
            self._live.update(earlier["jobs"])
            self._lost = [_Lost(JobRequest(**fields)) for fields in earlier["unanswered"]]
        self._to_cancel = self._live - setup.held
        self._save()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, request: JobRequest) -> list[str]:
        """Submit, with the request on record for as long as its jobs' ids are not."""
        send = self._router.prepare(request)
        with self._changed:
            if self._closing:
                raise Unavailable("The pool is closed.")
            self._in_flight.append(request)
            self._save()
        ids: list[str] = []
        lost = False
        try:
            ids = send()
        except PartlySubmitted as partly:
            ids, lost = partly.ids, True
        except (ConfigError, SubmitError, QueueFull, ArrayTooLarge):
            raise
        except BaseException:
            lost = True
            raise
        finally:
            with self._changed:
                self._in_flight.remove(request)
                self._live.update(ids)
                if self._closing:
                    self._to_cancel.update(ids)
                if lost:
                    self._lost.append(_Lost(request))
                self._announce()
        return ids

    def cancel(self, ids: Iterable[str]) -> None:
        with self._changed:
            self._to_cancel.update(ids)
            self._live |= self._to_cancel
            self._announce()

    def forget(self, ids: Iterable[str]) -> None:
        ended = set(ids)
        with self._changed:
            self._live -= ended
            self._to_cancel -= ended
            self._router.forget(ended)
            self._save()
            self._changed.notify_all()

    def disown(self, ids: list[str]) -> None:
        self._router.disown(ids)
        self.forget(ids)

    def keep(self, path: str) -> None:
        with self._changed:
            self._discard = [other for other in self._discard if other != path]
            self._save()

    def close(self, on_delay: Callable[[], None], hurry: Callable[[], bool]) -> None:
        """Cancel every job and remove the folders.

        If that takes too long, remove the keys, call ``on_delay`` and go on trying: only briefly
        once ``hurry()`` is true. If it never works, the record stays.
        """
        timeouts = self._setup.timeouts
        start = time.monotonic()
        with self._changed:
            self._closing, self._closed_at = True, start
            self._failing = self._cancel_failing = False
            self.cancel(list(self._live))
            while not self._settled() and not self._failing:
                leaving = self._live and not self._to_cancel
                limit = timeouts.departure if leaving else timeouts.answer
                if not self._changed.wait(start + limit - time.monotonic()):
                    break
            if not self._settled():
                record.remove_all_but_record(self._setup.folder)
                on_delay()
                self._router.interrupt()
            while not self._settled():
                limit = timeouts.linger
                if hurry():
                    limit = min(limit, _LINGER_WHEN_SIGNALLED)
                if time.monotonic() > start + limit:
                    break
                self._changed.wait(min(limit, 5))
            if self._settled():
                self._removed = True
                record.remove_folders(self._setup.folder, self._discard)
        self._router.close()

    def _settled(self) -> bool:
        return not (self._live or self._in_flight or self._lost)

    def _announce(self) -> None:
        self._save()
        self._news = True
        self._changed.notify_all()

    def _save(self) -> None:
        if self._removed:
            return
        setup = self._setup
        unanswered = [*self._in_flight, *(lost.request for lost in self._lost)]
        # A full disk must not stop the work, and the driver tells a new helper what it knows.
        with contextlib.suppress(OSError):
            record.write(
                setup.folder,
                record.Record(
                    format=record.FORMAT,
                    backend=setup.backend_name,
                    driver=record.Driver(
                        pid=setup.driver_pid,
                        pid_namespace=record.pid_namespace(),
                        host=socket.gethostname(),
                        started=setup.driver_started,
                    ),
                    helper_pid=os.getpid(),
                    jobs=sorted(self._live),
                    unanswered=[{**vars(one), "options": dict(one.options)} for one in unanswered],
                    discard=self._discard,
                    route=self._router.memory(),
                ),
            )

    def _work(self) -> None:
        """Do the chores as they come, and again with back-off while any is left."""
        pause = 0.0
        while True:
            closing = self._closing
            cancelled = _attempt(self._cancel) and _attempt(self._see_off)
            done = _attempt(self._search) and cancelled
            with self._changed:
                if closing == self._closing:  # `close` deserves an attempt of its own.
                    self._failing, self._cancel_failing = not done, not cancelled
                self._changed.notify_all()
                if done and closing:
                    # Someone waits for the first answers, but a job can take an hour to leave.
                    longest = max(2, (time.monotonic() - self._closed_at) / 10)
                    pause = min(max(0.02, pause * 1.5), longest, _LONGEST_PAUSE)
                else:
                    pause = min(max(0.5, pause * 2), _LONGEST_PAUSE)
                unfinished = self._to_cancel or self._lost or (self._closing and self._live)
                if self._changed.wait_for(
                    self._has_news, pause if unfinished or not done else None
                ):
                    pause = 0.0
                self._news = False

    def _has_news(self) -> bool:
        # News does not make a batch system that is down any likelier to answer.
        return self._news and not self._cancel_failing

    def _cancel(self) -> None:
        with self._changed:
            ids = sorted(self._to_cancel)
        if ids:
            self._router.cancel(ids)
            with self._changed:
                self._to_cancel.difference_update(ids)
                self._cancelled_at = time.monotonic()
                self._changed.notify_all()

    def _search(self) -> None:
        """Mark for cancelling the jobs of submissions whose answers were lost."""
        for lost in list(self._lost):
            age = time.monotonic() - lost.since
            try:
                found = set(self._router.find(lost.request))
            except Unavailable:
                if not (self._closing and self._router.cancel_unknown()):
                    raise
                found = set()
            with self._changed:
                if any(other.script == lost.request.script for other in self._in_flight):
                    continue  # It is being submitted again, and those jobs are wanted.
                strays = found - self._live
                self._live |= strays
                self._to_cancel |= strays
                enough = _SEARCH_FOR_WHEN_CLOSING if self._closing else _SEARCH_FOR
                if len(strays) >= lost.request.count or age >= enough:
                    self._lost.remove(lost)
                if strays:
                    self._announce()
                else:
                    self._save()

    def _see_off(self) -> None:
        """When closing, strike off the cancelled jobs that have left the queue."""
        with self._changed:
            ids = sorted(self._live - self._to_cancel) if self._closing else []
        if not ids:
            return
        overdue = time.monotonic() - self._cancelled_at > _CANCEL_AGAIN_AFTER
        # slurm-drmaa never again knows the state of an array task cancelled while it waited.
        alive = ("pending", "running") if overdue else ("pending", "running", "unknown")
        statuses = self._router.status(ids)
        staying = {job for job, status in statuses.items() if status.state in alive}
        self.forget(set(ids) - staying)
        if overdue:
            with self._changed:
                self._to_cancel |= staying & self._live


def _attempt(chore: Callable[[], None]) -> bool:
    try:
        chore()
    except Exception:  # An outage, or a fault in a site's backend: the duty outlasts both.
        return False
    return True
