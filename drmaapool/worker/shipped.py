"""What `ship` names, in the process that keeps a pool's runners."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from collections.abc import Sequence

from drmaapool.protocol.messages import Frame
from drmaapool.sources.ship.outputs import save_outputs
from drmaapool.sources.ship.unpack import Placement, unpack


class ShippedFiles:
    """Unpacks once for all runners, in a thread.

    Args:
        folder: The pool's private folder, which the pool removes.
        temporary: Whether to make a private folder in ``folder`` instead, and remove it at the end.
    """

    def __init__(self, folder: str, *, temporary: bool) -> None:
        self._temporary = temporary
        name = f"drmaapool-{os.urandom(4).hex()}"
        self._folder = os.path.join(folder, name) if temporary else folder
        self._unpacking: asyncio.Future[Placement] | None = None

    def unpack(self, frames: Sequence[Frame]) -> asyncio.Future[Placement]:
        if self._unpacking is None:
            self._unpacking = asyncio.ensure_future(asyncio.to_thread(self._unpack, frames))
        return self._unpacking

    async def close(self) -> None:
        """Call it once the runners have ended."""
        if self._temporary and self._unpacking:
            await asyncio.wait([self._unpacking])
            await asyncio.to_thread(self._remove)

    def _unpack(self, frames: Sequence[Frame]) -> Placement:
        if self._temporary:
            with contextlib.suppress(OSError):  # `unpack` reports a folder that it needs and lacks.
                os.mkdir(self._folder, 0o700)
        return unpack(bytes(frames[0]), memoryview(frames[1]), self._folder)

    def _remove(self) -> None:
        save_outputs(self._folder)
        shutil.rmtree(self._folder, ignore_errors=True)
