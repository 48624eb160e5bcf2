"""A pool's or cluster's jobs: one thread carries out what the ledger decides."""

from __future__ import annotations

import atexit
import contextlib
import copy
import os
import shutil
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from drmaapool.backends import choose_backend, portable_environment
from drmaapool.backends.values import ArrayTooLarge, JobStatus, QueueFull, Unavailable
from drmaapool.config.options import BACKEND_OPTIONS, Options
from drmaapool.errors import Error, SubmitError, WorkerStartError
from drmaapool.jobs.addresses import listen_hosts
from drmaapool.jobs.descriptors import DescriptorLimit
from drmaapool.jobs.events import JobEvent
from drmaapool.jobs.folder import Folder, FolderError, FolderExposed, new_name
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.jobs.job import FINAL_STATES, Ending, Entry, Job
from drmaapool.jobs.ledger import Ledger
from drmaapool.jobs.logs import LogFolder
from drmaapool.jobs.origin import ORIGIN_FILE, describe_origin, describe_script
from drmaapool.jobs.scaling import Goal, JobLoad, Reason, ScalingPolicy
from drmaapool.jobs.template import JobTemplate, Role, shape_of
from drmaapool.needs import Resources
from drmaapool.sources.ship.contents import STORED_FILES
from drmaapool.submit import Plan, Submitter
from drmaapool.system.polling import back_off

_FIRST_POLL = 1.0
_SLOWEST_POLL = 30.0
# The least seconds between two checks for removed files and folders.
_REPAIR_GAP = 1.0
# The thread wakes at least this often, in seconds, to make that check.
_LONGEST_SLEEP = 5.0


class Overview(NamedTuple):
    """The state of the jobs, in numbers.

    Attributes:
        workers: How many have connected.
        want: How many jobs of the options' own shape are wanted.
        keep: How many of them are kept, if they exist.
        error: Why no such job can be had.
        problems: What stands in the way of new jobs of any shape.
    """

    workers: int
    want: int
    keep: int
    error: Error | None
    problems: list[str]


class _Locked:
    """Calls another object's methods under a lock."""

    def __init__(self, target: object, lock: threading.RLock) -> None:
        self._target, self._lock = target, lock

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method, lock = getattr(self._target, name), self._lock

        def call(*arguments: Any) -> Any:
            with lock:
                return method(*arguments)

        setattr(self, name, call)
        return call


class JobManager:
    """Keeps as many jobs of each shape as are wanted.

    Any thread may call it. Only `plan`, `job_script` and `close` wait for a file or the batch
    system, and the lock is never held while its own thread does.

    Attributes:
        shape: The shape that the options alone ask for.
        addresses: Where the jobs will call.
        hosts: The policy on bad hosts. Only its methods may be used.
        listeners: Each is told what becomes of connected jobs, in order, and must not wait.
        submitting: Whether a submission is under way, whose jobs may call before it returns.
        on_trouble: Is called once, when something first fails. By default it keeps the logs.
    """

    def __init__(
        self,
        options: Options,
        role: Role,
        worker_options: Mapping[str, Any] | None = None,
        shipped: Sequence[bytes] = (),
    ) -> None:
        self.options = options
        self.backend = choose_backend(options.backend, os.environ)
        self.addresses = listen_hosts(options, loopback_only=self.backend.on_this_machine)
        self.shape = shape_of(options.needs)
        self.name = new_name()
        self.listeners: list[Callable[[str, JobEvent], None]] = []
        self.submitting = False
        self.on_trouble: Callable[[], object] = lambda: self.submitter.keep(self.logs.path)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closing = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._logs_kept = False
        self._warned_of_disk = False
        self._outage = ""
        self._submit_unanswered = False
        self._cancelled: list[str] = []
        self._poll_at = 0.0
        self._poll_gap = _FIRST_POLL
        self._limit_at = 0.0
        self._repair_at = 0.0
        self._exposed = False
        self._quotes: dict[str, str | None] = {}
        self._warned_of_descriptors = False
        environ = portable_environment(os.environ, self.backend)
        with contextlib.ExitStack() as undo:
            self.folder = Folder(options.shared_dir, self.name)
            undo.callback(shutil.rmtree, self.folder.path, ignore_errors=True)
            for name, content in zip(STORED_FILES, shipped, strict=False):
                self.folder.write(name, content)
            self.logs = LogFolder(options, self.name)
            undo.callback(self.logs.close)
            self.folder.on_failure = self.logs.write_failed
            logs = self.logs.path
            self.folder.write(ORIGIN_FILE, describe_origin(role, logs, describe_script()))
            self.submitter = Submitter(
                self.backend,
                via=options.via,
                environ=environ,
                folder=self.folder.path,
                discard=[logs] if self.logs.temporary else [],
            )
            undo.callback(self.submitter.close)
            undo.callback(self.logs.close)  # First, or it would make the removed folder again.
            self.template = JobTemplate(
                options, self.backend, role, self.folder, logs, environ, worker_options or {}
            )
            # A request that cannot be spelt raises here. An outage is for the first submission.
            with contextlib.suppress(Unavailable):
                plan = self.plan()
                note = f" ({plan.note})" if plan.note else ""
                self.logs.info(f"Using {self.backend.name}, by route {plan.route}{note}.")
            self._warn_of_unread_options()
            undo.pop_all()
        # A job's channel, and dask's stream and calls for each dask worker and each nanny.
        per_job = 3 if role == "pool" else 1 + 4 * self.template.workers_per_job(self.shape)
        self._descriptors = DescriptorLimit(per_job)
        self._ledger = Ledger(self._quote_log, self.backend.can_exclude_hosts, self.template.reduce)
        in_allocation = self.template.room is not None
        self._policy = ScalingPolicy(self._ledger, self.template.jobs_for, fixed_room=in_allocation)
        self.hosts = cast(HostPolicy, _Locked(self._ledger.hosts, self._lock))
        atexit.register(self.close)
        threading.Thread(target=self._run, name="drmaapool-jobs", daemon=True).start()

    @property
    def inherited(self) -> bool:
        """Whether this is a copy in a forked child, which must leave the jobs alone."""
        return os.getpid() != self._pid

    @property
    def closed(self) -> bool:
        return self._closed

    # What is wanted.

    def scale(self, goal: Goal, loads: Mapping[str, JobLoad]) -> dict[str, Reason]:
        """Aim at ``goal``. Return the jobs among ``loads`` that should finish their work and go."""
        ledger = self._ledger
        with self._lock:
            before = self._wanted_and_active()
            ledger.note_exclusions(time.monotonic())
            possible = self._descriptors.make_room(goal.most_jobs)
            leaving = self._policy.update(
                goal._replace(most_jobs=possible), loads, time.monotonic()
            )
            self.template.learn_sizes(ledger.open.values())
            wanted = sum(demand.want for demand in ledger.demands.values())
            if wanted >= possible < goal.most_jobs and not self._warned_of_descriptors:
                self._warned_of_descriptors = True
                self.logs.warning(self._descriptors.warning(goal.most_jobs, possible))
            self._pass_on_news()
            if self._wanted_and_active() != before:
                self._wake.set()
        return leaving

    def hand_over(self, job_id: str) -> None:
        """A job is passing its work on, and will then be released. Another may take its place."""
        with self._changing() as ledger:
            ledger.expire(job_id)
            if entry := ledger.open.get(job_id):
                entry.reason = "handing over its work" if entry.expiring else entry.reason

    def release(self, job_id: str, reason: str) -> None:
        """Let a job go. A connected one has a few seconds to end before it is cancelled."""
        with self._changing() as ledger:
            ledger.release(job_id, reason, time.monotonic())

    def release_all(self) -> None:
        """Want no job any more."""
        with self._changing() as ledger:
            for shape in ledger.demands:
                ledger.want(shape, 0, 0)
            for job_id in list(ledger.open):
                ledger.release(job_id, "the cluster closed", time.monotonic())

    def submit_no_more(self) -> None:
        """Keep the jobs that there are, and replace none, until the next `scale`."""
        with self._changing() as ledger:
            for shape, demand in ledger.demands.items():
                ledger.want(shape, 0, demand.keep)

    def errors(self) -> dict[Resources, Error]:
        """The shapes of which no job can be had. None is submitted until `start_over`."""
        with self._lock:
            return {shape: d.error for shape, d in self._ledger.demands.items() if d.error}

    def start_over(self, shape: Resources) -> None:
        """Forget the error of this shape, if it has one."""
        with self._lock:
            if self._ledger.demands[shape].error:
                self._policy.start_over(shape)

    # What the relay hears from jobs.

    def job_called(
        self, job_id: str, host: str, age: float, memory: int | None, workers: int
    ) -> bool | None:
        """Return whether the job is wanted; ``None`` if its submission may not have returned."""
        with self._changing() as ledger:
            if self.submitting and job_id not in ledger.jobs:
                return None
            if entry := ledger.open.get(job_id):
                entry.workers = workers
            return ledger.started(job_id, host, age, memory, time.monotonic())

    def job_ready(self, job_id: str) -> bool:
        """The job's dask workers have registered. Return whether it is still wanted."""
        with self._changing() as ledger:
            wanted = ledger.connected(job_id, time.monotonic())
            self.template.learn_sizes(ledger.open.values())
            return wanted

    def job_disconnected(self, job_id: str) -> None:
        self._poll_soon()
        with self._changing() as ledger:
            ledger.disconnected(job_id, time.monotonic())

    def job_lost(self, job_id: str, ended_by: Ending | None, how: str) -> None:
        self._poll_soon()
        with self._changing() as ledger:
            ledger.lost(job_id, ended_by, how, time.monotonic())

    # What there is.

    def connected_jobs(self) -> list[Entry]:
        """Copies of the entries of the jobs that have connected and not ended."""
        with self._lock:
            return [copy.copy(e) for e in self._ledger.open.values() if e.phase == "connected"]

    def job_of_worker(self, name: str) -> Entry | None:
        """A copy of the entry of the job that a dask worker of this name belongs to."""
        with self._lock:
            jobs = self._ledger.jobs
            return copy.copy(jobs.get(name) or jobs.get(name.rpartition("-")[0]))

    def active_jobs(self) -> dict[str, int]:
        """The workers of each job that counts toward the size wanted; connected jobs first."""
        with self._lock:
            ledger = self._ledger
            return {e.id: e.workers for shape in ledger.demands for e in ledger.active(shape)}

    def overview(self) -> Overview:
        with self._lock:
            ledger = self._ledger
            workers = sum(e.workers for e in ledger.open.values() if e.phase == "connected")
            problems = [str(d.error or d.obstacle) for d in ledger.demands.values() if d.want]
            problems = list(filter(None, dict.fromkeys([*problems, self._outage])))
            own = ledger.demands[self.shape]
            return Overview(workers, own.want, own.keep, own.error, problems)

    def plan(self) -> Plan:
        """How a job of the options' own shape would be submitted."""
        return self.submitter.plan(self.template.request(self.shape, 1))

    def job_script(self) -> str:
        """The script that each job runs, headed by how it is submitted."""
        first, rest = self.template.script(self.shape).split("\n", 1)
        plan = self.plan()
        how = plan.text.replace("\n", "\n# ")
        return f"{first}\n# Submitted through {plan.route}: {how}\n{rest}"

    def _poll_soon(self) -> None:
        """Ask about the jobs in a second. Repeated calls do not delay that."""
        now = time.monotonic()
        self._poll_gap = _FIRST_POLL
        if not now - _FIRST_POLL < self._poll_at < now + _FIRST_POLL:
            self._poll_at = now + _FIRST_POLL

    def keep_logs(self) -> None:
        if not self._logs_kept and not self._closed:
            self._logs_kept = True
            self.logs.thread.run(self.on_trouble)

    def jobs(self) -> list[Job]:
        with self._lock:
            entries = list(map(copy.copy, self._ledger.jobs.values()))
        return list(map(self._snapshot, entries))

    def start_errors(self) -> Iterator[SubmitError | WorkerStartError]:
        """An error for each job that failed before it connected, and one for an outage."""
        with self._lock:
            entries = self._ledger.jobs.values()
            failed = [e for e in entries if e.state == "failed" and e.connected is None]
            wanted = any(demand.want for demand in self._ledger.demands.values())
        for entry in failed:
            if entry.status and entry.status.hopeless:
                text = f"Job {entry.id} can never run: {entry.reason}"
                yield SubmitError(text, cause="never_runs", job=entry.id)
            else:
                yield entry.start_error(f"Job {entry.id} {entry.reason}.")
        if not self._closed and (self._outage or (self._submit_unanswered and wanted)):
            yield SubmitError("The batch system does not answer.", cause="unavailable")

    def summary(self) -> str:
        """How many jobs run and wait and, while none runs, why."""
        with self._lock:
            running, queued = self._ledger.count_connected(), self._ledger.queued()
            demands = [demand for demand in self._ledger.demands.values() if demand.want]
            obstacles = [demand.obstacle for demand in demands if demand.obstacle]
            failed = sum(len(demand.streak.failed) for demand in demands)
        text = f"jobs: {running} running, {len(queued)} queued"
        if failed:
            text += f", {failed} failed to start"
        reasons = Counter(entry.reason for entry in queued if entry.reason)
        commonest = [reason.rstrip(";") for reason, _ in reasons.most_common(1)]
        why = self._outage or "; ".join(commonest + obstacles)
        return f"{text} ({why})" if why and not running else text

    def close(self) -> None:
        """End every job, and remove the private folder and any logs not worth keeping."""
        if self.inherited:
            return
        with self._closing:
            if self._closed:
                return
            self.release_all()
            self._closed = True
            self._wake.set()
            self.folder.close()
            self.logs.close()
            self.submitter.close()
            atexit.unregister(self.close)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Ledger]:
        with self._lock:
            yield self._ledger
            self._pass_on_news()
        self._wake.set()

    def _wanted_and_active(self) -> list[tuple[int, int, int]]:
        ledger = self._ledger
        return [(d.want, d.keep, ledger.count_active(shape)) for shape, d in ledger.demands.items()]

    def _quote_log(self, job_id: str) -> str | None:
        """``None`` at first: the ledger asks under the lock, so the next step reads the file."""
        if self._quotes.setdefault(job_id, None) is None:
            self._wake.set()
            return None
        return self._quotes.pop(job_id)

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
            log=self.logs.job_log(entry.id),
        )

    def _pass_on_news(self) -> None:
        """Pass on the ledger's notes and events. The caller holds the lock, to keep their order."""
        ledger = self._ledger
        notes, ledger.notes = ledger.notes, []
        events, ledger.events = ledger.events, []
        if ledger.troubled:
            self.keep_logs()
        for level, text in notes:
            self.logs.log(level, text)
        for job_id, event in events:
            for listener in self.listeners:
                listener(job_id, event)

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            began = time.thread_time()
            try:
                pause = self._step()
            except Exception as error:
                if self._closed:
                    return
                # A site's own backend may be at fault. Whoever waits must get the error.
                self.logs.info(traceback.format_exc())
                with self._changing() as ledger:
                    for demand in ledger.demands.values():
                        demand.error = SubmitError(
                            f"Managing the jobs failed: {error!r}", cause="internal"
                        )
                pause = 5.0
                self._wake.clear()
            # A step looks at every queued job. With thousands, changes are taken in together.
            time.sleep(min(1.0, 10 * (time.thread_time() - began)) if pause else 0)
            self._wake.wait(pause)

    def _step(self) -> float:
        """Do what is due, and return how long to sleep."""
        ledger = self._ledger
        if time.monotonic() >= self._repair_at:
            with contextlib.suppress(FolderError):  # It holds up only submissions.
                self._repair()
            self._check_record()
        with self._lock:
            in_doubt = ledger.in_doubt()
        records = self.folder.records(in_doubt) if in_doubt else {}
        self._quotes = {job_id: self.logs.quote(job_id) for job_id in self._quotes}
        with self._lock:
            ledger.read(records, time.monotonic())
            cancel = ledger.advance(time.monotonic())
            due = ledger.next_submission(time.monotonic())
            self.submitting = due is not None
            self._pass_on_news()
        if cancel:
            self.submitter.cancel(cancel)
            self._cancelled += cancel
        if due:
            self._submit(*due)
            return 0
        self._learn_limits()
        self._poll()
        with self._lock:
            connected = len(ledger.open) == ledger.count_connected()
            settled = connected and not ledger.in_doubt() and not ledger.limits_to_learn()
            due_in = ledger.next_submission_time() - time.monotonic()
        return max(0.0, min(due_in, _LONGEST_SLEEP if settled else min(2.0, self._poll_gap / 4)))

    def _repair(self) -> None:
        """Write again what was removed from the two folders. Raises `FolderError`."""
        self.logs.repair()
        try:
            if self.folder.repair():
                self.logs.warning(f"Files in {self.folder.path} were removed, and are back.")
        except FolderExposed as error:
            if not self._exposed:
                self.logs.warning(f"No job is submitted. {error}")
            self._exposed = True
            with self._changing() as ledger:
                for entry in ledger.queued():
                    ledger.release(entry.id, "its script could be replaced", time.monotonic())
            raise
        else:
            self._exposed = False
        finally:
            self._repair_at = time.monotonic() + _REPAIR_GAP

    def _check_record(self) -> None:
        # A helper that is away or has failed is noticed by the next call that needs it.
        with contextlib.suppress(Unavailable, SubmitError):
            if cause := self.submitter.repair_record():
                self.logs.write_failed(self.folder.path, cause)

    def _submit(self, shape: Resources, count: int, exclude: tuple[str, ...]) -> None:
        ledger, clock = self._ledger, time.monotonic
        try:
            self._repair()
            request = self.template.request(shape, count, exclude)
            if shape.disk and not request.disk and not self._warned_of_disk:
                self._warn_of_disk()
            ids = self.submitter.submit(request)
            self._submit_unanswered = False
            workers = self.template.workers_per_job(shape)
            limit = None if self.backend.on_this_machine else request.walltime
            with self._changing():
                ledger.submitted(shape, ids, workers, limit, clock())
                for job_id in ids:
                    ledger.jobs[job_id].workers = self.template.workers_in(shape, job_id)
            self._poll_soon()
        except (Error, ArrayTooLarge, QueueFull, Unavailable) as answer:
            self._submit_unanswered = isinstance(answer, Unavailable)
            with self._changing():
                ledger.turned_down(shape, count, answer, clock())
        finally:
            self.submitting = False

    def _warn_of_unread_options(self) -> None:
        # Not an error, since a site's defaults may hold keys for a backend of its own.
        ours = type(self.backend).__module__.startswith("drmaapool.")
        unread = [name for name in self.options.backend_options if name not in BACKEND_OPTIONS]
        if unread and ours and not self.backend.on_this_machine:
            self.logs.warning(
                f"{self.backend.name} ignores {', '.join(map(repr, unread))} in `backend_options`. "
                f"The keys are {', '.join(BACKEND_OPTIONS)}; submit options go in `native`."
            )

    def _warn_of_disk(self) -> None:
        self._warned_of_disk = True
        if not self.backend.on_this_machine:
            self.logs.warning(
                f"`disk` is not asked of {self.backend.name}, which has no standard name for it. "
                'If the site has one, give backend_options={"disk_resource": NAME}.'
            )

    def _learn_limits(self) -> None:
        """Ask for the walltime of one job of each submission: the site may have set its own."""
        with self._lock:
            unknown = self._ledger.limits_to_learn()
        for submission, entry in unknown.items():
            if time.monotonic() < self._limit_at:
                return
            try:
                limit = self.submitter.time_limit(entry.id)
            except Unavailable:
                # After ten seconds without an answer, go by the walltime that was asked for.
                self._limit_at = time.monotonic() + 5
                if time.monotonic() - (entry.connected or 0) < 10:
                    return
                limit = None
            with self._changing() as ledger:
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
                self.logs.warning(f"The batch system does not answer; work goes on. {error}")
            self._outage = "the batch system does not answer"
        else:
            if self._outage:
                self.logs.info("The batch system answers again.")
            self._outage = ""
            self._forget_cancelled(statuses)
            # After the answer, so that a job which it calls ended has its exit status.
            records = self.folder.records(asked)
            with self._changing() as ledger:
                ledger.read(records, time.monotonic())
                ledger.observe(asked, statuses, asked_at, time.monotonic())
                if any(ledger.jobs[job_id].absences == 1 for job_id in ledger.in_doubt()):
                    self._poll_gap = _FIRST_POLL
        self._poll_gap = back_off(self._poll_gap, first=0, longest=_SLOWEST_POLL, factor=1.6)
        self._poll_at = time.monotonic() + self._poll_gap

    def _forget_cancelled(self, statuses: Mapping[str, JobStatus]) -> None:
        """Tell the helper to stop tracking the cancelled jobs that have left the queue."""
        alive = {job_id for job_id, status in statuses.items() if status.state not in FINAL_STATES}
        self.submitter.forget([job_id for job_id in self._cancelled if job_id not in alive])
        self._cancelled = [job_id for job_id in self._cancelled if job_id in alive]
