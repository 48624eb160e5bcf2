"""A cluster's jobs: one thread carries out what the ledger decides. It imports no dask."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from drmaapool.backends import choose_backend, portable_environment
from drmaapool.backends.values import ArrayTooLarge, JobStatus, QueueFull, Unavailable
from drmaapool.cluster.blueprint import Blueprint, Role, shape_of
from drmaapool.cluster.folder import Folder, new_name
from drmaapool.cluster.job import FINAL_STATES, Entry, Job
from drmaapool.cluster.journal import Journal
from drmaapool.cluster.ledger import Ledger
from drmaapool.cluster.network import listen_hosts
from drmaapool.errors import Error, SubmitError
from drmaapool.needs import Resources
from drmaapool.options import BACKEND_OPTIONS, Options
from drmaapool.submit import Plan, Submitter

_FIRST_POLL = 1.0
_SLOWEST_POLL = 30.0


class Fleet:
    """Keeps as many jobs of each shape as are wanted.

    Attributes:
        shape: The shape that the options alone ask for.
        listeners: Called, from any thread, when a job or an error may have changed.
        submitting: Whether a submission is under way, whose jobs may call before it returns.
    """

    def __init__(
        self, options: Options, role: Role, worker_options: Mapping[str, Any] | None = None
    ) -> None:
        self.options = options
        self.backend = choose_backend(options.backend, os.environ)
        self.hosts = listen_hosts(options, loopback_only=self.backend.on_this_machine)
        self.shape = shape_of(options.needs)
        self.name = new_name()
        self.listeners: list[Callable[[], None]] = []
        self.submitting = False
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closing = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._logs_kept = False
        self._warned_of_disk = False
        self._outage = ""
        self._cancelled: list[str] = []
        self._poll_at = 0.0
        self._poll_gap = _FIRST_POLL
        self._limit_at = 0.0
        environ = portable_environment(os.environ, self.backend)
        with contextlib.ExitStack() as undo:
            self.folder = Folder(options.shared_dir, self.name)
            undo.callback(shutil.rmtree, self.folder.path, ignore_errors=True)
            self.journal = Journal(options, self.name)
            logs = self.journal.path
            self.submitter = Submitter(
                self.backend,
                via=options.via,
                environ=environ,
                folder=self.folder.path,
                discard=[logs] if self.journal.temporary else [],
            )
            undo.callback(self.submitter.close)
            self.blueprint = Blueprint(
                options, self.backend, role, self.folder, logs, environ, worker_options or {}
            )
            # A request that cannot be spelt raises here. An outage is for the first submission.
            with contextlib.suppress(Unavailable):
                plan = self.plan()
                note = f" ({plan.note})" if plan.note else ""
                self.journal.info(f"Using {self.backend.name}, by route {plan.route}{note}.")
            self._warn_of_unread_options()
            undo.pop_all()
        self._ledger = Ledger(self.journal.quote, self.backend.can_exclude_hosts)
        atexit.register(self.close)
        threading.Thread(target=self._run, name="drmaapool-fleet", daemon=True).start()

    @property
    def inherited(self) -> bool:
        """Whether this is a copy in a forked child, which must leave the jobs alone."""
        return os.getpid() != self._pid

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def outage(self) -> str:
        """What is wrong with the batch system, if its last answer was of no use."""
        return self._outage

    @contextlib.contextmanager
    def reading(self) -> Iterator[Ledger]:
        """The ledger, to look at."""
        with self._lock:
            yield self._ledger

    @contextlib.contextmanager
    def changing(self) -> Iterator[Ledger]:
        """The ledger, to change. The change is acted on at once."""
        with self._lock:
            yield self._ledger
        self._wake.set()
        self._announce()

    def plan(self) -> Plan:
        """How a job of the options' own shape would be submitted."""
        return self.submitter.plan(self.blueprint.request(self.shape, 1))

    def job_script(self) -> str:
        """The script that each job runs, headed by how it is submitted."""
        first, rest = self.blueprint.script(self.shape).split("\n", 1)
        plan = self.plan()
        how = plan.text.replace("\n", "\n# ")
        return f"{first}\n# Submitted through {plan.route}: {how}\n{rest}"

    def poll_soon(self) -> None:
        """Ask about the jobs in a moment. A stream of such calls does not put that off."""
        now = time.monotonic()
        self._poll_gap = _FIRST_POLL
        if not now - _FIRST_POLL < self._poll_at < now + _FIRST_POLL:
            self._poll_at = now + _FIRST_POLL

    def keep_logs(self) -> None:
        if not self._logs_kept and not self._closed:
            self._logs_kept = True
            self.submitter.keep(self.journal.path)

    def jobs(self) -> list[Job]:
        with self._lock:
            return [self._snapshot(entry) for entry in self._ledger.jobs.values()]

    def summary(self) -> str:
        """How many jobs run and wait and, while none runs, why."""
        with self._lock:
            entries = list(self._ledger.open.values())
            demands = [demand for demand in self._ledger.demands.values() if demand.want]
            obstacles = [demand.obstacle for demand in demands if demand.obstacle]
            failed = sum(len(demand.streak.failed) for demand in demands)
        running = sum(entry.phase == "connected" for entry in entries)
        queued = [entry for entry in entries if entry.phase == "queued"]
        text = f"jobs: {running} running, {len(queued)} queued"
        if failed:
            text += f", {failed} failed to start"
        reasons = Counter(entry.reason for entry in queued if entry.reason)
        why = self._outage or (reasons and reasons.most_common(1)[0][0]) or "; ".join(obstacles)
        return f"{text} ({why})" if why and not running else text

    def close(self) -> None:
        """End every job, and remove the private folder and any logs not worth keeping."""
        if self.inherited:
            return
        with self._closing:
            if self._closed:
                return
            self.dismiss_all()
            self._closed = True
            self._wake.set()
            self.submitter.close()
            atexit.unregister(self.close)

    def dismiss_all(self) -> None:
        """Want no job any more."""
        with self.changing() as ledger:
            for shape in ledger.demands:
                ledger.want(shape, 0, 0)
            for job_id in list(ledger.open):
                ledger.release(job_id, "the cluster closed", time.monotonic())

    def _snapshot(self, entry: Entry) -> Job:
        offset = time.time() - time.monotonic()
        return Job(
            id=entry.id,
            state=entry.state,
            reason=entry.reason,
            host=entry.host,
            workers=entry.workers,
            resources=entry.shape,
            submitted=entry.submitted + offset,
            started=entry.started and entry.started + offset,
            ended=entry.ended and entry.ended + offset,
            log=self.journal.job_log(entry.id),
        )

    def _announce(self) -> None:
        with self._lock:
            notes, self._ledger.notes = self._ledger.notes, []
        if self._ledger.troubled:
            self.keep_logs()
        for level, text in notes:
            self.journal.log(level, text)
        for listener in self.listeners:
            listener()

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                pause = self._step()
            except Exception as error:
                if self._closed:
                    return
                # A site's own backend may be at fault. Whoever waits must hear of it.
                self.journal.info(traceback.format_exc())
                with self.changing() as ledger:
                    for demand in ledger.demands.values():
                        demand.error = SubmitError(f"Managing the jobs failed: {error!r}")
                pause = 5.0
                self._wake.clear()
            self._wake.wait(pause)

    def _step(self) -> float:
        """Do what is due, and return how long to sleep."""
        ledger = self._ledger
        with self._lock:
            queued = [entry.id for entry in ledger.open.values() if entry.phase == "queued"]
        records = self.folder.records(queued) if queued else {}
        with self._lock:
            ledger.read(records, time.monotonic())
            cancel = ledger.advance(time.monotonic())
            due = ledger.next_submission(time.monotonic())
            self.submitting = due is not None
        self._announce()
        if cancel:
            self.submitter.cancel(cancel)
            self._cancelled += cancel
        if due:
            self._submit(*due)
            return 0
        self._learn_limits()
        self._poll()
        with self._lock:
            settled = all(e.phase == "connected" and e.limit_known for e in ledger.open.values())
            due_in = ledger.next_submission_time() - time.monotonic()
        return max(0.0, min(due_in, 60.0 if settled else min(2.0, self._poll_gap / 4)))

    def _submit(self, shape: Resources, count: int, exclude: tuple[str, ...]) -> None:
        ledger, clock = self._ledger, time.monotonic
        try:
            request = self.blueprint.request(shape, count, exclude)
            if shape.disk and not request.disk and not self._warned_of_disk:
                self._warn_of_disk()
            ids = self.submitter.submit(request)
            with self._lock:
                workers = self.blueprint.workers_per_job(shape)
                limit = None if self.backend.on_this_machine else request.walltime
                ledger.submitted(shape, ids, workers, limit, clock())
                for job_id in ids:
                    ledger.jobs[job_id].workers = self.blueprint.workers_in(shape, job_id)
            self.poll_soon()
        except (Error, ArrayTooLarge, QueueFull, Unavailable) as answer:
            with self._lock:
                ledger.turned_down(shape, count, answer, clock())
        finally:
            self.submitting = False

    def _warn_of_unread_options(self) -> None:
        # Not an error, since a site's defaults may hold keys for a backend of its own.
        ours = type(self.backend).__module__.startswith("drmaapool.")
        unread = [name for name in self.options.backend_options if name not in BACKEND_OPTIONS]
        if unread and ours and not self.backend.on_this_machine:
            self.journal.warning(
                f"{self.backend.name} ignores {', '.join(map(repr, unread))} in `backend_options`. "
                f"The keys are {', '.join(BACKEND_OPTIONS)}; submit options go in `native`."
            )

    def _warn_of_disk(self) -> None:
        self._warned_of_disk = True
        if not self.backend.on_this_machine:
            self.journal.warning(
                f"`disk` is not asked of {self.backend.name}, which has no standard name for it. "
                'If the site has one, give backend_options={"disk_resource": NAME}.'
            )

    def _learn_limits(self) -> None:
        """Ask for the walltime of one job of each submission: the site may have set its own."""
        with self._lock:
            entries = self._ledger.open.values()
            unknown = {e.submission: e.id for e in entries if e.connected and not e.limit_known}
        for submission, job_id in unknown.items():
            if time.monotonic() < self._limit_at:
                return
            try:
                limit = self.submitter.time_limit(job_id)
            except Unavailable:
                # What was asked for must do, if this job has been up for a while already.
                connected = self._ledger.jobs[job_id].connected or 0
                self._limit_at = time.monotonic() + 5
                if time.monotonic() - connected < 10:
                    return
                limit = None
            with self.changing() as ledger:
                ledger.learn_limit(submission, limit)

    def _poll(self) -> None:
        with self._lock:
            asked = self._ledger.in_doubt()
        asked_at = time.monotonic()
        if not asked:
            self._outage = ""
        if not asked or asked_at < self._poll_at:
            return
        try:
            statuses = self.submitter.status(asked + self._cancelled)
        except Unavailable as error:
            if not self._outage:
                self.journal.warning(f"The batch system does not answer; work goes on. {error}")
            self._outage = "the batch system does not answer"
        else:
            if self._outage:
                self.journal.info("The batch system answers again.")
            self._outage = ""
            self._forget_cancelled(statuses)
            # After the answer, so that a job which it calls ended has its exit status.
            records = self.folder.records(asked)
            with self.changing() as ledger:
                ledger.read(records, time.monotonic())
                ledger.observe(asked, statuses, asked_at, time.monotonic())
                if any(ledger.jobs[job_id].absences == 1 for job_id in ledger.in_doubt()):
                    self._poll_gap = _FIRST_POLL
        self._poll_gap = min(_SLOWEST_POLL, self._poll_gap * 1.6)
        self._poll_at = time.monotonic() + self._poll_gap

    def _forget_cancelled(self, statuses: Mapping[str, JobStatus]) -> None:
        """Relieve the helper of the cancelled jobs that are now seen to be gone."""
        alive = {job_id for job_id, status in statuses.items() if status.state not in FINAL_STATES}
        self.submitter.forget([job_id for job_id in self._cancelled if job_id not in alive])
        self._cancelled = [job_id for job_id in self._cancelled if job_id in alive]
