"""The thread in which users' callbacks run, so that a slow one holds up no batch."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from drmaapool.cluster.journal import logger


class Callbacks:
    """Runs functions one after another, in the order given."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="drmaapool-callbacks", daemon=True)
        self._thread.start()

    def run(self, function: Callable[[], object]) -> None:
        self._queue.put(function)

    def close(self) -> None:
        self._queue.put(None)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while (function := self._queue.get()) is not None:
            try:
                function()
            except BaseException:
                logger.exception("A callback failed.")
            del function
