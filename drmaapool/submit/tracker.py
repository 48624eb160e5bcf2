"""Tracks every job of a pool, and retries each cancellation until it succeeds."""

from __future__ import annotations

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
from drmaapool.submit.values import HelperSetup
from drmaapool.system.polling import back_off
from drmaapool.system.processes import pid_namespace

# Seconds for which a lost submission's jobs are searched for. A busy controller may act on it late.
_SEARCH_FOR = 300.0
_SEARCH_FOR_WHEN_CLOSING = 5.0
# Seconds after which a cancelled job that is still listed is cancelled again.
_CANCEL_AGAIN_AFTER = 5.0
# Seconds for which a helper that was told to end keeps trying to cancel.
_LINGER_WHEN_SIGNALLED = 60.0
_LONGEST_PAUSE = 30.0


@dataclasses.dataclass
class _LostSubmission:
    """A submission whose answer was lost. It may have made jobs with unknown ids."""

    request: JobRequest
    since: float = dataclasses.field(default_factory=time.monotonic)


class JobTracker:
    """The jobs of one pool, mirrored in its record so that another helper can take over."""

    def __init__(self, setup: HelperSetup, router: Router) -> None:
        self._setup = setup
        self._router = router
        self._changed = threading.Condition()
        self._live = setup.held | setup.unwanted
        self._in_flight: list[JobRequest] = []
        self._lost: list[_LostSubmission] = []
        self._closing = False
        self._closed_at = 0.0
        self._work_added = False
        self._failing = False
        self._cancel_failing = False
        self._cancelled_at = 0.0
        self._removed = False
        self._write_failure = ""
        if earlier := record.read(setup.folder):
            router.restore(earlier["route"])
            self._live.update(earlier["jobs"])
            self._lost = [_LostSubmission(JobRequest(**fields)) for fields in earlier["unanswered"]]
        self._to_cancel = self._live - setup.held
        self._save()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, request: JobRequest) -> list[str]:
        """Submit jobs. The record holds the request until their ids are known."""
        _, send = self._router.prepare(request)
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
                    self._lost.append(_LostSubmission(request))
                self._save_and_wake()
        return ids

    def cancel(self, ids: Iterable[str]) -> None:
        with self._changed:
            self._to_cancel.update(ids)
            self._live |= self._to_cancel
            self._save_and_wake()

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
            self._setup.discard = [other for other in self._setup.discard if other != path]
            self._save()

    def repair_record(self) -> str:
        """As `Submitter.repair_record`."""
        with self._changed:
            cause, self._write_failure = self._write_failure, ""
            if cause or not os.path.exists(os.path.join(self._setup.folder, record.FILE_NAME)):
                self._save()
            return cause or self._write_failure

    def close(self, on_delay: Callable[[], None], signalled: Callable[[], bool]) -> None:
        """Cancel every job and remove the folders.

        If that takes too long, remove the keys, call ``on_delay`` and go on trying: only briefly
        once ``signalled()`` is true. If it never works, the record stays.
        """
        timeouts = self._setup.timeouts
        start = time.monotonic()
        with self._changed:
            self._closing, self._closed_at = True, start
            self._failing = self._cancel_failing = False
            self.cancel(list(self._live))
            while not self._is_empty() and not self._failing:
                leaving = self._live and not self._to_cancel
                limit = timeouts.departure if leaving else timeouts.answer
                if not self._changed.wait(start + limit - time.monotonic()):
                    break
            if not self._is_empty():
                record.remove_all_but_record(self._setup.folder)
                on_delay()
                self._router.interrupt()
            while not self._is_empty():
                limit = timeouts.linger
                if signalled():
                    limit = min(limit, _LINGER_WHEN_SIGNALLED)
                if time.monotonic() > start + limit:
                    break
                self._changed.wait(min(limit, 5))
            if self._is_empty():
                self._removed = True
                record.remove_folders(self._setup.folder, self._setup.discard)
        self._router.close()

    def _is_empty(self) -> bool:
        return not (self._live or self._in_flight or self._lost)

    def _save_and_wake(self) -> None:
        self._save()
        self._work_added = True
        self._changed.notify_all()

    def _save(self) -> None:
        if self._removed:
            return
        setup = self._setup
        unanswered = [*self._in_flight, *(lost.request for lost in self._lost)]
        # A full disk must not stop the work, and the driver tells a new helper what it knows.
        try:
            record.write(
                setup.folder,
                record.PoolRecord(
                    format=record.FORMAT,
                    backend=setup.backend_name,
                    driver=record.Driver(
                        pid=setup.driver_pid,
                        pid_namespace=pid_namespace(),
                        host=socket.gethostname(),
                        started=setup.driver_started,
                    ),
                    helper_pid=os.getpid(),
                    jobs=sorted(self._live),
                    unanswered=[{**vars(one), "options": dict(one.options)} for one in unanswered],
                    discard=setup.discard,
                    route=self._router.state(),
                ),
            )
        except FileNotFoundError:
            pass  # The driver makes the folder again, and then asks for the record.
        except OSError as error:
            self._write_failure = error.strerror or str(error)

    def _work(self) -> None:
        """Cancel jobs and search for lost ones when woken, and retry with back-off until done."""
        pause = 0.0
        while True:
            closing = self._closing
            cancelled = _attempt(self._cancel) and _attempt(self._forget_ended)
            done = _attempt(self._search) and cancelled
            with self._changed:
                if closing == self._closing:  # Only attempts begun after `close` count for it.
                    self._failing, self._cancel_failing = not done, not cancelled
                self._changed.notify_all()
                if done and closing:
                    # Quickly at first, since the driver waits; but a job can take an hour to leave.
                    longest = min(max(2, (time.monotonic() - self._closed_at) / 10), _LONGEST_PAUSE)
                    pause = back_off(pause, first=0.02, longest=longest, factor=1.5)
                else:
                    pause = back_off(pause, first=0.5, longest=_LONGEST_PAUSE)
                unfinished = self._to_cancel or self._lost or (self._closing and self._live)
                if self._changed.wait_for(
                    self._should_wake, pause if unfinished or not done else None
                ):
                    pause = 0.0
                self._work_added = False

    def _should_wake(self) -> bool:
        # While the batch system is down, new work must not cut the back-off short.
        return self._work_added and not self._cancel_failing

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
                unknown = found - self._live
                self._live |= unknown
                self._to_cancel |= unknown
                search_time = _SEARCH_FOR_WHEN_CLOSING if self._closing else _SEARCH_FOR
                if len(unknown) >= lost.request.count or age >= search_time:
                    self._lost.remove(lost)
                if unknown:
                    self._save_and_wake()
                else:
                    self._save()

    def _forget_ended(self) -> None:
        """When closing, forget the cancelled jobs that have left the queue."""
        with self._changed:
            ids = sorted(self._live - self._to_cancel) if self._closing else []
        if not ids:
            return
        overdue = time.monotonic() - self._cancelled_at > _CANCEL_AGAIN_AFTER
        # slurm-drmaa reports an array task that was cancelled while pending as unknown for ever.
        alive = ("pending", "running") if overdue else ("pending", "running", "unknown")
        statuses = self._router.status(ids)
        listed = {job for job, status in statuses.items() if status.state in alive}
        self.forget(set(ids) - listed)
        if overdue:
            with self._changed:
                self._to_cancel |= listed & self._live


def _attempt(task: Callable[[], None]) -> bool:
    """Run a task, and return whether it succeeded."""
    try:
        task()
    except Exception:  # An outage, or a bug in a site's backend. Either way, retry later.
        return False
    return True
