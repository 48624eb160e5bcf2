"""Map many items on private batch systems while their parts are killed, stopped and cut off."""

from __future__ import annotations

import argparse
import os
import sys

from benchmarks.chaos.run import run, table
from benchmarks.rig import tidy_on_signal

SYSTEMS = ["slurm", "sge"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=200, help="at least so many on each system")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if not 0 < 50 * arguments.faults <= arguments.items:
        parser.error("give at least one fault, and at least 50 items for each")
    if os.getuid() == 0 and "sge" in arguments.systems:
        parser.error("Grid Engine refuses root's jobs: run this as an ordinary user")
    outcomes = {}
    for system in arguments.systems:
        print(f"{system}: {arguments.items:,} items, seed {arguments.seed}", file=sys.stderr)
        outcome = outcomes[system] = run(system, arguments.items, arguments.faults, arguments.seed)
        if outcome.problems:
            print(*outcome.problems, f"The logs are in {outcome.folder}", sep="\n", file=sys.stderr)
    print(table(outcomes))
    return any(outcome.problems for outcome in outcomes.values())


if __name__ == "__main__":
    with tidy_on_signal():
        sys.exit(main())
