"""How many items of a map end in a second."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

# Totals are noted at most this often, in seconds, and only when a batch ends.
_GAP = 1.0
# How many of those notes count for the time that an item takes, and how many for a measured rate.
_NOTES, _NOTES_FOR_RATE = 60, 15
# Batches of fewer seconds than this end often enough for their rate to be measured.
_SHORT_BATCH = 1.0


class _Totals(NamedTuple):
    time: float
    items: int
    batches: int
    seconds: float


class Pace:
    """One map's recent batches. The dispatcher's thread writes, and any thread reads.

    Slow items end in bursts, and their workers leave the queue one by one, so results per second
    mislead for long. Their rate is the busy workers divided by the time that an item takes.

    Attributes:
        first_end: When the first batch ended.
    """

    def __init__(self) -> None:
        self.first_end = math.inf
        self._batches = 0
        self._seconds = 0.0
        self._notes: deque[_Totals] = deque(maxlen=_NOTES)

    def batch_ended(self, items: int, seconds: float, now: float) -> None:
        """A batch took ``seconds``, and the map has now run ``items`` in all."""
        if not self._batches:
            self.first_end = now
            self._notes.append(_Totals(now - seconds, 0, 0, 0.0))
        self._seconds += seconds
        self._batches += 1
        if now - self._notes[-1].time >= _GAP:
            self._notes.append(_Totals(now, items, self._batches, self._seconds))

    def rate(
        self, items: int, starts: Collection[float], now: float, *, held_back: bool
    ) -> float | None:
        """Items per second, or ``None`` if none has ended yet.

        Args:
            items: How many the map has run.
            starts: When each running batch began.
            held_back: Whether the input or the reader of results sets the pace, not the workers.
        """
        notes = list(self._notes.copy())
        if not notes or items <= notes[0].items or self._batches <= notes[0].batches:
            return None
        oldest, seconds = notes[0], self._seconds - notes[0].seconds
        usual = seconds / (self._batches - oldest.batches)
        if held_back or usual < _SHORT_BATCH:
            since = notes[-_NOTES_FOR_RATE:][0]
            return (items - since.items) / max(now - since.time, 1e-6)
        # Or a worker that is stuck on one item would count as one that keeps the usual pace.
        overdue = sum(max(0.0, now - max(start + usual, oldest.time)) for start in starts)
        return len(starts) * (items - oldest.items) / (seconds + overdue)
