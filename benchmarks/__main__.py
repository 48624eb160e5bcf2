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
from pathlib import Path

from benchmarks import report, setups
from benchmarks.bench import Bench, Failed, open_bench
from benchmarks.peers import MODULES, PEERS
from benchmarks.rig import tidy_on_signal
from benchmarks.rows import FIRST, OURS, ROWS

# These print tables of their own, and run only when named.
_OTHERS = {"dask-cluster": "benchmarks.dask_cluster", "xargs": "benchmarks.xargs"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = [*ROWS, *_OTHERS]
    add("--rows", nargs="+", choices=names, default=[*ROWS], metavar="ROW", help=", ".join(names))
    add("--peers", nargs="+", choices=PEERS, default=PEERS, metavar="PEER", help=", ".join(PEERS))
    add("--repeats", type=int, default=5, help="how many turns a median is taken of")
    add("--fraction", type=float, default=1.0, help="of each row's number of items")
    add("--timeout", type=float, default=300, help="seconds for one tool's turn at one row")
    add("--plot", default="benchmarks.png", help="the plot's file")
    add(
        "--first-release",
        type=Path,
        metavar="FOLDER",
        help=f"where commit {setups.FIRST_COMMIT} is unpacked; by default it is taken from git",
    )
    arguments = parser.parse_args()
    folder = arguments.first_release
    if folder and not os.path.isfile(folder / "drmaapool" / "__init__.py"):
        parser.error(f"--first-release: {folder} has no drmaapool/__init__.py")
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


def _start_trial(
    bench: Bench, peer: str, names: list[str], arguments: argparse.Namespace
) -> dict[str, float]:
    """Measure the row that times a new process."""
    (name,) = names
    _say(f"{peer}: {name}")
    try:
        return {name: _first_result(bench, peer, arguments.timeout)}
    except Failed as failure:
        _say(f"{peer} failed, {failure}")
        return {}


def _trial(
    bench: Bench, peer: str, names: list[str], arguments: argparse.Namespace
) -> dict[str, float]:
    """Measure rows that can share workers. After a failure, the rest get new ones."""
    output = bench.folder / "figures"
    output.write_text("")
    figures: dict[str, float] = {}
    while names:
        _say(f"{peer}: {', '.join(names)}")
        order = {
            "peer": peer,
            "names": names,
            "fraction": arguments.fraction,
            "output": str(output),
        }
        try:
            timeout = arguments.timeout * len(names)
            bench.python("-m", "benchmarks.trial", json.dumps(order), timeout=timeout)
        except Failed as failure:
            _say(f"{peer} failed, {failure}")
        lines = map(str.split, output.read_text().splitlines())
        figures = {name: float(value) for name, value in lines}
        names = [name for name in names if name not in figures][1:]
    return figures


def _in_turns(
    benches: dict[str, Bench], entrants: dict[str, list[str]], arguments: argparse.Namespace
) -> report.Figures:
    """Measure rows that can share workers. Tools take turns, as the machine's speed drifts.

    Args:
        benches: Of the tools that could be set up.
        entrants: For each row, the tools that take part in it.
    """
    runs = {
        name: {peer: [] for peer in peers if peer in benches} for name, peers in entrants.items()
    }
    times_start = any(ROWS[name].measure is None for name in runs)
    trial = _start_trial if times_start else _trial
    # The first turn of a start compiles what a tool imports only as it starts, and is not counted.
    for _ in range(arguments.repeats + times_start):
        for peer, bench in benches.items():
            left = [name for name in runs if peer in runs[name]]
            found = trial(bench, peer, left, arguments) if left else {}
            for name in left:
                if name in found:
                    runs[name][peer].append(found[name])
                else:
                    del runs[name][peer]
    return {
        name: {peer: statistics.median(each[-arguments.repeats :]) for peer, each in by.items()}
        for name, by in runs.items()
    }


def _set_up(bench: Bench, peers: list[str], arguments: argparse.Namespace) -> dict[str, Bench]:
    """A bench for each tool. One that cannot be set up gets none, and so shows as failed."""
    benches = {}
    for peer in peers:
        own = bench
        try:
            if peer == FIRST:
                own = setups.with_first_release(bench, arguments.first_release)
            elif peer == "ray":
                own = setups.without_network(bench)
            own.compile(["benchmarks.trial", "numpy.random", *MODULES[peer]])
            benches[peer] = own
        except Failed as failure:
            _say(f"{peer} cannot be set up: {failure}")
    return benches


def _compare(arguments: argparse.Namespace) -> bool:
    """Return whether every tool gave a figure wherever it took part."""
    peers = [peer for peer in PEERS if peer == OURS or peer in arguments.peers]
    entrants = {
        name: [peer for peer in peers if peer in row.sizes]
        for name, row in ROWS.items()
        if name in arguments.rows
    }
    groups: dict[object, dict[str, list[str]]] = {}
    for name in entrants:
        row = ROWS[name]
        key = name if row.own_process else (row.workers, row.method)
        groups.setdefault(key, {})[name] = entrants[name]
    figures: report.Figures = {name: {} for name in entrants}
    with open_bench() as bench:
        needed = [peer for peer in peers if any(peer in each for each in entrants.values())]
        benches = _set_up(bench, needed, arguments)
        for group in groups.values():
            figures |= _in_turns(benches, group, arguments)
    print(report.table(figures, peers, arguments.fraction))
    print(f"\n{report.verdicts(figures)}")
    print(f"\nMedians of {arguments.repeats} turns, on {os.cpu_count()} CPUs.", flush=True)
    report.plot(figures, peers, arguments.fraction, arguments.plot)
    _say(f"The plot is in {arguments.plot}")
    return all(figures[name].keys() == set(each) for name, each in entrants.items())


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
