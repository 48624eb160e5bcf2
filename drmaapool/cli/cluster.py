"""``drmaapool cluster``: a dask cluster that runs until it is interrupted."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import time
from typing import TYPE_CHECKING, Any

import drmaapool
from drmaapool.cli.flags import CLUSTER_OPTIONS, Subparsers, add_option_flags, options_from
from drmaapool.errors import ConfigError
from drmaapool.units import parse_count, parse_count_or_zero

if TYPE_CHECKING:
    from drmaapool import Cluster

_POLL_SECONDS = 0.5


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "cluster",
        help="run a dask cluster until interrupted",
        description="Run a dask cluster until interrupted. Scripts and notebooks reach it with "
        "drmaapool.connect(FILE).",
    )
    parser.add_argument(
        "-n", "--workers", metavar="N", help="Keep this many workers: 1, or 0 with --max-workers."
    )
    parser.add_argument("--max-workers", metavar="N", help="Grow up to this many, with the work.")
    parser.add_argument(
        "--connection-file",
        metavar="FILE",
        default="drmaapool-cluster.json",
        help="Where to write how to connect (default: %(default)s).",
    )
    add_option_flags(parser, CLUSTER_OPTIONS)
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    most = None if args.max_workers is None else parse_count(args.max_workers, "--max-workers")
    least = parse_count_or_zero(args.workers or 0, "--workers")
    if most is not None and most < least:
        raise ConfigError(f"--max-workers {most} is less than --workers {least}.")
    options = options_from(args)
    _handle(signal.default_int_handler, signal.SIGTERM, signal.SIGHUP)
    path = os.path.abspath(os.path.expanduser(args.connection_file))
    with contextlib.suppress(KeyboardInterrupt), drmaapool.Cluster(least, **options) as cluster:
        if most is not None:
            cluster.adapt(minimum=least, maximum=most)
        elif args.workers is None and not cluster.workers:  # In an allocation it has some.
            cluster.scale(1)
        cluster.write_connection_file(path)
        print(f"Scheduler:  {cluster.scheduler_address}")
        if link := cluster.dashboard_link:
            print(f"Dashboard:  {link}")
        print(f"Connect:    drmaapool.connect({path!r})")
        print("Ctrl-C ends the cluster and its jobs.", flush=True)
        _watch(cluster)
    return 0


def _watch(cluster: Cluster) -> None:
    """Say what becomes of the jobs, until a signal or a shutdown. Raises if none can start."""
    # An interrupt in the middle of a call to dask would log a traceback.
    caught: list[int] = []
    _handle(lambda number, _: caught.append(number), signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    shown = ""
    while not caught:
        if (summary := cluster.status_report().summary) != shown:
            shown = summary
            print(time.strftime("%H:%M:%S"), summary, flush=True)
        try:
            cluster.wait_for_workers(1, timeout=0.01)
        except TimeoutError:
            pass
        except RuntimeError:
            if cluster.status.name not in ("closing", "closed"):
                raise
            print("The cluster has been shut down.")
            break
        time.sleep(_POLL_SECONDS)
    _handle(signal.default_int_handler, signal.SIGINT)  # A second Ctrl-C cuts the closing short.


def _handle(handler: Any, *numbers: int) -> None:
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)
