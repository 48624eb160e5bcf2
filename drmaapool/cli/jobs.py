"""``drmaapool jobs``: the user's pools and runs, with their jobs and progress."""

from __future__ import annotations

import argparse
import functools
import json
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from drmaapool.backends import JobStatus, Unavailable
from drmaapool.cli.flags import PLACE_OPTIONS, Subparsers, add_option_flags
from drmaapool.config.options import Options
from drmaapool.errors import ConfigError

if TYPE_CHECKING:
    from drmaapool.cli.places import Place
    from drmaapool.cli.pools import FoundPool, PoolJobs
    from drmaapool.run.script_run import ScriptRun

# With --watch, the seconds between two listings, and for which the batch system's answers are kept.
_WATCH_EVERY, _ASK_EVERY = 2.0, 10.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "jobs",
        help="list your pools, their jobs and their progress",
        description="List your pools, clusters and `drmaapool run` jobs, with their progress, "
        "their latest failures and their longest-running items.",
    )
    parser.add_argument("-w", "--watch", action="store_true", help="Keep it live until Ctrl-C.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_option_flags(parser, PLACE_OPTIONS)
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.jobs_text import listing_text
    from drmaapool.cli.places import place_of

    with place_of(args) as place:
        if args.watch:
            try:
                _watch(place, as_json=args.json)
            except KeyboardInterrupt:
                return 0
        listing, where = _listing(place, time.monotonic())
    print(json.dumps(listing, indent=2) if args.json else listing_text(listing, where))
    return 1 if any(each["problem"] for each in (*listing["pools"], *listing["runs"])) else 0


def _watch(place: Place, *, as_json: bool) -> NoReturn:
    from drmaapool.cli.jobs_text import listing_text

    while True:
        asked = time.monotonic()
        while time.monotonic() < asked + _ASK_EVERY:
            listing, where = _listing(place, asked)
            if as_json:
                text = json.dumps(listing)
            else:
                text = f"{time.strftime('%H:%M:%S')}\n{listing_text(listing, where)}\n"
                text = _CLEAR_SCREEN + _one_screen(text) if sys.stdout.isatty() else text
            print(text, flush=True)
            time.sleep(_WATCH_EVERY)


def _one_screen(text: str) -> str:
    columns, rows = shutil.get_terminal_size()
    lines = text.splitlines()
    wrapped = [
        line[at : at + columns] for line in lines for at in range(0, len(line) or 1, columns)
    ]
    if len(wrapped) >= rows:
        wrapped[max(0, rows - 2) :] = ["... `drmaapool jobs` shows the rest."[:columns]]
    return "\n".join(wrapped)


def _listing(place: Place, asked: float) -> tuple[dict[str, Any], str]:
    """The listing, and its folder. Calls with one ``asked`` share the batch system's answers."""
    pools, runs, shared_dir = place.call(_find, asked)
    site = place.options.ssh
    for each in (*pools, *runs):
        each["ssh"] = site
    where = f"{site}:{shared_dir}" if site else shared_dir
    return {"format": 1, "pools": pools, "runs": runs}, where


def _find(options: Options, asked: float) -> tuple[list[Any], list[Any], str]:
    from drmaapool.cli.pools import find_pools, without_sites
    from drmaapool.run.script_run import find_script_runs

    shared_dir, pool_jobs = options.shared_dir, _pool_jobs(asked)
    found = find_pools(shared_dir)
    pools = [_describe_with_sites(pool, found, pool_jobs) for pool in without_sites(found)]
    runs = (_describe_run(each, pool_jobs) for each in find_script_runs(shared_dir))
    return pools, list(filter(None, runs)), shared_dir


@functools.lru_cache(maxsize=1)
def _pool_jobs(asked: float) -> PoolJobs:
    from drmaapool.cli.pools import PoolJobs

    return PoolJobs()


def _describe_with_sites(
    pool: FoundPool, found: Iterable[FoundPool], pool_jobs: PoolJobs
) -> dict[str, Any]:
    """The jobs of its sites on this machine are asked for. The driver tells of the others."""
    fields = _describe_pool(pool, pool_jobs)
    fields["backend"] = ", ".join(pool.origin.get("sites", ())) or fields["backend"]
    for site in (each for each in found if each.is_site_of(pool)):
        name, own = site.origin["site"], _describe_pool(site, pool_jobs)
        fields["jobs"] += [job | {"id": f"{name}:{job['id']}"} for job in own["jobs"]]
        fields["problem"] = fields["problem"] or (own["problem"] and f"{name}: {own['problem']}")
    return fields


def _describe_pool(pool: FoundPool, pool_jobs: PoolJobs) -> dict[str, Any]:
    driver, progress = pool.record["driver"], pool.progress
    maps, live = progress.get("maps", []), progress if pool.is_live else {}
    if not live:
        maps = [each | {"rate": None, "seconds_left": None} for each in maps]
    return {
        "name": pool.name,
        "backend": pool.record["backend"],
        "driver": {"host": driver["host"], "pid": driver["pid"], "state": pool.driver_state},
        **_jobs(lambda: pool_jobs.jobs(pool), pool.record["jobs"]),
        "maps": maps if "updated" in progress else progress.get("maps", []),
        **{name: pool.origin.get(name) for name in ("script", "logs", "run")},
        **{name: live.get(name) for name in ("workers", "max_workers")},
        "stopping": live.get("stopping", False),
        "sites": live.get("sites", []),
        "running": live.get("running", []),
        "failures": progress.get("failures", []),
        "updated": progress.get("updated"),
    }


def _describe_run(script_run: ScriptRun, pool_jobs: PoolJobs) -> dict[str, Any] | None:
    from drmaapool.jobs.requests import is_stopped
    from drmaapool.run.follow import live_jobs

    try:
        return {
            "name": script_run.name,
            "backend": script_run.backend().name,
            "script": shlex.join(script_run.arguments),
            "log": script_run.log,
            **_jobs(lambda: live_jobs(script_run, pool_jobs.ask), script_run.state().jobs[-1:]),
            "stopping": is_stopped(script_run.folder),
        }
    except (OSError, ImportError):
        return None  # It has just ended, or its backend is not installed here.


def _jobs(ask: Callable[[], Mapping[str, JobStatus]], recorded: Iterable[str]) -> dict[str, Any]:
    problem = None
    try:
        statuses = ask()
    except (Unavailable, ConfigError) as error:
        statuses, problem = dict.fromkeys(recorded, JobStatus("unknown")), str(error)
    jobs = [{"id": job, "state": s.state, "reason": s.reason} for job, s in statuses.items()]
    return {"jobs": jobs, "problem": problem}
