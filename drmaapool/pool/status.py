"""Reading a pool's maps and running items for its `Status`.

The dispatcher does nothing for this, and is not waited for. Its containers are copied, each in one
step, and then read in the caller's thread.
"""

from __future__ import annotations

import contextlib
import itertools
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from drmaapool.dispatch.work import Counts, Work
from drmaapool.dispatch.workers import ConnectedJob, RunningBatch
from drmaapool.pool.calls import CallWork
from drmaapool.pool.maps import StreamWork
from drmaapool.pool.record.failures import short_item
from drmaapool.status import MapStatus, RunningItems

_ENDED_MAPS_KEPT = 10
_LONGEST_SHOWN = 5


class _Map(NamedTuple):
    """A listed map. The reference is weak, so that one which has ended frees its function."""

    id: int
    counts: Counts
    work: weakref.ref[Work]

    def active_work(self) -> Work | None:
        work = self.work()
        return None if not work or work.over or work.idle or work.counts != self.counts else work


def _rate(work: Work) -> float | None:
    counts, batches = work.counts, work.batches.copy().values()
    all_sent = counts.total is not None and counts.done + len(batches) >= counts.total
    try:
        held_back = not (all_sent or any(map(work.waiting, work.backlogs.copy())))
    except IndexError:  # The dispatcher has just taken the last.
        held_back = True
    items, starts = counts.ran, [batch.began for batch in batches]
    return counts.pace.rate(items, starts, time.monotonic(), held_back=held_back)


class MapList:
    """A pool's current and recent maps. Any thread may use it."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._maps: dict[Counts, _Map] = {}
        self._calls: CallWork | None = None

    def add(self, work: Work) -> None:
        if isinstance(work, CallWork):
            self._calls = work
        else:
            self._list(work)

    def forget_old(self, maps: Iterable[MapStatus]) -> None:
        """Of these maps, drop those that had ended, except the last few."""
        old = set([each.id for each in maps if not each.active][:-_ENDED_MAPS_KEPT])
        for each in self._listed() if old else ():
            if each.id in old and not (self._calls and self._calls.counts is each.counts):
                del self._maps[each.counts]

    def active(self) -> dict[int, Work]:
        """The work of each map that is under way, by id."""
        return {each.id: work for each in self._listed() if (work := each.active_work())}

    def statuses(self, *, with_rate: bool = False) -> Iterator[MapStatus]:
        offset = time.time() - time.monotonic()
        for each in self._listed():
            work, counts = each.active_work(), each.counts
            yield MapStatus(
                id=each.id,
                function=counts.label,
                active=work is not None,
                started=counts.began + offset,
                total=counts.total,
                done=counts.done,
                failed=counts.failed,
                restored=counts.restored,
                queued=sum(map(len, work.backlogs.copy().values())) if work else 0,
                rate=_rate(work) if work and with_rate else None,
                refusal=counts.refusal,
                skipped=counts.skipped,
            )

    def running(self, jobs: Iterable[ConnectedJob]) -> list[RunningItems]:
        return [items for items, _ in self._running(jobs)]

    def longest(self, jobs: Iterable[ConnectedJob]) -> list[dict[str, Any]]:
        """The few items that have run longest, for ``drmaapool jobs``."""
        found = []
        for items, batch in itertools.islice(self._running(jobs), _LONGEST_SHOWN):
            span = batch.span
            with contextlib.suppress(ValueError, IndexError):  # It has just been handed back.
                item = batch.work.item(span, span.indices.index(items.indices[0]))
                found.append(
                    {
                        "function": batch.work.counts.label,
                        "index": items.indices[0],
                        "item": short_item(item),
                        "batch": len(items.indices),
                        "job": items.job,
                        "host": items.host,
                        "seconds": items.seconds,
                    }
                )
        return found

    def _running(self, jobs: Iterable[ConnectedJob]) -> Iterator[tuple[RunningItems, RunningBatch]]:
        """The longest first."""
        ids = {work: map_id for map_id, work in self.active().items()}
        batches = [worker.batch for job in jobs for worker in job.workers.copy().values()]
        for batch in sorted(filter(None, batches), key=lambda batch: batch.began):
            if batch.aborted or batch.work not in ids:
                continue
            if rest := batch.running:
                indices = rest if isinstance(rest, range) else tuple(rest)
                job, seconds = batch.job, time.monotonic() - batch.began
                yield RunningItems(ids[batch.work], indices, job.id, job.host, seconds), batch

    def reasons(self, for_workers: str) -> Iterator[str]:
        """Why each map waits. ``for_workers`` ends the sentence of one that lacks workers."""
        for work in self.active().values():
            name, backlogs = work.counts.label, work.backlogs.copy()
            if queued := sum(map(len, backlogs.values())):
                why = for_workers
                with contextlib.suppress(IndexError):  # The dispatcher has just taken the last.
                    if not any(map(work.waiting, backlogs)):
                        why = "earlier results to be taken or stored"
                yield f"Items of {name} that wait: {queued:,}, for {why}."
            elif isinstance(work, StreamWork) and not work.batches:
                yield f"{name} waits for its input, or for its results to be taken."
            if isinstance(work, CallWork) and work.held:
                yield f"Calls that wait for futures in their arguments: {len(work.held):,}."

    def only_futures_awaited(self) -> bool:
        """True if all that is under way is calls that wait for futures."""
        return all(
            isinstance(work, CallWork) and work.held and not any(work.backlogs.copy().values())
            for work in self.active().values()
        )

    def _listed(self) -> list[_Map]:
        # Single calls get new counts each time that they begin after a pause.
        if self._calls and self._calls.counts.total:
            self._list(self._calls)
        return list(self._maps.copy().values())

    def _list(self, work: Work) -> None:
        if (counts := work.counts) not in self._maps:
            self._maps.setdefault(counts, _Map(next(self._ids), counts, weakref.ref(work)))
