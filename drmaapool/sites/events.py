"""What a site tells its pool, besides its jobs' events and messages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from drmaapool.errors import Error
from drmaapool.protocol.messages import Frame

Listener = Callable[[str, Any, list[Frame], Callable[[], None] | None], None]
"""Takes a job's id, its message or news of it, the frames, and what to call once those are dealt
with. It is called from any thread, and must not wait."""


class ShiftOver(NamedTuple):
    """A shift's dask task is over. With ``error``, no shift can run."""

    shift: int
    error: Error | None = None


class SiteClosed(NamedTuple):
    """The site can run nothing more."""

    error: Error


class ScaleAnswered(NamedTuple):
    """A site that answers ``scale`` from memory has news, so it should be asked again soon."""
