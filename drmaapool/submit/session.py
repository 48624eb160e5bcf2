"""The DRMAA session manager: find a library, and use it through a process that may die."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from drmaapool.backends.base import Backend
from drmaapool.backends.values import JobRequest, JobStatus, Unavailable
from drmaapool.submit import search
from drmaapool.submit.child import PythonSubprocess
from drmaapool.submit.router import PartlySubmitted
from drmaapool.submit.values import Library

_OUTAGES = ("DrmCommunicationException", "TryLaterException")
_LOADER_VARIABLES = ("GLIBC_TUNABLES", "LD_PRELOAD", "LD_LIBRARY_PATH")
_SECONDS_BETWEEN_OPENINGS = 10.0

# One library reports a killed job as "done", and another guesses once a job is purged, so these
# mean only that the job has left the queue.
_ENDED = ("done", "failed")
_STATES = {
    "queued_active": JobStatus("pending"),
    "system_on_hold": JobStatus("pending", "held by the system"),
    "user_on_hold": JobStatus("pending", "held by the user"),
    "user_system_on_hold": JobStatus("pending", "held by the user and the system"),
    "running": JobStatus("running"),
    "system_suspended": JobStatus("running", "suspended by the system"),
    "user_suspended": JobStatus("running", "suspended by the user"),
    "user_system_suspended": JobStatus("running", "suspended by the user and the system"),
}


class NoLibrary(Exception):
    """No usable libdrmaa was found."""


class _LibraryCrash(Unavailable):
    """The library crashed or hung, and its process is gone."""


class _LibraryError(Unavailable):
    """The library returned an error. ``kind`` is the ``drmaa`` package's name for it."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message.strip())
        self.kind = kind


class Session:
    """One DRMAA session, opened on first use and again after a crash.

    Attributes:
        contact: The name under which a later process can rejoin the session, if it has one.
        libraries: Those tried so far, by path.
        submit_crashes: How each submission since the last good one crashed or hung.
    """

    def __init__(self, backend: Backend, environ: Mapping[str, str], timeout: float) -> None:
        self.contact = ""
        self.libraries: dict[str, Library] = {}
        self.submit_crashes: list[str] = []
        self._backend = backend
        self._environ = dict(environ)
        self._timeout = timeout
        self._lock = threading.RLock()
        self._child: PythonSubprocess | None = None
        self._path: str | None = None
        self._searched = False
        self._outage: tuple[float, str] | None = None
        self._submitting = False
        self._closed = False

    def open(self) -> None:
        """Make sure that a session is open. Raises `NoLibrary` or `Unavailable`."""
        with self._lock:
            if self._child and self._child.process.poll() is not None:
                self._end_process()
            if self._child:
                return
            if self._closed:
                raise Unavailable("The pool is closed.")
            if self._outage and time.monotonic() < self._outage[0] + _SECONDS_BETWEEN_OPENINGS:
                raise Unavailable(self._outage[1])
            try:
                if self._path:
                    self._reopen(self._path)
                elif self._searched or not self._search():
                    raise NoLibrary(self._nothing_found())
            except Unavailable as outage:
                self._outage = (time.monotonic(), f"libdrmaa could not open a session: {outage}")
                raise Unavailable(self._outage[1]) from None

    def submit(self, request: JobRequest, native: str) -> list[str]:
        """Submit a resolved request, and raise as `Backend.submitted_ids` does."""
        attributes = {
            "remoteCommand": request.script,
            "jobName": self._backend.job_name(request.name),
            "outputPath": f":{os.devnull}",
            "joinFiles": True,
            "nativeSpecification": native,
        }
        counts = [request.count] if self._backend.drmaa_arrays else [1] * request.count
        ids: list[str] = []
        for count in counts:
            try:
                raw_ids = self._run(attributes, count)
                ids += [self._backend.drmaa_job_id(raw, request) for raw in raw_ids]
            except Unavailable:
                if ids:
                    raise PartlySubmitted(ids) from None
                raise
            except Exception:
                if ids:
                    break
                raise
        return ids

    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        """Ask job by job, leaving out those that have ended."""
        if not self._backend.drmaa_status:
            raise NoLibrary("Its word on a job's state cannot be believed.")
        return {job: status for job in ids if (status := self._status(job))}

    def cancel(self, ids: Sequence[str]) -> None:
        """Cancel job by job. Raises `Unavailable` if one may still be alive."""
        failure = None
        # In reverse order, so that a pending array task does not start in a slot just freed.
        for job in reversed(ids):
            try:
                self._open_and_call("terminate", job)
            except _LibraryError as error:
                if error.kind in _OUTAGES:
                    raise
                # Some libraries give the same error for an outage and for a job that has ended.
                if error.kind != "InvalidJobException" and self._may_be_alive(job):
                    failure = error
        if failure:
            raise failure

    def cancel_all(self) -> bool:
        """Cancel the session's jobs, those of a crashed process too, where it can be rejoined."""
        if not self.contact:
            return False
        try:
            self._open_and_call("terminate_all")
        except _LibraryError as error:
            return error.kind == "InvalidJobException"
        except (NoLibrary, Unavailable):
            return False
        return True

    def interrupt(self) -> None:
        """Kill the library if it is submitting, so that the session is free to cancel."""
        if self._submitting and (child := self._child):
            child.process.kill()

    def close(self) -> None:
        """End the session, which frees its place among Grid Engine's event clients."""
        self._closed = True
        if self._lock.acquire(timeout=1):
            with contextlib.suppress(Unavailable):
                if self._child:
                    self._call("exit", timeout=5)
            self._end_process()
            self._lock.release()
        elif child := self._child:
            child.process.kill()

    def _run(self, attributes: Mapping[str, Any], count: int) -> list[str]:
        try:
            ids: list[str] = self._open_and_call("run", attributes, count)
        except _LibraryCrash as crash:
            self.submit_crashes.append(f"{self._path}: {crash}")
            raise
        except _LibraryError as error:
            if error.kind == "DrmCommunicationException":
                raise
            raise self._backend.drmaa_refusal(str(error)) from None
        if len(ids) != count:
            raise Unavailable(f"libdrmaa answered a submission of {count} with {ids!r}")
        self.submit_crashes.clear()
        return ids

    def _status(self, job: str) -> JobStatus | None:
        try:
            state = self._open_and_call("status", job)
        except _LibraryError as error:
            if error.kind == "InvalidJobException":
                return None
            raise
        return None if state in _ENDED else _STATES.get(state, JobStatus("unknown", state))

    def _may_be_alive(self, job: str) -> bool:
        if not self._backend.drmaa_status:
            return True
        status = self._status(job)
        return status is not None and status.state != "unknown"

    def _search(self) -> bool:
        for path in search.candidates(self._backend, self._environ):
            try:
                self.libraries[path] = Library(path, True, self._start(path))
                self._path = path
                return True
            except (NoLibrary, Unavailable) as error:
                self.libraries[path] = Library(path, False, str(error))
                if isinstance(error, Unavailable):
                    raise
        self._searched = True
        return False

    def _reopen(self, path: str) -> None:
        try:
            self._start(path)
        except NoLibrary as error:  # It worked before. pbs-drmaa crashes while its server is down.
            raise Unavailable(str(error)) from None

    def _start(self, path: str) -> str:
        """Open a session with one library, and return the name of its batch system."""
        environ = {**self._environ, **self._backend.library_environment(self._environ)}
        # The loader has read its settings once the process runs, and jobs must not inherit them.
        for_jobs = {name: value for name, value in environ.items() if name not in _LOADER_VARIABLES}
        for_jobs.update(self._environ)
        try:
            self._child = PythonSubprocess("drmaapool.submit.libdrmaa", environ)
        except OSError as error:
            raise Unavailable(f"its process could not start: {error}") from None
        try:
            self._child.channel.send(os.getpid())
            self._call("load", path, for_jobs)
            system, implementation = self._call("describe")
            if not self._backend.owns_library(system, implementation):
                raise NoLibrary(f"it is for {system!r}, not for {self._backend.name}")
            self.contact = self._call("initialize", self.contact or self._backend.drmaa_contact())
            if fault := self._backend.library_fault(self._call("attributes")):
                raise NoLibrary(fault)
        except BaseException as error:
            self._end_process()
            if isinstance(error, _LibraryError) and error.kind in _OUTAGES:
                raise
            if isinstance(error, Unavailable):
                raise NoLibrary(str(error)) from None
            raise
        return str(system)

    def _nothing_found(self) -> str:
        tried = "".join(f"\n    {one.path}: {one.verdict}" for one in self.libraries.values())
        if tried:
            return f"No libdrmaa works for {self._backend.name}. Tried:{tried}"
        places = [search.VARIABLE, *self._backend.library_paths(self._environ)]
        return f"No libdrmaa was found. Looked in {', '.join(places)} and the linker's paths."

    def _open_and_call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            self.open()
            self._submitting = method == "run"
            try:
                return self._call(method, *arguments)
            finally:
                self._submitting = False

    def _call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        assert self._child
        timeout = timeout or self._timeout
        self._child.channel.send((method, arguments))
        try:
            kind, value = self._child.channel.receive(timeout)
        except TimeoutError:
            self._end_process()
            raise _LibraryCrash(f"libdrmaa hung for {timeout:g} s in {method}") from None
        except EOFError:
            raise _LibraryCrash(
                f"libdrmaa crashed in {method}: it {self._end_process(timeout=5)}"
            ) from None
        if kind:
            raise _LibraryError(kind, value or kind)
        return value

    def _end_process(self, timeout: float = 0) -> str:
        child, self._child = self._child, None
        return child.reap(timeout) if child else ""
