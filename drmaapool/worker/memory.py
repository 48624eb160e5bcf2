"""Replacing a runner that leaks, before its job's memory limit kills it."""

from __future__ import annotations

import contextlib
import resource

import psutil

_FULL = 0.85


def address_space_limit() -> int | None:
    """The ``ulimit -v`` that the batch system set."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def share_address_space(pid: int, runners: int, asked: int | None) -> int | None:
    """Cap a runner at its share of the job's address space, and return the cap.

    A batch system that sets ``ulimit -v`` also kills the job once its processes together pass
    that limit. With the cap, the one call that wants too much gets a `MemoryError` instead.
    """
    limit = address_space_limit()
    if limit is None or not hasattr(resource, "prlimit"):
        return None
    ours = psutil.Process().memory_info().vms + 48 * 1024**2
    share = min(limit, max((limit - ours) // runners, asked or limit // (2 * runners)))
    with contextlib.suppress(OSError, ValueError):
        resource.prlimit(pid, resource.RLIMIT_AS, (share, limit))
    return int(share)


class MemoryGauge:
    """Measures a runner's growth, and says how many more items fit under its memory limit."""

    def __init__(self, pid: int, resident_limit: int | None, virtual_limit: int | None) -> None:
        self._pid = pid
        self._limits = resident_limit, virtual_limit
        self._fullness: float | None = None
        self._growth: float | None = None

    def measure(self, items: int, shared_bytes: int = 0) -> None:
        """Note the runner's size after it has run ``items`` more.

        What it has read of ``shared_bytes`` is resident, but replacing it would free none of that.
        """
        if not any(self._limits) or not items:
            return
        with contextlib.suppress(psutil.Error):
            info = psutil.Process(self._pid).memory_info()
            own = info.rss - min(shared_bytes, getattr(info, "shared", 0))
            sizes = zip((own, info.vms), self._limits, strict=True)
            fullness = max(size / limit for size, limit in sizes if limit)
            # The first batch's growth is imports, and says nothing of a leak.
            if self._fullness is not None:
                self._growth = max(0.0, fullness - self._fullness) / items
            self._fullness = fullness

    def room(self, items: int) -> int:
        """How many of ``items`` fit if it goes on growing as it did. 0: replace the runner."""
        if self._fullness is None or self._growth is None:
            # Until its growth is known, one batch of quick items could fill it.
            return 1 if any(self._limits) else items
        if self._growth == 0:
            return items
        return max(0, min(items, int((_FULL - self._fullness) / self._growth)))
