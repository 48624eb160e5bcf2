"""The program that meets the faults, and what the run can see of it from outside."""

from __future__ import annotations

import faulthandler
import functools
import json
import os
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

BRAKE = "brake"
"""While this file exists, the faults lag behind the map, and items are slow."""

CALM = "calm"
"""Until this file exists the map's last items are slow, so that it outlasts the faults."""

FAULTY_PART = 0.9

Result = tuple[int, int, int]
"""An item, its answer, and a number that tells this call from any other of the same item."""

_RECORD = struct.Struct("3Q")
_BRAKED_SECONDS = 1.0


def answer(item: int) -> int:
    return zlib.crc32(str(item).encode())


def work(seconds: float, items: int, item: int) -> Result:
    early = item > FAULTY_PART * items and not os.path.exists(CALM)
    time.sleep(_BRAKED_SECONDS if early or os.path.exists(BRAKE) else seconds)
    return item, answer(item), int.from_bytes(os.urandom(8), "big")


class Driver:
    """One life of the driver. All lives share a checkpoint.

    Attributes:
        settings: ``items``, ``seconds`` for each, whether ``ordered``, and the pool's ``options``.
    """

    def __init__(
        self, folder: Path, number: int, settings: dict[str, Any], environ: dict[str, str]
    ) -> None:
        self.settings = settings
        self.folder = folder / f"driver-{number}"
        self.folder.mkdir()
        (self.folder / "results").touch()
        (self.folder / "jobs").touch()
        with open(self.folder / "output", "wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, self.folder.name, json.dumps(settings)],
                cwd=folder,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def count(self) -> int:
        return (self.folder / "results").stat().st_size // _RECORD.size

    def results(self) -> list[Result]:
        data = (self.folder / "results").read_bytes()
        return list(_RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size]))

    def connected_jobs(self) -> list[str]:
        return (self.folder / "jobs").read_text().split()

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    def dump_stacks(self) -> None:
        self.process.send_signal(signal.SIGUSR1)


def _publish_jobs(cluster: Any, folder: Path) -> None:
    while True:
        ids = [job.id for job in cluster.jobs() if job.state == "running" and not job.reason]
        (folder / "jobs.new").write_text(" ".join(ids))
        os.replace(folder / "jobs.new", folder / "jobs")
        time.sleep(0.1)


def _drive(folder: Path, items: int, seconds: float, ordered: bool, options: Any) -> None:
    faulthandler.register(signal.SIGUSR1)
    with (
        drmaapool.Pool(log_dir=folder / "logs", **options) as pool,
        open(folder / "results", "ab", buffering=0) as results,
    ):
        imap = pool.imap if ordered else pool.imap_unordered
        function = functools.partial(work, seconds, items)
        stream = imap(function, range(items), checkpoint="checkpoint")
        threading.Thread(target=_publish_jobs, args=(pool.cluster, folder), daemon=True).start()
        for result in stream:
            results.write(_RECORD.pack(*result))


if __name__ == "__main__":
    _drive(Path(sys.argv[1]).resolve(), **json.loads(sys.argv[2]))
