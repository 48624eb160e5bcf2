"""A report as HTML."""

from __future__ import annotations

import reprlib

from drmaapool.notebook.markup import Html, card, plural, row, tag
from drmaapool.notebook.overview import item_counts, job_table
from drmaapool.notebook.timeline import timeline
from drmaapool.pool.report import (
    MEASURABLE_SECONDS,
    ItemFailure,
    Report,
    ResourceUse,
    describe_sites,
)
from drmaapool.protocol.packing import describe
from drmaapool.units import format_size

_FAILURES = 10
_ERROR_LENGTH = 300


def page(report: Report) -> Html:
    parts = [tag("div.head", tag("b", "Report"), " ", tag("span.end", item_counts(report)))]
    if report.jobs:
        parts += [timeline(report.jobs, report.timeline), job_table(report.jobs)]
    if report.failures:
        rows = [_failure(failure) for failure in report.failures[:_FAILURES]]
        if report.failed > len(rows):
            rows.append(tag("div.wide.dim", f"and {report.failed - len(rows):,} more"))
        parts.append(tag("div.part.grid.failures", *rows))
    notes = [*describe_sites(report), *_escalations(report), *map(_use, report.usage)]
    if notes:
        parts.append(tag("div.part", *(tag("div", note) for note in notes)))
    return card(*parts)


def _failure(failure: ItemFailure) -> Html:
    error = describe(failure.error).partition("\n")[0]
    return row(
        tag("span.bad", f"Item {failure.index} "),
        tag("span.code.clip", f"({reprlib.repr(failure.item)}) "),
        tag("span", error[:_ERROR_LENGTH], "… " if len(error) > _ERROR_LENGTH else " "),
        tag("span.dim.number", f"{failure.job} on {failure.host}" if failure.job else ""),
    )


def _escalations(report: Report) -> list[str]:
    steps = [(step.memory, step.new_memory) for step in report.escalations]
    return [
        f"{plural(steps.count((had, got)), 'item')} ran out of {format_size(had)} "
        f"and got {format_size(got)}."
        for had, got in dict.fromkeys(steps)
    ]


def _use(use: ResourceUse) -> str:
    asked = f" of its {format_size(use.asked.memory)}" if use.asked.memory else ""
    text = f"A worker used up to {use.peak_memory / 1024**2:,.0f}MB{asked}"
    if use.busy_seconds >= MEASURABLE_SECONDS:
        text += f", and {use.cpus:.2f} of {plural(use.asked.cpus or 1, 'CPU')} while busy"
    return f"{text}."
