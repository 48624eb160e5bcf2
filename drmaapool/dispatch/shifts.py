"""How many shifts each queue has, and when one makes way for another.

dask decides where a shift runs. It assigns one to a worker at once, whether or not that has room,
so there are never more shifts than workers. To give another queue a turn, a shift is ended first,
and the other's is submitted when dask has seen it end.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter

from drmaapool.dispatch.workers import Queue, Shift, State, Worker
from drmaapool.needs import Resources
from drmaapool.protocol.messages import EndShift
from drmaapool.sites.base import BaseSite

# dask is given no more shifts at once, so that its loop has time for batches in between.
_MOST_PENDING = 256
# An idle shift waits this many seconds for more items, so that they need not wait for dask.
_LINGER = 1.0
# A shift works at least this long before it makes way for another of the pool's queues.
_TURN = 0.1
# A shift works at least this long before it makes way for other people's tasks.
_SHARED_TURN = 0.5
# On a shared cluster a shift ends after this long in any case, for tasks that wait in the
# scheduler, where no worker sees them. It is longer on a large cluster, by so much a worker.
_LONGEST_SHARED, _LONGEST_PER_WORKER = 5.0, 0.01
# If no pending shift starts for this long, dask has put them behind others or on a frozen job.
_STUCK = 3.0
# A queue whose items were just refused takes no worker from another for this long.
_AFTER_REFUSAL = 1.0


class ShiftPlanner:
    """Keeps the shifts in line with the queues and the workers.

    Attributes:
        ceiling: The most workers that may be at work at once.
        room: How many shifts of each shape dask has room for.
        queues: Those that have items or shifts.
    """

    def __init__(self, site: BaseSite, ceiling: int) -> None:
        self.ceiling = ceiling
        self.room: Counter[Resources] = Counter()
        self.queues: dict[tuple[str, Resources], Queue] = {}
        self._site = site
        self._ids = itertools.count(1)
        self._shifts: dict[int, Shift] = {}
        self._placed: Counter[Resources] = Counter()
        self._states: Counter[State] = Counter()
        self._promised = 0
        self._short: list[Queue] = []
        self._due: list[Queue] = []
        self._last_start = -math.inf

    @property
    def all_working(self) -> bool:
        """Whether no shift waits for anything, so that a `tick` has nothing to end."""
        return not (self._states["pending"] or self._states["idle"])

    def queue(self, name: str, shape: Resources) -> Queue:
        queue = self.queues.get((name, shape))
        return queue or self.queues.setdefault((name, shape), Queue(name, shape))

    def plan(self, now: float) -> None:
        """Submit the shifts that there is work and room for, and end idle ones in their way."""
        due, self._due = Counter(self._due), []
        for queue, count in due.items():
            self._submit(
                queue, min(count, queue.shortfall(_MOST_PENDING), self._free(queue.shape)), now
            )
        short = {
            queue: count
            for queue in self.queues.values()
            if (count := queue.shortfall(_MOST_PENDING))
        }
        order = sorted(short, key=lambda queue: (queue.share, queue.submitted_at))
        # First an even part each, and then what is left to whoever can use it.
        for rivals in (len(order), 1) if len(order) > 1 else (1,):
            free = {queue: self._free(queue.shape) for queue in order}
            for queue in order:
                most = min(self._free(queue.shape), _MOST_PENDING - self._states["pending"])
                count = min(short[queue], math.ceil(free[queue] / rivals), most)
                short[queue] -= self._submit(queue, count, now)
        self._short = [
            queue
            for queue in order
            if short[queue] and not self._free(queue.shape) and self.room[queue.shape]
            if now - queue.refused_at > _AFTER_REFUSAL
        ]
        for queue in self._short if self._states["idle"] or self._states["refused"] else ():
            self._take_unused(queue, short[queue], now)

    def started(self, shift_id: int, worker: Worker, now: float) -> Shift | None:
        """dask has started a shift. Return it, unless it is no longer wanted."""
        shift = self._shifts.get(shift_id)
        if shift is None or shift.state != "pending" or not worker.job.reachable:
            self._site.send(worker.job.id, EndShift(shift_id))
            return None
        if worker.shift is not None:
            self.withdraw(worker.shift)
        shift.worker, worker.shift = worker, shift
        shift.began = self._last_start = now
        self.move(shift, "working", now)
        return shift

    def over(self, shift_id: int) -> Queue | None:
        """dask has seen a shift end, fail or be cancelled. Return its queue."""
        if shift := self._shifts.get(shift_id):
            self._remove(shift)
        return shift.queue if shift else None

    def withdraw(self, shift: Shift) -> None:
        """Forget a shift at once, and keep dask from starting it again."""
        self._remove(shift)
        self._site.withdraw_shift(shift.id)

    def withdraw_those_without_room(self) -> None:
        """A worker joins a shared cluster: let the shifts that went ahead of it be submitted anew.

        Which dask resources a shift must ask for is known only from what the workers declare.
        """
        for queue in self.queues.values() if self._site.shared else ():
            for shift in () if self.room[queue.shape] else list(queue.shifts["pending"]):
                self.withdraw(shift)

    def move(self, shift: Shift, state: State, now: float) -> None:
        if state != shift.state:
            del shift.queue.shifts[shift.state][shift]
            self._states[shift.state] -= 1
            shift.state, shift.since = state, now
            shift.queue.shifts[state][shift] = None
            self._states[state] += 1

    def make_way(self, shift: Shift, now: float) -> bool:
        """End a shift that is between batches, if its turn is over. Return whether it has ended."""
        if self._others_are_due(shift, now):
            self._end(shift, None, now)
        elif self._short and (successor := self._successor(shift, now)):
            self._end(shift, successor, now)
        return shift.state == "ending"

    def end_if_surplus(self, shift: Shift, now: float) -> bool:
        """End a shift that is about to take a batch, if a lower ceiling leaves no room for it."""
        if surplus := self._active() > self.ceiling:
            self._end(shift, None, now)
        return surplus

    def may_go_on(self, shift: Shift, now: float) -> bool:
        """True if nothing waits for the end of this working shift."""
        if self._successor(shift, math.inf) or self._active() > self.ceiling:
            return False
        return not self._others_are_due(shift, now)

    def may_resume(self) -> bool:
        """Whether a refused shift may go back to work."""
        return self._active() < self.ceiling

    def tick(self, now: float) -> None:
        """End the shifts that have been idle too long, and withdraw those that will not start."""
        placement = self._site.placement
        may_be_shared = self._site.shared or placement
        for key, queue in list(self.queues.items()):
            idle, pending = queue.shifts["idle"], queue.shifts["pending"]
            while idle and not queue.works and now - (first := next(iter(idle))).since > _LINGER:
                self._end(first, None, now)
            for shift in [*idle, *queue.shifts["refused"]] if may_be_shared else ():
                if self._others_are_due(shift, now):
                    self._end(shift, None, now)
            # On a shared cluster a shift waits its turn behind other people's tasks.
            if now - self._last_start > _STUCK and not (self._site.shared and queue.works):
                for shift in [each for each in pending if now - each.since > _STUCK]:
                    if not (placement and queue.works and placement.waits_its_turn(shift.id)):
                        queue.stuck += 1
                        self.withdraw(shift)
            if not queue.works:
                queue.stuck = 0
                if not queue.promised and not any(queue.shifts.values()):
                    del self.queues[key]

    def _active(self) -> int:
        states = self._states
        pending = states["pending"]
        if pending and self._site.shared:  # One that no worker can run must not hold up the others.
            queues = self.queues.values()
            pending = sum(len(each.shifts["pending"]) for each in queues if self.room[each.shape])
        return pending + states["working"] + states["idle"] + self._promised

    def _free(self, shape: Resources) -> int:
        # A shared cluster gets one shift even with no workers, so that an adaptive one grows.
        room = max(self.room[shape], self._site.shared)
        free = max(0, min(room - self._placed[shape], self.ceiling - self._active()))
        placement = self._site.placement
        return min(free, placement.free(shape)) if free and placement else free

    def _submit(self, queue: Queue, count: int, now: float) -> int:
        if count <= 0:
            return 0
        shifts = [Shift(next(self._ids), queue, now, now) for _ in range(count)]
        self._shifts.update((shift.id, shift) for shift in shifts)
        urgent = not queue.served and not queue.share
        queue.shifts["pending"].update(dict.fromkeys(shifts))
        self._states["pending"] += count
        self._placed[queue.shape] += count
        queue.submitted_at = now
        label = next(iter(queue.works)).counts.label
        self._site.submit_shifts([shift.id for shift in shifts], label, queue.shape, urgent)
        return count

    def _frees_room_for(self, shift: Shift, queue: Queue) -> bool:
        """Whether the end of this shift lets ``queue`` have one more."""
        shape = queue.shape
        if shift.queue is queue or (shift.worker and shift.worker.job.draining):
            return False
        has_room = shift.queue.shape == shape or self.room[shape] > self._placed[shape]
        if has_room and self._site.placement:
            has_room = self._site.placement.free(shape, without=shift.id) > 0
        return has_room and self._active() - (shift.state != "refused") < self.ceiling

    def _take_unused(self, queue: Queue, count: int, now: float) -> None:
        for other in self.queues.values():
            unused = itertools.chain(other.shifts["idle"], other.shifts["refused"])
            for shift in list(itertools.islice(unused, count)) if other is not queue else ():
                if self._frees_room_for(shift, queue):
                    self._end(shift, queue, now)
                    count -= 1

    def _successor(self, shift: Shift, now: float) -> Queue | None:
        """A queue that has fewer workers than this shift's, and needs more."""
        own = shift.queue.share
        for queue in self._short:
            # When the workers do not divide evenly, a queue that has none gets turns.
            due = queue.share + 1 < own or (not queue.share and now - shift.began >= _TURN)
            if due and queue.shortfall(_MOST_PENDING) and self._frees_room_for(shift, queue):
                return queue
        return None

    def _others_are_due(self, shift: Shift, now: float) -> bool:
        if shift.worker is None or not shift.worker.job.shared:
            return False
        age = now - shift.began
        if shift.worker.job.tasks_waiting > 0 and (age >= _SHARED_TURN or shift.state != "working"):
            return True
        return age >= max(_LONGEST_SHARED, _LONGEST_PER_WORKER * self.room[shift.queue.shape])

    def _end(self, shift: Shift, successor: Queue | None, now: float) -> None:
        assert shift.worker is not None
        self.move(shift, "ending", now)
        shift.worker.job.tasks_waiting -= 1  # A waiting dask task takes this shift's thread.
        self._site.send(shift.worker.job.id, EndShift(shift.id))
        if successor is not None:
            shift.successor = successor
            successor.promised += 1
            self._promised += 1

    def _remove(self, shift: Shift) -> None:
        if worker := shift.worker:
            worker.shift = None
            if shift.state != "ending":
                self._site.send(worker.job.id, EndShift(shift.id))
        del self._shifts[shift.id], shift.queue.shifts[shift.state][shift]
        self._states[shift.state] -= 1
        self._placed[shift.queue.shape] -= 1
        if successor := shift.successor:
            successor.promised -= 1
            self._promised -= 1
            self._due.append(successor)
