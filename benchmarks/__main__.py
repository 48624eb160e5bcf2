"""Run drmaapool beside other tools on a private Slurm, print a table and write a plot."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import re
import statistics
import sys
import time

from benchmarks import report
from benchmarks.bench import Bench, Failed, open_bench
from benchmarks.peers import MODULES, PEERS
from benchmarks.rig import tidy_on_signal
from benchmarks.rows import OURS, ROWS

# These print tables of their own, and run only when named.
_OTHERS = {"dask-cluster": "benchmarks.dask_cluster", "xargs": "benchmarks.xargs"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = [*ROWS, *_OTHERS]
    add("--rows", nargs="+", choices=names, default=[*ROWS], metavar="ROW", help=", ".join(names))
    add("--peers", nargs="+", choices=PEERS, default=PEERS, metavar="PEER", help=", ".join(PEERS))
    add("--repeats", type=int, default=5, help="how many runs a median is taken of")
    add("--fraction", type=float, default=1.0, help="of each row's number of items")
    add("--timeout", type=float, default=120, help="seconds for one tool in one row")
    add("--plot", default="benchmarks.png", help="the plot's file")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or not 0 < arguments.fraction <= 1 or not arguments.timeout > 0:
        parser.error("--repeats and --timeout must be positive, and --fraction in (0, 1]")
    if set(arguments.rows) & set(ROWS):
        if not arguments.plot.endswith((".png", ".svg", ".pdf")):
            parser.error("--plot must end in .png, .svg or .pdf")
        if not os.access(os.path.dirname(arguments.plot) or ".", os.W_OK):
            parser.error(f"cannot write {arguments.plot}: give another path with --plot")
    return arguments


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def _first_result(bench: Bench, peer: str, timeout: float) -> float:
    began = time.monotonic()
    output = bench.python("-m", "benchmarks.peers", peer, timeout=timeout)
    if found := re.search(r"first result at ([\d.]+)", output):
        return float(found[1]) - began
    raise Failed("The result is wrong.")


def _trial(
    bench: Bench, peer: str, names: list[str], arguments: argparse.Namespace
) -> dict[str, float]:
    """Measure rows that can share workers. After a failure, the rest get new ones."""
    output = bench.folder / "figures"
    output.write_text("")
    figures: dict[str, float] = {}
    while names:
        _say(f"{peer}: {', '.join(names)}")
        order = {"peer": peer, "names": names, "output": str(output)}
        order.update(repeats=arguments.repeats, fraction=arguments.fraction)
        try:
            timeout = arguments.timeout * len(names)
            bench.python("-m", "benchmarks.trial", json.dumps(order), timeout=timeout)
        except Failed as failure:
            _say(f"{peer} failed, {failure}")
        lines = map(str.split, output.read_text().splitlines())
        figures = {name: float(value) for name, value in lines}
        names = [name for name in names if name not in figures][1:]
    return figures


def _measure(
    bench: Bench, peer: str, names: list[str], arguments: argparse.Namespace
) -> dict[str, float]:
    groups: dict[object, list[str]] = {}
    for name in names:
        if (row := ROWS[name]).measure:
            groups.setdefault((row.workers, row.separately), []).append(name)
    figures: dict[str, float] = {}
    try:
        bench.compile(["benchmarks.trial", "numpy.random", *MODULES[peer]])
        for group in groups.values():
            figures |= _trial(bench, peer, group, arguments)
        if "start" in names:
            _say(f"{peer}: start")
            starts = [
                _first_result(bench, peer, arguments.timeout) for _ in range(arguments.repeats)
            ]
            figures["start"] = statistics.median(starts)
    except Failed as failure:
        _say(f"{peer} failed, {failure}")
    return figures


def _compare(arguments: argparse.Namespace) -> bool:
    """Return whether every tool gave a figure wherever it took part."""
    peers = [peer for peer in PEERS if peer == OURS or peer in arguments.peers]
    figures: report.Figures = {name: {} for name in ROWS if name in arguments.rows}
    complete = True
    with open_bench() as bench:
        for peer in peers:
            names = [name for name in figures if peer in ROWS[name].sizes]
            found = _measure(bench, peer, names, arguments) if names else {}
            complete &= len(found) == len(names)
            for name, value in found.items():
                figures[name][peer] = value
    print(report.table(figures, peers, arguments.fraction))
    print(f"\nMedians of {arguments.repeats}, on {os.cpu_count()} CPUs.", flush=True)
    report.plot(figures, peers, arguments.fraction, arguments.plot)
    _say(f"The plot is in {arguments.plot}")
    return complete


def main() -> int:
    arguments = _arguments()
    complete = _compare(arguments) if set(arguments.rows) & set(ROWS) else True
    for name, module in _OTHERS.items():
        if name in arguments.rows:
            print()
            importlib.import_module(module).main()
    return 0 if complete else 1


if __name__ == "__main__":
    with tidy_on_signal():
        sys.exit(main())
