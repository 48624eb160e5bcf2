"""``drmaapool logs``: print or follow the logs of a pool or a ``drmaapool run``."""

from __future__ import annotations

import argparse
import os
import sys
import time
from typing import TYPE_CHECKING

from drmaapool.cli.flags import Subparsers, add_option_flags
from drmaapool.errors import Error
from drmaapool.units import parse_count_or_zero

if TYPE_CHECKING:
    from drmaapool.cli.log_files import LogFiles

_PAUSE = 0.5
_TAIL_BYTES = 1024**2


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "logs",
        help="print or follow the logs of a pool",
        description="Print the logs of a pool's driver and jobs, or of a `drmaapool run` and its "
        "pools, while it runs or afterwards.",
    )
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="A pool or run. By default the one that is live, or else the latest.",
    )
    parser.add_argument("-f", "--follow", action="store_true", help="Go on until it has ended.")
    parser.add_argument("-n", "--lines", metavar="N", help="Begin N lines before each log's end.")
    parser.add_argument(
        "--job", metavar="ID", help="Only this job's log; `driver` for the driver's."
    )
    add_option_flags(parser, ["shared_dir", "log_dir", "profile"])
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.log_files import LogFiles
    from drmaapool.cli.places import options_of

    lines = None if args.lines is None else parse_count_or_zero(args.lines, "--lines")
    logs = LogFiles(args.name, options_of(args))
    printer = _LogPrinter(headings=args.job is None)
    while True:
        live = args.follow and logs.is_live()  # First, so that the last lines are not missed.
        for path in logs.paths(args.job):
            printer.print_new(path, lines)
        if not live:
            break
        lines = None  # A log that appears later is printed whole.
        time.sleep(_PAUSE)
    if not printer.offsets:
        raise Error(_why_none(logs, args.job))
    if not any(printer.offsets.values()):
        print(f"drmaapool: nothing is in {', '.join(printer.offsets)}", file=sys.stderr)
    return 0


def _why_none(logs: LogFiles, job: str | None) -> str:
    if logs.paths(None):
        return f"{logs.name} has no log of a job {job!r}. A job has one from when it starts."
    return (
        f"{logs.name} has no logs left. A pool removes them when it ends, unless something failed "
        f"or `log_dir` is set. See `drmaapool report {logs.name}`."
    )


class _LogPrinter:
    """Copies what is new in each log to standard output, under a heading as ``tail`` does."""

    def __init__(self, *, headings: bool) -> None:
        self.offsets: dict[str, int] = {}
        self._headings = headings
        self._last = ""

    def print_new(self, path: str, lines: int | None) -> None:
        from drmaapool.cli.report_text import printable
        from drmaapool.run.follow import copy_to_stdout

        try:
            # Opened, and not only looked at, which makes NFS ask the server for its size.
            with open(path, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                if lines is not None:
                    file.seek(max(0, size - _TAIL_BYTES))
                    tail = file.read(size - file.tell()).splitlines(keepends=True)
                    self.offsets[path] = size - sum(map(len, tail[max(0, len(tail) - lines) :]))
        except FileNotFoundError:
            return
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror}.") from None
        if size == self.offsets.setdefault(path, 0):
            return
        if self._headings and path != self._last:
            print("\n" * bool(self._last) + f"==> {printable(path)} <==", flush=True)
        self._last = path
        self.offsets[path] = copy_to_stdout(path, self.offsets[path])
