"""How many items go in a batch."""

from __future__ import annotations

import math
from collections import deque

HELD_BYTES = 256 * 1024**2
"""The most bytes of one map's items and results that the driver should hold at once."""

_BATCH_BYTES = 16 * 1024**2
_BATCH_ITEMS = 131_072
_BATCH_SECONDS = 0.2
# Batches get longer as the pool grows, so that the driver handles at most 1,000 a second.
_SECONDS_PER_WORKER = 0.001
_LONGEST_SECONDS = 120.0
# Near the end batches shrink, so that workers finish together, but only to this part of a whole.
_SHORTEST_PART = 0.2
# A batch may be larger than `chunksize` if it takes less than this many seconds.
_UNNOTICED_SECONDS = 0.02
# A batch is at most this many times as large as any that has ended.
_GROWTH = 32
# A low guess at how fast a runner takes in items. Those that it hands back must be sent again.
_LOADED_BYTES_PER_SECOND = 20e6
_MANY_ITEMS = 1000
# Over ssh, a batch takes at least so many round trips, so that the next arrives meanwhile.
_LEAST_TRIPS = 2
# A worker has its next batch at hand if one takes fewer round trips than this.
_BRIEF_TRIPS = 30
_WINDOW_ITEMS = 4 * _BATCH_ITEMS
_WINDOW_ITEMS_PER_WORKER = 512


def batch_bytes(workers: int) -> int:
    """The bytes that a batch's items, or its results, should come to at most."""
    return min(_BATCH_BYTES, HELD_BYTES // max(1, workers))


def _batch_seconds(workers: int) -> float:
    return min(_LONGEST_SECONDS, max(_BATCH_SECONDS, _SECONDS_PER_WORKER * workers))


class BatchSizer:
    """Learns one map's time and bytes per item from its batches.

    A guess that is too large does little harm: a batch that overruns its `budget` hands its
    unstarted items back.

    Attributes:
        seconds: The time that an item is expected to take; ``None`` before the first has ended.
    """

    def __init__(self, chunksize: int | None = None) -> None:
        self.seconds: float | None = None
        self._chunksize = chunksize or _BATCH_ITEMS
        self._proven = 1
        self._bytes_in = 0.0
        self._bytes_out = 0.0
        self._recent: deque[float] = deque([0.0], maxlen=32)

    @property
    def longest(self) -> float:
        """The time to allow for an item, going by the slowest of late."""
        return 1.05 * max(self._recent)

    def packed(self, count: int, size: int) -> None:
        self._bytes_in = max(size / count, self._bytes_in / 2)

    def received(self, count: int, size: int) -> None:
        self._bytes_out = max(size / count, self._bytes_out / 2)

    def timed(self, count: int, seconds: float) -> None:
        each = max(seconds / count, 1e-8)
        self._recent.append(each)
        self.seconds = max(each, (self.seconds or 0) / 8)
        self._proven = max(self._proven, count * _GROWTH)

    def stuck(self, seconds: float) -> None:
        """An item has run this long, and is not done."""
        if self.seconds is not None and seconds > 4 * self.seconds:
            self.seconds = max(self.seconds, 4 * seconds)
            self._proven = 1

    def ideal(self, workers: int, round_trip: float = 0.0) -> int:
        """The size of a batch while there is no end in sight."""
        if self.seconds is None:
            return 1
        by_time = max(_batch_seconds(workers), _LEAST_TRIPS * round_trip) / self.seconds
        by_bytes = batch_bytes(workers) / max(1.0, self._bytes_in, self._bytes_out)
        by_chunk = max(self._chunksize, _UNNOTICED_SECONDS / self.seconds)
        return max(1, int(min(by_time, by_bytes, by_chunk, self._proven, _BATCH_ITEMS)))

    def size(self, waiting: int, workers: int, idle: int, round_trip: float = 0.0) -> int:
        """The size of the next batch, where ``idle`` workers are to share what waits."""
        least = max(_SHORTEST_PART * _batch_seconds(workers), round_trip)
        shortest = least / self.seconds if self.seconds else 1
        tapered = max(math.ceil(waiting / (2 * workers)), int(shortest))
        ideal = self.ideal(workers, round_trip)
        return max(1, min(ideal, tapered, math.ceil(waiting / max(1, idle))))

    def is_brief(self, size: int, round_trip: float) -> bool:
        """True if the wait for the next batch would be a large part of one of this size."""
        if self.seconds is None:
            return False
        seconds = size * self.seconds
        if size >= _MANY_ITEMS and seconds < _BATCH_SECONDS / 2:
            return True
        return seconds < _BRIEF_TRIPS * round_trip

    def budget(self, size: int, item_bytes: int) -> float:
        """The seconds after which a batch of ``size`` items, pickled to these bytes, is overdue."""
        if self.seconds is None:
            return math.inf  # It has one item, and there is no estimate to correct.
        return 0.04 + 2 * size * self.seconds + item_bytes / _LOADED_BYTES_PER_SECOND

    def most_held(self, workers: int) -> int:
        """The most items, with their results, that the driver should hold at once."""
        items = max(_WINDOW_ITEMS, _WINDOW_ITEMS_PER_WORKER * workers)
        return int(min(items, HELD_BYTES / max(1.0, self._bytes_in + self._bytes_out)))
