"""Which items a worker may take next."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from drmaapool.needs import Resources
from drmaapool.pool.hosts import HostHealth
from drmaapool.pool.seats import Post, Seat
from drmaapool.pool.spans import History, Span
from drmaapool.pool.work import Work

# Only for items this short is the trip to the driver between batches worth hiding.
_SHORT_ITEM = 0.05


class Placement:
    """One pass over the workers that have room.

    Attributes:
        starving: Whether a worker that could have run something found nothing.
    """

    def __init__(
        self,
        posts: Collection[Post],
        health: HostHealth,
        ceiling: int,
        capacity: tuple[int, int] | None,
        now: float,
    ) -> None:
        self.starving = False
        self._health = health
        self._ceiling = ceiling
        self._capacity = capacity
        self._now = now
        self._busy = [seat for post in posts for seat in post.seats if seat.flights]
        self._open = [post for post in posts if not post.draining]
        self._hosts: defaultdict[Resources, set[str]] = defaultdict(set)
        self._workers: Counter[Resources] = Counter()
        self._idle: Counter[Resources] = Counter()
        for post in self._open:
            post.too_short = False
            self._hosts[post.shape].add(post.host)
            self._workers[post.shape] += len(post.seats)
            self._idle[post.shape] += sum(not seat.flights for seat in post.seats)

    def idle_seats(self) -> Iterator[Seat]:
        """The workers that may start a batch. The caller gives each one, or leaves it idle."""
        for post in self._open:
            for seat in post.seats:
                if seat.flights or len(self._busy) >= self._ceiling or not self._may_start(post):
                    continue
                yield seat
                self._idle[post.shape] -= 1
                if seat.flights:
                    self._busy.append(seat)
                else:
                    self.starving = True

    def seats_to_top_up(self) -> Iterator[Seat]:
        """The workers that should have their next batch at hand."""
        for seat in self._busy:
            flight, post = seat.flights[0], seat.post
            seconds = flight.work.sizer.seconds
            if (
                len(seat.flights) == 1
                and seconds is not None
                and seconds < _SHORT_ITEM
                and not (flight.overdue or flight.span.history.alone or post.draining)
                and not self._suspect(post)
                # With one worker, calls run in the order made.
                and not (self._ceiling == 1 and flight.work.style == "call")
            ):
                yield seat

    def take(self, work: Work, seat: Seat) -> Span | None:
        post, sizer = seat.post, work.sizer
        backlog = work.backlogs.get(post.shape)
        if not backlog or work.over:
            return None
        workers = min(self._ceiling, self._workers[post.shape])
        size = sizer.size(len(backlog), workers, min(workers, self._idle[post.shape]))
        left = post.entry.time_left(self._now)
        if sizer.seconds and left < 2 * size * sizer.seconds:
            size = max(1, int(left / (2 * sizer.seconds)))
        if self._suspect(post):
            size = 1
        return backlog.take(size, lambda history: self._accepts(seat, work, history, left))

    def _suspect(self, post: Post) -> bool:
        return self._health.suspect(post.host, self._hosts[post.shape])

    def _may_start(self, post: Post) -> bool:
        if any(flight.span.history.alone for flight in post.flights):
            return False
        if self._suspect(post) and self._health.resting(post.host, self._now):
            return False
        if self._capacity is None or not self._busy:
            return True
        needs = [machine_share(seat.post.shape) for seat in self._busy]
        needs.append(machine_share(post.shape))
        return all(sum(need[i] for need in needs) <= self._capacity[i] for i in (0, 1))

    def _accepts(self, seat: Seat, work: Work, history: History, left: float) -> bool:
        post = seat.post
        if history.alone and post.busy:
            return False
        if post.host in history.failed_on and self._hosts[post.shape] - history.failed_on:
            return False
        if history.duration and (seat.flights or not post.entry.limit_known):
            return False
        if history.duration:
            fits = history.duration <= left
        else:
            # A guess must not keep an item from the best that any job can offer.
            likely = not history.outlived and work.sizer.longest < left
            fits = likely or left == float("inf") or seat.fresh(self._now)
        post.too_short |= not fits and not seat.flights
        return fits


def machine_share(shape: Resources) -> tuple[int, int]:
    """The CPUs and memory that one call says it takes."""
    ranks, launcher = shape.ranks or 1, shape.launcher or Resources()
    cpus = (shape.cpus or (1 if shape.ranks else 0)) * ranks + (launcher.cpus or 0)
    return cpus, (shape.memory or 0) * ranks + (launcher.memory or 0)
