"""``drmaapool map`` against ``xargs -n 1 -P``, on trivial commands, from start to exit."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from dask.system import cpu_count

from drmaapool.system.processes import adopt_orphans

TARGET = 1.5


def measure(command, listing, folder):
    """The seconds that a command takes, and the CPU seconds of all its processes."""
    output = Path(folder, "output")
    environ = {**os.environ, "DRMAAPOOL_SHARED_DIR": str(Path(folder, "shared"))}
    environ["XDG_STATE_HOME"] = str(Path(folder, "state"))
    before, began = os.times(), time.perf_counter()
    with listing.open() as items, output.open("w") as lines:
        subprocess.run(command, stdin=items, stdout=lines, env=environ, check=True)
    seconds = time.perf_counter() - began
    wait_for_orphans()
    after = os.times()
    # xargs prints in the order in which commands end.
    if sorted(output.read_text().split()) != sorted(listing.read_text().split()):
        raise SystemExit(f"{command} did not print each item once.")
    return seconds, sum(after[2:4]) - sum(before[2:4])


def wait_for_orphans():
    """A process's CPU time counts only once it has been waited for."""
    try:
        while True:
            os.wait()
    except ChildProcessError:
        return


def compare(items, processes, repeats):
    adopt_orphans()
    ours = [sys.executable, "-m", "drmaapool", "map", "--backend=local"]
    commands = {
        f"`xargs -n 1 -P {processes} echo`": ["xargs", "-n", "1", "-P", str(processes), "echo"],
        f"`drmaapool map -P {processes} echo`": [*ours, "-P", str(processes), "echo"],
    }
    runs = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "items")
        listing.write_text("".join(f"{number}\n" for number in range(items)))
        for _ in range(repeats):  # In turns, so that a change of load hits both.
            for name, command in commands.items():
                runs[name].append(measure(command, listing, folder))
    return {name: [*map(statistics.median, zip(*runs[name], strict=True))] for name in runs}


def main(argv=()):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.xargs", description=__doc__)
    parser.add_argument("--items", type=int, default=20_000)
    parser.add_argument("--processes", type=int, default=cpu_count())
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(argv)
    # In a process of its own, which has no other children to wait for.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        medians = apart.submit(compare, args.items, args.processes, args.repeats).result()
    peer_seconds, peer_cpu = next(iter(medians.values()))
    print(f"| {args.items:,} commands | seconds | ratio | CPU seconds | ratio |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, (seconds, cpu) in medians.items():
        ratio = seconds / peer_seconds
        print(f"| {name} | {seconds:.2f} | {ratio:.2f} | {cpu:.2f} | {cpu / peer_cpu:.2f} |")
    verdict = "met" if ratio <= TARGET else "missed"
    print(f"\nMedians of {args.repeats}. The target, {TARGET} times xargs's time, is {verdict}.")


if __name__ == "__main__":
    main(sys.argv[1:])
