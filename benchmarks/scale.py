"""Measure how the driver's time, memory and CPU use grow with the items and the workers."""

from __future__ import annotations

import argparse
import contextlib
import functools
import glob
import math
import os
import subprocess
import sys
import tempfile
import time

import psutil

import drmaapool
from benchmarks import work
from benchmarks.bench import Failed, open_bench
from benchmarks.peers import LOOPBACK
from benchmarks.rig import comes_true, tidy_on_signal

_WORKERS_PER_JOB = 64
_JOBS_PER_GENERATOR = 500
_OPTIONS = {"backend": "slurm", "host": LOOPBACK, "idle_timeout": "1h", "output": "driver"}


@contextlib.contextmanager
def _real_pool(workers: int, per_job: int = 1):
    with drmaapool.Pool(workers, workers_per_job=per_job, shared_dir="shared", **_OPTIONS) as pool:
        pool.cluster.scale(workers)
        while len(set(pool.map(work.process_id, [0.5] * workers, chunksize=1))) < workers:
            pass
        yield pool, []


@contextlib.contextmanager
def _generated_pool(workers: int, per_job: int):
    """A pool whose jobs are held in the queue, while `benchmarks.load` connects in their names."""
    shared, generators = tempfile.mkdtemp(dir="."), []
    options = {"workers_per_job": per_job, "shared_dir": shared, "native": "--hold", **_OPTIONS}
    try:
        with drmaapool.Pool(workers, **options) as pool:
            pool.cluster.scale(workers)
            if not comes_true(lambda: len(pool.cluster.jobs()) * per_job >= workers, 120):
                sys.exit(f"The jobs were not submitted: {pool}")
            ids = [job.id for job in pool.cluster.jobs()]
            (folder,) = glob.glob(os.path.join(os.path.abspath(shared), "2*"))
            count = math.ceil(len(ids) / _JOBS_PER_GENERATOR)
            for at in range(count):
                words = [sys.executable, "-m", "benchmarks.load", folder, *ids[at::count]]
                generators.append(psutil.Popen(words, stdin=subprocess.DEVNULL))
            pool.cluster.wait_for_workers(workers, timeout=800)
            yield pool, generators
            if len(pool.cluster.jobs()) != len(ids) or pool.report().retried:
                sys.exit("Some jobs were lost.")
    finally:
        for generator in generators:
            generator.kill()
            generator.wait()


def _peak_megabytes() -> float:
    # ru_maxrss would carry over the peak of the process that started this one.
    with open("/proc/self/status") as status:
        line = next(line for line in status if line.startswith("VmHWM:"))
    return int(line.split()[1]) * 1024 / work.MB


def _timed(function, generators):
    """Its result, the seconds, and the share of a core that the driver and the generators took."""

    def clocks():
        others = sum(sum(generator.cpu_times()[:2]) for generator in generators)
        return time.perf_counter(), time.process_time(), others

    before, result = clocks(), function()
    seconds, driver, others = (end - start for end, start in zip(clocks(), before, strict=True))
    return result, seconds, driver / seconds, others / seconds


def stream(items: int) -> None:
    with _real_pool(2) as (pool, _):
        before, began = _peak_megabytes(), time.perf_counter()
        total = sum(pool.imap(work.increment, range(items)))
        seconds, peak = time.perf_counter() - began, _peak_megabytes()
    if total != items * (items + 1) // 2:
        sys.exit("The results are wrong.")
    print(
        f"| {items:,} | {seconds:.2f} | {1e9 * seconds / items:,.0f} | {before:.0f} | {peak:.0f} |"
    )


def busy(workers: int, per_job: int, real: bool, seconds: float, item_seconds: list[float]) -> None:
    with (_real_pool if real else _generated_pool)(workers, per_job) as (pool, generators):
        time.sleep(3)
        idle = _timed(lambda: time.sleep(min(30, seconds)), generators)[2]
        for each in item_seconds:
            items = workers * max(1, round(seconds / each))
            run = functools.partial(pool.map, functools.partial(work.sleep_for, each), range(items))
            results, elapsed, driver, others = _timed(run, generators)
            if sum(results) != items:
                sys.exit("The results are wrong.")
            del results
            print(
                f"| {workers:,} | {math.ceil(workers / per_job):,} "
                f"| {'real' if real else 'sleeps'} | {idle:.1%} | {each:g} s | {elapsed:.0f} s "
                f"| {items * each / elapsed / workers:.1%} | {driver:.1%} "
                f"| {_peak_megabytes():.0f} | {'' if real else f'{others:.1%}'} |",
                flush=True,
            )
            time.sleep(5)  # Until its shifts have ended, so that the next map starts its own.


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    add = parser.add_argument
    parts = ["items", "check", "jobs", "workers"]
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--items", type=int, nargs="+", default=[10**6, 10**7])
    add("--check", type=int, default=256, help="the size of the pool that has real runners")
    add("--jobs", type=int, default=2000, help="the size of the pool with a job for each worker")
    add("--workers", type=int, default=10_000, help="the size of the largest pool")
    add("--seconds", type=float, default=150, help="how long a map on the largest pool lasts")
    given = parser.parse_args()
    if min(*given.items, given.check, given.jobs, given.workers, given.seconds) <= 0:
        parser.error("every number must be positive")
    pools = {
        "check": [(given.check, _WORKERS_PER_JOB, real, given.seconds / 10) for real in (1, 0)],
        "jobs": [(given.jobs, 1, False, given.seconds / 5)],
        "workers": [(given.workers, _WORKERS_PER_JOB, False, given.seconds)],
    }
    tables = {
        "items | seconds | ns an item | driver's peak MB before | after": [
            f"stream({items})" for items in given.items if "items" in given.parts
        ],
        "workers | jobs | runners | driver's CPU, idle | item | map | busy | driver's CPU "
        "| driver's peak MB | generators' CPU": [
            f"busy(*{pool}, {[1.0] if part == 'jobs' else [1.0, 0.05]})"
            for part in given.parts
            for pool in pools.get(part, ())
        ],
    }
    with open_bench(cpus=max(given.check, _WORKERS_PER_JOB)) as bench:
        bench.compile(["benchmarks.scale", "benchmarks.load", "drmaapool.sites.pool_cluster"])
        for heading, calls in tables.items():
            if calls:
                print(f"\n| {heading} |\n|{' ---: |' * (heading.count('|') + 1)}")
            for call in calls:
                program = f"from benchmarks import scale; scale.{call}"
                try:
                    lines = bench.python("-c", program, timeout=1200).splitlines()
                except Failed as failure:
                    print(f"{call} failed, {failure}", file=sys.stderr)
                    return 1
                print(*(line for line in lines if line.startswith("|")), sep="\n", flush=True)
    return 0


if __name__ == "__main__":
    with tidy_on_signal():
        sys.exit(main())
