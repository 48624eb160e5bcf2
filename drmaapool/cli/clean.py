"""``drmaapool clean``: cancel the jobs of drivers that are dead, and no others."""

from __future__ import annotations

import argparse
import os
import sys

from drmaapool.backends import Unavailable
from drmaapool.cli.flags import Subparsers, add_option_flags, options_from
from drmaapool.errors import ConfigError
from drmaapool.options import load_options


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "clean",
        help="cancel the jobs of pools whose driver is dead",
        description="Cancel the jobs, and remove the files, of pools whose driver ran on this host "
        "and is dead. All other jobs are left alone.",
    )
    parser.add_argument("-n", "--dry-run", action="store_true", help="Only say what would go.")
    add_option_flags(parser, ["shared_dir", "profile"])
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.pools import Queue, find_pools
    from drmaapool.submit.record import remove_folders

    shared_dir = load_options(options_from(args), for_pool=True).shared_dir
    pools = find_pools(shared_dir)
    for pool in pools:
        if pool.life == "unknown":
            print(
                f"{pool.name}: left alone, since its driver cannot be seen from here. "
                f"Run `drmaapool clean` where it was started, on {pool.record['driver']['host']}."
            )
    abandoned = [pool for pool in pools if pool.life == "dead"]
    if not abandoned:
        print("No pool here is abandoned.")
    queue = Queue()
    status = 0
    for pool in abandoned:
        try:
            ids = list(queue.jobs(pool))
            if not args.dry_run:
                queue.cancel(pool, ids)
                remove_folders(pool.folder, pool.record["discard"])
        except (Unavailable, ConfigError) as error:
            print(f"{pool.name}: not cleaned, so try again later. {error}", file=sys.stderr)
            status = 1
            continue
        cancel, remove = ("would cancel", "remove") if args.dry_run else ("cancelled", "removed")
        print(f"{pool.name}: {cancel} {' '.join(ids) or 'no job'}, and {remove} its files.")
    return max(status, _clean_runs(shared_dir, args.dry_run))


def _clean_runs(shared_dir: str, dry_run: bool) -> int:
    """Remove the private folders of `drmaapool run` jobs that were cancelled or killed."""
    from drmaapool.driver.errand import find_errands
    from drmaapool.driver.follow import is_abandoned

    status = 0
    for errand in find_errands(shared_dir):
        name = os.path.basename(errand.folder)
        try:
            if not is_abandoned(errand):
                continue
        except (Unavailable, OSError) as error:
            print(f"{name}: not cleaned, so try again later. {error}", file=sys.stderr)
            status = 1
            continue
        if not dry_run:
            errand.tidy()
        remove = "would remove" if dry_run else "removed"
        print(f"{name}: its job has ended; {remove} its private folder.")
    return status
