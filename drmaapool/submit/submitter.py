"""The driver's side: pass calls to the helper process, and replace a helper that is killed."""

from __future__ import annotations

import itertools
import os
import queue
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from drmaapool.backends.values import JobRequest, JobStatus, Unavailable
from drmaapool.errors import ConfigError, Error, SubmitError
from drmaapool.submit import record
from drmaapool.submit.child import Child
from drmaapool.submit.values import HELPER_MODULE, Library, Plan, Setup, Timeouts, Via

if TYPE_CHECKING:
    from drmaapool.backends.base import Backend

_FAILED_STARTS = 5
_ATTEMPTS = 3


class _HelperLost(Unavailable):
    """The helper died before it answered."""


class Submitter:
    """Submits, polls and cancels one pool's jobs. Calls block, and any thread may make them.

    However this process ends, the helper then does what `close` does.

    Args:
        backend: The batch system.
        via: The route to insist on, or ``None`` for DRMAA where it works, else the commands.
        environ: The environment of the helper, and of all that it runs.
        folder: The pool's private folder, which is removed at the end.
        discard: Log folders to remove once the jobs are gone.
        timeouts: How long the helper waits.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        via: Via | None,
        environ: Mapping[str, str],
        folder: str,
        discard: Sequence[str] = (),
        timeouts: Timeouts = Timeouts(),  # noqa: B008
    ) -> None:
        import psutil  # The helper loads this module too, and should start quickly.

        self._setup = Setup(
            backend=_pickled(backend),
            backend_name=backend.name,
            via=via,
            environ=dict(environ),
            folder=os.path.abspath(folder),
            timeouts=timeouts,
            driver_pid=os.getpid(),
            driver_started=psutil.Process().create_time(),
            discard=tuple(os.path.abspath(path) for path in discard),
        )
        self._lock = threading.RLock()
        self._held: set[str] = set()
        self._unwanted: set[str] = set()
        self._calls: dict[int, tuple[object, queue.SimpleQueue[Any]]] = {}
        self._numbers = itertools.count()
        self._failure = ""
        self._closed = threading.Event()
        # A thread writes, so that Ctrl-C cannot tear a long message.
        self._outbox: queue.SimpleQueue[tuple[Child, object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="drmaapool-submit-write", daemon=True).start()
        try:
            self._helper = self._start()
        except OSError as error:
            self._outbox.put(None)
            raise SubmitError(f"The process that submits jobs could not start: {error}") from error
        threading.Thread(target=self._supervise, name="drmaapool-submit", daemon=True).start()

    def plan(self, request: JobRequest) -> Plan:
        """Say how ``request`` would be submitted. Raises `ConfigError` or `Unavailable`."""
        plan: Plan = self._ask("plan", request)
        return plan

    def submit(self, request: JobRequest) -> list[str]:
        """Submit jobs and return their ids, which may be fewer than were asked for.

        Raises `ConfigError`, `SubmitError`, `QueueFull`, `ArrayTooLarge` or `Unavailable`. After
        `Unavailable`, any job that did get in is found and cancelled.
        """
        ids: list[str] = self._call("submit", request)
        return ids

    def status(self, ids: Iterable[str]) -> dict[str, JobStatus]:
        """Ask about jobs, leaving out those that are forgotten. Raises `Unavailable`."""
        statuses: dict[str, JobStatus] = self._ask("status", list(ids))
        return statuses

    def time_limit(self, job_id: str) -> int | None:
        """A running job's limit in seconds, or ``None`` if it has none. Raises `Unavailable`."""
        limit: int | None = self._ask("time_limit", job_id)
        return limit

    def libraries(self) -> list[Library]:
        """Each libdrmaa that was tried, with the verdict on it."""
        libraries: list[Library] = self._ask("libraries")
        return libraries

    def cancel(self, ids: Iterable[str]) -> None:
        """Have the helper cancel jobs, and keep trying until that has worked. Does not wait."""
        if self._is_driver():
            with self._lock:
                jobs = set(ids)
                self._held -= jobs
                self._unwanted |= jobs
                self._tell("cancel", sorted(jobs))

    def forget(self, ids: Iterable[str]) -> None:
        """Note that jobs have ended, and need no cancelling. Does not wait."""
        if self._is_driver():
            with self._lock:
                jobs = set(ids)
                self._held -= jobs
                self._unwanted -= jobs
                self._tell("forget", sorted(jobs))

    def disown(self, ids: Iterable[str]) -> None:
        """Let jobs outlive this process. Raises `Unavailable`, and then they will not."""
        jobs = sorted(ids)
        self._ask("disown", jobs)
        with self._lock:
            self._held.difference_update(jobs)

    def keep(self, path: str) -> None:
        """Take a folder off ``discard``. Does not wait."""
        if self._is_driver():
            with self._lock:
                path = os.path.abspath(path)
                rest = tuple(other for other in self._setup.discard if other != path)
                self._setup = self._setup._replace(discard=rest)
                # Not through the outbox: the logs must stay even if we are killed right after.
                self._helper.channel.send((None, "keep", (path,)))

    def close(self) -> None:
        """Cancel all jobs, wait for them to go, and remove the folders.

        If the batch system does not answer, this returns with the keys removed, and the helper
        goes on trying. In a forked child it does nothing.
        """
        if not self._is_driver():
            return
        with self._lock:
            self._setup = self._setup._replace(closing=True)
            self._tell("close")
        timeouts = self._setup.timeouts
        if not self._closed.wait(timeouts.answer + timeouts.departure + 20) or self._failure:
            if self._held or self._unwanted:
                record.remove_all_but_record(self._setup.folder)
            else:
                record.remove_folders(self._setup.folder, self._setup.discard)

    def _is_driver(self) -> bool:
        return os.getpid() == self._setup.driver_pid

    def _ask(self, method: str, *arguments: object) -> Any:
        """Make a call that changes nothing, and so can be put to the next helper again."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._call(method, *arguments)
            except _HelperLost:
                continue
        return self._call(method, *arguments)

    def _call(self, method: str, *arguments: object) -> Any:
        if not self._is_driver():
            raise Error("A pool works only in the process that opened it, not in a forked child.")
        call: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with self._lock:
            if self._failure:
                raise SubmitError(self._failure)
            if self._setup.closing:
                raise Unavailable("The pool is closed.")
            number = next(self._numbers)
            message = (number, method, arguments)
            self._calls[number] = (message, call)
            self._outbox.put((self._helper, message))
        try:
            answer = call.get()
        except BaseException:  # Ctrl-C: nobody will learn of the jobs that this call submits.
            with self._lock:
                self._calls.pop(number, None)
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _tell(self, method: str, *arguments: object) -> None:
        self._outbox.put((self._helper, (None, method, arguments)))

    def _write(self) -> None:
        while letter := self._outbox.get():
            helper, message = letter
            helper.channel.send(message)

    def _start(self) -> Child:
        helper = Child(HELPER_MODULE, self._setup.environ)
        setup = self._setup._replace(held=frozenset(self._held), unwanted=frozenset(self._unwanted))
        helper.channel.send(setup)
        return helper

    def _supervise(self) -> None:
        failed_starts = 0
        pause = 0.0
        while True:
            started = time.monotonic()
            news = self._listen()
            if "finished" not in news:
                # A helper that dies of its own work would otherwise be restarted in a tight loop.
                pause = min(2 * pause + 0.01, 5) if time.monotonic() - started < 1 else 0
                time.sleep(pause)
            with self._lock:
                ending = self._helper.reap(patience=5)
                if "finished" in news:
                    self._fail_calls(Unavailable, "The pool is closed.")
                    break
                failed_starts = 0 if "ready" in news else failed_starts + 1
                if failed_starts == _FAILED_STARTS:
                    self._give_up(ending)
                    break
                try:
                    self._helper = self._start()
                except OSError as error:
                    self._give_up(f"{ending}, and no other could start: {error}")
                    break
                if "ready" in news:
                    self._fail_calls(_HelperLost, f"The process that submits jobs {ending}")
                for message, _ in self._calls.values():  # The last helper never read them.
                    self._outbox.put((self._helper, message))
        self._outbox.put(None)
        self._closed.set()

    def _listen(self) -> set[str]:
        """Deliver answers until the helper ends, and return what it announced."""
        news: set[str] = set()
        while True:
            try:
                kind, *details = self._helper.channel.receive(timeout=5)
            except TimeoutError:
                # A fork at the wrong moment holds the helper's end of the channel open.
                if self._helper.process.poll() is not None:
                    self._helper.channel.hang_up()
                continue
            except EOFError:
                return news
            news.add(kind)
            if kind == "answer":
                self._deliver(*details)
            elif kind == "lingering":
                self._closed.set()
                with self._lock:
                    self._fail_calls(Unavailable, "The pool is closed.")

    def _deliver(self, number: int, method: str, answer: Any) -> None:
        with self._lock:
            _, call = self._calls.pop(number, (None, None))
            if method == "submit" and not isinstance(answer, Exception):
                if call:
                    self._held.update(answer)
                else:
                    self.cancel(answer)
            if call:
                call.put(answer)

    def _fail_calls(self, kind: type[Exception], message: str) -> None:
        while self._calls:
            _, (_, call) = self._calls.popitem()
            call.put(kind(message))

    def _give_up(self, ending: str) -> None:
        self._failure = f"The process that submits jobs {ending}"
        self._fail_calls(SubmitError, self._failure)


def _pickled(backend: Backend) -> bytes:
    import cloudpickle

    try:
        pickled: bytes = cloudpickle.dumps(backend)
    except Exception as error:
        raise ConfigError(
            f"The backend {type(backend).__name__} cannot be pickled ({error}), and it must be "
            "copied to the process that submits jobs. Keep only plain data in it."
        ) from error
    return pickled
