"""A TCP proxy on loopback that stands for the network between a laptop and a login node."""

import asyncio
import contextlib
import threading
import time

# With chunks of up to 64 kB, this is more than the window of SSH.
_CHUNKS_IN_FLIGHT = 1024


class Proxy:
    """Passes connections from its ``port`` to the port ``target``. Any thread may call it.

    Attributes:
        delay: Seconds added in each direction, so twice that to a round trip. It may be changed.
        connections: How many were made, with those that were refused.
        sent: Bytes passed towards the target.
        received: Bytes passed back.
    """

    def __init__(self, target, delay=0.0):
        self.delay = delay
        self.connections = self.sent = self.received = 0
        self._target = target
        self._refusing = False
        self._passing = asyncio.Event()
        self._passing.set()
        self._tasks = set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()

    def cut(self):
        """Close every connection, and each new one at once, until `restore`."""

        async def cut():
            self._refusing = True
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        self._call(cut())

    def black_hole(self):
        """Pass nothing until `restore`, not even that one end has closed."""

        async def black_hole():
            self._passing.clear()

        self._call(black_hole())

    def restore(self, *, only_new=False):
        """Pass data again.

        With ``only_new``, connections in a black hole stay silent for ever, as they do when a
        laptop wakes on another network.
        """

        async def restore():
            self._refusing = False
            if only_new:
                self._passing = asyncio.Event()
            self._passing.set()

        self._call(restore())

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _serve(self, client_reader, client):
        self.connections += 1
        passing, task = self._passing, asyncio.current_task()
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, asyncio.CancelledError):
            stack.callback(client.transport.abort)
            if self._refusing:
                return
            self._tasks.add(task)
            stack.callback(self._tasks.remove, task)
            await passing.wait()
            server_reader, server = await asyncio.open_connection("127.0.0.1", self._target)
            stack.callback(server.transport.abort)
            up, down = asyncio.Queue(_CHUNKS_IN_FLIGHT), asyncio.Queue(_CHUNKS_IN_FLIGHT)
            await asyncio.gather(
                self._read(client_reader, up),
                self._write(up, server, passing, "sent"),
                self._read(server_reader, down),
                self._write(down, client, passing, "received"),
            )

    async def _read(self, reader, chunks):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                await chunks.put((time.monotonic() + self.delay, data))
        await chunks.put((time.monotonic() + self.delay, b""))

    async def _write(self, chunks, writer, passing, counter):
        while True:
            due, data = await chunks.get()
            await asyncio.sleep(due - time.monotonic())
            await passing.wait()
            if not data:
                writer.close()
                with contextlib.suppress(OSError):
                    await writer.wait_closed()
                return
            if not writer.is_closing():
                setattr(self, counter, getattr(self, counter) + len(data))
                writer.write(data)
                with contextlib.suppress(OSError):
                    await writer.drain()
