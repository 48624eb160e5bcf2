"""Measure how the time and the driver's memory grow with a chain and a fan-in of futures."""

from __future__ import annotations

import argparse
import json
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path

import drmaapool

# A cost in line with the size gives a ratio of 10, and one that goes with its square 100.
_GROWTH, _TARGET = 10, 15
_WORKERS = 2


def chain(executor: drmaapool.Executor, size: int) -> None:
    """Each call adds one to the result of the call before it."""
    last = head = Future()
    for _ in range(size):
        last = executor.submit(operator.add, last, 1)
    head.set_result(0)
    assert last.result() == size


def fan_in(executor: drmaapool.Executor, size: int) -> None:
    """One call adds up the results of all the others."""
    head = Future()
    total = executor.submit(sum, [executor.submit(operator.add, head, n) for n in range(size)])
    head.set_result(0)
    assert total.result() == sum(range(size))


def failed_chain(executor: drmaapool.Executor, size: int) -> None:
    """A chain whose head fails."""
    last = head = Future()
    for _ in range(size):
        last = executor.submit(operator.add, last, 1)
    head.set_exception(error := ValueError("The head has failed."))
    assert last.exception().__cause__ is error


_SHAPES = {"chain": chain, "fan-in": fan_in, "failed chain": failed_chain}


def _memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(shape: str, size: int) -> tuple[float, int]:
    """The seconds on warm workers, and the bytes by which the driver's peak passes its start."""
    with drmaapool.Executor(_WORKERS, backend="local", progress=False) as executor:
        executor.cluster.scale(_WORKERS)
        executor.cluster.wait_for_workers(_WORKERS)
        _SHAPES[shape](executor, 100)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, began = _memory("VmRSS"), time.perf_counter()
        _SHAPES[shape](executor, size)
        return time.perf_counter() - began, _memory("VmHWM") - before


def _in_new_driver(shape: str, size: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        program = (
            "import json, os; from benchmarks.dependent_calls import measure; "
            f"os.chdir({folder!r}); print(json.dumps(measure({shape!r}, {size})))"
        )
        return json.loads(subprocess.check_output([sys.executable, "-c", program], timeout=900))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.dependent_calls", description=__doc__
    )
    parser.add_argument("--size", type=int, default=1000, help="the smaller of the two sizes")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    sizes = arguments.size, _GROWTH * arguments.size
    print(f"| | {sizes[0]:,} calls | {sizes[1]:,} calls | ratio | target: {_TARGET} or less |")
    print("| --- | ---: | ---: | ---: | --- |")
    for shape in _SHAPES:
        runs = [[_in_new_driver(shape, size) for size in sizes] for _ in range(arguments.runs)]
        for at, (name, unit, scale) in enumerate([("time", "s", 1), ("memory", "MB", 1e6)]):
            small, large = (statistics.median(run[n][at] for run in runs) / scale for n in (0, 1))
            verdict = "met" if large <= _TARGET * small else "**missed**"
            figures = f"{small:.3g} {unit} | {large:.3g} {unit} | {large / small:.1f}"
            print(f"| {shape}, {name} | {figures} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
