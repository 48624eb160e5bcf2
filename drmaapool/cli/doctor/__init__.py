"""``drmaapool doctor``: say what is set up here, and prove it with one job."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import sys
from collections.abc import Mapping
from typing import Any

from drmaapool.cli.flags import POOL_OPTIONS, Subparsers, add_option_flags, options_from
from drmaapool.config.options import Options, load_options
from drmaapool.config.parsers import parse_time_limit
from drmaapool.config.site_options import options_of_sites
from drmaapool.errors import ConfigError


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
    from drmaapool.cli.doctor.profile import starting_profile
    from drmaapool.cli.places import place_of

    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may be unable to show a value.
        sys.stdout.reconfigure(errors="backslashreplace")
    given = options_from(args)
    if args.print_profile:
        with place_of(args) as place:
            print(starting_profile(place))
        return 0
    timeout = parse_time_limit(args.timeout, "--timeout") or float("inf")
    report = _examine(given, timeout, quiet=args.json)
    if args.json:
        print(json.dumps(report, indent=2))
    return 0 if report["ok"] else 1


def _examine(given: Mapping[str, Any], timeout: float, *, quiet: bool) -> dict[str, Any]:
    from drmaapool.cli.doctor.over_ssh import examine
    from drmaapool.cli.doctor.report import DoctorReport
    from drmaapool.cli.places import Place

    try:
        options = load_options(given, for_pool=True)
    except ConfigError:
        options = Options()  # The report says what is wrong.
    if options.sites:
        return _examine_sites(options_of_sites(options), timeout, quiet=quiet)
    report = DoctorReport(quiet=quiet)
    if options.ssh is None:
        report.fill(given, timeout)
    else:
        with contextlib.closing(Place(options)) as place:
            report = examine(report, place, given, timeout)
    return report.data


def _examine_sites(sites: Mapping[str, Options], timeout: float, *, quiet: bool) -> dict[str, Any]:
    def say(text: str) -> None:
        if not quiet:
            print(text, flush=True)

    reports = {}
    for name, site in sites.items():
        say(f"\n== {name} ==")
        if site.cluster is None:
            reports[name] = _examine(site.as_arguments(), timeout, quiet=quiet)
        else:
            say("It is a dask cluster, so there is no job to try.")
    failed = [name for name, report in reports.items() if not report["ok"]]
    say(f"\nSites that do not work yet: {', '.join(failed) or 'none'}.")
    return {"format": 1, "ok": not failed, "sites": reports}
