"""Pickling a pool's functions, so that one which is used again does not travel again."""

from __future__ import annotations

import os
import threading
import weakref

from drmaapool.jobs.spec import import_path
from drmaapool.jobs.template import installed_folders
from drmaapool.protocol import interpreter, unsendable
from drmaapool.protocol.functions import FunctionPickler, PackedFunction, inode_of, pack_function
from drmaapool.worker.in_driver import without_initialized_globals

# Jobs forget a function when the driver drops it. This much is kept beyond those in use.
_SPARE_FUNCTIONS = 16
_SPARE_BYTES = 64 * 1024**2


class FunctionCache:
    """Gives the same `PackedFunction` for the same pickle. Any thread may use it.

    Args:
        own_jobs: Whether workers start with the import path that this process has now. If not,
            they are sent its own folders, and have their own installed packages.
        remote: Whether some workers are on a machine where this one's paths may name other files.
    """

    def __init__(self, *, own_jobs: bool, remote: bool = False) -> None:
        self._remote = remote
        self._known_path = set(import_path() if own_jobs else ())
        self._installed = () if own_jobs else installed_folders()
        self._recent: dict[PackedFunction, tuple[PackedFunction, list[object]]] = {}
        self._lock = threading.Lock()
        self._state = interpreter.capture()

    def pack(self, function: object) -> PackedFunction:
        path = [
            (entry, inode_of(entry) if self._remote else None)
            for entry in import_path()
            if entry not in self._known_path
            and not os.path.join(entry, "").startswith(self._installed)
        ]
        try:
            with without_initialized_globals():
                packed = pack_function(function, path, self._state)
        except Exception as error:
            unsendable.explain_function(error, function, FunctionPickler)
            raise
        with self._lock:
            recent = self._recent
            entry = recent.pop(packed, None) or (packed, self._watch_handles(packed))
            spare = list(recent.copy())
            while len(spare) > _SPARE_FUNCTIONS or sum(f.size for f in spare) > _SPARE_BYTES:
                recent.pop(spare.pop(0), None)
            recent[entry[0]] = entry
        return entry[0]

    def _watch_handles(self, packed: PackedFunction) -> list[object]:
        """Weak references that take the function out when one of its handles is dropped."""
        recent, function = self._recent, weakref.ref(packed)

        def drop(_: object) -> None:
            # Without the lock: the garbage collector may call this in a thread that holds it.
            if (dropped := function()) is not None:
                recent.pop(dropped, None)

        handles = [value.handle() for value in packed.shared]
        return [weakref.ref(handle, drop) for handle in handles if handle is not None]

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
