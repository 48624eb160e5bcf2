"""What the kernel runs: whether a cell is under way, and which cell an output belongs to."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

_REQUESTS_KEPT = 1000


class CellRun(NamedTuple):
    """One run of a cell. ``cell`` is its id, or its code if the front end gives no id."""

    cell: str
    request: str


class Cells:
    """Follows IPython's events.

    Attributes:
        running: The header of the request for the cell that runs now, if one does.
        ended: When the last cell ended, on the monotonic clock.
        lock: While it is held, no cell begins or ends.
    """

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.kernel = shell.kernel
        self.running: dict[str, Any] | None = None
        self.ended = 0.0
        self.lock = threading.Lock()
        self._requests: deque[tuple[float, dict[str, Any]]] = deque(maxlen=_REQUESTS_KEPT)
        self._last_runs: dict[str, str | None] = {}
        self._note_request()
        if self.kernel.get_parent().get("msg_type") == "execute_request":
            self._begin()
        shell.events.register("pre_execute", self._note_request)
        shell.events.register("pre_run_cell", self._begin)
        shell.events.register("post_run_cell", self._end)

    def current(self) -> CellRun:
        request = self.kernel.get_parent()
        cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
        return CellRun(cell or "", request.get("msg_id", ""))

    def is_cleared(self, run: CellRun) -> bool:
        """Whether its output is gone, because the cell was run again or deleted."""
        return self._last_runs.get(run.cell, run.request) != run.request

    def request_at(self, when: float) -> dict[str, Any]:
        """The header of the request that the kernel had begun last, at this time of the epoch."""
        requests = self._requests.copy()
        return next((each for began, each in reversed(requests) if began <= when), requests[0][1])

    def _note_request(self) -> None:
        self._requests.append((time.time(), self.kernel.get_parent().get("header", {})))

    def _begin(self, *_: object) -> None:
        request, run = self.kernel.get_parent(), self.current()
        self._last_runs |= dict.fromkeys(request.get("metadata", {}).get("deletedCells", ()))
        self._last_runs[run.cell] = run.request
        with self.lock:
            self.running = request.get("header", {})

    def _end(self, *_: object) -> None:
        with self.lock:
            self.running, self.ended = None, time.monotonic()


@functools.cache
def cells() -> Cells:
    return Cells(get_ipython())
