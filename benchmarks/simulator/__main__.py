"""Simulate a week of a very large pool, and compare its cost per batch with a small pool's."""

from __future__ import annotations

import argparse
import gc
import sys
import time

from benchmarks.simulator.cluster import Conditions
from benchmarks.simulator.maps import MapPlan
from benchmarks.simulator.run import Simulation

HOUR, DAY = 3600, 86400
TARGET = 2.0


def week(workers: int, seed: int) -> Simulation:
    """A thousand items for each worker: 980 of half a second, and 20 of 7.5 hours."""
    per_job = min(50, max(1, workers // 10))
    conditions = Conditions(
        workers,
        per_job,
        hosts=workers // per_job,
        queue_wait=600,
        walltime=DAY,
        between_preemptions=4 * DAY,
        between_resets=4 * DAY,
    )
    plans = [MapPlan(20 * workers, 7.5 * HOUR, "long"), MapPlan(980 * workers, 0.5, "short", DAY)]
    return Simulation(conditions, plans, seed).run(limit=14 * DAY)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulator", description=__doc__)
    parser.add_argument("--workers", type=int, default=100_000, help="the size of the large pool")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.workers < 100:
        parser.error("--workers must be at least 100")
    print("| workers | items | failed | days | jobs | preempted | batches | µs a batch | seconds |")
    print(f"|{' ---: |' * 9}")
    costs = []
    for workers in (100, arguments.workers):
        gc.collect()
        began = time.perf_counter()
        done = week(workers, arguments.seed)
        if any(work.error or work.counts.done != work.plan.items for work in done.maps):
            sys.exit("Not every item has ended.")
        costs.append(1e6 * done.batch_seconds / done.batches)
        print(
            f"| {workers:,} | {sum(work.counts.done for work in done.maps):,} "
            f"| {sum(len(work.errors) for work in done.maps)} | {done.clock.now / DAY:.1f} "
            f"| {len(done.cluster.ledger.jobs):,} | {done.cluster.preempted:,} | {done.batches:,} "
            f"| {costs[-1]:.1f} | {time.perf_counter() - began:.0f} |",
            flush=True,
        )
    print(
        f"\nThe ratio of the costs is {costs[1] / costs[0]:.2f}; the target is {TARGET:g} or less."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
