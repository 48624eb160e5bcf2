"""Printing each item's output whole, and summing up the failures."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Iterable, Iterator

from drmaapool.cli.map.command import CommandFailed
from drmaapool.errors import Error, ItemTimeout, TooManyFailures
from drmaapool.system.files import write_all

Outcome = tuple[bytes, bytes] | BaseException

_NAMED = 20


class OutcomePrinter:
    """Takes the items' outcomes in order.

    Attributes:
        failures: The items that failed, by what happened to them.
    """

    def __init__(self, items: list[str]) -> None:
        self.failures: dict[str, list[str]] = {}
        self._items = items
        self._seen = 0
        self._advice = self._stopped = ""

    def write(self, outcomes: Iterable[Outcome]) -> None:
        with _past_progress_bar(), _writing():
            for outcome in outcomes:
                self._write_one(outcome)
                self._seen += 1

    def write_last(self, error: Error) -> None:
        """Take the outcomes that waited for an earlier one when this error ended the map."""
        if isinstance(error, TooManyFailures):
            unfinished = len(self._items) - self._seen - len(error.results)
            self._stopped = f"Stopped by --max-failures, with {unfinished:,} items unfinished."
        for index, outcome in error.results.items():
            self._seen = index
            self.write([outcome])

    def summary(self) -> str:
        failed = sum(map(len, self.failures.values()))
        lines = [f"drmaapool: {failed:,} of {len(self._items):,} items failed"]
        for what, items in self.failures.items():
            names = " ".join(map(_shown, items[:_NAMED]))
            more = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
            lines.append(f"  {what}: {names}{more}")
        return "\n".join(filter(None, [*lines, self._stopped, self._advice]))

    def _write_one(self, outcome: Outcome) -> None:
        if isinstance(outcome, BaseException):
            self.failures.setdefault(_what_happened(outcome), []).append(self._items[self._seen])
            self._advice = self._advice or _address_space_advice(outcome)
            said = isinstance(outcome, CommandFailed) and (outcome.stdout, outcome.stderr)
            outcome = said or (b"", f"drmaapool: {outcome}\n".encode(errors="replace"))
        stdout, stderr = outcome
        # Under PYTHONUNBUFFERED the streams are raw, and may take only a part.
        write_all(sys.stdout.buffer.write, stdout)
        if stderr:
            sys.stdout.buffer.flush()  # The two may lead to the same place.
            write_all(sys.stderr.buffer.write, stderr)
            sys.stderr.buffer.flush()


def print_commands(commands: Iterable[str]) -> None:
    with _writing():
        for command in commands:
            write_all(sys.stdout.buffer.write, os.fsencode(command) + b"\n")


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"Cannot write the output: {error.strerror}.") from None


def _past_progress_bar() -> contextlib.AbstractContextManager[object]:
    if not sys.stderr.isatty():
        return contextlib.nullcontext()
    from tqdm import tqdm

    return tqdm.external_write_mode()


def _what_happened(error: BaseException) -> str:
    if isinstance(error, CommandFailed):
        return error.ending
    return "timed out" if isinstance(error, ItemTimeout) else type(error).__name__


def _address_space_advice(error: BaseException) -> str:
    """The hint that a worker appends to a traceback if ``ulimit -v`` may be the cause."""
    last_line = str(error.__cause__).rpartition("\n")[2]
    return last_line if "ulimit -v" in last_line else ""


def _shown(item: str) -> str:
    return shlex.quote(item) if item.isprintable() else repr(item)
