"""The user's modules as they travel with a pool's functions."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from drmaapool.errors import ConfigError
from drmaapool.protocol.functions import PackedFunction, PackedModules
from drmaapool.sources.bytecode import Imports, imports_of
from drmaapool.sources.loaded import LOADED
from drmaapool.sources.reloads import assigned_from_outside, partial_reloads
from drmaapool.sources.snapshot import Collector, Snapshot
from drmaapool.sources.source import Source

if TYPE_CHECKING:
    from drmaapool.sources.ship.pack import Shipment

# Single calls spend at most this share of their time on looking for edited files.
_SHARE_OF_TIME = 0.005
_LONGEST_PAUSE = 2.0


class Modules(NamedTuple):
    """A snapshot that is ready to send.

    Attributes:
        version: How many times an edit has come between two of the pool's snapshots.
    """

    snapshot: Snapshot
    packed: PackedModules
    version: int


class ModuleCache:
    """Gives the same `Modules` until the code changes, so a job is sent it once.

    Any thread may use it.
    """

    def __init__(
        self,
        initializer: PackedFunction | None,
        shipment: Shipment | None,
        warn: Callable[[str], None],
    ) -> None:
        self._warn = warn
        self._unchanged = shipment
        self._shipped = PackedFunction(*shipment.frames) if shipment else None
        self._lock = threading.RLock()
        self._collector = Collector()
        self._initializers = _imports([initializer] if initializer else [])
        self._wanted = Imports()
        self._latest: Modules | None = None
        self._not_imported: list[Source] = []
        self._state: tuple[int, int] | None = None
        self._due = 0.0
        self._last_calls: list[int] = []
        self._warned: list[str] = []
        # An initializer is the way round, and may well set them.
        if initializer is None and (names := assigned_from_outside()):
            warn(
                "Workers import modules afresh, and lack what the driver has assigned to "
                f"{', '.join(f'`{name}`' for name in names[:5])}. If they need that, set it in the "
                "pool's `initializer`."
            )

    def for_map(self, function: PackedFunction, *, checkpointed: bool) -> Modules:
        """The modules as they are now, with all that the function may import."""
        if checkpointed and (partial := partial_reloads()):
            raise ConfigError(f"The checkpoint cannot be used. {partial[0]}")
        if self._unchanged and (path := self._unchanged.changed()):
            self._unchanged = None
            self._warn(
                f"{path} has changed since the pool was opened. Workers that do not share the "
                "driver's files have what `ship` read then: open a new pool to send it again."
            )
        return self._take(_imports([function]))

    def for_calls(self, functions: Sequence[PackedFunction]) -> PackedModules:
        """The latest modules. It reads files only if a function imports what no earlier one did."""
        if (ids := [function.id for function in functions]) != self._last_calls:
            imports = _imports(functions)
            if self._wanted.including(imports) != self._wanted:
                self._take(imports)
            self._last_calls = ids
        return (self._latest or self._take(Imports())).packed

    def refresh(self, *, idle: bool) -> None:
        """Before a single call: take up every import and reload.

        Edits to what is not imported are looked for if the pool is idle, and else now and then.
        """
        if (
            self._state != LOADED.state()
            or time.monotonic() > self._due
            or (idle and self._not_imported and self._collector.any_edited(self._not_imported))
        ):
            self._take(Imports())

    def _take(self, imports: Imports) -> Modules:
        with self._lock:
            began, state, latest = time.monotonic(), LOADED.state(), self._latest
            wanted = self._wanted.including(imports).including(self._initializers)
            snapshot = self._collector.take(wanted)
            if latest is None or snapshot != latest.snapshot:
                version = latest.version + snapshot.edits(latest.snapshot) if latest else 0
                latest = self._latest = Modules(
                    snapshot, PackedModules(snapshot.encode(), self._shipped), version
                )
                self._not_imported = snapshot.not_imported()
                known, self._warned = self._warned, partial_reloads()
                for text in self._warned:
                    if text not in known:
                        self._warn(text)
            now = time.monotonic()
            self._wanted, self._state = wanted, state
            self._due = now + min(_LONGEST_PAUSE, (now - began) / _SHARE_OF_TIME)
            return latest


def _imports(functions: Sequence[PackedFunction]) -> Imports:
    """What the code that travels by value may import."""
    package = getattr(sys.modules["__main__"], "__package__", None)
    found = {imports_of(code, package, code.co_filename) for f in functions for code in f.code}
    return functools.reduce(Imports.including, found, Imports())
