"""What ``drmaapool jobs`` prints for people, from what it prints for programs."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from drmaapool.cli.report_text import printable
from drmaapool.pool.record.failures import clip
from drmaapool.pool.record.runs import describe_run, recent_runs
from drmaapool.pool.steering import HEARTBEAT_SECONDS
from drmaapool.status import describe_counts, describe_pace
from drmaapool.units import rough_time

_NAMED = 6
_RECENT_RUNS = 3
_LONGEST_SCRIPT = 200
_DRIVER_STATES = {
    "alive": "is alive",
    "closing": "has ended, and its jobs are being cancelled",
    "dead": "is dead; `drmaapool clean` clears up after it",
    "unknown": "cannot be seen from here",
}

_Rows = Iterator[tuple[str, str]]


def listing_text(listing: dict[str, Any], shared_dir: str) -> str:
    blocks = [_block(run, _run_rows(run)) for run in listing["runs"]]
    blocks += [_block(pool, _pool_rows(pool)) for pool in listing["pools"]]
    return printable("\n\n".join(blocks) or _no_pools(shared_dir))


def _no_pools(shared_dir: str) -> str:
    lines = [f"You have no pools in {shared_dir}."]
    if recent := recent_runs(_RECENT_RUNS):
        lines += ["Your latest runs:", *(f"  {describe_run(run)}" for run in recent)]
        lines.append("`drmaapool report [NAME]` tells how one went, `drmaapool logs` has its logs.")
    return "\n".join(lines)


def _block(each: dict[str, Any], rows: Iterable[tuple[str, str]]) -> str:
    lines = [f"{label + ':':8} {' '.join(text.splitlines())}" for label, text in rows if text]
    site = f" at {each['ssh']}" if each["ssh"] else ""
    return "\n  ".join([f"{each['name']} on {each['backend']}{site}", *lines])


def _run_rows(run: dict[str, Any]) -> _Rows:
    yield "script", clip(run["script"], _LONGEST_SCRIPT)
    yield "log", run["log"]
    yield from _job_rows(run, "none that this host sees; `drmaapool clean` clears up an ended run")
    if run["stopping"]:
        yield "state", "stopping; it will not be resubmitted"


def _pool_rows(pool: dict[str, Any]) -> _Rows:
    driver, now = pool["driver"], time.time()
    state = _DRIVER_STATES[driver["state"]]
    age = max(0, now - (pool["updated"] or now))
    if pool["updated"] and (driver["state"] == "unknown" or age > 2 * HEARTBEAT_SECONDS):
        state += f"; it last wrote {rough_time(age)} ago"
    yield "script", clip(pool["script"] or "", _LONGEST_SCRIPT)
    yield "part of", pool["run"]
    yield "driver", f"process {driver['pid']} on {driver['host']} {state}"
    yield "logs", pool["logs"]
    if pool["stopping"]:
        yield "state", "stopping, once the running items are done"
    elif pool["max_workers"]:
        yield "workers", f"{pool['workers']:,} of at most {pool['max_workers']:,}"
    for site in pool.get("sites", ()):
        where = f" ({site['backend']})" if site["backend"] not in ("", site["name"]) else ""
        why = "".join(f"; {clip(reason, _LONGEST_SCRIPT)}" for reason in site["left_out"][-1:])
        yield "site", f"{site['name']}{where}: {site['summary'].removeprefix('jobs: ')}{why}"
    yield from _job_rows(pool, "" if pool.get("sites") else "none")
    for each in pool["maps"]:
        counts = describe_counts(each["function"], each["done"], each["total"], each["failed"])
        yield "map", ", ".join([counts, *describe_pace(each.get("rate"), each.get("seconds_left"))])
    for each in pool["running"]:
        rest = f" or one of the next {each['batch'] - 1:,}" if each["batch"] > 1 else ""
        yield "running", f"{_item(each)}{rest}, for {rough_time(each['seconds'])}{_at(each)}"
    for each in pool["failures"]:
        ago = rough_time(max(0, now - each["time"]))
        yield "failed", f"{_item(each)}, {ago} ago{_at(each)}: {each['error']}"


def _job_rows(each: dict[str, Any], without_jobs: str) -> _Rows:
    groups = defaultdict(list)
    for job in each["jobs"]:
        groups[job["state"] + (f" ({job['reason']})" if job["reason"] else "")].append(job["id"])
    for state, ids in groups.items():
        more = " ..." if len(ids) > _NAMED else ""
        yield "jobs", f"{len(ids):,} {state}: {' '.join(ids[:_NAMED])}{more}"
    if not groups:
        yield "jobs", without_jobs
    if each["problem"]:
        yield "problem", f"The batch system could not be asked: {each['problem']}"


def _item(each: dict[str, Any]) -> str:
    return f"{each['function']} item {each['index']} ({each['item']})"


def _at(each: dict[str, Any]) -> str:
    return f" in job {each['job']} on {each['host']}" if each["job"] else ""
