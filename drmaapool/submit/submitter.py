"""The driver's side: pass calls to the helper process, and replace a helper that is killed."""

from __future__ import annotations

import functools
import itertools
import os
import queue
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from drmaapool.backends.environment import credentials
from drmaapool.backends.values import JobRequest, JobStatus, Unavailable
from drmaapool.errors import ConfigError, Error, SubmitError
from drmaapool.submit import record
from drmaapool.submit.child import PythonSubprocess
from drmaapool.submit.values import HELPER_MODULE, HelperSetup, Library, Plan, Timeouts, Via
from drmaapool.system.polling import back_off
from drmaapool.system.threads import SerialThread

if TYPE_CHECKING:
    from drmaapool.backends.base import Backend

_MOST_FAILED_STARTS = 5


@dataclass
class _Call:
    """A call that waits for its answer. It fails once ``attempts`` helpers have died with it."""

    message: object
    attempts: int
    answer: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)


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

        self._setup = HelperSetup(
            backend=_pickled(backend),
            backend_name=backend.name,
            via=via,
            environ={**credentials(os.environ), **environ},
            folder=os.path.abspath(folder),
            timeouts=timeouts,
            driver_pid=os.getpid(),
            driver_started=psutil.Process().create_time(),
            discard=[os.path.abspath(path) for path in discard],
        )
        self._lock = threading.RLock()
        self._calls: dict[int, _Call] = {}
        self._numbers = itertools.count()
        self._failure = ""
        self._closed = threading.Event()
        try:
            self._helper = self._start()
        except OSError as error:
            raise SubmitError(
                f"The process that submits jobs could not start: {error}", cause="internal"
            ) from error
        # A thread writes, so that Ctrl-C cannot cut a long message short.
        self._writer = SerialThread("submit-write")
        threading.Thread(target=self._supervise, name="drmaapool-submit", daemon=True).start()

    def plan(self, request: JobRequest) -> Plan:
        """Say how ``request`` would be submitted. Raises `ConfigError` or `Unavailable`."""
        return cast(Plan, self._call("plan", request))

    def submit(self, request: JobRequest) -> list[str]:
        """Submit jobs and return their ids, which may be fewer than were asked for.

        Raises `ConfigError`, `SubmitError`, `QueueFull`, `ArrayTooLarge` or `Unavailable`. After
        `Unavailable`, any job that did get in is found and cancelled.
        """
        return cast(list[str], self._call("submit", request, attempts=1))

    def status(self, ids: Iterable[str]) -> dict[str, JobStatus]:
        """Ask about jobs, leaving out those that are forgotten. Raises `Unavailable`."""
        return cast(dict[str, JobStatus], self._call("status", list(ids)))

    def time_limit(self, job_id: str) -> int | None:
        """A running job's limit in seconds, or ``None`` if it has none. Raises `Unavailable`."""
        return cast(int | None, self._call("time_limit", job_id))

    def libraries(self) -> list[Library]:
        """Each libdrmaa that was tried, with the verdict on it."""
        return cast(list[Library], self._call("libraries"))

    def repair_record(self) -> str:
        """Have the record written if it is missing or out of date.

        Return why a write of it has failed since the last call, or ``""``. Raises `Unavailable`.
        """
        return cast(str, self._call("repair_record"))

    def cancel(self, ids: Collection[str]) -> None:
        """Have the helper cancel jobs, and keep trying until that has worked. Does not wait."""
        with self._lock:
            self._setup.held.difference_update(ids)
            self._setup.unwanted.update(ids)
            self._notify("cancel", sorted(ids))

    def forget(self, ids: Collection[str]) -> None:
        """Note that jobs have ended, and need no cancelling. Does not wait."""
        with self._lock:
            self._setup.held.difference_update(ids)
            self._setup.unwanted.difference_update(ids)
            self._notify("forget", sorted(ids))

    def disown(self, ids: Collection[str]) -> None:
        """Let jobs outlive this process. Raises `Unavailable`, and then they will not."""
        self._call("disown", sorted(ids))
        with self._lock:
            self._setup.held.difference_update(ids)

    def keep(self, path: str) -> None:
        """Take a folder off ``discard``. Does not wait."""
        path = os.path.abspath(path)
        with self._lock:
            self._setup.discard = [other for other in self._setup.discard if other != path]
            # Not through the writer: the logs must stay even if we are killed right after.
            self._helper.channel.send((None, "keep", (path,)))

    def close(self) -> None:
        """Cancel all jobs, wait for them to go, and remove the folders.

        If the batch system does not answer, this returns with the keys removed, and the helper
        goes on trying. In a forked child it does nothing.
        """
        if os.getpid() != self._setup.driver_pid:
            return
        with self._lock:
            self._setup.closing = True
            self._notify("close")
        timeouts = self._setup.timeouts
        if not self._closed.wait(timeouts.answer + timeouts.departure + 20) or self._failure:
            if self._setup.held or self._setup.unwanted:
                record.remove_all_but_record(self._setup.folder)
            else:
                record.remove_folders(self._setup.folder, self._setup.discard)

    def _call(self, method: str, *arguments: object, attempts: int = 3) -> Any:
        """Make a call and wait for its answer. One that is unsafe to repeat needs 1 attempt."""
        if os.getpid() != self._setup.driver_pid:
            raise Error("A pool works only in the process that opened it, not in a forked child.")
        with self._lock:
            if self._failure:
                raise SubmitError(self._failure, cause="internal")
            if self._setup.closing:
                raise Unavailable("The pool is closed.")
            number = next(self._numbers)
            call = self._calls[number] = _Call((number, method, arguments), attempts)
            self._send(call.message)
        try:
            answer = call.answer.get()
        except BaseException:  # Ctrl-C: nobody will learn of the jobs that this call submits.
            with self._lock:
                self._calls.pop(number, None)
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _notify(self, method: str, *arguments: object) -> None:
        """Send a call that has no answer."""
        self._send((None, method, arguments))

    def _send(self, message: object) -> None:
        self._writer.run(functools.partial(self._helper.channel.send, message))

    def _start(self) -> PythonSubprocess:
        helper = PythonSubprocess(HELPER_MODULE, self._setup.environ)
        helper.channel.send(self._setup)
        return helper

    def _supervise(self) -> None:
        """Read the helper's messages, and replace it whenever it dies before finishing."""
        failed_starts = 0
        pause = 0.0
        while True:
            started = time.monotonic()
            events = self._listen()
            if "finished" not in events:
                # A helper that keeps crashing would otherwise be restarted in a tight loop.
                died_early = time.monotonic() - started < 1
                pause = back_off(pause, first=0.01, longest=5) if died_early else 0
                time.sleep(pause)
            with self._lock:
                ending = f"The process that submits jobs {self._helper.reap(timeout=5)}"
                if "finished" in events:
                    break
                failed_starts = 0 if "ready" in events else failed_starts + 1
                if failed_starts == _MOST_FAILED_STARTS:
                    self._failure = ending
                    break
                try:
                    self._helper = self._start()
                except OSError as error:
                    self._failure = f"{ending}, and no other could start: {error}"
                    break
                for number, call in list(self._calls.items()):
                    if "ready" in events:  # Otherwise the helper never read the call.
                        call.attempts -= 1
                    if call.attempts:
                        self._send(call.message)
                    else:
                        self._calls.pop(number).answer.put(Unavailable(ending))
        self._writer.close()
        self._end_waits()

    def _listen(self) -> set[str]:
        """Deliver answers until the helper ends, and return the kinds of message that it sent."""
        events: set[str] = set()
        while True:
            try:
                kind, *details = self._helper.channel.receive(timeout=5)
            except TimeoutError:
                # A fork at the wrong moment holds the helper's end of the channel open.
                if self._helper.process.poll() is not None:
                    self._helper.channel.stop_receiving()
                continue
            except EOFError:
                return events
            events.add(kind)
            if kind == "answer":
                self._deliver(*details)
            elif kind == "lingering":
                self._end_waits()

    def _deliver(self, number: int, method: str, answer: Any) -> None:
        with self._lock:
            call = self._calls.pop(number, None)
            if method == "submit" and not isinstance(answer, Exception):
                if call:
                    self._setup.held.update(answer)
                else:
                    self.cancel(answer)
            if call:
                call.answer.put(answer)

    def _end_waits(self) -> None:
        """Fail the calls that have no answer yet, and let `close` return."""
        with self._lock:
            kind = SubmitError if self._failure else Unavailable
            for call in self._calls.values():
                call.answer.put(kind(self._failure or "The pool is closed."))
            self._calls.clear()
        self._closed.set()


def _pickled(backend: Backend) -> bytes:
    import cloudpickle

    try:
        return cast(bytes, cloudpickle.dumps(backend))
    except Exception as error:
        raise ConfigError(
            f"The backend {type(backend).__name__} cannot be pickled ({error}), and it must be "
            "copied to the process that submits jobs. Keep only plain data in it."
        ) from error
