"""Measure how the driver's time, memory and CPU use grow with the items and the workers."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time

import psutil

import drmaapool
from benchmarks import work
from benchmarks.bench import Failed, open_bench
from benchmarks.peers import LOOPBACK, MODULES
from benchmarks.rig import tidy_on_signal

_WORKERS_PER_JOB = 16
_WORKER_BYTES = 60 * work.MB


@contextlib.contextmanager
def _warm_pool(workers: int, workers_per_job: int = 1):
    options = {"backend": "slurm", "host": LOOPBACK, "shared_dir": "shared"}
    with drmaapool.Pool(workers, workers_per_job=workers_per_job, **options) as pool:
        pool.cluster.scale(workers)
        while len(set(pool.map(work.process_id, [0.5] * workers, chunksize=1))) < workers:
            pass
        yield pool


def _peak_megabytes() -> float:
    # ru_maxrss would carry over the peak of the process that started this one.
    with open("/proc/self/status") as status:
        line = next(line for line in status if line.startswith("VmHWM:"))
    return int(line.split()[1]) * 1024 / work.MB


def stream(items: int) -> None:
    with _warm_pool(2) as pool:
        before, began = _peak_megabytes(), time.perf_counter()
        total = sum(pool.imap(work.increment, range(items)))
        seconds, peak = time.perf_counter() - began, _peak_megabytes()
    if total != items * (items + 1) // 2:
        sys.exit("The results are wrong.")
    print(
        f"| {items:,} | {seconds:.2f} | {1e9 * seconds / items:,.0f} | {before:.0f} | {peak:.0f} |"
    )


def _idle_share(seconds: float) -> float:
    time.sleep(1)
    began = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - began) / seconds


def busy(workers: int, workers_per_job: int, seconds: float) -> None:
    with _warm_pool(workers, workers_per_job) as pool:
        idle = _idle_share(seconds)
        for each in (0.05, 1.0):
            items = [each] * workers * max(1, round(seconds / each))
            began, cpu = time.perf_counter(), time.process_time()
            slept = sum(pool.map(work.timed_sleep, items))
            elapsed = time.perf_counter() - began
            kept, share = slept / elapsed, (time.process_time() - cpu) / elapsed
            print(
                f"| {workers} | {workers // workers_per_job} | {idle:.1%} | {each:g} s "
                f"| {kept:.1f} ({kept / workers:.0%}) | {share:.1%} | {kept / share:,.0f} |"
            )


def main() -> int:
    fitting = min(256, psutil.virtual_memory().available // _WORKER_BYTES)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    add = parser.add_argument
    add("--items", type=int, nargs="+", default=[10**6, 10**7])
    add("--jobs", type=int, default=24, help="the size of the pool with a job for each worker")
    add("--workers", type=int, default=fitting, help="the size of the largest pool")
    add("--seconds", type=float, default=8, help="how long each load lasts")
    arguments = parser.parse_args()
    if min(*arguments.items, arguments.jobs, arguments.workers, arguments.seconds) <= 0:
        parser.error("every number must be positive")
    per_job = min(_WORKERS_PER_JOB, arguments.workers)
    pools = [(2, 1), (arguments.jobs, 1), (arguments.workers // per_job * per_job, per_job)]
    tables = {
        "items | seconds | ns an item | driver's peak MB before | after": [
            f"stream({items})" for items in arguments.items
        ],
        "workers | jobs | driver's CPU, idle | item | workers busy | driver's CPU | limit": [
            f"busy({workers}, {each}, {arguments.seconds})" for workers, each in pools
        ],
    }
    with open_bench(cpus=max(workers for workers, _ in pools)) as bench:
        bench.compile(["benchmarks.scale", *MODULES["drmaapool"]])
        for heading, calls in tables.items():
            print(f"\n| {heading} |\n|{' ---: |' * (heading.count('|') + 1)}")
            for call in calls:
                program = f"from benchmarks import scale; scale.{call}"
                try:
                    lines = bench.python("-c", program, timeout=600).splitlines()
                except Failed as failure:
                    print(f"{call} failed, {failure}", file=sys.stderr)
                    return 1
                print(*(line for line in lines if line.startswith("|")), sep="\n", flush=True)
    return 0


if __name__ == "__main__":
    with tidy_on_signal():
        sys.exit(main())
