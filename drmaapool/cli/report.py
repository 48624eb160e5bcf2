"""``drmaapool report``: what became of a run, from its record."""

from __future__ import annotations

import argparse
import json
import sys

from drmaapool.cli.flags import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "report",
        help="show what became of a run: its maps, failures and jobs",
        description="Show what became of a run, also of one whose driver was killed: each map's "
        "counts, failures and slowest items, and what the jobs used.",
    )
    parser.add_argument(
        "run",
        nargs="?",
        metavar="RUN",
        help="The pool's name or its start, the path of its record or logs, or the job id of a "
        "`drmaapool run`. By default, the latest run.",
    )
    parser.add_argument("-l", "--list", action="store_true", help="List the runs, the latest last.")
    parser.add_argument(
        "-a", "--all", action="store_true", help="Show every traceback, output and job."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.report_text import printable, report_text
    from drmaapool.pool.record import runs
    from drmaapool.pool.record.lines import document, read_report

    if args.list:
        found = (runs.find_runs(args.run) if args.run else runs.recent_runs())[::-1]
        if args.json:
            print(json.dumps({"format": runs.FORMAT, "runs": list(map(vars, found))}, indent=2))
        else:
            lines = "\n".join(map(runs.describe_run, found))
            print(printable(lines) or f"No run has left a record in {runs.records_folder()}.")
        return 0
    latest, *earlier = runs.find_runs(args.run)
    report = read_report(latest)
    if args.json:
        print(json.dumps(document(report), indent=2))
    else:
        print(printable(report_text(report, latest, everything=args.all)))
    if earlier:
        lines = "".join(f"\n  {runs.describe_run(each)}" for each in reversed(earlier))
        print(printable(f"\nThe earlier pools of {latest.aliases[0]}:{lines}"), file=sys.stderr)
    return 0
