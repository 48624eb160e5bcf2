"""Naming slow and still running items for a report."""

from __future__ import annotations

import contextlib
import time

from drmaapool.dispatch.work import Work
from drmaapool.dispatch.workers import RunningBatch
from drmaapool.pool.record.failures import item_fields, item_from
from drmaapool.pool.report import SlowItem
from drmaapool.protocol.messages import SLOWEST_KEPT


def longest_running(*works: Work) -> tuple[SlowItem, ...]:
    """The items that have run longest, of those that are known to run. Any thread may ask."""
    batches = [batch for work in works if not work.over for batch in work.batches.copy().values()]
    found: list[SlowItem] = []
    for batch in sorted(batches, key=lambda batch: batch.began):
        assert isinstance(batch, RunningBatch)
        if batch is batch.worker.batch and len(indices := batch.running) == 1:
            with contextlib.suppress(ValueError, IndexError):  # It has just been handed back.
                position = batch.span.indices.index(indices[0])
                found.append(slow_item(batch, position, time.monotonic() - batch.began))
        if len(found) == SLOWEST_KEPT:
            break
    return tuple(found)


def slow_item(batch: RunningBatch, position: int, seconds: float) -> SlowItem:
    # As the record has it, so that no large item is held.
    item = item_from(item_fields(batch.work.item(batch.span, position)))
    return SlowItem(batch.span.indices[position], item, seconds, batch.job.id, batch.job.host)
