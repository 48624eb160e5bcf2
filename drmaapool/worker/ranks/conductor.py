"""The process that stands for all the ranks of a launch: their output is its output."""

from __future__ import annotations

import asyncio
import contextlib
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
import time
from collections.abc import Callable

from drmaapool.worker import processes
from drmaapool.worker.ranks.attendant import keep_alive
from drmaapool.worker.ranks.plan import (
    GO,
    HEADER,
    INPUT_FILE,
    OUTCOME_FILE,
    STATUS,
    STDERR,
    STDOUT,
    STOP,
    Plan,
)
from drmaapool.worker.ranks.starters import write_starters

_START_SECONDS = 300.0
_END_SECONDS = 10.0
_LONGEST_LINE = 1 << 16


class Conductor:
    """Starts the ranks, and stops them all at the first failure."""

    def __init__(self, plan: Plan, folder: str) -> None:
        self._plan = plan
        self._folder = folder
        self._log = os.path.join(folder, "launchers.log")
        self._links: dict[int, asyncio.StreamWriter] = {}
        self._ended: dict[int, int | None] = {}
        """Each rank's exit status, in the order of arrival; ``None`` if it went without one."""
        self._launchers: list[subprocess.Popen[bytes]] = []
        self._stopping = False
        self._abandoned = False
        """Whether the ranks are stopped because a launcher failed, and so are not to blame."""

    async def run(self, listener: socket.socket) -> int | str:
        """Return the exit status, or why the ranks did not start."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        await asyncio.start_server(self._serve, sock=listener, backlog=4096)
        commands = write_starters(self._plan, self._folder)
        with open(self._log, "ab") as log:
            for words in commands:
                try:
                    self._launchers.append(
                        subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                    )
                except OSError as error:
                    return f"`{shlex.join(words)}` could not start: {error}"
        ranks = self._plan.team.ranks
        await _until(lambda: len(self._links) == ranks or self._is_over(), _START_SECONDS)
        if len(self._links) == ranks:
            await _until(self._is_over, float("inf"))
        # A rank that fails at once stops the others before they have all called.
        started = len(self._links) == ranks or self._stopping
        self._abandoned = not self._stopping
        await self._wind_up()
        return self._outcome(started)

    def _is_over(self) -> bool:
        plan, first = self._plan, 0
        counts = [plan.team.ranks] if plan.mpiexec else plan.layout.values()
        for launcher, count in zip(self._launchers, counts, strict=True):
            status = launcher.poll()
            # pbsdsh exits with 0 even if it could start nothing.
            if status or (status == 0 and not self._links.keys() >= {*range(first, first + count)}):
                return True
            first += count
        return self._stopping or len(self._ended) == plan.team.ranks

    def _stop(self) -> None:
        self._stopping = True
        for rank in self._links.keys() - self._ended.keys():
            self._links[rank].write(STOP)

    async def _wind_up(self) -> None:
        def launchers_gone() -> bool:
            return None not in [launcher.poll() for launcher in self._launchers]

        self._stop()
        await _until(lambda: len(self._ended) == len(self._links), _END_SECONDS)
        for link in self._links.values():
            link.close()
        await _until(launchers_gone, _END_SECONDS)
        for launcher in self._launchers:
            launcher.terminate()  # Unlike SIGKILL, this lets it end what it started elsewhere.
        await _until(launchers_gone, _END_SECONDS / 2)

    def _outcome(self, started: bool) -> int | str:
        with open(self._log, errors="replace") as file:
            said = "".join(f"\n    {line}" for line in file.read().strip().splitlines()[-15:])
        said = f" The launcher said:{said}" if said else ""
        ranks = self._plan.team.ranks
        if not started:
            return f"Only {len(self._links)} of {ranks} ranks started.{said}"
        unheard = dict.fromkeys(self._links.keys() - self._ended.keys())
        for rank, status in (self._ended | unheard).items():
            if status != 0:
                how = "was lost" if status is None else f"ended with status {status}"
                host = self._plan.seats()[rank][0]
                note = f"drmaapool: rank {rank} of {ranks}, on {host}, {how}."
                _emit(STDERR, os.fsencode(f"{note}{said if status is None else ''}\n"))
                # MPI_Abort has mpiexec kill the attendants, and then only mpiexec has the status.
                return status or next(filter(None, (p.returncode for p in self._launchers)), 1)
        return 0 if len(self._ended) == ranks else -signal.SIGTERM

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = await self._admit(reader)
        if rank is None or rank in self._links or self._stopping:
            writer.close()
            return
        self._links[rank] = writer
        keep_alive(writer.get_extra_info("socket"))
        writer.write(GO)
        status = None
        unfinished = {STDOUT: b"", STDERR: b""}
        with contextlib.suppress(OSError, EOFError):
            while status is None:
                kind, number = HEADER.unpack(await reader.readexactly(HEADER.size))
                if kind == STATUS:
                    status = number
                    continue
                # Whole lines only, so that two ranks' lines do not mix.
                data = unfinished[kind] + await reader.readexactly(number)
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                end = len(data) if len(data) - end > _LONGEST_LINE else end
                _emit(kind, data[:end])
                unfinished[kind] = data[end:]
        for kind, data in unfinished.items():
            _emit(kind, data)
        self._ended[rank] = None if self._abandoned and status else status
        if status != 0 and not self._stopping:
            self._stop()
        elif status == 0:
            writer.close()

    async def _admit(self, reader: asyncio.StreamReader) -> int | None:
        with contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            token, rank = (await asyncio.wait_for(reader.readline(), 60)).split()
            ours = hmac.compare_digest(token, self._plan.token.encode())
            if ours and int(rank) in range(self._plan.team.ranks):
                return int(rank)
        return None


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    began = time.monotonic()
    while not condition() and (waited := time.monotonic() - began) < seconds:
        await asyncio.sleep(min(0.2, 0.005 + waited / 50))


def _emit(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


def main(plan_path: str, listener: str) -> None:
    """Run a launch, and write down how it ended. ``listener`` is an inherited descriptor."""
    processes.adopt_orphans()
    plan, folder = Plan.read(plan_path), os.path.dirname(plan_path)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < plan.team.ranks + 100:
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (plan.team.ranks + 100, hard))
    with open(os.path.join(folder, INPUT_FILE), "wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    try:
        work = Conductor(plan, folder).run(socket.socket(fileno=int(listener)))
        outcome = asyncio.new_event_loop().run_until_complete(work)
    finally:
        processes.kill_children()
    with open(os.path.join(folder, OUTCOME_FILE), "w", encoding="utf-8") as text:
        json.dump(outcome, text)
    os._exit(0)  # A stranger's connection may still be open, and the loop would complain of it.
