"""The errors that drmaapool raises. A function's own exceptions come back as themselves."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, Literal

SubmitCause = Literal["refused", "never_runs", "unavailable", "folder", "internal"]
StartCause = Literal["exited", "unreachable", "vanished", "cancelled", "timeout", "walltime"]


class Error(Exception):
    """The base of every drmaapool error.

    Attributes:
        results: When the error ends a ``map``, the results that had arrived, by item index.
        output: When it is an item's error, the end of what that item printed.
    """

    results: Mapping[int, Any] = MappingProxyType({})
    output: str = ""


class ConfigError(Error, ValueError):
    """An option is misspelt or malformed, or the batch system has no way to honour it."""


class SubmitError(Error):
    """The batch system refused a job, or says that it can never run.

    Attributes:
        cause: ``refused`` if the job was not taken; ``never_runs`` if it was, and cannot start;
            ``unavailable`` if the batch system does not answer, or takes no job just now;
            ``folder`` if the job's files cannot be written, or not safely; or
            ``internal`` if drmaapool's helper or a backend failed.
        job: The job's id, if it got one.
    """

    cause: SubmitCause = "refused"
    job: str | None = None

    def __init__(
        self, *args: object, cause: SubmitCause | None = None, job: str | None = None
    ) -> None:
        super().__init__(*args)
        _set_given(self, cause=cause, job=job)


class WorkerStartError(Error):
    """Jobs keep ending before their worker connects. The fields tell of the last such job.

    Attributes:
        cause: ``exited`` if its script ended; ``unreachable`` if it could not connect to the
            driver; ``vanished`` if it left the queue with no exit status; ``cancelled``;
            ``timeout`` if it ran for long without connecting; or ``walltime`` if that was over
            as it connected.
        job: The job's id.
        host: Its node, if it is known to have started.
        exit_code: The status that its script exited with, if that is known.
    """

    cause: StartCause | None = None
    job: str | None = None
    host: str | None = None
    exit_code: int | None = None

    def __init__(
        self,
        *args: object,
        cause: StartCause | None = None,
        job: str | None = None,
        host: str | None = None,
        exit_code: int | None = None,
    ) -> None:
        super().__init__(*args)
        _set_given(self, cause=cause, job=job, host=host, exit_code=exit_code)


def _set_given(error: Error, **fields: object) -> None:
    # An error without these fields must keep the pickle, and so the checkpoint key, that it had.
    for name, value in fields.items():
        if value is not None:
            setattr(error, name, value)


class ItemCrashed(Error):
    """The process that ran an item died.

    Attributes:
        index: The item's position in the input.
        signal: The number of the signal that killed the process, if one did.
        exit_code: The status that the process exited with, if it exited.
    """

    def __init__(
        self,
        message: str,
        index: int | None = None,
        signal: int | None = None,
        exit_code: int | None = None,
    ) -> None:
        super().__init__(message)
        self.index = index
        self.signal = signal
        self.exit_code = exit_code


class ItemTimeout(Error, TimeoutError):
    """An item ran past ``item_timeout``, cannot fit in a job, or has used up its restarts.

    Attributes:
        index: The item's position in the input.
    """

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


class TooManyFailures(Error):
    """``max_failures`` ended a map. Its cause is the last of those failures."""


class RunStopped(Error):
    """``drmaapool stop`` ended the run before this was done."""


class Requeue(BaseException):
    """Raise it in a call to hand the item back. The call starts again, in a job with more time.

    Like `KeyboardInterrupt`, it passes through ``except Exception``.
    """

    def __str__(self) -> str:
        return super().__str__() or "The call asks to start again, which takes a Pool or Executor."


def closest(name: str, known: Collection[str], cutoff: float = 0.7) -> str | None:
    """The known name that ``name`` is most likely a misspelling of."""
    import difflib

    by_bare_name = {bare_name(word): word for word in known}
    matches = difflib.get_close_matches(bare_name(name), by_bare_name, n=1, cutoff=cutoff)
    return by_bare_name[matches[0]] if matches else None


def suggest(name: str, known: Collection[str], kind: str) -> str:
    """A sentence that offers the closest known name, or else all of them."""
    if match := closest(name, known):
        return f"Did you mean `{match}`?"
    return f"The {kind} are: {', '.join(sorted(known))}." if known else f"There are no {kind}."


def bare_name(name: str) -> str:
    """A name without case, hyphens or underscores."""
    return name.lower().replace("_", "").replace("-", "")
