"""Showing in the driver what calls print, log and warn."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import math
import operator
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from drmaapool.protocol.allowance import WORKER_BYTES, Allowance, cost
from drmaapool.protocol.messages import Printed
from drmaapool.sites.base import DaskSite
from drmaapool.system.terminal import above_bars
from drmaapool.system.threads import SerialThread

# Repeats are counted for this many seconds before their number is shown.
_FOLD_SECONDS = 5.0
# A map says at most once in so many seconds that its output was cut.
_CUT_NOTE_SECONDS = 30.0
# While the terminal takes nothing, at most this many bytes of one map wait for it.
_MOST_WAITING = 32 * 1024**2
_MOST_NOTICES = 100_000

_Text = tuple[int, str]
"""The descriptor of a stream, and a line for it."""


def current_cell() -> object:
    """In a notebook, an object that is the same for as long as one cell runs."""
    return getattr(sys.stdout, "parent_header", None)


@dataclass
class _Shown:
    """A line that was shown lately, the call that printed it, and how often others have since."""

    line: _Text
    call: object
    repeats: int = 0


class Printer:
    """Shows the output of one map, or of the single calls that one notebook cell made.

    Make it in the caller's thread: a kernel finds the cell by that thread's context.

    Args:
        thread: Where it writes. What is queued there afterwards comes after the output.
        notices: If each warning is to be shown only once: the keys of those that have been.
    """

    def __init__(self, site: DaskSite, thread: SerialThread, notices: set[int] | None) -> None:
        self._site = site
        self._thread = thread
        self._notices = notices
        self._context = contextvars.copy_context()
        self._lock = threading.RLock()
        # Two threads count up one each, so that neither needs the lock.
        self._queued_bytes = self._taken_bytes = 0
        self._dropped = False
        self._recent: dict[object, _Shown] = {}
        self._timer: threading.Timer | None = None
        self._start()

    def _start(self) -> None:
        self._for_lines = Allowance(2 * WORKER_BYTES)
        self._for_notices = Allowance(WORKER_BYTES)
        self._noted_cut = -math.inf

    def add(self, job: str, worker: int, message: Printed, unwanted: Callable[[], bool]) -> None:
        """Queue a worker's lines. It does not wait."""
        if self._queued_bytes - self._taken_bytes > _MOST_WAITING:
            if self._dropped:
                return
            self._dropped, message = True, message._replace(lines=[], cut=True)
        else:
            self._dropped = False
        size = cost("") + sum(cost(line[2]) for line in message.lines)
        self._queued_bytes += size

        def show() -> None:
            self._taken_bytes += size
            with self._lock:
                if not unwanted():
                    self._show(job, worker, message)

        self._thread.run(show)

    def finish(self) -> None:
        """The work has ended: show the numbers of repeats that are still owed."""
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            self._show_repeats()
            self._recent.clear()
            self._start()

    def _show(self, job: str, worker: int, message: Printed) -> None:
        lines, cut, notices = [], message.cut, self._notices
        for number, stream, text, key in message.lines:
            call, earlier = (job, worker, number), self._recent.get(key or (stream, text))
            if notices is not None and key in notices:
                continue
            if earlier and earlier.call != call:
                earlier.repeats += 1
            elif not (self._for_notices if key else self._for_lines).admits(text):
                cut = True
            else:
                lines.append((stream, text))
                if notices is not None:
                    if len(notices) < _MOST_NOTICES:
                        notices.add(key)
                elif not earlier and any(map(str.isalnum, text)):  # Not a blank line or a rule.
                    self._recent[key or (stream, text)] = _Shown((stream, text), call)
        if cut and time.monotonic() - self._noted_cut > _CUT_NOTE_SECONDS:
            self._noted_cut = time.monotonic()
            self._site.keep_logs()
            where = f"All of it is in {self._site.locate_log(job)}."
            advice = where if message.logged else 'To see all of it, pass output="log".'
            lines.append((2, f"drmaapool: too much output, so some is left out here. {advice}"))
        self._write(lines)
        self._set_timer()

    def _set_timer(self) -> None:
        if self._recent and self._timer is None:
            self._timer = threading.Timer(_FOLD_SECONDS, self._on_timer)
            self._timer.name, self._timer.daemon = "drmaapool-repeats", True
            self._timer.start()

    def _on_timer(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                self._timer = None
                self._show_repeats()
                self._set_timer()

    def _show_repeats(self) -> None:
        """Lines that were repeated go on being counted. The others are forgotten."""
        self._recent = {key: each for key, each in self._recent.items() if each.repeats}
        lines = []
        for each in self._recent.values():
            (stream, text), times = each.line, "time" if each.repeats == 1 else "times"
            lines.append((stream, f"{text.splitlines()[0]} [{each.repeats:,} more {times}]"))
            each.repeats = 0
        self._write(lines)

    def _write(self, lines: list[_Text]) -> None:
        if lines:
            # The terminal may be gone, as under nohup.
            with contextlib.suppress(Exception):
                self._context.copy().run(functools.partial(_write_above_bars, lines))


def _write_above_bars(lines: list[_Text]) -> None:
    with above_bars():
        for number, run in itertools.groupby(lines, operator.itemgetter(0)):
            stream = sys.stdout if number == 1 else sys.stderr
            text = "".join(f"{line}\n" for _, line in run)
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
