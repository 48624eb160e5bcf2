"""A bound on the bytes that many senders may have in one process at once."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable

_BYTES = 128 * 1024**2


class ByteBudget:
    """Grants requests in order, as they fit. One that is larger than the whole goes alone."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[object, tuple[int, Callable[[], None]]] = {}
        self._granted: dict[object, int] = {}
        self._used = 0

    def request(self, size: int, grant: Callable[[], None]) -> Callable[[], None]:
        """Call ``grant`` when there is room. Return what ends the request, from any thread."""
        ticket = object()
        self._waiting[ticket] = size, grant
        self._grant_what_fits()
        return functools.partial(self._release_soon, ticket)

    def _release_soon(self, ticket: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._release, ticket)

    def _release(self, ticket: object) -> None:
        self._waiting.pop(ticket, None)
        self._used -= self._granted.pop(ticket, 0)
        self._grant_what_fits()

    def _grant_what_fits(self) -> None:
        while self._waiting:
            ticket, (size, grant) = next(iter(self._waiting.items()))
            if self._used and self._used + size > _BYTES:
                return
            del self._waiting[ticket]
            self._granted[ticket] = size
            self._used += size
            grant()
