"""Measure the bytes that shared data takes: on its way to the jobs, and in a job's memory."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import socket
import struct
import sys
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import psutil

import drmaapool
import drmaapool.joblib
from benchmarks.bench import Failed, open_bench
from benchmarks.peers import LOOPBACK
from benchmarks.rig import tidy_on_signal

MB = 10**6
_OPTIONS = {"backend": "slurm", "host": LOOPBACK, "idle_timeout": "1h", "shared_dir": "shared"}
_SEARCH_BYTES, _SEARCH_JOBS = 40 * MB, 2
_ARRAY_BYTES, _READERS = 500 * MB, 8
# `tcpi_bytes_acked` in Linux's `struct tcp_info`.
_BYTES_ACKED = struct.Struct("120xQ")


def _bytes_sent() -> int:
    """What the kernel has sent on this process's open TCP connections."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as link:
            info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            total += _BYTES_ACKED.unpack(info)[0]
    return total


def _meet(folder: str, count: int, _: object = None) -> int:
    """Wait until so many workers are here, and return the job's main process."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.05)
    return os.getppid()


def _start_workers(pool: drmaapool.Pool, count: int) -> set[int]:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return set(pool.map(functools.partial(_meet, folder, count), range(count), chunksize=1))


def search(shared: bool) -> bool:
    """Twelve fits of ``GridSearchCV`` on two jobs of two workers."""
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import GridSearchCV

    features = np.random.default_rng(0).random((_SEARCH_BYTES // 8 // 250, 250))
    labels = features[:, 0] > 0.5
    grid = GridSearchCV(RidgeClassifier(), {"alpha": [0.1, 1, 10, 100]}, cv=3, refit=False)
    options = {} if shared else {"max_nbytes": None}
    with drmaapool.Pool(2 * _SEARCH_JOBS, workers_per_job=2, **_OPTIONS) as pool:
        jobs, before = len(_start_workers(pool, 2 * _SEARCH_JOBS)), _bytes_sent()
        with joblib.parallel_config(backend="drmaapool", pool=pool, **options):
            grid.set_params(n_jobs=-1).fit(features, labels)
        sent = _bytes_sent() - before
    assert min(grid.cv_results_["mean_test_score"]) > 0.9
    copies = sent / jobs / features.nbytes
    name = "as it is" if shared else "`max_nbytes=None`"
    print(f"| {name} | {jobs} | {sent / MB:.0f} MB | {copies:.2f} |")
    return copies < 1.25


def _job_memory(main: psutil.Process) -> int:
    """The job's processes' proportional set sizes, and its memory files whether mapped or not."""
    total, files = 0, {}
    for process in (main, *main.children(recursive=True)):
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines}
        total += sizes["Pss"] - sizes["Pss_Shmem"]
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(path).startswith("/memfd:"):
                    files[path.stat().st_ino] = path.stat().st_blocks * 512
    return total + sum(files.values())


def _read(array: np.ndarray, folder: str, _: int) -> float:
    total = float(array.sum())
    _meet(folder, _READERS + 1)
    return total


def read(shared: bool) -> bool:
    """Eight workers of one job each add up an array, and hold it until all have."""
    with (
        drmaapool.Pool(_READERS, workers_per_job=_READERS, **_OPTIONS) as pool,
        tempfile.TemporaryDirectory(dir=".") as folder,
    ):
        (job,) = map(psutil.Process, _start_workers(pool, _READERS))
        array = np.ones(_ARRAY_BYTES // 8)
        samples = [_job_memory(job)]
        function = functools.partial(_read, pool.put(array) if shared else array, folder)
        result = pool.map_async(function, range(_READERS), chunksize=1)
        while len(os.listdir(folder)) < _READERS and not result.ready():
            samples.append(_job_memory(job))
            time.sleep(0.01)
        samples.append(_job_memory(job))
        Path(folder, "driver").touch()
        assert result.get() == [len(array)] * _READERS
    figures = (f"{size / MB:,.0f} MB" for size in (samples[0], samples[-1], max(samples)))
    print(f"| {'`put`' if shared else 'bound with `partial`'} | {' | '.join(figures)} |")
    return max(samples) < 1000 * MB


_HEADINGS = {
    "search": "`GridSearchCV` on 40 MB | jobs | sent | copies for each job",
    "read": "8 workers read 500 MB | before | while all hold it | peak",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shared_data", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(_HEADINGS), default=list(_HEADINGS))
    parts = parser.parse_args().parts
    with open_bench() as bench:
        for part in parts:
            heading = _HEADINGS[part]
            print(f"\n| {heading} | target |\n| --- |{' ---: |' * heading.count('|')} --- |")
            for shared in (True, False):
                program = f"from benchmarks.shared_data import {part}; print({part}({shared}))"
                try:
                    lines = bench.python("-c", program, timeout=600).splitlines()
                except Failed as failure:
                    print(f"{part} failed, {failure}", file=sys.stderr)
                    return 1
                (row,) = (line for line in lines if line.startswith("|"))
                verdict = "met" if "True" in lines else "**missed**"
                print(f"{row} {verdict if shared else ''} |", flush=True)
    return 0


if __name__ == "__main__":
    with tidy_on_signal():
        sys.exit(main())
