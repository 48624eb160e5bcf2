"""How many items go in a batch."""

from __future__ import annotations

import math
from collections import deque

BATCH_BYTES = 16 * 1024**2

_BATCH_ITEMS = 131_072
_BATCH_SECONDS = 0.2
# A batch costs the driver a few milliseconds, so batches get longer as the pool grows.
_SECONDS_PER_WORKER = 0.012
# Near the end batches shrink, so that workers finish together, but not below this.
_SHORTEST_SECONDS = 0.03
_GROWTH = 32
_WINDOW_BYTES = 256 * 1024**2
_WINDOW_ITEMS = 4 * _BATCH_ITEMS


class Sizer:
    """Learns one map's time and bytes per item from its batches.

    It may be bold, because a batch that overruns its `budget` hands its unstarted items back.

    Attributes:
        seconds: The time that an item is expected to take; ``None`` before the first has ended.
    """

    def __init__(self, cap: int | None = None) -> None:
        self.seconds: float | None = None
        self._cap = min(cap or _BATCH_ITEMS, _BATCH_ITEMS)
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

    def ideal(self, workers: int) -> int:
        """The size of a batch while there is no end in sight."""
        if self.seconds is None:
            return 1
        by_time = max(_BATCH_SECONDS, _SECONDS_PER_WORKER * workers) / self.seconds
        by_bytes = BATCH_BYTES / max(1.0, self._bytes_in, self._bytes_out)
        return max(1, int(min(by_time, by_bytes, self._proven, self._cap)))

    def size(self, waiting: int, workers: int, idle: int) -> int:
        """The size of the next batch, where ``idle`` workers are to share what waits."""
        shortest = _SHORTEST_SECONDS / self.seconds if self.seconds else 1
        tapered = max(math.ceil(waiting / (2 * workers)), int(shortest))
        return max(1, min(self.ideal(workers), tapered, math.ceil(waiting / max(1, idle))))

    def budget(self, size: int) -> float:
        return 0.04 + 2 * min(size * (self.seconds or 0), 30.0 if size > 1 else 0.1)

    def most_held(self) -> int:
        """The most items, with their results, that the driver should hold at once."""
        return int(min(_WINDOW_ITEMS, _WINDOW_BYTES / max(1.0, self._bytes_in + self._bytes_out)))
