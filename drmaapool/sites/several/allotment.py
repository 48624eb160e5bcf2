"""How much of a pool's ceiling each site may ask for. No I/O, and no state.

The jobs that have connected get their part first, wherever they are. What is left is asked of
every site at once, so each job that starts lowers what the others may keep queued.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from drmaapool.jobs.scaling import JobLoad, Need, share_out
from drmaapool.needs import Resources


class Offer(NamedTuple):
    """What a site could give.

    Attributes:
        most: The most workers in all.
        shapes: For each of the pool's shapes that it takes, its own, and the most workers of that.
    """

    most: int
    shapes: Mapping[Resources, tuple[Resources, int]]


class UsableJob(NamedTuple):
    """A connected job, and those of the pool's shapes that it can run."""

    site: str
    workers: int
    shapes: Sequence[Resources]
    load: JobLoad


class Allotment(NamedTuple):
    """What a site's ``scale`` is told, in its own shapes."""

    needs: dict[Resources, Need]
    ceiling: int


def allot(
    needs: Mapping[Resources, Need],
    ceiling: int,
    offers: Mapping[str, Offer],
    jobs: Iterable[UsableJob],
) -> dict[str, Allotment]:
    """If ``jobs`` are too many, the idle ones lose their part first, and then the last."""
    jobs = sorted(jobs, key=lambda job: not job.load.busy)
    missing = share_out(_wanted(needs, offers, jobs), ceiling)
    unclaimed = ceiling - sum(missing.values())
    held: Counter[str] = Counter()
    by_shape: Counter[tuple[str, Resources]] = Counter()
    for job in jobs:
        workers = min(job.workers, offers[job.site].most - held[job.site])
        for shape in job.shapes:
            taken = min(workers, missing[shape])
            missing[shape] -= taken
            by_shape[job.site, shape] += taken
            held[job.site] += taken
            workers -= taken
        kept = min(workers, unclaimed)
        unclaimed -= kept
        held[job.site] += kept
    allotments = {}
    for site, offer in offers.items():
        own: dict[Resources, Need] = {}
        for shape, (own_shape, fitting) in offer.shapes.items():
            need, before = needs[shape], own.get(own_shape, Need(0, 0, 0))
            most = min(fitting, before.most + by_shape[site, shape] + missing[shape])
            own[own_shape] = Need(before.waiting + need.waiting, before.fewest + need.fewest, most)
        # With what nobody claims, a site keeps its queued jobs through a lull.
        room = held[site] + sum(missing[shape] for shape in offer.shapes) + unclaimed
        allotments[site] = Allotment(own, min(offer.most, room))
    return allotments


def _wanted(
    needs: Mapping[Resources, Need], offers: Mapping[str, Offer], jobs: Iterable[UsableJob]
) -> dict[Resources, int]:
    """The workers that each shape could use and have."""
    at_work: Counter[Resources] = Counter()
    for job in jobs:
        if job.shapes:
            at_work[max(job.shapes, key=lambda shape: needs[shape].waiting)] += job.load.workers
    wanted = {}
    for shape, need in needs.items():
        possible = sum(offer.shapes[shape][1] for offer in offers.values() if shape in offer.shapes)
        wanted[shape] = min(need.most, possible, max(need.fewest, need.waiting + at_work[shape]))
    return wanted
