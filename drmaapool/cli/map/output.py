"""Printing each item's output whole, and summing up the failures."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Iterable
from typing import BinaryIO

from drmaapool.cli.map.command import CommandFailed
from drmaapool.errors import Error, ItemTimeout

Outcome = tuple[bytes, bytes] | BaseException

_NAMED = 20


class Printer:
    """Takes the items' outcomes in order.

    Attributes:
        failures: The items that failed, by what happened to them.
    """

    def __init__(self, items: list[str]) -> None:
        self.failures: dict[str, list[str]] = {}
        self._items = items
        self._seen = 0
        self._advice = ""

    def write(self, outcomes: Iterable[Outcome]) -> None:
        with _past_progress_bar():
            try:
                for outcome in outcomes:
                    self._write_one(outcome)
                    self._seen += 1
                sys.stdout.buffer.flush()
            except BrokenPipeError:
                raise
            except OSError as error:
                raise Error(f"Cannot write the output: {error.strerror}.") from None

    def summary(self) -> str:
        failed = sum(map(len, self.failures.values()))
        lines = [f"drmaapool: {failed:,} of {len(self._items):,} items failed"]
        for what, items in self.failures.items():
            names = " ".join(map(_shown, items[:_NAMED]))
            more = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
            lines.append(f"  {what}: {names}{more}")
        return "\n".join(filter(None, [*lines, self._advice]))

    def _write_one(self, outcome: Outcome) -> None:
        if isinstance(outcome, BaseException):
            self.failures.setdefault(_what_happened(outcome), []).append(self._items[self._seen])
            self._advice = self._advice or _address_space_advice(outcome)
            said = isinstance(outcome, CommandFailed) and (outcome.stdout, outcome.stderr)
            outcome = said or (b"", f"drmaapool: {outcome}\n".encode(errors="replace"))
        stdout, stderr = outcome
        _write_all(sys.stdout.buffer, stdout)
        if stderr:
            sys.stdout.buffer.flush()  # The two may lead to the same place.
            _write_all(sys.stderr.buffer, stderr)
            sys.stderr.buffer.flush()


def _write_all(stream: BinaryIO, data: bytes) -> None:
    # Under PYTHONUNBUFFERED the stream is raw, and may take only a part.
    while data:
        data = data[stream.write(data) :]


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
    """What the worker adds to a traceback if its job's limit may be the cause."""
    last_line = str(error.__cause__).rpartition("\n")[2]
    return last_line if "ulimit -v" in last_line else ""


def _shown(item: str) -> str:
    return shlex.quote(item) if item.isprintable() else repr(item)
