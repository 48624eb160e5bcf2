"""How much of what calls print is passed on. A worker and the driver each apply a limit."""

from __future__ import annotations

import time

WORKER_BYTES = 500_000
"""How much one worker may send at once."""

# A pool of more workers than this divides the allowance of this many among them all.
_FULL_SHARES = 64
# A line counts as at least this many bytes.
_LEAST_LINE = 100
# An allowance that is used up is whole again after this many seconds.
_REFILL_SECONDS = 50
# After a cut, nothing passes for this many seconds, so that a flood has few gaps and not many.
_CUT_SECONDS = 5


def worker_bytes(workers: int) -> int:
    return WORKER_BYTES * _FULL_SHARES // max(workers, _FULL_SHARES)


def cost(text: str | bytes) -> int:
    return max(len(text), _LEAST_LINE)


class Allowance:
    """A token bucket of ``size`` bytes."""

    def __init__(self, size: float) -> None:
        self._size = self._left = size
        self._counted = self._cut_until = time.monotonic()

    def admits(self, text: str | bytes) -> bool:
        if (now := time.monotonic()) < self._cut_until:
            return False
        refill = (now - self._counted) * self._size / _REFILL_SECONDS
        self._left, self._counted = min(self._size, self._left + refill), now
        if self._left <= 0:
            self._cut_until = now + _CUT_SECONDS
            return False
        self._left -= cost(text)
        return True
