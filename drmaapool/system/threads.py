"""Running functions in order: in a thread, for callers that must not wait, or without one."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator

from drmaapool.system.debugger import is_interruption


class SerialThread:
    """Runs functions one after another, in the order given. Their errors are logged."""

    _thread: threading.Thread | None = None

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"drmaapool-{name}", daemon=True)
        self._thread.start()

    def run(self, function: Callable[[], object]) -> None:
        self._queue.put(function)

    @property
    def is_current(self) -> bool:
        """Whether the caller is one of its functions."""
        return threading.current_thread() is self._thread

    def close(self) -> None:
        """End the thread after the functions given so far."""
        self._queue.put(None)

    def join(self, timeout: float | None = None) -> None:
        if self._thread and not self.is_current:
            self._thread.join(timeout)

    def _serve(self) -> None:
        while (function := self._queue.get()) is not None:
            try:
                function()
            except BaseException:
                logging.getLogger("drmaapool").exception("A callback failed.")
            del function


class SerialCaller(SerialThread):
    """Has no thread. A function runs at once, or after the one that is running, in its thread."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], object]] = deque()
        self._busy = threading.Lock()

    def run(self, function: Callable[[], object]) -> None:
        self._waiting.append(function)
        self._serve()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Run the functions that any thread gives during the block at its end."""
        taken = self._busy.acquire(blocking=False)
        try:
            yield
        finally:
            if taken:
                self._busy.release()
            self._serve()

    def close(self) -> None:
        pass

    def join(self, timeout: float | None = None) -> None:
        self._serve()

    def _serve(self) -> None:
        while self._waiting and self._busy.acquire(blocking=False):
            try:
                self._thread = threading.current_thread()
                if self._waiting:
                    self._waiting.popleft()()
            except BaseException as error:
                if is_interruption(error):
                    raise
                logging.getLogger("drmaapool").exception("A callback failed.")
            finally:
                self._thread = None
                self._busy.release()
