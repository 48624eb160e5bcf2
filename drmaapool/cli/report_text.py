"""A run's report as text for a terminal."""

from __future__ import annotations

import os
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator

from drmaapool.dispatch.retries import traceback_of
from drmaapool.pool.record.failures import clip, message_of, type_name
from drmaapool.pool.report import (
    MEASURABLE_SECONDS,
    ErrorGroup,
    ItemFailure,
    MapReport,
    Report,
    Run,
    SlowItem,
    describe_jobs,
)
from drmaapool.units import format_duration

# How many are shown without `--all`: a group's items, a map's slowest items, and jobs.
_FAILURES, _SLOWEST, _JOBS = 100, 5, 10
_WIDTH = 200


def report_text(report: Report, run: Run, *, everything: bool) -> str:
    parts = [_head(report, run), *(_map(each, everything) for each in report.maps)]
    return "\n\n".join("\n".join(lines) for lines in [*parts, _jobs(report, run, everything)])


def printable(text: str) -> str:
    """The text, with escapes for what a terminal would act on or cannot show."""
    encoding = sys.stdout.encoding
    text = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _head(report: Report, run: Run) -> Iterator[str]:
    yield f"Run {run.name} on {run.backend}" + (f", of {run.aliases[0]}" if run.aliases else "")
    yield f"  {run.command}, in {run.folder} on {run.host}"
    after = format_duration(max(1, run.updated - run.started))
    yield f"  Started {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(run.started))}" + {
        "ended": f", and ended after {after}.",
        "running": f", and still runs. This is how it stood after {after}.",
        "killed": f". Its driver was killed. This is how it last stood, after {after}.",
    }.get(run.state, ".")
    yield f"  Items: {report.done:,} done, {report.failed:,} failed, {report.retried:,} retried"


def _map(each: MapReport, everything: bool) -> Iterator[str]:
    kind = {0: "single calls of ", 1: ""}.get(each.maps, f"{each.maps:,} maps of ")
    took = f" after {_seconds(each.ended - each.started)}" if each.ended else ""
    yield f"Map {each.number}, {kind}{each.function}: {each.state}{took}"
    counts = [f"{each.done:,} done", f"{each.failed:,} failed"]
    if each.restored:
        counts.append(f"{each.restored:,} from the checkpoint")
    if each.skipped:
        counts.append(f"{each.skipped:,} skipped after an earlier failure")
    ended = each.done + each.failed + each.restored + each.skipped
    if each.total and (left := each.total - ended) > 0:
        counts.append(f"{left:,} unfinished")
    yield "  " + ("" if each.total is None else f"{each.total:,} in all: ") + ", ".join(counts)
    if each.reason:
        yield _indent(f"It ended with {each.reason}", 2)
    for group in each.errors:
        yield ""
        yield from _group(group, everything)
    for title, items in ("Last seen running", each.running), ("Slowest", each.slowest):
        if items:
            yield from ["", f"  {title}:"] if each.errors else [f"  {title}:"]
        for slow in items[: None if everything else _SLOWEST]:
            yield f"    {_seconds(slow.seconds):>8}  {_item(slow, everything)}"


def _group(group: ErrorGroup, everything: bool) -> Iterator[str]:
    at = f" at {group.place}" if group.place else ""
    yield f"  {group.count:,} failed with {group.type}{at}"
    failures = sorted(group.failures, key=lambda failure: failure.index)
    if everything:
        for failure in failures:
            yield f"    {_item(failure, everything)}"
            yield from _details(failure)
    elif failures:
        yield from _by_message(failures[:_FAILURES])
        if len(failures) > _FAILURES:
            yield f"    and {len(failures) - _FAILURES:,} more, which --all shows"
    if group.count > len(failures):
        yield f"    {group.count - len(failures):,} more are only counted in the record"
    if failures and not everything:
        yield f"    Item {failures[0].index} in full:"
        yield from _details(failures[0])


def _by_message(failures: list[ItemFailure]) -> Iterator[str]:
    alike = defaultdict(list)
    for failure in failures:
        alike[clip(message_of(failure.error).partition("\n")[0], _WIDTH)].append(failure)
    for message, members in sorted(alike.items(), key=lambda entry: -len(entry[1])):
        if len(members) == 1:
            yield f"    {_item(members[0], False)}" + (f": {message}" if message else "")
        else:
            yield f"    {message or '(no message)'}"
            yield from (f"      {_item(failure, False)}" for failure in members)


def _details(failure: ItemFailure) -> Iterator[str]:
    # Its first line names the item, the job and the host again.
    traceback = traceback_of(failure.error).partition("\n")[2]
    yield _indent(traceback or f"{type_name(failure.error)}: {message_of(failure.error)}", 6)
    if failure.output:
        yield "      Its output ends:"
        yield _indent(failure.output, 8)


def _item(entry: ItemFailure | SlowItem, whole: bool) -> str:
    text = repr(entry.item) if whole else clip(" ".join(repr(entry.item).splitlines()), _WIDTH)
    where = f" in job {entry.job} on {entry.host}" if entry.job else ""
    return f"item {entry.index} ({text}){where}"


def _jobs(report: Report, run: Run, everything: bool) -> Iterator[str]:
    yield from describe_jobs(report)
    if run.state == "killed" and report.jobs:
        yield "The jobs' states are the last that the driver saw. `drmaapool jobs` shows any left."
    hosts = {job.id: f" on {job.host}" for job in report.jobs if job.host}
    used = sorted(report.job_usage.items(), key=lambda entry: -entry[1].peak_memory)
    for job, use in used[: None if everything else _JOBS]:
        cpus = f"{use.cpus:.2f} CPUs, " if use.busy_seconds >= MEASURABLE_SECONDS else ""
        yield (
            f"  job {job}{hosts.get(job, '')}: up to {use.peak_memory / 1024**2:,.0f}MB, "
            f"{cpus}busy for {_seconds(use.busy_seconds)}"
        )
    if not everything and len(used) > _JOBS:
        yield f"  and {len(used) - _JOBS:,} that used less memory, which --all shows"
    if report.sites and os.path.isdir(run.logs):
        yield f"Logs: {run.logs}"
    elif logs := next((job.log for job in report.jobs if os.path.exists(job.log)), None):
        yield f"Logs: {os.path.dirname(logs)}"
    yield f"Record: {run.path}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f}s" if seconds < 60 else format_duration(seconds)


def _indent(text: str, columns: int) -> str:
    return textwrap.indent(text.rstrip(), " " * columns)
