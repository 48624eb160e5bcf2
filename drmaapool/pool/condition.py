"""A condition variable that costs next to nothing until a thread waits on it."""

from __future__ import annotations

import _thread
import threading


class LazyCondition(_thread.RLock):  # type: ignore[misc]
    """Stands in for the `threading.Condition` of a future, on which seldom anyone waits.

    A real one is eight objects for the garbage collector. With many thousands of futures, going
    over those takes more time than all else that a call costs.
    """

    _real: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        if self._real is None:
            self._real = threading.Condition(self)
        return self._real.wait(timeout)

    def notify_all(self) -> None:
        if self._real is not None:
            self._real.notify_all()
