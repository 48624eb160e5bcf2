"""One tool's turn, in a process of its own: start its workers, warm them, and measure rows."""

import contextlib
import gc
import json
import os
import statistics
import sys
import time
from pathlib import Path

import psutil

from benchmarks import work
from benchmarks.peers import LOOPBACK, PEERS
from benchmarks.rig import MARK, processes_of
from benchmarks.rows import ROWS

# A row is run again and again for so long, unless each run needs a new process.
_ROW_SECONDS = 1.5


def warm(run, workers, function=work.warm_up):
    """Return once every worker has run something."""
    seen = set()
    while len(seen) < workers:
        seen.update(run(function, [0.1] * 2 * workers))


def _require_loopback():
    for process in processes_of(Path(os.environ[MARK])):
        with contextlib.suppress(psutil.Error):
            connections = getattr(process, "net_connections", None) or process.connections
            for link in connections("inet"):
                ends = filter(None, (link.laddr, link.raddr))
                if any(end.ip.removeprefix("::ffff:") != LOOPBACK for end in ends):
                    raise RuntimeError(f"{process.name()} has a socket beyond {LOOPBACK}: {link}")


def main(peer, names, fraction, output):
    first = ROWS[names[0]]
    with PEERS[peer](first.workers, first.method) as run:
        # submitit keeps no workers: each item is a job.
        if peer != "submitit":
            warm(run, first.workers)
        _require_loopback()
        for name in names:
            row, figures = ROWS[name], []
            end = time.monotonic() + (0 if row.own_process else _ROW_SECONDS)
            while not figures or time.monotonic() < end:
                gc.collect()
                figures.append(row.measure(run, row.size(peer, fraction)))
            with open(output, "a") as file:
                print(name, statistics.median(figures), file=file)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
