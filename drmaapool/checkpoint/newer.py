"""The warning for a checkpoint without ``inputs``: an item names a file newer than its result."""

from __future__ import annotations

import dataclasses
import itertools
import os
import stat
import time
from collections.abc import Container, Iterable, Iterator

from drmaapool.checkpoint.notices import Notices

# The search ends after so many seconds, or so many items in a row that name no file.
_MOST_SECONDS = 5.0
_MOST_MISSES = 1000
_MOST_PARTS, _DEPTH = 16, 2
_LONGEST_PATH = 4096


class NewerFiles:
    """Looks through items for paths, of which relative ones are in ``folder``."""

    def __init__(self, notices: Notices, folder: str) -> None:
        self._notices, self._folder = notices, folder
        self._seconds, self._misses = 0.0, 0

    @property
    def is_looking(self) -> bool:
        return self._seconds < _MOST_SECONDS and self._misses < _MOST_MISSES

    def check(self, item: object, stored_at: int, outputs: Container[str] = ()) -> None:
        """Warn if the item names a file that was modified after that time, in nanoseconds."""
        began = time.monotonic()
        self._misses += 1
        for path in _names_in(item, _DEPTH):
            try:
                status = os.stat(os.path.join(self._folder, path))
            except (OSError, ValueError):
                continue
            if stat.S_ISREG(status.st_mode):
                self._misses = 0
                if status.st_mtime_ns > stored_at and path not in outputs:
                    self._seconds = _MOST_SECONDS
                    self._notices.warn(
                        "newer",
                        f"has a result that is older than {path}, which its item names. The "
                        "result is used all the same. To run items again when their files change, "
                        "pass Checkpoint(path, inputs=...), or --inputs to `drmaapool map`.",
                    )
                    return
        self._seconds += time.monotonic() - began


def _names_in(item: object, depth: int) -> Iterator[str]:
    parts: Iterable[object] = ()
    if isinstance(item, str | os.PathLike):
        try:
            name = os.fsdecode(item)
        except Exception:  # A remote path may refuse.
            return
        if len(name) < _LONGEST_PATH:
            yield name
    elif isinstance(item, tuple | list | set | frozenset):
        parts = item
    elif isinstance(item, dict):
        parts = item.values()
    elif dataclasses.is_dataclass(item):
        parts = (getattr(item, field.name, None) for field in dataclasses.fields(item))
    for part in itertools.islice(parts, _MOST_PARTS if depth else 0):
        yield from _names_in(part, depth - 1)
