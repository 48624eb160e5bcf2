"""Shifts as dask tasks. Everything here runs on the client's loop."""

from __future__ import annotations

import asyncio
import contextlib
import re
import secrets
from collections.abc import Callable
from typing import Any

from distributed import Client, Future, KilledWorker

from drmaapool.errors import Error, WorkerStartError
from drmaapool.needs import Resources
from drmaapool.sites.events import Listener, ShiftOver, SiteClosed

CLOSED = "The pool's dask client or cluster was closed."

_NOT_A_NAME = re.compile(r"\W")


class ShiftTasks:
    """Submits shifts, with no pin to any worker, and reports when each is over.

    Args:
        task: The function that a shift runs.
        arguments: Gives its argument, from the shift's id and shape.
    """

    def __init__(
        self,
        client: Client,
        task: Callable[..., Any],
        arguments: Callable[[int, Resources], object],
        listener: Listener,
    ) -> None:
        self.client = client
        self.loop: asyncio.AbstractEventLoop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self._task = task
        self._arguments = arguments
        self._listener = listener
        self._token = secrets.token_hex(8)
        self._watchers: dict[int, asyncio.Future[None]] = {}

    def submit(
        self,
        ids: list[int],
        label: str,
        shape: Resources,
        resources: dict[str, float],
        urgent: bool,
    ) -> None:
        """An urgent shift, the first of new work, goes before the tasks that already wait."""
        if self.client.status in ("closing", "closed"):
            self._listener("", SiteClosed(Error(CLOSED)), [], None)
            return
        futures = self.client.map(
            self._task,
            [self._arguments(shift, shape) for shift in ids],
            key=[self.key(label, shift) for shift in ids],
            resources=resources or None,
            priority=int(urgent),
        )
        for shift, future in zip(ids, futures, strict=True):
            self._watchers[shift] = asyncio.ensure_future(self._watch(shift, future))

    def key(self, label: str, number: int) -> str:
        """The dashboard shows a key up to the first word that is not all letters."""
        return f"{_NOT_A_NAME.sub('', label) or 'call'}-0{self._token}-{number}"

    def withdraw(self, shift: int) -> None:
        if watcher := self._watchers.pop(shift, None):
            watcher.cancel()

    def close(self) -> None:
        """Withdraw every shift and close the client. Call it from any other thread."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._withdraw_all)
        self.client.close()

    def _withdraw_all(self) -> None:
        for shift in list(self._watchers):
            self.withdraw(shift)

    async def _watch(self, shift: int, future: Future[None]) -> None:
        error = None
        try:
            cause = await future.exception()
            # A shift that was lost with its worker is not to blame for that.
            if cause is not None and not isinstance(cause, KilledWorker):
                error = WorkerStartError(str(cause))
        finally:
            future.release()
            if self._watchers.pop(shift, None):
                self._listener("", ShiftOver(shift, error), [], None)
