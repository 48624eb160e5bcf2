"""Progress: a bar where someone is watching, and lines in the log for when no one is."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import sys
from collections.abc import Collection
from typing import Any

from drmaapool.cluster.fleet import Fleet
from drmaapool.pool.work import Tally, Work

PROGRESS_FILE = "progress.json"

_BAR_AFTER = 2.0
_LOG_EVERY = 30.0
_FILE_EVERY = 5.0
_WARN_AFTER = 60.0


def _in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def _watched() -> bool:
    with contextlib.suppress(Exception):
        return sys.stderr.isatty() or _in_notebook()
    return False


def _new_bar(tally: Tally, age: float) -> Any:
    tqdm: Any
    if _in_notebook() and importlib.util.find_spec("ipywidgets"):
        from tqdm.notebook import tqdm
    else:
        from tqdm import tqdm
    bar = tqdm(
        desc=tally.label,
        total=tally.total,
        initial=tally.restored,
        unit=" items",
        dynamic_ncols=True,
        miniters=0,
        smoothing=0.05,
    )
    if not bar.disable:
        bar.start_t = bar.last_print_t = bar.start_t - age
    return bar


def _count(tally: Tally) -> str:
    total = "" if tally.total is None else f" of {tally.total:,}"
    failed = f", {tally.failed:,} failed" if tally.failed else ""
    return f"{tally.label}: {tally.done:,}{total} items{failed}"


class Progress:
    """Shows how each piece of work is getting on. It is called from the engine's thread.

    Attributes:
        tallies: The counts of the work under way, for other displays to read.
    """

    def __init__(self, fleet: Fleet) -> None:
        self.tallies: list[Tally] = []
        self._fleet = fleet
        self._bars: dict[Tally, Any] = {}
        self._logged: dict[Tally, float] = {}
        self._written = 0.0
        self._listed = False
        self._wait = ""
        self._warned = False

    def update(self, works: Collection[Work], workers: int, now: float) -> None:
        live = {work.tally: work.settings.progress for work in works if not work.idle}
        for tally in self.tallies:
            if tally not in live:
                self.finish(tally)
        self.tallies = list(live)
        if now - self._written > _FILE_EVERY and (live or self._listed):
            self._write(now)
        if not live:
            return
        jobs = self._fleet.summary()
        for tally, wanted in live.items():
            age = now - tally.began
            due = wanted or (wanted is None and age >= _BAR_AFTER and _watched())
            if due and tally not in self._bars:
                self._bars[tally] = _new_bar(tally, age)
            self._draw(tally, jobs)
            if now - self._logged.get(tally, tally.began) >= _LOG_EVERY:
                self._logged[tally] = now
                self._fleet.journal.info(f"{_count(tally)}; {jobs}")
        if not workers:
            self._explain_wait(jobs, now - min(tally.began for tally in live))

    def finish(self, tally: Tally) -> None:
        self._draw(tally, "")
        if tally in self._bars:
            with contextlib.suppress(OSError, ValueError):
                self._bars.pop(tally).close()
        if self._logged.pop(tally, None):
            self._fleet.journal.info(f"{_count(tally)}; over")

    def _draw(self, tally: Tally, jobs: str) -> None:
        bar = self._bars.get(tally)
        if bar is None:
            return
        # The terminal may be gone, as under nohup.
        with contextlib.suppress(OSError, ValueError):
            bar.total = tally.total
            failed = [f"{tally.failed:,} failed"] if tally.failed else []
            bar.set_postfix_str(", ".join(filter(None, [*failed, jobs])), refresh=False)
            bar.update(tally.done - bar.n)

    def _explain_wait(self, jobs: str, waited: float) -> None:
        if waited > _WARN_AFTER and not self._warned and not self._bars:
            self._warned = True
            self._fleet.journal.warning(f"Waiting for workers; {jobs}")
        elif jobs != self._wait:
            self._fleet.journal.info(f"Waiting for workers; {jobs}")
        self._wait = jobs

    def _write(self, now: float) -> None:
        """Leave the counts where ``drmaapool jobs`` finds them."""
        self._written, self._listed = now, bool(self.tallies)
        maps = [
            {"function": t.label, "done": t.done, "failed": t.failed, "total": t.total}
            for t in self.tallies
        ]
        with contextlib.suppress(OSError):
            self._fleet.folder.write(PROGRESS_FILE, json.dumps({"format": 1, "maps": maps}))
