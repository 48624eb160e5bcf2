"""The process that starts a launch's ranks, and merges their output into its own."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import json
import os
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys

from drmaapool.ranks.network import keep_alive, tls_context
from drmaapool.ranks.scripts import write_start_scripts
from drmaapool.ranks.spec import (
    GO,
    INPUT_FILE,
    STATUS,
    STDERR,
    STDOUT,
    STOP,
    LaunchSpec,
)
from drmaapool.system import processes
from drmaapool.system.files import read_tail, unnamed_file, write_all
from drmaapool.system.framing import read_frame_async
from drmaapool.system.polling import wait_until_async

_START_SECONDS = 300.0
_END_SECONDS = 10.0
_LONGEST_LINE = 1 << 16


class Coordinator:
    """Starts the ranks, and stops them all at the first failure."""

    def __init__(self, spec: LaunchSpec, folder: str) -> None:
        self._spec = spec
        self._folder = folder
        self._log = unnamed_file()
        self._connections: dict[int, asyncio.StreamWriter] = {}
        self._ended: dict[int, int | None] = {}
        """Each rank's exit status, in the order of arrival; ``None`` if it went without one."""
        self._launchers: list[subprocess.Popen[bytes]] = []
        self._stopping = False
        self._launcher_failed = False
        """True if a launcher failed first. The stopped ranks' statuses are then not reported."""

    async def run(self, listeners: list[socket.socket]) -> int | str:
        """Return the exit status, or why the ranks did not start."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        try:
            context = tls_context(self._spec.security, listening=True)
            commands = write_start_scripts(self._spec, self._folder)
        except OSError as error:
            return _unwritable(self._folder, error)
        for listener in listeners:
            await asyncio.start_server(self._serve, sock=listener, backlog=4096, ssl=context)
        log = self._log
        for words in commands:
            try:
                self._launchers.append(
                    subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                )
            except OSError as error:
                return f"`{shlex.join(words)}` could not start: {error}"
        ranks = self._spec.resources.ranks
        await wait_until_async(
            lambda: len(self._connections) == ranks or self._is_over(), _START_SECONDS
        )
        if len(self._connections) == ranks:
            await wait_until_async(self._is_over)
        # A rank that fails at once stops the others before they have all connected.
        started = len(self._connections) == ranks or self._stopping
        self._launcher_failed = not self._stopping
        await self._shut_down()
        return self._outcome(started)

    def _is_over(self) -> bool:
        spec, first = self._spec, 0
        counts = [spec.resources.ranks] if spec.mpiexec else spec.layout.values()
        for launcher, count in zip(self._launchers, counts, strict=True):
            status = launcher.poll()
            # pbsdsh exits with 0 even if it could start nothing.
            if status or (
                status == 0 and not self._connections.keys() >= {*range(first, first + count)}
            ):
                return True
            first += count
        return self._stopping or len(self._ended) == spec.resources.ranks

    def _stop(self) -> None:
        self._stopping = True
        for rank in self._connections.keys() - self._ended.keys():
            self._connections[rank].write(STOP)

    async def _shut_down(self) -> None:
        def launchers_gone() -> bool:
            return None not in [launcher.poll() for launcher in self._launchers]

        self._stop()
        await wait_until_async(lambda: len(self._ended) == len(self._connections), _END_SECONDS)
        for connection in self._connections.values():
            connection.close()
        await wait_until_async(launchers_gone, _END_SECONDS)
        for launcher in self._launchers:
            launcher.terminate()  # Unlike SIGKILL, this lets it end what it started elsewhere.
        await wait_until_async(launchers_gone, _END_SECONDS / 2)

    def _outcome(self, started: bool) -> int | str:
        lines = read_tail(self._log, 8000).strip().splitlines()[-15:]
        said = "".join(f"\n    {line}" for line in lines)
        said = f" The launcher said:{said}" if said else ""
        ranks = self._spec.resources.ranks
        if not started:
            return f"Only {len(self._connections)} of {ranks} ranks started.{said}"
        unreported = dict.fromkeys(self._connections.keys() - self._ended.keys())
        for rank, status in (self._ended | unreported).items():
            if status != 0:
                how = "was lost" if status is None else f"ended with status {status}"
                host = self._spec.placements()[rank][0]
                note = f"drmaapool: rank {rank} of {ranks}, on {host}, {how}."
                _emit(STDERR, os.fsencode(f"{note}{said if status is None else ''}\n"))
                # MPI_Abort has mpiexec kill the supervisors, and then only mpiexec has the status.
                return status or next(filter(None, (p.returncode for p in self._launchers)), 1)
        return 0 if len(self._ended) == ranks else -signal.SIGTERM

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = await self._authenticate(reader)
        if rank is None or rank in self._connections or self._stopping:
            writer.close()
            return
        self._connections[rank] = writer
        keep_alive(writer.get_extra_info("socket"))
        writer.write(GO)
        status = None
        unfinished = {STDOUT: b"", STDERR: b""}
        with contextlib.suppress(OSError, EOFError):
            while status is None:
                payload = await read_frame_async(reader)
                kind, body = payload[0], payload[1:]
                if kind == STATUS:
                    status = int(body)
                    continue
                # Whole lines only, so that two ranks' lines do not mix.
                data = unfinished[kind] + body
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                end = len(data) if len(data) - end > _LONGEST_LINE else end
                _emit(kind, data[:end])
                unfinished[kind] = data[end:]
        for kind, data in unfinished.items():
            _emit(kind, data)
        self._ended[rank] = None if self._launcher_failed and status else status
        if status != 0 and not self._stopping:
            self._stop()
        elif status == 0:
            writer.close()

    async def _authenticate(self, reader: asyncio.StreamReader) -> int | None:
        with contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            token, rank = (await asyncio.wait_for(reader.readline(), 60)).split()
            ours = hmac.compare_digest(token, self._spec.token.encode())
            if ours and int(rank) in range(self._spec.resources.ranks):
                return int(rank)
        return None


def _emit(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):
        write_all(functools.partial(os.write, descriptor), data)


def _unwritable(folder: str, error: OSError) -> str:
    return f"The ranks' files in {folder} cannot be written or read: {error.strerror}."


def main(spec_path: str, outcome_file: str, *listeners: str) -> None:
    """Run a launch, and write its outcome. All but ``spec_path`` are inherited descriptors."""
    processes.adopt_orphans()
    spec, folder = LaunchSpec.read(spec_path), os.path.dirname(spec_path)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < spec.resources.ranks + 100:
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (spec.resources.ranks + 100, hard))
    outcome: int | str
    try:
        with open(os.path.join(folder, INPUT_FILE), "wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
    except OSError as error:
        outcome = _unwritable(folder, error)
    else:
        try:
            work = Coordinator(spec, folder).run([socket.socket(fileno=int(n)) for n in listeners])
            outcome = asyncio.new_event_loop().run_until_complete(work)
        finally:
            processes.kill_children()
    _emit(int(outcome_file), json.dumps(outcome).encode())
    os._exit(0)  # The loop would warn about any unauthenticated connection that is still open.
