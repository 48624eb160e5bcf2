"""Sorting needs into a few shapes of job."""

from __future__ import annotations

import dataclasses
import threading

from drmaapool.cluster.blueprint import shape_of
from drmaapool.needs import Resources
from drmaapool.units import Size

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


class Shapes:
    """The shapes that one pool has used."""

    def __init__(self, base: Resources) -> None:
        self._lock = threading.Lock()
        self._known = [base]

    def find(self, needs: Resources, *, exact: bool = True) -> Resources:
        """A shape that is no smaller than ``needs``, and at most half as large again."""
        shape = shape_of(needs)
        with self._lock:
            if shape in self._known:
                return shape
            for known in self._known:
                if (
                    _just_covers(known.memory, shape.memory)
                    and _just_covers(known.disk, shape.disk)
                    and dataclasses.replace(known, memory=shape.memory, disk=shape.disk) == shape
                ):
                    return known
            if not exact or len(self._known) >= _EXACT_SHAPES:
                memory, disk = _step_up(shape.memory), _step_up(shape.disk)
                shape = dataclasses.replace(shape, memory=memory, disk=disk)
            if shape not in self._known:
                self._known.append(shape)
            return shape
