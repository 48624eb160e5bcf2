"""A pool or cluster as HTML: its size, its progress, its jobs and the logs of those that failed."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence

from drmaapool.cluster.job import FINAL_STATES, Job
from drmaapool.notebook.markup import Html, card, join, plural, rough_time, row, state, tag
from drmaapool.notebook.subject import MapView, View
from drmaapool.pool.report import Report
from drmaapool.units import format_duration, format_size

_STATES = ("running", "pending", "unknown", "failed", "cancelled", "done")
_REASONS = 4
_NAMES = 3
_MAPS = 8


def page(view: View, link: str = "") -> Html:
    return card(*parts(view), tag("div.part", dashboard(link)) if link else "")


def dashboard(link: str) -> Html:
    return tag("a", "Open the dashboard", href=link, target="_blank", title=link)


def parts(view: View) -> list[Html]:
    """The pieces, apart, so that a change in one leaves a selection or an open log in another."""
    problems = join(tag("div.notice", problem) for problem in view.problems)
    jobs = job_table(view.jobs) if view.jobs else _no_jobs(view)
    return [_head(view), _progress(view), join([jobs, problems]), _logs(view)]


def job_table(jobs: Sequence[Job]) -> Html:
    """One line for each state and reason, however many jobs there are."""
    groups: dict[str, dict[str, list[Job]]] = {name: defaultdict(list) for name in _STATES}
    for job in jobs:
        groups[job.state][job.reason].append(job)
    rows = []
    for name, by_reason in groups.items():
        ranked = sorted(by_reason.items(), key=lambda pair: -len(pair[1]))
        if len(ranked) > _REASONS:
            rest = [job for _, group in ranked[_REASONS - 1 :] for job in group]
            ranked[_REASONS - 1 :] = [("for other reasons", rest)]
        rows += [_job_row(name, reason, group) for reason, group in ranked]
    return tag("div.part.grid.jobs", *rows)


def item_counts(report: Report) -> Html:
    counts = [f"{plural(report.done, 'item')} done"]
    if report.failed:
        counts += [" · ", tag("span.bad", f"{report.failed:,} failed")]
    if report.retried:
        counts.append(f" · {report.retried:,} retried")
    return join(counts)


def _head(view: View) -> Html:
    options = view.options
    facts = [
        view.backend,
        options.queue,
        options.cpus and plural(options.cpus, "CPU"),
        options.memory and format_size(options.memory),
        options.gpus and plural(options.gpus, "GPU"),
        options.walltime and format_duration(options.walltime),
    ]
    return tag(
        "div.head",
        tag("b", view.kind),
        " ",
        tag("span.dim", " · ".join(str(fact) for fact in facts if fact)),
        " ",
        tag("span.end", *_size(view)),
    )


def _size(view: View) -> list[str]:
    if view.phase == "closed":
        return ["closed"]
    least, most = view.bounds
    if view.phase == "closing":
        aim = "closing"
    elif least == most:
        aim = f"scaled to {least:,}"
    elif math.isinf(most):
        aim = f"adapts from {least:,} up"
    else:
        aim = f"adapts from {least:,} to {most:,.0f}"
    return [plural(view.workers, "worker"), tag("span.dim", f" · {aim}")]


def _progress(view: View) -> Html:
    rows = [_map_row(each) for each in view.maps[:_MAPS]]
    if len(view.maps) > _MAPS:
        rows.append(tag("div.wide.dim", f"and {plural(len(view.maps) - _MAPS, 'more map')}"))
    report = view.report
    listed = sum(each.tally.done - each.tally.restored for each in view.maps)
    if report and report.done + report.failed > listed:
        rows.append(tag("div.wide", tag("span.dim", "In all: "), item_counts(report)))
    return tag("div.part.grid.maps", *rows) if rows else Html()


def _map_row(work: MapView) -> Html:
    tally, live = work.tally, work.live
    done, failed, total = tally.done, tally.failed, tally.total
    whole = total or (0 if live else done)
    shares = {"active" if live else "past": max(0, done - failed), "failed": failed}
    bar = [tag(f"span.{k}", style=f"width:{n / whole:.1%}") for k, n in shares.items() if whole]
    count = f"{done:,}" if total is None else f"{done:,} of {total:,}"
    if live:
        outlook = "" if work.left is None else f"{rough_time(work.left)} left"
    else:
        outlook = "done" if done == total else "stopped"
    return row(
        tag("span.code.clip", tally.label, " "),
        tag("span.bar", *bar),
        tag("span.number", count, tag("span.bad", f" · {failed:,} failed") if failed else "", " "),
        tag("span.number.dim", outlook),
    )


def _no_jobs(view: View) -> Html:
    waiting = view.report is not None and view.phase == "open"
    return tag("div.part.dim", "Jobs are submitted when there is work." if waiting else "No jobs.")


def _job_row(name: str, reason: str, jobs: list[Job]) -> Html:
    hosts = list(dict.fromkeys(job.host for job in jobs if job.host))
    detail = [reason]
    if name == "running" and hosts:
        detail.append(tag("span.dim", f" on {_some(hosts)}"))
    elif name not in ("running", *FINAL_STATES):
        waited = rough_time(max(0, time.time() - min(job.submitted for job in jobs)))
        detail.append(tag("span.dim", f"{' · ' if reason else ''}waiting for {waited}"))
    return row(
        state(name, f"{len(jobs):,} {name}"),
        tag("span", *detail, " "),
        tag("span.code.dim.number.clip", _some([job.id for job in jobs])),
    )


def _some(names: list[str]) -> str:
    if len(names) <= _NAMES:
        return ", ".join(names)
    return f"{', '.join(names[: _NAMES - 1])} and {len(names) - _NAMES + 1:,} more"


def _logs(view: View) -> Html:
    return join(
        tag(
            "details",
            tag("summary", "Log of failed job ", tag("span.code", job.id)),
            tag("pre", text) if text else tag("div.dim", "It wrote nothing."),
            tag("div.code.dim.clip", job.log, title=job.log) if text else "",
        )
        for job, text in view.logs
    )
