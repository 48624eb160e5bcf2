"""Waiting for a condition, and backing off between attempts."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def back_off(previous: float, *, first: float, longest: float, factor: float = 2.0) -> float:
    """The pause that follows one of ``previous`` seconds. After a pause of 0 it is ``first``."""
    return min(max(first, previous * factor), longest)


def wait_until(condition: Callable[[], T], timeout: float = math.inf, longest: float = 0.2) -> T:
    """Poll until ``condition()`` is true or ``timeout`` has passed, and return its last value.

    The pauses start at 5 ms, and grow with the wait up to ``longest`` seconds.
    """
    pauses = _pauses(timeout, longest)
    while not (value := condition()) and (pause := next(pauses, 0)):
        time.sleep(pause)
    return value


async def wait_until_async(
    condition: Callable[[], T], timeout: float = math.inf, longest: float = 0.2
) -> T:
    """As `wait_until`, without blocking the event loop."""
    import asyncio  # A runner imports this module, and starts sooner without asyncio.

    pauses = _pauses(timeout, longest)
    while not (value := condition()) and (pause := next(pauses, 0)):
        await asyncio.sleep(pause)
    return value


def _pauses(timeout: float, longest: float) -> Iterator[float]:
    began = time.monotonic()
    while (waited := time.monotonic() - began) < timeout:
        yield min(0.005 + waited / 50, longest, timeout - waited)
