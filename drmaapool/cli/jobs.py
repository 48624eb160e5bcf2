"""``drmaapool jobs``: the user's pools, with their jobs and progress."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from drmaapool.backends import Unavailable
from drmaapool.cli.flags import Subparsers, add_option_flags, options_from
from drmaapool.errors import ConfigError
from drmaapool.options import load_options

if TYPE_CHECKING:
    from drmaapool.cli.pools import FoundPool, Queue

_NAMED = 6
_LIVES = {
    "alive": "is alive",
    "closing": "has ended, and its jobs are being cancelled",
    "dead": "is dead; `drmaapool clean` clears up after it",
    "unknown": "cannot be seen from here",
}


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "jobs",
        help="list your pools, their jobs and their progress",
        description="List your pools and clusters, with their jobs, their progress and whether "
        "their driver lives.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_option_flags(parser, ["shared_dir", "profile"])
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.pools import Queue, find_pools

    shared_dir = load_options(options_from(args), for_pool=True).shared_dir
    queue = Queue()
    pools = [_describe(pool, queue) for pool in find_pools(shared_dir)]
    if args.json:
        print(json.dumps({"format": 1, "pools": pools}, indent=2))
    else:
        print("\n\n".join(map(_text, pools)) or f"You have no pools in {shared_dir}.")
    return 1 if any(pool["problem"] for pool in pools) else 0


def _describe(pool: FoundPool, queue: Queue) -> dict[str, Any]:
    problem = None
    try:
        jobs = [(job, status.state, status.reason) for job, status in queue.jobs(pool).items()]
    except (Unavailable, ConfigError) as error:
        jobs, problem = [(job, "unknown", "") for job in pool.record["jobs"]], str(error)
    driver = pool.record["driver"]
    return {
        "name": pool.name,
        "backend": pool.record["backend"],
        "driver": {"host": driver["host"], "pid": driver["pid"], "state": pool.life},
        "jobs": [{"id": job, "state": state, "reason": reason} for job, state, reason in jobs],
        "maps": pool.maps(),
        "problem": problem,
    }


def _text(pool: dict[str, Any]) -> str:
    driver = pool["driver"]
    lines = [
        f"{pool['name']} on {pool['backend']}",
        f"driver: process {driver['pid']} on {driver['host']} {_LIVES[driver['state']]}",
    ]
    groups = defaultdict(list)
    for job in pool["jobs"]:
        groups[job["state"] + (f" ({job['reason']})" if job["reason"] else "")].append(job["id"])
    for state, ids in groups.items():
        more = " ..." if len(ids) > _NAMED else ""
        lines.append(f"jobs:   {len(ids):,} {state}: {' '.join(ids[:_NAMED])}{more}")
    if not groups:
        lines.append("jobs:   none")
    if pool["problem"]:
        lines.append(f"        The batch system could not be asked: {pool['problem']}")
    for each in pool["maps"]:
        total = "" if each["total"] is None else f" of {each['total']:,}"
        failed = f", {each['failed']:,} failed" if each["failed"] else ""
        lines.append(f"map:    {each['function']}: {each['done']:,}{total} items{failed}")
    return "\n  ".join(lines)
