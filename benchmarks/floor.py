"""The least CPU that a batch can cost a driver: a TLS server that only answers, with no pool.

Eight callers each send a short message every 25 ms, as the workers of the row `batch-cpu` do.
"""

import asyncio
import functools
import multiprocessing
import queue
import socket
import ssl
import tempfile
import threading
import time
import types
from pathlib import Path

from benchmarks.peers import LOOPBACK
from drmaapool.cluster.tls import security_arguments

_CALLERS, _MESSAGES, _PAUSE, _SIZE = 8, 500, 0.025, 200


def _call(port, certificate, number):
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False
    with context.wrap_socket(socket.create_connection((LOOPBACK, port))) as connection:
        time.sleep(_PAUSE * number / _CALLERS)
        for _ in range(_MESSAGES):
            connection.sendall(bytes(_SIZE))
            connection.recv(_SIZE)
            time.sleep(_PAUSE)


async def _milliseconds_each(key, certificate, through_thread):
    loop, events, ended = asyncio.get_running_loop(), queue.SimpleQueue(), asyncio.Queue()

    def pass_back():
        for answer in iter(events.get, None):
            loop.call_soon_threadsafe(answer)

    async def serve(reader, writer):
        for _ in range(_MESSAGES):
            answer = functools.partial(writer.write, await reader.readexactly(_SIZE))
            events.put(answer) if through_thread else answer()
        ended.put_nowait(await reader.read())

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    async with await asyncio.start_server(serve, LOOPBACK, 0, ssl=context) as server:
        port = server.sockets[0].getsockname()[1]
        for number in range(_CALLERS):
            multiprocessing.Process(target=_call, args=(port, certificate, number)).start()
        threading.Thread(target=pass_back, daemon=True).start()
        began = time.process_time()
        for _ in range(_CALLERS):
            await ended.get()
        return 1000 * (time.process_time() - began) / (_CALLERS * _MESSAGES)


def main():
    with tempfile.TemporaryDirectory() as folder:

        def write(name, data):
            Path(folder, name).write_bytes(data)
            return str(Path(folder, name))

        files = security_arguments(True, types.SimpleNamespace(write=write))
        print("| answered | ms of CPU each |\n| --- | ---: |")
        for through_thread, title in enumerate(["on the event loop", "through a second thread"]):
            run = _milliseconds_each(files["tls_worker_key"], files["tls_ca_file"], through_thread)
            print(f"| {title} | {asyncio.run(run):.3f} |")


if __name__ == "__main__":
    main()
