"""`Cluster` beside dask-jobqueue on Slurm: the wait for 16 workers, and the time of one graph.

    python -m benchmarks.dask_cluster [--rounds N] [--workers N]

Ours runs with TLS and theirs without, as each does by default. Both are on loopback, and submit
to the Slurm that the environment points at.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil

from benchmarks.peers import LOOPBACK
from benchmarks.rig import comes_true, tidy_on_signal

MEMORY = "1GiB"
WALLTIME = "00:15:00"
TARGETS = {"ready": 1.0, "graph": 1.15}
_GRAPHS_A_ROUND = 3


def ours(name: str, folder: str) -> Any:
    import drmaapool

    return drmaapool.Cluster(
        backend="slurm",
        cpus=1,
        memory=MEMORY,
        walltime=WALLTIME,
        name=name,
        host=LOOPBACK,
        security=True,
        log_dir=folder,
        shared_dir=folder,
    )


def theirs(name: str, folder: str) -> Any:
    from dask_jobqueue import SLURMCluster

    return SLURMCluster(
        cores=1,
        processes=1,
        memory=MEMORY,
        walltime=WALLTIME,
        job_name=name,
        log_directory=folder,
        # No dashboard is loaded, as none is for ours.
        scheduler_options={
            "host": LOOPBACK,
            "dashboard": False,
            "dashboard_address": f"{LOOPBACK}:0",
        },
        worker_extra_args=["--host", LOOPBACK, "--dashboard-address", f"{LOOPBACK}:0"],
    )


CONTENDERS: dict[str, Callable[[str, str], Any]] = {"drmaapool": ours, "dask-jobqueue": theirs}


def graph() -> Any:
    """Arithmetic on 288 MB, half of whose blocks meet a block from elsewhere."""
    import dask.array as da

    x = da.random.default_rng(0).random((6000, 6000), chunks=500)
    return ((da.sin(x) + x.T) ** 2).mean(axis=0).sum()


def _queued(name: str) -> list[str]:
    words = ["squeue", "--noheader", "--array", "--format=%i", f"--name={name}"]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout.split()


def _worker_cpu() -> dict[int, float]:
    """The CPU seconds of a worker and of the job's main process, by process id."""
    processes = psutil.Process(), psutil.Process(os.getppid())
    return {process.pid: sum(process.cpu_times()[:2]) for process in processes}


def _cpu(client: Any) -> float:
    each = client.run(_worker_cpu).values()
    return time.process_time() + sum(seconds for job in each for seconds in job.values())


@contextlib.contextmanager
def _jobs_named(name: str) -> Iterator[None]:
    """Leave none of them for the next round to wait behind."""
    try:
        yield
    finally:
        if not comes_true(lambda: not _queued(name), 30, 0.25):
            subprocess.run(["scancel", *_queued(name)], check=False)


def measure(make: Callable[[str, str], Any], workers: int, folder: str) -> dict[str, float]:
    """One cluster's life: the seconds until it is ready, and those of the graph."""
    name = f"bench-{os.getpid()}-{make.__name__}"
    began, cpu_before = time.perf_counter(), time.process_time()
    with _jobs_named(name), make(name, folder) as cluster:
        cluster.scale(workers)
        with cluster.get_client() as client:
            client.wait_for_workers(workers, timeout=600)
            figures = {"ready": time.perf_counter() - began, "ready CPU": _cpu(client) - cpu_before}
            # The first run pays for the workers' imports and their connections to each other.
            figures["answer"] = float(graph().compute())
            cpu_before, times = _cpu(client), []
            for _ in range(_GRAPHS_A_ROUND):
                began = time.perf_counter()
                graph().compute()
                times.append(time.perf_counter() - began)
            figures["graph"] = statistics.median(times)
            figures["graph CPU"] = (_cpu(client) - cpu_before) / _GRAPHS_A_ROUND
    return figures


def table(rounds: dict[str, list[dict[str, float]]], workers: int) -> str:
    """The median of each figure, and ours as a ratio to theirs."""
    rows = {
        "ready": f"{workers} workers ready",
        "ready CPU": "CPU time of that",
        "graph": "the graph",
        "graph CPU": "CPU time of that",
    }
    lines = [
        "| | drmaapool, TLS on | dask-jobqueue, TLS off | ratio | target |",
        "| --- | ---: | ---: | ---: | --- |",
    ]
    for key, label in rows.items():
        mine, other = (statistics.median(each[key] for each in rounds[n]) for n in CONTENDERS)
        verdict = ""
        if key in TARGETS:
            outcome = "met" if mine / other <= TARGETS[key] else "missed"
            verdict = f"at most {TARGETS[key]:.2f}: {outcome}"
        lines.append(f"| {label} | {mine:.2f} s | {other:.2f} s | {mine / other:.2f} | {verdict} |")
    return "\n".join(lines)


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2, help="clusters of each kind (default 2)")
    parser.add_argument("--workers", type=int, default=16, help="workers in each (default 16)")
    args = parser.parse_args(argv)
    if min(args.rounds, args.workers) < 1:
        parser.error("--rounds and --workers must be at least 1")
    if not shutil.which("sbatch"):
        sys.exit("This needs Slurm. docs/contributing.md shows how to start one.")
    # So that whichever goes first does not pay for what both import.
    import dask.array  # noqa: F401
    import dask_jobqueue  # noqa: F401

    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    # In the home folder, which a cluster's nodes share.
    with tidy_on_signal(), tempfile.TemporaryDirectory(dir=os.path.expanduser("~")) as folder:
        for number in range(args.rounds):
            for name in list(CONTENDERS)[:: -1 if number % 2 else 1]:
                rounds[name].append(measure(CONTENDERS[name], args.workers, folder))
    answers = {round(each["answer"], 6) for figures in rounds.values() for each in figures}
    if len(answers) != 1:
        sys.exit(f"The clusters disagree on the graph's answer: {answers}")
    print(table(rounds, args.workers))


if __name__ == "__main__":
    main(sys.argv[1:])
