"""The site's process: it serves one driver, and ends when that closes it or stays away."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import pickle
import socket
import time
from collections.abc import Callable
from typing import Any

from drmaapool.errors import Error
from drmaapool.protocol.messages import Frame
from drmaapool.ssh.calls import portable
from drmaapool.ssh.endpoint import PING_SECONDS, Answer, Ended, Endpoint, Request, in_own_thread
from drmaapool.ssh.service import SiteService
from drmaapool.ssh.site_socket import DRIVER_DIED, GREETING, is_same_user
from drmaapool.system.polling import wait_until_async
from drmaapool.system.processes import END_SIGNALS

# The seconds in which the driver that has started a site must first connect.
_FIRST_CONNECTION = 120.0
# The seconds for which a site that has closed stays, to say so.
_LAST_WORDS = 5.0


def run(
    name: str,
    service: str,
    setup: bytes,
    timeout: float,
    ready: Callable[[Any], None],
    starter: int,
) -> None:
    """Run the class ``"module:name"`` as the service, and give its greeting to ``ready``.

    Args:
        starter: A pipe that closes with the connection that has started the site.
    """
    module, _, kind = service.partition(":")
    make = getattr(importlib.import_module(module), kind)
    asyncio.run(
        _Server(starter).serve(name, lambda end: make(end, pickle.loads(setup)), timeout, ready)
    )


class _Server:
    def __init__(self, starter: int) -> None:
        self._starter = starter

    async def serve(
        self,
        name: str,
        make: Callable[[Endpoint], SiteService],
        timeout: float,
        ready: Callable[[Any], None],
    ) -> None:
        loop, listener = asyncio.get_running_loop(), socket.socket(socket.AF_UNIX)
        listener.bind(name)
        listener.listen()
        listener.setblocking(False)
        self._tasks: set[asyncio.Future[None]] = set()
        self._why: asyncio.Future[BaseException] = loop.create_future()
        self._end = end = Endpoint(self._receive)
        self._service = service = await asyncio.to_thread(make, end)
        try:
            for number in END_SIGNALS:
                why = Error(f"The site on {socket.gethostname()} was ended by a signal.")
                loop.add_signal_handler(number, self._stop, why)
            # Until it has joined, a driver does not dial again.
            loop.add_reader(self._starter, self._stop, Error("The driver left at the start."))
            _leave_the_connections_streams()
            ready(service.greeting)
            for work in (self._accept(listener), self._watch_driver(timeout), service.run()):
                self._start(work)
            await self._why
        finally:
            await asyncio.to_thread(service.close)
        service.send_status()
        end.channel.post(Ended(self._why.result()))
        await wait_until_async(lambda: not end.connected, _LAST_WORDS)
        os._exit(0)  # Threads may be stuck in calls.

    def _stop(self, why: BaseException) -> None:
        asyncio.get_running_loop().remove_reader(self._starter)
        if not self._why.done():
            self._why.set_result(why)

    def _start(self, work: Any) -> None:
        def done(task: asyncio.Future[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._stop(portable(error))

        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(done)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            if is_same_user(connection):
                self._start(self._serve_connection(connection))
            else:
                connection.close()

    async def _serve_connection(self, connection: socket.socket) -> None:
        channel = self._end.channel
        with connection, contextlib.suppress(OSError):
            greeting = await asyncio.get_running_loop().sock_recv(connection, GREETING.size)
            if not greeting:
                return
            received, _ = GREETING.unpack(greeting)
            asyncio.get_running_loop().remove_reader(self._starter)
            channel.hang_up()
            if received == DRIVER_DIED:
                self._stop(Error("The driver has died."))
                return
            connection.send(GREETING.pack(channel.received, time.monotonic()))
            await self._end.run(connection, received)
        if not self._end.connected:
            self._service.driver_is_away()

    async def _watch_driver(self, timeout: float) -> None:
        received, deadline = 0, time.monotonic() + _FIRST_CONNECTION
        while self._end.connected or time.monotonic() < deadline:
            await asyncio.sleep(PING_SECONDS)
            if received != (received := self._end.channel.received):
                deadline = time.monotonic() + timeout
        self._stop(Error("The driver stayed away for longer than `reconnect_timeout`."))

    def _receive(self, message: Any, frames: list[Frame]) -> None:
        if type(message) is Ended:
            self._stop(message.error)
        elif type(message) is not Request:
            self._service.receive(message, frames)
        elif message.number is None:
            getattr(self._service, message.method)(*message.arguments)
        else:
            self._start(self._answer(message, message.number))

    async def _answer(self, request: Request, number: int) -> None:
        try:
            method = getattr(self._service, request.method)
            value = await in_own_thread(lambda: method(*pickle.loads(request.arguments)))
            reply = Answer(number, value)
        except Exception as error:
            is_common = isinstance(error, ValueError | TypeError | RuntimeError | TimeoutError)
            reply = Answer(number, None, error if is_common else portable(error))
        self._end.channel.post(reply)


def _leave_the_connections_streams() -> None:
    """Until now, what went wrong was printed for the driver to quote."""
    with open(os.devnull, "w") as nothing:
        for descriptor in (1, 2):
            os.dup2(nothing.fileno(), descriptor)
