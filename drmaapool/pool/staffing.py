"""How many jobs of each shape a pool wants, and which of them it lets go."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from drmaapool.cluster.fleet import Fleet
from drmaapool.needs import Resources
from drmaapool.pool.placement import machine_share
from drmaapool.pool.seats import Post
from drmaapool.units import format_size

# A place in the queue is kept through a lull this long.
_LULL = 30.0


def share_out(asked: Mapping[Resources, int], budget: int) -> dict[Resources, int]:
    """Give each shape what it asks for or, failing that, an equal share; the first get the odd."""
    given = dict.fromkeys(asked, 0)
    while budget and (short := [shape for shape in asked if given[shape] < asked[shape]]):
        each = max(1, budget // len(short))
        for shape in short:
            more = min(each, budget, asked[shape] - given[shape])
            given[shape] += more
            budget -= more
    return given


def _may_stay(
    given: Mapping[Resources, int], posts: Mapping[Resources, list[Post]], spare: int
) -> Counter[Resources]:
    """Add the places that nobody asks for to each shape's share, for busy jobs before idle ones."""
    allowed = Counter(given)
    busy = {shape: sum(post.busy for post in own) for shape, own in posts.items()}
    for present in (busy, {shape: len(own) for shape, own in posts.items()}):
        extra = share_out({shape: n - allowed[shape] for shape, n in present.items()}, spare)
        allowed.update(extra)
        spare -= sum(extra.values())
    return allowed


class Staffing:
    """Turns waiting and running items into wishes for the ledger.

    Attributes:
        floor: How many workers of the pool's own shape are kept without work.
        ceiling: The most workers at once.
    """

    def __init__(self, fleet: Fleet, ceiling: int) -> None:
        self.floor = 0
        self.ceiling = ceiling
        self.capacity = fleet.backend.capacity()
        self._fleet = fleet
        self._peaks: dict[Resources, tuple[int, float]] = {}
        self._wishes: dict[Resources, tuple[int, int]] = {}
        self._oversized: set[Resources] = set()

    def update(
        self, waiting: Counter[Resources], posts: Collection[Post], now: float
    ) -> list[tuple[Post, str]]:
        """Tell the ledger what is wanted. Return the jobs to dismiss, each with the reason."""
        fleet = self._fleet
        items = Counter(waiting)
        by_shape: defaultdict[Resources, list[Post]] = defaultdict(list)
        for post in posts:
            if waiting[post.shape] and self._due_for_relief(post, now):
                with fleet.changing():
                    post.entry.expiring = True
            if not post.entry.expiring:
                by_shape[post.shape].append(post)
                items[post.shape] += sum(len(f.span) - f.settled for f in post.flights)
        items[fleet.shape] = max(items[fleet.shape], self.floor)
        with fleet.reading() as ledger:
            active = Counter(entry.shape for entry in ledger.open.values() if entry.active)
        # Shapes that have jobs come first, so that a full pool does not swap them back and forth.
        asked = {shape: self._jobs_for(shape, items[shape]) for shape in [*active, *items]}
        budget = fleet.blueprint.most_jobs(self.ceiling)
        given = share_out(asked, budget)
        room = budget - active.total()
        short = sum(max(0, given[shape] - active[shape]) for shape in given)
        # In an allocation a job may need several nodes, so all that are spare make way.
        in_allocation = fleet.blueprint.room is not None
        crowded = short > (0 if in_allocation else room)
        allowed = _may_stay(given, by_shape, 0 if in_allocation else budget - sum(given.values()))
        leaving = [(post, why) for post in posts if (why := self._spent(post, now))]
        for shape in {**self._wishes, **given}:
            jobs = given.get(shape, 0)
            want = min(jobs, active[shape] + max(0, room))
            room -= max(0, want - active[shape])
            keep, most = self._recent_peak(shape, jobs, now), allowed[shape] if crowded else None
            self._wish(shape, want, keep if most is None else min(keep, most))
            leaving += self._surplus(by_shape[shape], jobs, most, now)
        return leaving

    def start_over(self, shape: Resources) -> None:
        """Forget that jobs of this shape have failed, and want none until there is new work."""
        self._wishes.pop(shape, None)
        with self._fleet.changing() as ledger:
            ledger.want(shape, 0, 0)
            ledger.forgive(shape)

    def _jobs_for(self, shape: Resources, items: int) -> int:
        workers = min(items, self.ceiling)
        if self.capacity and workers:
            pairs = zip(self.capacity, machine_share(shape), strict=True)
            fitting = min((have // need for have, need in pairs if need), default=workers)
            workers = min(workers, max(1, fitting))
            if not fitting and shape not in self._oversized:
                self._oversized.add(shape)
                self._fleet.journal.warning(
                    f"{shape} is more than this machine has ({self.capacity[0]} CPUs, "
                    f"{format_size(self.capacity[1])}). Such calls run one at a time."
                )
        return self._fleet.blueprint.jobs_for(shape, workers)

    def _recent_peak(self, shape: Resources, jobs: int, now: float) -> int:
        peak, when = self._peaks.get(shape, (0, now))
        if jobs >= peak or now - when > min(_LULL, self._fleet.options.idle_timeout):
            peak, when = self._peaks[shape] = jobs, now
        return peak

    def _wish(self, shape: Resources, want: int, keep: int) -> None:
        if self._wishes.get(shape, (0, 0)) != (want, keep):
            self._wishes[shape] = want, keep
            with self._fleet.changing() as ledger:
                ledger.want(shape, want, keep)

    def _surplus(
        self, posts: list[Post], jobs: int, most: int | None, now: float
    ) -> list[tuple[Post, str]]:
        """Jobs beyond ``most`` go as soon as they can, and those beyond ``jobs`` once idle."""
        leaving = []
        posts = sorted(posts, key=lambda post: (post.busy, not post.draining, post.idle_since))
        for rank, post in enumerate(posts):
            surplus = rank < len(posts) - jobs
            post.draining = most is not None and rank < len(posts) - most
            if surplus and not post.busy:
                if post.draining:
                    leaving.append((post, "its place is needed"))
                elif now - post.idle_since >= self._fleet.options.idle_timeout:
                    leaving.append((post, "it was idle"))
        return leaving

    def _due_for_relief(self, post: Post, now: float) -> bool:
        """Whether a replacement submitted now would arrive about when the job stops working."""
        entry = post.entry
        if entry.expiring or entry.limit is None or not post.busy:
            return False
        flight = post.flights[0]
        need = flight.span.history.duration or flight.work.sizer.longest
        useful_for = max(entry.time_left(now) - need, flight.began + need - now)
        queue_time = post.joined - entry.submitted
        return post.too_short or useful_for < min(entry.limit / 4, max(5.0, 1.5 * queue_time))

    def _spent(self, post: Post, now: float) -> str | None:
        entry = post.entry
        if post.busy:
            return None
        if entry.expiring and post.draining:
            return "it was drained"
        if post.too_short or entry.expiring or entry.time_left(now) <= 0:
            return "its walltime is nearly over"
        return None
