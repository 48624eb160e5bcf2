"""The program that meets the faults, and what the run can see of it from outside.

It reports through pipes, since its quota is full at times.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import json
import os
import queue
import random
import shutil
import signal
import struct
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path
from typing import Any

import drmaapool
from tests.resets import connections, port_of, reset

BRAKE = "brake"
"""While this file exists, the faults lag behind the map, and items are slow."""

CALM = "calm"
"""Until this file exists the map's last items are slow, so that it outlasts the faults."""

RUNNING = "running"
"""A folder. While a runner is in a call, it has a link there whose target is the item."""

FAULTY_PART = 0.9

Result = tuple[int, int, int]
"""An item, its answer, and when the call ended, which tells it from any other of the same item."""

_RECORD = struct.Struct("3Q")
_BRAKED_SECONDS = 1.0


def answer(item: int) -> int:
    return zlib.crc32(str(item).encode())


def running_link(worker: int, runner: int) -> str:
    # A killed runner leaves its link, and one process id alone may come again.
    return f"{RUNNING}/{worker}-{runner}"


def work(seconds: float, items: int, item: int) -> Result:
    early = item > FAULTY_PART * items and not os.path.exists(CALM)
    link = running_link(os.getppid(), os.getpid())
    os.symlink(str(item), link)
    time.sleep(_BRAKED_SECONDS if early or os.path.exists(BRAKE) else seconds)
    os.unlink(link)
    return item, answer(item), time.monotonic_ns()


class Driver:
    """One life of the driver. All lives share a checkpoint.

    Attributes:
        settings: ``items``, ``seconds`` for each, whether ``ordered``, and the pool's ``options``.
        connected_jobs: The ids of the jobs that are at work.
        last_refusal: When one of its writes last met the limit on file size.
        quota_full: The first and last moment of each time that its quota was full.
    """

    def __init__(
        self, folder: Path, number: int, settings: dict[str, Any], environ: dict[str, str]
    ) -> None:
        self.settings = settings
        self.folder = folder / f"driver-{number}"
        self.folder.mkdir()
        self.connected_jobs: list[str] = []
        self.last_refusal = 0
        self.quota_full: list[tuple[int, int]] = []
        self._began = time.monotonic_ns()
        self._results: list[Result] = []
        self._arrivals: list[int] = []
        self._resets: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        (results, results_end), (news, news_end) = os.pipe(), os.pipe()
        arguments = {**settings, "results": results_end, "news": news_end}
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, self.folder.name, json.dumps(arguments)],
            cwd=folder,
            env=environ,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=(results_end, news_end),
            start_new_session=True,
        )
        os.close(results_end)
        os.close(news_end)
        readers = [
            self._read_output,
            lambda: self._read_results(results),
            lambda: self._read_news(news),
        ]
        self._readers = [threading.Thread(target=reader, daemon=True) for reader in readers]
        for reader in self._readers:
            reader.start()

    def count(self) -> int:
        return len(self._results)

    def results(self) -> list[Result]:
        """All that it got. Call it once the process has ended, as also `output`."""
        self._finish_reading()
        return self._results

    def unstored(self) -> set[Result]:
        """The results of its own calls that may have reached the checkpoint with the quota full."""
        return {
            result
            for result, arrived in zip(self.results(), self._arrivals, strict=True)
            if any(
                self._began < result[2] < end and start < arrived for start, end in self.quota_full
            )
        }

    def output(self) -> str:
        self._finish_reading()
        return (self.folder / "output").read_text(errors="replace")

    def reset_connection(self, seed: int) -> str | None:
        """Have it reset one of its connections to a job, and name that one if it did."""
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError, queue.Empty):
            while not self._resets.empty():  # An answer that came too late.
                self._resets.get()
            self.process.stdin.write(b"%d\n" % seed)
            return self._resets.get(timeout=5)
        return None

    def dump_stacks(self) -> None:
        self.process.send_signal(signal.SIGUSR1)

    def _read_output(self) -> None:
        assert self.process.stdout
        with self.process.stdout as pipe, open(self.folder / "output", "wb", buffering=0) as file:
            shutil.copyfileobj(pipe, file)

    def _read_results(self, descriptor: int) -> None:
        with open(descriptor, "rb") as pipe:
            while record := pipe.read(_RECORD.size):
                self._arrivals.append(time.monotonic_ns())
                self._results.append(_RECORD.unpack(record))

    def _read_news(self, descriptor: int) -> None:
        with open(descriptor, "rb") as pipe:
            for news in map(json.loads, pipe):
                if "reset" in news:
                    self._resets.put(news["reset"])
                else:
                    self.connected_jobs, self.last_refusal = news["jobs"], news["refused"]

    def _finish_reading(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        for reader in self._readers:
            reader.join(30)


def _tell(news: int, **facts: object) -> None:
    os.write(news, json.dumps(facts).encode() + b"\n")


def _report(cluster: Any, refused: list[int], news: int) -> None:
    while True:
        ids = [job.id for job in cluster.jobs() if job.state == "running" and not job.reason]
        _tell(news, jobs=ids, refused=refused[-1])
        time.sleep(0.1)


def _reset_on_request(port: int, news: int) -> None:
    # Not through `sys.stdin`, whose lock the interpreter needs as it exits.
    while seed := os.read(0, 100):
        victim = None
        if found := connections(port):
            chosen = random.Random(seed).choice(found)
            reset(chosen)
            if chosen.raddr not in [each.raddr for each in connections(port)]:
                victim = f"from port {chosen.raddr.port}"
        _tell(news, reset=victim)


def _drive(
    folder: Path, items: int, seconds: float, ordered: bool, options: Any, results: int, news: int
) -> None:
    faulthandler.register(signal.SIGUSR1)
    # The kernel sends this signal with each write that it refuses for the file's size.
    refused = [0]
    signal.signal(signal.SIGXFSZ, lambda *_: refused.append(time.monotonic_ns()))
    with drmaapool.Pool(log_dir=folder / "logs", **options) as pool:
        imap = pool.imap if ordered else pool.imap_unordered
        function = functools.partial(work, seconds, items)
        stream = imap(function, range(items), checkpoint="checkpoint")
        port = port_of(pool.cluster.scheduler_address)
        threading.Thread(target=_reset_on_request, args=(port, news), daemon=True).start()
        threading.Thread(target=_report, args=(pool.cluster, refused, news), daemon=True).start()
        for result in stream:
            os.write(results, _RECORD.pack(*result))


if __name__ == "__main__":
    _drive(Path(sys.argv[1]).resolve(), **json.loads(sys.argv[2]))
