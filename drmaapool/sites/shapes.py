"""Sorting needs into a few shapes of job."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable

from drmaapool.errors import ConfigError
from drmaapool.jobs.template import shape_of
from drmaapool.needs import Resources, merge
from drmaapool.units import Size, format_duration

ShapeFinder = Callable[[Resources | None, Resources | None, bool], Resources]
"""Gives a call's shape from its function's needs, its map's, and whether not to round them."""

_EXACT_SHAPES = 8
_SMALLEST_STEP = 64 * 1024**2
_CLOSE = 1.25
# From here on, asking for much more than is needed may be asking for more than any node has.
_LARGE = 16 * 1024**3


def _step_up(size: int | None) -> Size | None:
    """Round up to 1, 1.5, 2, 3, 4, 6... times a power of two; if large, to 8, 9... 15 times one."""
    if size is None:
        return None
    power = 1 << (max(size, _SMALLEST_STEP) - 1).bit_length()
    if size > _LARGE:
        step = power // 16
        return Size(-(-size // step) * step)
    return Size(power * 3 // 4 if _SMALLEST_STEP < size <= power * 3 // 4 else power)


def _just_covers(have: int | None, need: int | None) -> bool:
    if have is None or need is None:
        return have is need
    return need <= have <= max(need, min(need * _CLOSE, _LARGE))


def _larger(one: Resources, other: Resources) -> Resources:
    """The larger sizes of two needs that differ in nothing else."""
    memory = one.memory and other.memory and max(one.memory, other.memory)
    disk = one.disk and other.disk and max(one.disk, other.disk)
    return dataclasses.replace(one, memory=memory, disk=disk)


class Shapes:
    """The shapes that one pool has used."""

    def __init__(self, base: Resources) -> None:
        self._lock = threading.Lock()
        # For each shape, the largest sizes that its calls need.
        self._known = {base: base}
        self._refused: set[Resources] = set()
        self._reduced: set[Resources] = set()

    def for_call(
        self,
        usual: Resources,
        walltime: float | None,
        declared: Resources | None,
        asked: Resources | None,
        exact: bool,
    ) -> Resources:
        """A call's shape, from the options, its function's needs and its map's."""
        needs = merge(usual, declared, asked)
        if needs.duration and walltime and needs.duration >= walltime and not needs.resumable:
            raise ConfigError(
                f"A call with duration={format_duration(needs.duration)!r} cannot fit in a job "
                f"with walltime={format_duration(walltime)!r}. Raise `walltime`."
            )
        return self.find(needs, exact=exact)

    def find(self, needs: Resources, *, exact: bool = True) -> Resources:
        """A shape that is no smaller than ``needs``, and at most half as large again."""
        need = shape_of(needs)
        with self._lock:
            shape = self._choose(need, exact)
            if not self._serves(shape, need):
                shape = need
            while shape in self._reduced and not self._serves(shape, need):
                # Its jobs are smaller than it says, so this need takes the next size up.
                memory, disk = (size and Size(size + 1) for size in (shape.memory, shape.disk))
                shape = dataclasses.replace(shape, memory=memory, disk=disk)
            self._known[shape] = _larger(self._known.get(shape, need), need)
            return shape

    def unrounded(self, shape: Resources) -> Resources | None:
        """What the calls of a refused shape need, if less. It then takes no larger call."""
        with self._lock:
            need = self._known.get(shape, shape)
            if need == shape or shape in self._reduced:
                self._refused.add(shape)
                return None
            self._reduced.add(shape)
            return need

    def _choose(self, need: Resources, exact: bool) -> Resources:
        if need in self._known:
            return need
        for known in self._known:
            if (
                _just_covers(known.memory, need.memory)
                and _just_covers(known.disk, need.disk)
                and dataclasses.replace(known, memory=need.memory, disk=need.disk) == need
            ):
                return known
        if exact and len(self._known) < _EXACT_SHAPES:
            return need
        return dataclasses.replace(need, memory=_step_up(need.memory), disk=_step_up(need.disk))

    def _serves(self, shape: Resources, need: Resources) -> bool:
        if shape in self._refused:
            return self._known.get(shape) == need
        return shape not in self._reduced or _larger(self._known[shape], need) == self._known[shape]
