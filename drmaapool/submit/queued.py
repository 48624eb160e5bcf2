"""Choose between libdrmaa and the commands, for each call to a batch system."""

from __future__ import annotations

import contextlib
import functools
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from drmaapool.backends.base import Backend
from drmaapool.backends.values import JobRequest, JobStatus, QueueFull, Unavailable
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.submit.router import Router, Send
from drmaapool.submit.session import NoLibrary, Session
from drmaapool.submit.values import HelperSetup, Library, Plan

# How many submissions in a row may crash with via="drmaa". Without it, one crash is the limit.
_MOST_CRASHES = 3


def _program(argv: Sequence[str]) -> str:
    """What a command runs, looking past ``env NAME=value``."""
    if argv[0] != "/usr/bin/env":
        return argv[0]
    return next((word for word in argv[1:] if "=" not in word and word[:1] != "-"), argv[0])


class QueueRouter(Router):
    """Uses libdrmaa or the commands of a batch system that has a queue."""

    def __init__(self, backend: Backend, setup: HelperSetup) -> None:
        super().__init__(backend, setup)
        self._session = Session(backend, setup.environ, setup.timeouts.library)

    def prepare(self, request: JobRequest) -> tuple[Plan, Send]:
        plan, send = self._choose(request)

        def send_and_explain() -> list[str]:
            try:
                return self._send_within_limits(request, send)
            except SubmitError as refusal:
                raise SubmitError(self._explain(refusal, plan)) from None

        return plan, send_and_explain

    def status(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        if not ids:
            return {}
        try:
            return self._backend.status(ids, self._run)
        except Unavailable as outage:
            with self._fall_back_to_drmaa(outage):
                return self._session.status(ids)

    def cancel(self, ids: Sequence[str]) -> None:
        try:
            self._backend.cancel(ids, self._run)
        except Unavailable as outage:
            with self._fall_back_to_drmaa(outage):
                self._session.cancel(ids)

    def find(self, request: JobRequest) -> list[str]:
        return self._backend.find(request, self._run)

    def cancel_unknown(self) -> bool:
        return self._session.cancel_all()

    def time_limit(self, job_id: str) -> int | None:
        return self._backend.time_limit(job_id, self._run)

    def libraries(self) -> list[Library]:
        with contextlib.suppress(NoLibrary, Unavailable):
            self._session.open()
        return list(self._session.libraries.values())

    def state(self) -> dict[str, Any]:
        return {"contact": self._session.contact}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._session.contact = state.get("contact", "")

    def interrupt(self) -> None:
        self._session.interrupt()

    def close(self) -> None:
        self._session.close()

    @contextlib.contextmanager
    def _fall_back_to_drmaa(self, outage: Unavailable) -> Iterator[None]:
        """Try libdrmaa, where allowed, for what the commands could not do."""
        if self._setup.via == "commands":
            raise outage
        try:
            yield
        except NoLibrary:
            raise outage from None
        except Unavailable as second:
            raise Unavailable(f"{outage}\nThrough DRMAA: {second}") from None

    def _send_within_limits(self, request: JobRequest, send: Send) -> list[str]:
        """Submit. A limit that refuses a single job, with no other job counted, is permanent."""
        try:
            return send()
        except QueueFull as limit:
            if request.count > 1 or self._limit_can_clear(request, limit):
                raise
        try:
            return send()  # The last job that counted may have ended since the refusal.
        except QueueFull as limit:
            raise SubmitError(
                f"{self._backend.name} refused the job, though none of yours counts toward the "
                f"limit: {limit}\nThe site may demand an `account` or a `queue`, or a smaller job."
            ) from None

    def _limit_can_clear(self, request: JobRequest, limit: QueueFull) -> bool:
        try:
            return self._backend.limit_can_clear(request, str(limit), self._run)
        except Unavailable:
            return True

    def _choose(self, request: JobRequest) -> tuple[Plan, Send]:
        request = self._backend.resolve(request, self._run)
        via = self._setup.via
        obstacle: Exception | None = None
        if via != "commands":
            try:
                return self._through_drmaa(request)
            except Unavailable as outage:
                if via == "drmaa":
                    raise
                obstacle = outage
            except NoLibrary as error:
                if via == "drmaa":
                    raise ConfigError(
                        f'via="drmaa" cannot be honoured. {error}\n'
                        "Leave `via` out to use the batch system's commands."
                    ) from None
                obstacle = error
        note = str(obstacle or 'via="commands" was asked for.')
        argv = self._backend.submit_command(request)
        program = _program(argv)
        if not shutil.which(program, path=self._setup.environ.get("PATH")):
            if isinstance(obstacle, Unavailable):
                raise obstacle
            raise ConfigError(
                f"There is no way to submit to {self._backend.name}: `{program}` is not on PATH. "
                f"{note}\nRun on a submit host, and load the batch system's module first."
            )

        def send() -> list[str]:
            return self._backend.submitted_ids(request, self._run(argv))

        return Plan("commands", shlex.join(argv), note), send

    def _through_drmaa(self, request: JobRequest) -> tuple[Plan, Send]:
        native = self._backend.native_specification(request)
        if native is None:
            raise NoLibrary(f"The libdrmaa of {self._backend.name} cannot express this request.")
        if self._setup.via is None and shlex.quote(request.script) != request.script:
            raise NoLibrary("The job script's path needs quoting, which most libdrmaa get wrong.")
        crashes = self._session.submit_crashes
        if len(crashes) >= (_MOST_CRASHES if self._setup.via == "drmaa" else 1):
            raise NoLibrary(crashes[-1])
        self._session.open()
        return Plan("drmaa", native), functools.partial(self._session.submit, request, native)

    def _explain(self, refusal: SubmitError, plan: Plan) -> str:
        how = "The request, through DRMAA" if plan.route == "drmaa" else "The request"
        lines = [str(refusal), f"{how}: {plan.text or '(no options)'}"]
        with contextlib.suppress(Exception):  # A failure here must not hide the refusal.
            if queues := self._backend.queues(self._run):
                lines.append(f"Queues on offer: {', '.join(queues)}")
        return "\n".join(lines)
