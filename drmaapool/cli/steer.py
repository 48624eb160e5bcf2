"""``drmaapool resize`` and ``drmaapool stop``: requests to a driver in another process."""

from __future__ import annotations

import argparse
import contextlib
from typing import TYPE_CHECKING

from drmaapool.backends import Unavailable
from drmaapool.cli.flags import PLACE_OPTIONS, Subparsers, add_option_flags
from drmaapool.config.options import Options
from drmaapool.errors import ConfigError, Error
from drmaapool.units import format_duration, parse_count, parse_duration

if TYPE_CHECKING:
    from drmaapool.cli.pools import FoundPool
    from drmaapool.cli.targets import Target
    from drmaapool.jobs.requests import Request
    from drmaapool.run.script_run import ScriptRun


def add_parser(subparsers: Subparsers) -> None:
    resize = subparsers.add_parser(
        "resize",
        help="change the most workers that a running pool may have",
        description="Change the ceiling of one of your pools. Workers beyond a lower ceiling "
        "finish their items first.",
    )
    stop = subparsers.add_parser(
        "stop",
        help="end a run once its running items are done",
        description="Have a pool start no more items, and end when those that run are done. A "
        "`drmaapool run` is not resubmitted, and is cancelled if it is still queued.",
    )
    for parser, function in (resize, _resize), (stop, _stop):
        parser.add_argument(
            "name",
            nargs="?",
            metavar="NAME",
            help="A pool or run, as `drmaapool jobs` names it. Not needed if only one is live.",
        )
        parser.add_argument(
            "--timeout",
            default="30s",
            metavar="TIME",
            help="How long to wait for the driver's acknowledgement; 30 seconds by default.",
        )
        add_option_flags(parser, PLACE_OPTIONS)
        parser.set_defaults(func=run, request=function)
    resize.add_argument("workers", metavar="N", help="The most workers at once.")


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.places import place_of

    with place_of(args) as place:
        status: int = place.call(args.request, args)
    return status


def _resize(options: Options, args: argparse.Namespace) -> int:
    from drmaapool.cli.targets import find_targets, only
    from drmaapool.jobs.requests import Request

    workers, timeout = parse_count(args.workers, "N"), parse_duration(args.timeout, "--timeout")
    target = _choose(find_targets(options.shared_dir), options.shared_dir, args.name)
    pools = {pool.name: pool for pool in _pools(target)}
    if not pools:
        raise Error(
            f"{target.name} has no pool to resize: it is queued, or its script has none open."
        )
    pool = pools[only(pools, f"{target.name} has several pools")]
    if pool.progress.get("stopping"):
        raise Error(f"{pool.name} is stopping, and cannot be resized.")
    if not _send(pool.name, pool.folder, Request("resize", workers), timeout):
        raise Error(f"{pool.name} has ended.")
    print(f"{pool.name}: the ceiling is now {workers:,}.")
    return 0


def _stop(options: Options, args: argparse.Namespace) -> int:
    from drmaapool.cli.targets import find_targets
    from drmaapool.jobs.requests import Request

    timeout, targets = parse_duration(args.timeout, "--timeout"), find_targets(options.shared_dir)
    target = _choose(targets, options.shared_dir, args.name)
    # A run is told in place of its pool, which may end before it has answered or passed that on.
    target = target if target.run else targets.get(target.pools[0].origin.get("run", ""), target)
    if target.run and (cancelled := _cancel_if_queued(target.run)):
        print(f"{target.name}: cancelled job {cancelled}, which was still queued.")
        return 0
    pools = _pools(target)
    # A run's supervisor and its pools each pass a stop on to the others.
    folder = target.run.folder if target.run else pools[0].folder
    said = "Its script goes on until it opens a pool or ends."
    if pools:
        said = "It starts no more items, and ends when those that are running are done."
    if target.run or pools[0].origin.get("run"):
        said += " It will not be resubmitted."
    acknowledged = _send(target.name, folder, Request("stop"), timeout)
    print(f"{target.name} is stopping. {said}" if acknowledged else f"{target.name} has ended.")
    return 0


def _choose(targets: dict[str, Target], shared_dir: str, wanted: str | None) -> Target:
    from drmaapool.cli.targets import live_names, match, only

    if wanted is not None:
        name = match(wanted, {name: each.aliases for name, each in targets.items()})
        if name is None:
            raise ConfigError(
                f"You have no pool or run {wanted!r} in {shared_dir}. `drmaapool jobs` lists "
                "those that have not ended."
            )
        return targets[name]
    live = live_names(targets)
    steerable = [name for name in live if targets[name].run or targets[name].pools[0].steerable]
    if not live:
        raise Error(f"You have no live pool in {shared_dir}. See `drmaapool jobs`.")
    return targets[only(steerable or live, "You have several live pools")]


def _pools(target: Target) -> list[FoundPool]:
    """Those that can take a request. Only a run may have none."""
    if target.run:
        return [pool for pool in target.pools if pool.is_live and pool.steerable]
    (pool,) = target.pools
    if pool.driver_state in ("dead", "closing"):
        raise Error(
            f"The driver of {pool.name} has ended. `drmaapool clean` ends any jobs it left."
        )
    if not pool.steerable:
        what = "a dask cluster" if pool.origin else "from an earlier release of drmaapool"
        raise Error(f"{pool.name} is {what}, and takes no requests. Ctrl-C in its driver ends it.")
    return [pool]


def _send(name: str, folder: str, request: Request, timeout: float) -> bool:
    """Return whether the request was acknowledged, and not overtaken by the receiver's end."""
    from drmaapool.jobs import requests

    try:
        answer = requests.send(folder, request, timeout)
    except OSError as error:
        raise Error(f"Cannot leave a request in {folder}: {error.strerror}.") from None
    if answer == "unanswered":
        raise Error(
            f"The driver of {name} did not acknowledge within {format_duration(timeout)}. The "
            "request is withdrawn, and nothing has changed.\nThe driver may be suspended, dead, or "
            "in a long call into compiled code. See `drmaapool jobs`, or raise --timeout."
        )
    return answer == "acknowledged"


def _cancel_if_queued(run: ScriptRun) -> str:
    """Return the id of the job that was cancelled, if one was."""
    from drmaapool.backends.shell import run_command
    from drmaapool.run.follow import is_abandoned, live_jobs
    from drmaapool.run.script_run import RunState

    try:
        jobs = live_jobs(run)
        if not jobs and is_abandoned(run):
            raise Error(f"The job of {run.name} has ended. `drmaapool clean` removes its files.")
        if {status.state for status in jobs.values()} != {"pending"}:
            return ""
    except (Unavailable, OSError):
        return ""  # If the job runs, it answers without the batch system.
    try:
        run.backend().cancel(list(jobs), run_command)
    except Unavailable as error:
        raise Error(f"The job of {run.name} could not be cancelled: {error}") from None
    run.remove_folder()
    with contextlib.suppress(OSError):  # Without the log folder, nobody follows the run.
        run.write_log("`drmaapool stop` cancelled the job while it was queued.")
        run.save_state(RunState(run.state().jobs, 1))
    return " ".join(jobs)
