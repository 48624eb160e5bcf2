"""The picture in a report: a lane for each job, with its wait, its life and its workers' work."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from drmaapool.jobs.job import Job
from drmaapool.notebook.markup import Html, join, plural, tag
from drmaapool.pool.report import Stretch
from drmaapool.units import format_duration, rough_time

_WIDTH = 1000
_LANE = 20
_MOST_LANES = 160
_MOST_NAMED = 24
_HEIGHT = _LANE * _MOST_NAMED
_FUNCTIONS = ("#3d84d6", "#2fa89a", "#9a72d0", "#d577ab", "#87a63c")
_OTHER = "#8d949c"
_QUEUED = "#dba032"
_IDLE = "rgba(128,128,128,.25)"
_FAILED = "#dd5b52"
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


@dataclass(frozen=True)
class _Scale:
    """From seconds since the epoch to the picture's own units."""

    start: float
    end: float

    def x(self, when: float) -> int:
        return round(_WIDTH * min(1, max(0, (when - self.start) / (self.end - self.start))))

    def span(self, start: float, end: float) -> tuple[int, int]:
        """Never empty, so that the shortest call still shows."""
        left = min(self.x(start), _WIDTH - 2)
        return left, max(self.x(end), left + 2)

    def ticks(self) -> range:
        length = self.end - self.start
        step = next((s for s in _STEPS if length / s <= 7), 86400 * (int(length / 86400 / 7) + 1))
        return range(0, int(length * 0.95) + 1, step)


def timeline(jobs: Sequence[Job], stretches: Sequence[Stretch]) -> Html:
    """Draw at least one job. The picture's size has a bound, whatever the number of jobs."""
    start = min(job.submitted for job in jobs)
    scale = _Scale(start, max(start + 1, *(job.ended or time.time() for job in jobs)))
    count = min(len(jobs), _MOST_LANES)
    shown = [jobs[lane * len(jobs) // count] for lane in range(count)]
    lane = min(_LANE, _HEIGHT // count)
    functions = list(dict.fromkeys(stretch.function for stretch in stretches))
    colours = dict(zip(functions, _FUNCTIONS, strict=False))
    work = defaultdict(list)
    for stretch in stretches:
        work[stretch.job].append(stretch)

    height = lane * count
    lines = [(x := scale.x(start + tick), x + 1) for tick in scale.ticks()]
    picture = tag(
        "svg",
        _bars(_IDLE, lines, 0, height),
        *(_lane(job, work[job.id], colours, scale, i * lane, lane) for i, job in enumerate(shown)),
        viewBox=f"0 0 {_WIDTH} {height}",
        preserveAspectRatio="none",
        style=f"height:{height}px",
        role="img",
        **{"aria-label": f"Timeline of {plural(len(jobs), 'job')}"},
    )
    legend = [("queued", _QUEUED), ("starting or idle", _IDLE), *colours.items()]
    if len(functions) > len(colours):
        legend.append(("other functions", _OTHER))
    if any(job.state == "failed" for job in shown):
        legend.append(("job failed", _FAILED))
    keys = (tag("span", tag("span.dot", style=f"background:{c}"), name, " ") for name, c in legend)
    return tag(
        "div.part",
        tag("div.timeline", _names(shown, len(jobs)), picture, _axis(scale)),
        tag("div.legend", *keys),
    )


def _names(shown: list[Job], total: int) -> Html:
    if total > _MOST_NAMED:
        sample = f"{len(shown)} of " if len(shown) < total else ""
        return tag("div.dim", sample, plural(total, "job"))
    style = f"line-height:{_LANE}px"
    return tag("div", *(tag("div.code.dim.clip", job.id, style=style) for job in shown))


def _axis(scale: _Scale) -> Html:
    labels = (
        tag("span", format_duration(tick), " ", style=f"left:{scale.x(scale.start + tick) / 10}%")
        for tick in scale.ticks()
    )
    return tag("div.axis.dim", *labels)


def _lane(
    job: Job, work: list[Stretch], colours: dict[str, str], scale: _Scale, top: float, height: float
) -> Html:
    top, height = top + 0.15 * height, 0.7 * height
    end = job.ended or scale.end
    wait = scale.span(job.submitted, job.started or end)
    shapes = [_bars(_QUEUED, [wait], top + 0.4 * height, max(1, 0.2 * height))]
    if job.started:
        shapes.append(_bars(_IDLE, [scale.span(job.started, end)], top, height))
    spans = defaultdict(list)
    for stretch in work:
        colour = colours.get(stretch.function, _OTHER)
        spans[stretch.worker, colour].append(scale.span(stretch.start, stretch.end))
    share = height / job.workers
    shapes += [_bars(c, runs, top + worker * share, share) for (worker, c), runs in spans.items()]
    if job.state == "failed":
        right = max(6, scale.x(end))
        shapes.append(_bars(_FAILED, [(right - 6, right)], top, height))
    return tag("g", tag("title", _caption(job, work, end)), join(shapes))


def _caption(job: Job, work: list[Stretch], end: float) -> str:
    items: Counter[str] = Counter()
    for stretch in work:
        items[stretch.function] += stretch.items
    where = f" on {job.host}" if job.host else ""
    lines = [
        f"Job {job.id}{where}: {job.state}" + (f" ({job.reason})" if job.reason else ""),
        f"queued for {rough_time(max(0, (job.started or end) - job.submitted))}",
        *(f"{name}: {plural(n, 'item')}" for name, n in items.most_common(len(_FUNCTIONS))),
    ]
    return "\n".join(lines)


def _bars(colour: str, spans: list[tuple[int, int]], top: float, height: float) -> Html:
    merged: list[list[int]] = []
    for left, right in sorted(spans):
        if merged and left <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], right)
        else:
            merged.append([left, right])
    outline = "".join(f"M{left} {top:.2f}H{right}v{height:.2f}H{left}z" for left, right in merged)
    return tag("path", d=outline, fill=colour)
