"""What a report says of each map: its counts, its groups of errors and its slowest items."""

from __future__ import annotations

import heapq
import threading
import time
import weakref
from collections import Counter, defaultdict

from drmaapool.dispatch.retries import traceback_of
from drmaapool.dispatch.work import Counts, Work
from drmaapool.dispatch.workers import RunningBatch
from drmaapool.pool.calls import CallWork
from drmaapool.pool.record.failures import clip, type_name
from drmaapool.pool.report import ErrorGroup, ItemFailure, MapReport, SlowItem
from drmaapool.pool.slow_items import longest_running, slow_item
from drmaapool.protocol.messages import SLOWEST_KEPT

# So many maps are listed singly. Later ones are added up by function, for as many functions.
_MOST_MAPS = 1000
_MOST_GROUPS = 100
_OTHERS = "<others>"
_FRAME = '\n  File "'
_PLACE_LENGTH = 500


class Tally:
    """One map; or the single calls, or the later maps, of one function.

    Attributes:
        groups: How many items failed, by the error's type and where it was raised.
        failures: Those of each group that the report holds.
    """

    def __init__(self, number: int, function: str, calls: bool) -> None:
        self.number, self.function, self._calls = number, function, calls
        self.groups: Counter[tuple[str, str]] = Counter()
        self.failures: defaultdict[tuple[str, str], list[ItemFailure]] = defaultdict(list)
        self._started = time.time()
        self._slowest: list[SlowItem] = []
        # The references are weak, so that a map which has ended frees its function.
        self._parts: list[tuple[Counts, weakref.ref[Work]]] = []
        self._ended = Counts(function, 0.0, total=0)
        self._maps = 0

    @property
    def active(self) -> bool:
        return any(_is_active(*part) for part in self._parts)

    def add(self, counts: Counts, work: Work) -> None:
        parts, self._parts = self._parts, [(counts, weakref.ref(work))]
        for part in parts:
            if _is_active(*part):
                self._parts.append(part)
            else:
                _add_to(self._ended, part[0])
        if not self._maps:
            self._started -= time.monotonic() - counts.began
        self._maps += 1

    def count_error(self, error: BaseException) -> tuple[str, str]:
        """Count a failure in its group, and return that."""
        _, found, frame = traceback_of(error).rpartition(_FRAME)
        place = clip(frame.partition("\n")[0].replace('"', ""), _PLACE_LENGTH) if found else ""
        group = type_name(error), place
        if group not in self.groups and len(self.groups) >= _MOST_GROUPS:
            group = _OTHERS, ""
        self.groups[group] += 1
        return group

    def timed(self, batch: RunningBatch, seconds: float, position: int) -> None:
        if len(self._slowest) < SLOWEST_KEPT or seconds > self._slowest[-1].seconds:
            entries = [*self._slowest, slow_item(batch, position, seconds)]
            self._slowest = heapq.nlargest(SLOWEST_KEPT, entries, lambda each: each.seconds)

    def report(self) -> MapReport:
        whole = Counts(self.function, 0.0, total=0)
        for counts in (self._ended, *(counts for counts, _ in self._parts)):
            _add_to(whole, counts)
        active, finished = self.active, whole.done == whole.total
        works = [work for counts, ref in self._parts if (work := ref()) and work.counts is counts]
        groups = Counter(dict.copy(self.groups)).most_common()
        return MapReport(
            number=self.number,
            function=self.function,
            state="running" if active else "finished" if finished else "stopped",
            reason=whole.reason,
            maps=0 if self._calls else self._maps,
            started=self._started,
            ended=None if active else whole.ended,
            total=whole.total,
            done=max(0, whole.ran - whole.failed),
            failed=whole.failed,
            restored=whole.restored,
            skipped=whole.skipped,
            errors=tuple(
                ErrorGroup(*key, n, tuple(self.failures.get(key, ()))) for key, n in groups
            ),
            slowest=tuple(self._slowest),
            running=longest_running(*works) if active else whole.running,
        )


class Tallies:
    """The tallies of a pool, in bounded memory. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tallies: dict[object, Tally] = {}
        self._by_counts: weakref.WeakKeyDictionary[Counts, Tally] = weakref.WeakKeyDictionary()
        self._seen = 0

    def of(self, work: Work) -> Tally:
        """The tally that has the work's present counts. They are added if they are new."""
        with self._lock:
            counts, calls = work.counts, isinstance(work, CallWork)
            if (tally := self._by_counts.get(counts)) is None:
                name, count = counts.label, len(self._tallies)
                if count >= 2 * _MOST_MAPS and (name, calls) not in self._tallies:
                    name = _OTHERS
                key = (name, calls) if calls or count >= _MOST_MAPS else count
                if (tally := self._tallies.get(key)) is None:
                    tally = self._tallies[key] = Tally(count + 1, name, calls)
                self._by_counts[counts] = tally
                self._seen += 1
                tally.add(counts, work)
            return tally

    def seen(self) -> int:
        """How many maps, and unbroken runs of single calls, there have been."""
        return self._seen

    def active(self) -> int:
        """How many of the tallies have a map under way."""
        return sum(tally.active for tally in self._tallies.copy().values())

    def reports(self) -> tuple[MapReport, ...]:
        with self._lock:
            return tuple(tally.report() for tally in self._tallies.values())


def _is_active(counts: Counts, reference: weakref.ref[Work]) -> bool:
    work = reference()
    return work is not None and work.counts is counts and not (work.over or work.idle)


def _add_to(whole: Counts, part: Counts) -> None:
    whole.total = None if whole.total is None or part.total is None else whole.total + part.total
    whole.done += part.done - part.dropped
    whole.failed += part.failed
    whole.restored += part.restored
    whole.skipped += part.skipped
    whole.ended = max(whole.ended or 0, part.ended or 0) or None
    whole.reason = part.reason or whole.reason
    whole.running = part.running or whole.running
