"""A pool or cluster as HTML: its size, its progress, its jobs and the logs of those that failed."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence

from drmaapool.jobs.job import FINAL_STATES, Job
from drmaapool.notebook.markup import Html, card, join, plural, row, state, tag
from drmaapool.notebook.view import View
from drmaapool.pool.report import Report
from drmaapool.status import MapStatus, Status, describe_pace
from drmaapool.units import format_duration, format_size, rough_time

_STATES = ("running", "pending", "unknown", "failed", "cancelled", "done")
_REASONS = 4
_NAMES = 3
_MAPS = 8


def page(view: View, link: str = "") -> Html:
    logs = (
        tag("details", tag("summary", log_title(job)), log(job, text)) for job, text in view.logs
    )
    return card(*parts(view), *logs, tag("div.part", dashboard(link)) if link else "")


def dashboard(link: str) -> Html:
    return tag("a", "Open the dashboard", href=link, target="_blank", title=link)


def parts(view: View) -> list[Html]:
    """All but the logs, in separate parts, so that redrawing one keeps a selection in another."""
    jobs = job_table(view.status.jobs) if view.status.jobs else _no_jobs(view)
    return [_head(view), _progress(view), jobs, join(tag("div.notice", p) for p in _problems(view))]


def log_title(job: Job) -> str:
    return f"Log of failed job {job.id}"


def log(job: Job, text: str) -> Html:
    if not text:
        return tag("div.dim", "It wrote nothing.")
    return join([tag("pre", text), tag("div.code.dim.clip", job.log, title=job.log)])


def bar(counts: MapStatus, jobs: str) -> Html:
    """One map's progress, with a line on the jobs."""
    return card(tag("div.grid.maps", _map_row(counts), tag("div.wide.dim", jobs) if jobs else ""))


def job_table(jobs: Sequence[Job]) -> Html:
    """One line for each site, state and reason, however many jobs there are."""
    groups: dict[tuple[str, str], dict[str, list[Job]]] = {
        (site, name): defaultdict(list)
        for site in dict.fromkeys(job.site for job in jobs)
        for name in _STATES
    }
    for job in jobs:
        groups[job.site, job.state][job.reason].append(job)
    rows = []
    for (_, name), by_reason in groups.items():
        ranked = sorted(by_reason.items(), key=lambda pair: -len(pair[1]))
        if len(ranked) > _REASONS:
            rest = [job for _, group in ranked[_REASONS - 1 :] for job in group]
            ranked[_REASONS - 1 :] = [("for other reasons", rest)]
        rows += [_job_row(name, reason, group) for reason, group in ranked]
    return tag("div.part.grid.jobs", *rows)


def item_counts(report: Report | Status) -> Html:
    counts = [f"{plural(report.done, 'item')} done"]
    if report.failed:
        counts += [" · ", tag("span.bad", f"{report.failed:,} failed")]
    if report.retried:
        counts.append(f" · {report.retried:,} retried")
    return join(counts)


def _head(view: View) -> Html:
    status, needs = view.status, view.status.resources
    facts = [
        status.backend,
        needs.queue,
        needs.cpus and plural(needs.cpus, "CPU"),
        needs.memory and format_size(needs.memory),
        needs.gpus and plural(needs.gpus, "GPU"),
        status.walltime and format_duration(status.walltime),
    ]
    return tag(
        "div.head",
        tag("b", view.kind),
        " ",
        tag("span.dim", " · ".join(str(fact) for fact in facts if fact)),
        " ",
        tag("span.end", *_size(status)),
    )


def _size(status: Status) -> list[str]:
    if status.state == "closed":
        return ["closed"]
    least, most = status.min_workers, status.size
    if status.state == "closing":
        aim = "closing"
    elif least == most:
        aim = f"scaled to {least:,}"
    elif math.isinf(most):
        aim = f"adapts from {least:,} up"
    else:
        aim = f"adapts from {least:,} to {most:,.0f}"
    return [plural(status.workers, "worker"), tag("span.dim", f" · {aim}")]


def _progress(view: View) -> Html:
    rows = [_map_row(each) for each in view.maps[:_MAPS]]
    if len(view.maps) > _MAPS:
        rows.append(tag("div.wide.dim", f"and {plural(len(view.maps) - _MAPS, 'more map')}"))
    listed = sum(each.done - each.restored - each.skipped for each in view.maps)
    if view.status.done + view.status.failed > listed:
        rows.append(tag("div.wide", tag("span.dim", "In all: "), item_counts(view.status)))
    return tag("div.part.grid.maps", *rows) if rows else Html()


def _map_row(counts: MapStatus) -> Html:
    live, done, failed, total = counts.active, counts.done, counts.failed, counts.total
    whole = total or (0 if live else done)
    shares = {"active" if live else "past": max(0, done - failed), "failed": failed}
    bar = [tag(f"span.{k}", style=f"width:{n / whole:.1%}") for k, n in shares.items() if whole]
    count = f"{done:,}" if total is None else f"{done:,} of {total:,}"
    if live:
        outlook = " · ".join(describe_pace(counts.rate, counts.seconds_left))
    else:
        outlook = "refused" if counts.refusal else "done" if done == total else "stopped"
    return row(
        tag("span.code.clip", counts.function, " "),
        tag("span.bar", *bar),
        tag("span.number", count, tag("span.bad", f" · {failed:,} failed") if failed else "", " "),
        tag("span.number.dim", outlook),
    )


def _problems(view: View) -> list[str]:
    """Obstacles to new jobs, or else why the latest map could have none."""
    refusals = [each.refusal for each in view.status.maps[-1:] if each.refusal]
    return list(view.status.problems) or refusals


def _no_jobs(view: View) -> Html:
    waiting = view.is_pool and view.status.state == "open"
    return tag("div.part.dim", "Jobs are submitted when there is work." if waiting else "No jobs.")


def _job_row(name: str, reason: str, jobs: list[Job]) -> Html:
    hosts = list(dict.fromkeys(job.host for job in jobs if job.host))
    detail = [] if reason == f"was {name}" else [reason]
    if name == "running" and hosts:
        detail.append(tag("span.dim", f" on {_some(hosts)}"))
    elif name not in ("running", *FINAL_STATES):
        waited = rough_time(max(0, time.time() - min(job.submitted for job in jobs)))
        detail.append(tag("span.dim", f"{' · ' if reason else ''}waiting for {waited}"))
    return row(
        state(name, f"{len(jobs):,} {name}" + (f" at {jobs[0].site}" if jobs[0].site else "")),
        tag("span", *detail, " "),
        tag("span.code.dim.number.clip", _some([job.id for job in jobs])),
    )


def _some(names: list[str]) -> str:
    if len(names) <= _NAMES:
        return ", ".join(names)
    return f"{', '.join(names[: _NAMES - 1])} and {len(names) - _NAMES + 1:,} more"
