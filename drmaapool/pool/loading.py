"""Turning waiting items into a batch that can be sent."""

from __future__ import annotations

from typing import NamedTuple

from drmaapool.pool.placement import Placement
from drmaapool.pool.seats import Seat
from drmaapool.pool.sizing import BATCH_BYTES
from drmaapool.pool.spans import Span
from drmaapool.pool.verdicts import Verdicts
from drmaapool.pool.work import PackedFunction, Work
from drmaapool.worker.messages import Frame
from drmaapool.worker.packing import pack, size_of


class Load(NamedTuple):
    """Items, pickled, with the functions that they need."""

    span: Span
    functions: list[PackedFunction]
    frames: list[Frame]


def next_load(work: Work, seat: Seat, placement: Placement, verdicts: Verdicts) -> Load | None:
    """A batch that the worker may run. One that is too large or will not pickle is cut smaller."""
    shape = seat.post.shape
    while (span := placement.take(work, seat)) is not None:
        if not (span := work.claim(span)):
            continue
        try:
            functions, items = work.cargo(span)
            frames = pack(items)
        except BaseException as error:
            if len(span) == 1:
                verdicts.reject(work, span, error)
            else:
                work.put_back(shape, span.marked(cap=len(span) // 2))
            continue
        work.sizer.packed(len(span), size_of(frames))
        if len(span) == 1 or size_of(frames) <= 4 * BATCH_BYTES:
            return Load(span, functions, frames)
        work.put_back(shape, span)
    return None
