"""How a channel gets its connections: one end calls the relay, and calls again after a break."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import dask
from dask.utils import parse_timedelta
from distributed.comm import Comm

from drmaapool.protocol.budget import ByteBudget
from drmaapool.protocol.channel import Channel, Receiver
from drmaapool.protocol.dial import redial
from drmaapool.protocol.messages import Dismiss, Frame

_DASK_WORKER_TTL = "5 minutes"

_Hook = Callable[[], Awaitable[object]]


class Ping(NamedTuple):
    """The caller is alive."""


class Refused(Exception):
    """The relay does not want this caller."""


def silence_limit() -> float:
    """For how many seconds a caller may be silent or out of reach before it is given up.

    dask's default is long because user code may hold a worker's GIL. Our callers run no user code,
    so they get twice TCP's timeout: once to notice a break, and once to connect again.
    """
    ttl = dask.config.get("distributed.scheduler.worker-ttl")
    if ttl == _DASK_WORKER_TTL:
        return 2 * float(parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp")))
    return float(parse_timedelta(ttl)) if ttl else float("inf")


def ping_interval(limit: float) -> float:
    """The seconds between a caller's pings, under this silence limit."""
    return min(limit / 4, 600)


async def answer(comm: Comm, channel: Channel, peer_received: int, limit: float) -> bool:
    """Take a call, and serve it until it breaks. Return false if the channel was hung up here."""
    channel.hang_up()
    with contextlib.suppress(OSError):
        await comm.write({"received": channel.received, "limit": limit})
    return await channel.run(comm, peer_received)


async def refuse(comm: Comm, why: str) -> None:
    with contextlib.suppress(OSError):
        await comm.write({"refusal": why})
        await comm.close()


class Caller:
    """The calling end of a channel.

    Args:
        address: The scheduler's.
        arguments: For dask's ``connect``.
        greeting: The scheduler operation and its arguments.
    """

    def __init__(
        self,
        address: str,
        arguments: dict[str, Any],
        greeting: dict[str, Any],
        receiver: Receiver,
        budget: ByteBudget | None = None,
    ) -> None:
        self.channel = Channel(self._receive, budget)
        self._address = address
        self._arguments = arguments
        self._greeting = greeting
        self._receiver = receiver
        self._limit = 0.0
        self._dismissed = asyncio.Event()

    async def serve(
        self, comm: Comm, while_connected: _Hook | None = None, at_dismissal: _Hook | None = None
    ) -> None:
        """Keep the channel connected, starting with ``comm``, until it is dismissed.

        Args:
            while_connected: Runs anew on each connection. If it returns, the connection is broken.
            at_dismissal: Runs before the last connection is closed.

        Raises:
            Refused: The first call was refused.
            OSError: The first call broke, or the relay can no longer be reached.
        """
        received = await self._greet(comm, again=False)
        try:
            with contextlib.suppress(Refused):  # It was let go while its connection was broken.
                while not await self._serve_connection(comm, received, while_connected):
                    comm, received = await self._call_again()
            if at_dismissal is not None:
                await at_dismissal()
        finally:
            self.channel.close()

    async def _greet(self, comm: Comm, *, again: bool) -> int:
        try:
            await comm.write({**self._greeting, "received": self.channel.received, "again": again})
            reply = await comm.read()
            if "limit" not in (reply or ()):  # dask answers None for a relay that has gone.
                raise Refused((reply or {}).get("refusal", "The relay has closed."))
        except BaseException:
            comm.abort()
            raise
        self._limit = reply["limit"]
        return int(reply["received"])

    async def _serve_connection(
        self, comm: Comm, received: int, while_connected: _Hook | None
    ) -> bool:
        """Return true at a dismissal, and false when the connection breaks."""
        self._reading = asyncio.ensure_future(self.channel.run(comm, received))
        functions = [self._dismissed.wait, self._ping, *filter(None, [while_connected])]
        tasks = [asyncio.ensure_future(function()) for function in functions]
        try:
            await next(asyncio.as_completed([self._reading, *tasks]))
        finally:
            for task in tasks:
                task.cancel()
            if not self._dismissed.is_set():
                self.channel.hang_up()
        return self._dismissed.is_set()

    async def _call_again(self) -> tuple[Comm, int]:
        deadline = time.monotonic() + self._limit
        while True:
            comm = await redial(self._address, self._arguments, self._limit)
            try:
                return comm, await asyncio.wait_for(self._greet(comm, again=True), self._limit)
            except (OSError, asyncio.TimeoutError) as error:
                if time.monotonic() > deadline:
                    raise ConnectionError("it takes calls, and does not answer them") from error
            await asyncio.sleep(0.2)

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(ping_interval(self._limit))
            self.channel.post(Ping())

    def _receive(self, message: object, frames: list[Frame], release: Any) -> None:
        if type(message) is Dismiss:
            self._dismissed.set()
        else:
            self._receiver(message, frames, release)
