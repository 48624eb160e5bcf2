"""A report as the lines of a record and as one JSON document, and a record as a report."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from drmaapool.errors import ConfigError
from drmaapool.jobs.job import Job
from drmaapool.needs import Resources, Variables
from drmaapool.pool.record.failures import failure_fields, failure_from, item_fields, item_from
from drmaapool.pool.record.runs import (
    FAILURES_FILE,
    FORMAT,
    SUMMARY_FILE,
    find_runs,
    from_fields,
    read_lines,
)
from drmaapool.pool.report import (
    ErrorGroup,
    Escalation,
    ItemFailure,
    MapReport,
    Report,
    ResourceUse,
    Run,
    SlowItem,
    Stretch,
)
from drmaapool.protocol.messages import Style
from drmaapool.status import SiteStatus
from drmaapool.units import Duration, Size, Words

Line = dict[str, Any]

_DAMAGE = (KeyError, TypeError, ValueError, AttributeError, ConfigError)


def load_report(run: str | os.PathLike[str] | None = None) -> Report:
    """The report of a run, from its record. The run may have ended, been killed, or still go on.

    It is what the pool's ``report()`` gave, but for items and errors that are not plain data. Such
    an item is its ``repr``, and such an error is a stand-in with the same class name and message.

    Args:
        run: The pool's name, or enough of it; the path of its record or its logs; or the name or
            a job id of a ``drmaapool run``, for its last pool. By default, the latest run.

    Raises:
        ConfigError: There is no such run, several fit, or the record cannot be read.
    """
    return read_report(find_runs(run)[0])


def read_report(run: Run) -> Report:
    """The report in a run's record. A line that makes no sense is left out."""
    found: defaultdict[str, list[Any]] = defaultdict(list)
    for name in (FAILURES_FILE, SUMMARY_FILE):
        for line in read_lines(os.path.join(run.path, name)):
            with contextlib.suppress(*_DAMAGE):
                found[line["kind"]].append(_READERS[line["kind"]](line))
    maps = _with_failures(found["map"], found["failure"])
    run = dataclasses.replace(run, failed=max(run.failed, sum(each.failed for each in maps)))
    if run.state == "killed":
        maps = [
            dataclasses.replace(each, state="killed") if each.state == "running" else each
            for each in maps
        ]
    return Report(
        done=run.done,
        failed=run.failed,
        retried=run.retried,
        failures=tuple(failure for _, _, failure in found["failure"]),
        escalations=tuple(found["escalation"]),
        jobs=tuple(found["job"]),
        usage=tuple(found["usage"]),
        timeline=tuple(found["stretch"]),
        maps=tuple(maps),
        job_usage=dict(found["job_usage"]),
        run=run,
        sites=tuple(found["site"]),
    )


def summary_lines(report: Report) -> Iterator[Line]:
    """All of a report but its run and its failures."""
    for kind, values in (
        ("map", report.maps),
        ("usage", report.usage),
        ("site", report.sites),
        ("job", report.jobs),
        ("escalation", report.escalations),
        ("stretch", report.timeline),
    ):
        yield from ({"kind": kind, **_plain(value)} for value in values)
    for job, use in report.job_usage.items():
        yield {"kind": "job_usage", "job": job, **_plain(use)}


def failure_line(
    number: int, function: str, group: tuple[str, str], style: Style | None, failure: ItemFailure
) -> Line:
    """A failure of a map. The line is of use even if the summary has yet to list that map."""
    place = {"map": number, "function": function, "group": group, "style": style}
    return {"kind": "failure", **place, **failure_fields(failure)}


def document(report: Report) -> Line:
    """A report as plain data, with each failure in its map and its group."""
    fields = {"format": FORMAT, **_plain(report)}
    for each, plain in zip(report.maps, fields["maps"], strict=True):
        for group, plain_group in zip(each.errors, plain["errors"], strict=True):
            plain_group["failures"] = [
                failure_fields(failure) | _json_value(failure.item) for failure in group.failures
            ]
        timed = plain["slowest"] + plain["running"]
        for slow, plain_slow in zip(each.slowest + each.running, timed, strict=True):
            plain_slow |= _json_value(slow.item)
    return fields


def _json_value(item: Any) -> Line:
    """The item itself under ``value``, if JSON can hold it."""
    if item_fields(item)["literal"]:
        with contextlib.suppress(TypeError, ValueError):
            return {"value": json.loads(json.dumps(item, default=os.fspath, allow_nan=False))}
    return {}


def _plain(value: Any) -> Any:
    """A value of a report as JSON can hold it, without any list of failures."""
    if isinstance(value, Words):
        return shlex.join(value)
    if isinstance(value, Variables):
        return dict.fromkeys(value, "...")  # The values may be secret.
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items() if key != "failures"}
    if isinstance(value, SlowItem):
        return vars(value) | item_fields(value.item)
    if isinstance(value, Resources):
        return {name: _plain(part) for name, part in vars(value).items() if part is not None}
    return _plain(vars(value)) if hasattr(value, "__dataclass_fields__") else value


def _resources(fields: Line) -> Resources:
    kinds: dict[str, Callable[[Any], Any]] = {"duration": Duration, "launcher": _resources}
    kinds |= dict.fromkeys(("memory", "disk", "shared_memory"), Size)
    typed = {name: kind(fields[name]) for name, kind in kinds.items() if name in fields}
    return from_fields(Resources, fields, **typed)


def _use(line: Line) -> ResourceUse:
    return from_fields(ResourceUse, line, asked=_resources(line["asked"]))


def _map(line: Line) -> MapReport:
    errors = tuple(from_fields(ErrorGroup, group) for group in line["errors"])
    slowest, running = (
        tuple(from_fields(SlowItem, slow, item=item_from(slow)) for slow in line.get(key, ()))
        for key in ("slowest", "running")
    )
    return from_fields(MapReport, line, errors=errors, slowest=slowest, running=running)


def _failure(line: Line) -> tuple[MapReport, tuple[str, str], ItemFailure]:
    kind, place = line["group"]
    return MapReport(int(line["map"]), line["function"]), (kind, place), failure_from(line)


_READERS: dict[str, Callable[[Line], Any]] = {
    "map": _map,
    "failure": _failure,
    "usage": _use,
    "job_usage": lambda line: (line["job"], _use(line)),
    "job": lambda line: from_fields(Job, line, resources=_resources(line["resources"])),
    "escalation": lambda line: Escalation(
        line["index"], Size(line["memory"]), Size(line["new_memory"])
    ),
    "site": lambda line: from_fields(SiteStatus, line, left_out=tuple(line["left_out"])),
    "stretch": lambda line: from_fields(Stretch, line),
}


def _with_failures(
    maps: list[MapReport], failures: list[tuple[MapReport, tuple[str, str], ItemFailure]]
) -> list[MapReport]:
    """Put each failure in its map. The last of a killed run may be newer than the counts."""
    by_number = {each.number: each for each in maps}
    listed: defaultdict[int, defaultdict[tuple[str, str], list[ItemFailure]]]
    listed = defaultdict(lambda: defaultdict(list))
    for outline, group, failure in failures:
        by_number.setdefault(outline.number, outline)
        listed[outline.number][group].append(failure)
    for number, groups in listed.items():
        each = by_number[number]
        counts = Counter({(group.type, group.place): group.count for group in each.errors})
        counts |= Counter({group: len(members) for group, members in groups.items()})
        errors = tuple(ErrorGroup(*key, n, tuple(groups[key])) for key, n in counts.most_common())
        failed = max(each.failed, counts.total())
        by_number[number] = dataclasses.replace(each, errors=errors, failed=failed)
    return [by_number[number] for number in sorted(by_number)]
