"""Noticing that the user's own modules were edited in the middle of a map."""

from __future__ import annotations

import functools
import os
import sys

import drmaapool
from drmaapool.cluster.blueprint import installed_folders


@functools.lru_cache(maxsize=1)
def _own_files(module_count: int) -> list[str]:
    others = (*installed_folders(), os.path.join(os.path.dirname(drmaapool.__file__), ""))
    files = []
    for name, module in sys.modules.copy().items():
        try:
            # Plain attribute access would make a lazy module load.
            path = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        # The script's own functions travel by value, so editing it changes nothing.
        if isinstance(path, str) and "_main__" not in name and not path.startswith(others):
            files.append(path)
    return files


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class Sources:
    """The state of the user's imported modules at one moment."""

    def __init__(self) -> None:
        self._stamps = {path: _stamp(path) for path in _own_files(len(sys.modules))}

    def newly_edited(self) -> list[str]:
        """The files that have changed since, each reported once."""
        edited = [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]
        for path in edited:
            del self._stamps[path]
        return edited
