"""Noticing that the user's own modules were edited during a map, or between a pool's maps."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

import cloudpickle

import drmaapool
from drmaapool.cluster.blueprint import installed_folders
from drmaapool.errors import ConfigError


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


class Imports:
    """The user's modules as a pool's maps first met them, which is how its workers keep them."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._warned: set[str] = set()

    def check(self, *, checkpointed: bool) -> None:
        """Warn of an edit since an earlier map. A checkpoint must not store what may be stale."""
        by_value = cloudpickle.list_registry_pickle_by_value()
        sent = {getattr(sys.modules.get(name), "__file__", None) for name in by_value}
        for path in _own_files(len(sys.modules)):
            stamp = _stamp(path)
            if path in sent or self._stamps.setdefault(path, stamp) == stamp:
                continue
            text = (
                f"{path} was edited since this pool's earlier maps. Workers that have imported it "
                "keep the old code. Reload it and start a new pool, or run the script again."
            )
            if checkpointed:
                raise ConfigError(text)
            if path not in self._warned:
                self._warned.add(path)
                self._warn(text)
