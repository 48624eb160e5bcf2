"""Progress: a bar where someone is watching, and lines in the log for when no one is."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from typing import Any

from drmaapool.dispatch.work import Work
from drmaapool.display import ProgressBar, in_notebook, notebook_bar
from drmaapool.pool.status import MapList
from drmaapool.sites.base import DaskSite
from drmaapool.status import MapStatus, Status, describe_map, describe_pace

# All in seconds.
_PAUSE = 0.2
_BAR_AFTER = 2.0
_LOG_EVERY = 30.0
_WARN_AFTER = 60.0


def _watched() -> bool:
    with contextlib.suppress(Exception):
        return sys.stderr.isatty() or in_notebook()
    return False


def _bar_format(counts: MapStatus) -> str:
    """Without tqdm's own rate and time left, since the status has them."""
    done = "{l_bar}{bar}| {n_fmt}/{total_fmt}" if counts.total else "{desc}: {n_fmt} items"
    return done + " [{elapsed}{postfix}]"


class _TextBar:
    """tqdm's bar. Its terminal may be gone, as under nohup."""

    def __init__(self, counts: MapStatus) -> None:
        from tqdm import tqdm

        self._bar: Any = tqdm(
            desc=counts.function,
            total=counts.total,
            initial=counts.restored,
            bar_format=_bar_format(counts),
            dynamic_ncols=True,
            miniters=0,
        )
        if not self._bar.disable:
            self._bar.start_t = self._bar.last_print_t = counts.started

    def draw(self, counts: MapStatus, jobs: str) -> None:
        bar = self._bar
        with contextlib.suppress(OSError, ValueError):
            bar.total, bar.bar_format = counts.total, _bar_format(counts)
            pace = describe_pace(counts.rate, counts.seconds_left)
            failed = [f"{counts.failed:,} failed"] if counts.failed else []
            bar.set_postfix_str(", ".join(filter(None, [*pace, *failed, jobs])), refresh=False)
            bar.update(counts.done - bar.n)

    def close(self, counts: MapStatus) -> None:
        self.draw(counts, "")
        with contextlib.suppress(OSError, ValueError):
            self._bar.close()


class Progress:
    """A thread that draws bars, logs counts and any wait for workers, and forgets old maps."""

    def __init__(self, site: DaskSite, maps: MapList, status: Callable[[], Status]) -> None:
        self._site = site
        self._maps = maps
        self._status = status
        self._new_bar = notebook_bar() or _TextBar
        # By the map's id: its bar with the context to draw it in, and when it was last logged.
        self._bars: dict[int, tuple[ProgressBar, Context]] = {}
        self._logged: dict[int, float] = {}
        self._last_summary = ""
        self._warned = False
        self._looking = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="drmaapool-progress", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(10)

    def end_bars(self) -> None:
        """Close the bars of maps that have ended, ahead of what the caller prints next."""
        if self._bars:
            with self._looking:
                self._look()

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_PAUSE)
            with self._looking:
                self._look()

    def _look(self) -> None:
        works, now = self._maps.active(), time.monotonic()
        if not (works or self._bars or self._logged):
            self._maps.forget_old(self._maps.statuses())
            return
        status = self._status()
        active = [each for each in status.maps if each.active]
        for each in status.maps:
            if not each.active:
                self._finish(each)
            elif each.id in works:
                self._show(each, works[each.id], status.summary, now)
        self._maps.forget_old(status.maps)
        if active and not status.workers:
            text = f"Waiting for workers; {status.summary}"
            if self._maps.only_futures_awaited():
                text = "Waiting for the futures in calls' arguments."
            self._explain_wait(text, time.time() - min(each.started for each in active))

    def _show(self, counts: MapStatus, work: Work, jobs: str, now: float) -> None:
        age, bar_wanted = time.time() - counts.started, work.settings.progress
        due = bar_wanted or (bar_wanted is None and age >= _BAR_AFTER and _watched())
        if due and counts.id not in self._bars:
            context = work.counts.context
            self._bars[counts.id] = context.run(self._new_bar, counts), context
        if counts.id in self._bars:
            bar, context = self._bars[counts.id]
            context.run(bar.draw, counts, jobs)
        if now - self._logged.get(counts.id, now - age) >= _LOG_EVERY:
            self._logged[counts.id] = now
            self._site.log.info(f"{describe_map(counts)}; {jobs}")

    def _finish(self, counts: MapStatus) -> None:
        if counts.id in self._bars:
            bar, context = self._bars[counts.id]
            context.run(bar.close, counts)
            del self._bars[counts.id]  # Only now, so that `end_bars` waits for this.
        if self._logged.pop(counts.id, None):
            self._site.log.info(f"{describe_map(counts)}; over")

    def _explain_wait(self, text: str, waited: float) -> None:
        if waited > _WARN_AFTER and not self._warned and not self._bars:
            self._warned = True
            self._site.log.warning(text)
        elif text != self._last_summary:
            self._site.log.info(text)
        self._last_summary = text
