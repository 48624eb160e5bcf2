"""``drmaapool sync``: build an environment at a site that matches this one."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from drmaapool.cli.flags import Subparsers, add_option_flags, options_from
from drmaapool.config.options import Options, load_options
from drmaapool.config.site_options import options_of_sites
from drmaapool.errors import ConfigError

if TYPE_CHECKING:
    from drmaapool.ssh.environments import Environment
    from drmaapool.ssh.requirements import Requirements

# Seconds for the login, which may have to download uv and a Python.
_PATIENCE = 1800.0


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "sync",
        help="give a site over ssh the packages of this Python",
        description="Build an environment at a site, with uv and without root, that has this "
        "Python's minor version and packages. Pools that start from this environment then use it. "
        "--python names an interpreter there to build on.",
    )
    parser.add_argument(
        "--without",
        metavar="PACKAGE",
        action="append",
        default=[],
        help="Leave this package out. May be repeated.",
    )
    parser.add_argument("-n", "--dry-run", action="store_true", help="Only list the packages.")
    add_option_flags(parser, ["ssh", "profile", "sites", "python"])
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.places import at_each_site
    from drmaapool.ssh.requirements import conda_only, of_driver

    options = load_options(options_from(args), for_pool=True)
    sites = {name: site for name, site in options_of_sites(options).items() if site.ssh}
    if not (options.ssh or sites or args.dry_run):
        raise ConfigError(
            "Name the site: give --ssh HOST, or a --profile or --sites that have `ssh`."
        )
    requirements = of_driver(args.without)
    if args.dry_run:
        print("\n".join(first for first, *_ in requirements.wanted.values()))
    _list("Left out", requirements.left_out)
    if names := conda_only():
        print(f"Left out, since they are conda's and no Python packages: {', '.join(names)}")
    if args.dry_run:
        return 0
    sys.stdout.flush()
    if sites:
        return at_each_site(sites, lambda site: _sync(site, requirements))
    return _sync(options, requirements)


def _sync(options: Options, requirements: Requirements) -> int:
    from drmaapool.ssh import environments
    from drmaapool.ssh.login import log_in

    script = environments.prepare_in_shell(options.at_site.get("python"))
    with log_in(options, patience=_PATIENCE, choose_python=script) as login:
        print(f"{options.ssh}: installing {len(requirements.wanted):,} packages", flush=True)
        built = login.call(
            f"{environments.__name__}:build",
            *(environments.link_name(), requirements),
            patience=None,
        )
    return _report(options, requirements, built)


def _report(options: Options, requirements: Requirements, built: Environment) -> int:
    from drmaapool.ssh import packages

    there, failed = built.interpreter, built.failed
    _list("Not installed", {n: why for n, why in failed.items() if n not in there.packages})
    _list("Without its dependencies", {n: why for n, why in failed.items() if n in there.packages})
    differences = packages.differences(packages.describe(everything=True), there)
    _list(
        "In another version",
        {each.name: str(each).partition(": ")[2] for each in differences if each.there},
    )
    state = "is ready" if built.changed else "was up to date"
    print(f"{options.ssh}: {there.executable} {state}, with {len(there.packages):,} packages.")
    if options.at_site.get("python"):
        print("Pools use it only if `python` is not set.")
    if problems := [each.name for each in differences if each.problem]:
        print(
            f"drmaapool: {options.ssh} does not offer this Python's {', '.join(problems)}, and "
            "pools that use that are refused. Install here the version that the site has.",
            file=sys.stderr,
        )
    return 1 if problems else 0


def _list(heading: str, reasons: dict[str, str]) -> None:
    if reasons:
        print(f"{heading}:", *(f"  {name}: {why}" for name, why in reasons.items()), sep="\n")
