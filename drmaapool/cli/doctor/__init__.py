"""``drmaapool doctor``: say what is set up here, and prove it with one job."""

from __future__ import annotations

import argparse
import json
import os
from typing import Any

from drmaapool.cli.flags import POOL_OPTIONS, Subparsers, add_option_flags, options_from
from drmaapool.options import load_options
from drmaapool.parsers import parse_time_limit


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check that pools work here, with one real job",
        description="Say what was detected and where each setting came from, then submit one job "
        "and check each step. The exit status is 1 if a step failed.",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print the report as JSON.")
    form.add_argument(
        "--print-profile",
        action="store_true",
        help="Print a drmaapool.yaml to start from, and submit nothing.",
    )
    parser.add_argument(
        "--timeout",
        metavar="TIME",
        default="10min",
        help="How long to wait for the job (default: %(default)s).",
    )
    add_option_flags(parser, POOL_OPTIONS)
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.doctor.examination import Examination

    given = options_from(args)
    if args.print_profile:
        _print_profile(given)
        return 0
    examination = Examination(quiet=args.json)
    examination.run(given, parse_time_limit(args.timeout, "--timeout") or float("inf"))
    if args.json:
        print(json.dumps(examination.report, indent=2))
    return 0 if examination.report["ok"] else 1


def _print_profile(given: dict[str, Any]) -> None:
    from drmaapool.backends import choose_backend
    from drmaapool.cli.doctor.profile import starting_profile
    from drmaapool.cli.doctor.survey import site

    options = load_options(given, for_pool=True)
    found = site(options, choose_backend(options.backend, os.environ))
    print(starting_profile(options, found["name"], found["queues"]))
