"""``drmaapool clean``: cancel the jobs of drivers that are dead, and no others."""

from __future__ import annotations

import argparse
import contextlib
import sys

from drmaapool.backends import Unavailable
from drmaapool.cli.flags import PLACE_OPTIONS, Subparsers, add_option_flags
from drmaapool.config.options import Options
from drmaapool.config.site_options import options_of_sites
from drmaapool.errors import ConfigError


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "clean",
        help="cancel the jobs of pools whose driver is dead",
        description="Cancel the jobs, and remove the files, of pools whose driver ran on this host "
        "and is dead. All other jobs are left alone.",
    )
    parser.add_argument("-n", "--dry-run", action="store_true", help="Only say what would go.")
    add_option_flags(parser, [*PLACE_OPTIONS, "sites"])
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.places import Place, at_each_site, options_of

    def clean(options: Options) -> int:
        with contextlib.closing(Place(options)) as place:
            return place.call(_clean, args.dry_run)

    options = options_of(args)
    elsewhere = {
        name: site
        for name, site in options_of_sites(options).items()
        if site.ssh or site.shared_dir != options.shared_dir
    }
    return max(clean(options), at_each_site(elsewhere, clean))


def _clean(options: Options, dry_run: bool) -> int:
    from drmaapool.cli.pools import PoolJobs, find_pools
    from drmaapool.submit.record import remove_folders

    shared_dir = options.shared_dir
    pools = find_pools(shared_dir)
    for pool in pools:
        if pool.driver_state == "unknown":
            print(
                f"{pool.name}: left alone, since its driver cannot be seen from here. "
                f"Run `drmaapool clean` where it was started, on {pool.record['driver']['host']}."
            )
    abandoned = [pool for pool in pools if pool.driver_state == "dead"]
    if not abandoned:
        print("No pool here is abandoned.")
    pool_jobs = PoolJobs()
    status = 0
    for pool in abandoned:
        try:
            ids = list(pool_jobs.jobs(pool))
            if not dry_run:
                pool_jobs.cancel(pool, ids)
                remove_folders(pool.folder, pool.record["discard"])
        except (Unavailable, ConfigError) as error:
            print(f"{pool.name}: not cleaned, so try again later. {error}", file=sys.stderr)
            status = 1
            continue
        cancel, remove = ("would cancel", "remove") if dry_run else ("cancelled", "removed")
        print(f"{pool.name}: {cancel} {' '.join(ids) or 'no job'}, and {remove} its files.")
    return max(status, _clean_runs(shared_dir, dry_run))


def _clean_runs(shared_dir: str, dry_run: bool) -> int:
    """Remove the private folders of `drmaapool run` jobs that were cancelled or killed."""
    from drmaapool.run.follow import is_abandoned
    from drmaapool.run.script_run import find_script_runs

    status = 0
    for script_run in find_script_runs(shared_dir):
        name = script_run.name
        try:
            if not is_abandoned(script_run):
                continue
        except (Unavailable, OSError) as error:
            print(f"{name}: not cleaned, so try again later. {error}", file=sys.stderr)
            status = 1
            continue
        if not dry_run:
            script_run.remove_folder()
        remove = "would remove" if dry_run else "removed"
        print(f"{name}: its job has ended; {remove} its private folder.")
    return status
