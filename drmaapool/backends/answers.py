"""Telling a batch system's refusals and outages apart."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drmaapool.backends.shell import TIMED_OUT
from drmaapool.backends.values import ArrayTooLarge, Output, QueueFull, Unavailable
from drmaapool.errors import SubmitError


@dataclass(frozen=True)
class Refusals:
    """Patterns that recognise the submission failures that are worth retrying."""

    system: str
    queue_full: str
    array_too_large: str
    outage: str

    def from_message(self, message: str) -> Exception:
        for pattern, error in (
            (self.array_too_large, ArrayTooLarge),
            (self.queue_full, QueueFull),
            (self.outage, Unavailable),
        ):
            if re.search(pattern, message, re.IGNORECASE):
                return error(message)
        return SubmitError(f"{self.system} refused the job: {message}")

    def from_output(self, output: Output) -> Exception:
        """The error for a submit command that gave no id."""
        error = self.from_message(output.text)
        # A command that succeeded, hung, was killed or gave no reason may have submitted the job.
        in_doubt = output.status <= 0 or output.status == TIMED_OUT or not output.text
        if in_doubt and isinstance(error, SubmitError):
            return unavailable("the submit command", output)
        return error


def unavailable(command: str, output: Output) -> Unavailable:
    said = output.text[:500] or "nothing"
    return Unavailable(f"{command} gave no usable answer (status {output.status}). It said: {said}")


def checked(command: str, output: Output, harmless: str | None = None) -> Output:
    """Return ``output``. Raises `Unavailable` if it failed, unless it only says ``harmless``."""
    if output.status and not (harmless and only_says(output.text, harmless)):
        raise unavailable(command, output)
    return output


def only_says(text: str, harmless: str) -> bool:
    """Whether there is a message, and each of its lines matches ``harmless``."""
    lines = [line for line in text.splitlines() if line.strip()]
    return bool(lines) and all(re.search(harmless, line) for line in lines)


def in_groups(ids: Sequence[str], size: int = 2000) -> Iterator[Sequence[str]]:
    """Split ids so that a command line stays within the system's limit."""
    for start in range(0, len(ids), size):
        yield ids[start : start + size]
