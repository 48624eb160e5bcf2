"""The CPUs and memory of one machine, as its calls take them."""

from __future__ import annotations

import math

from drmaapool.needs import Resources
from drmaapool.sites.shape_at_sites import shape_at

_HOLD_SECONDS = 0.5


class Capacity:
    """The CPUs and memory of a machine that no batch system divides, and how much is taken.

    Attributes:
        held_for: A shape that found no room. None other starts before it, or small calls could keep
            a large one out for ever. That lapses when it stops asking.
    """

    def __init__(self, cpus: int, memory: int | None, site: str = "") -> None:
        self._site = site
        self.cpus = cpus
        self.memory = memory or math.inf
        self.held_for: Resources | None = None
        self._held_until = 0.0
        self._calls = self._cpus_taken = self._memory_taken = 0

    def fitting(self, shape: Resources) -> float:
        """How many calls of this shape fit at once, going by what they say they need."""
        pairs = zip((self.cpus, self.memory), _declared(shape_at(shape, self._site)), strict=True)
        return min(
            (have // need for have, need in pairs if need and have < math.inf), default=math.inf
        )

    def ask(self, shape: Resources, now: float) -> bool:
        """Whether a call may start. One that is too large for the machine may run alone."""
        if now < self._held_until and self.held_for not in (None, shape):
            return False
        cpus, memory = _declared(shape_at(shape, self._site))
        fits = self._cpus_taken + cpus <= self.cpus and self._memory_taken + memory <= self.memory
        self.held_for = None if fits or not self._calls else shape
        self._held_until = now + _HOLD_SECONDS
        return self.held_for is None

    def count(self, shape: Resources, change: int) -> None:
        """A call has begun (1) or ended (-1)."""
        cpus, memory = _declared(shape_at(shape, self._site))
        self._calls += change
        self._cpus_taken += change * cpus
        self._memory_taken += change * memory


def _declared(shape: Resources) -> tuple[int, int]:
    """The CPUs and memory that one call says it takes."""
    ranks = shape.ranks or 1
    cpus, memory = (shape.cpus or (1 if shape.ranks else 0)) * ranks, (shape.memory or 0) * ranks
    if launcher := shape.launcher:
        return cpus + (launcher.cpus or 0), memory + (launcher.memory or 0)
    return cpus, memory
