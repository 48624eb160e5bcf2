"""The records that are not yet safe in a checkpoint's file."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from io import FileIO

from drmaapool.checkpoint.records import Piece, read_in_steps
from drmaapool.system.files import write_all

MEMORY_LIMIT = 64 << 20
"""The bytes that are kept in memory. What comes after them goes to a temporary file."""
TOTAL_LIMIT = 4 << 30


class Backlog:
    """Bytes in order, in bounded memory.

    Attributes:
        size: How many there are.
    """

    def __init__(self) -> None:
        self.size = 0
        self._in_memory: list[bytes] = []
        self._overflow: FileIO | None = None
        self._overflow_size = 0

    def add(self, pieces: Sequence[Piece], size: int) -> bool:
        """Copy in pieces of ``size`` bytes together. False if there is no room for all of them."""
        if self.size + size > TOTAL_LIMIT:
            return False
        if self.size + size <= MEMORY_LIMIT and not self._overflow_size:
            self._in_memory.append(b"".join(pieces))
        else:
            try:
                self._overflow = self._overflow or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self._overflow.seek(self._overflow_size, os.SEEK_SET)
                for piece in pieces:
                    write_all(self._overflow.write, piece)
            except OSError:
                return False
            self._overflow_size += size
        self.size += size
        return True

    def __iter__(self) -> Iterator[bytes]:
        yield from self._in_memory
        if self._overflow:
            yield from read_in_steps(self._overflow.fileno(), 0, self._overflow_size)

    def clear(self) -> None:
        if self._overflow:
            with contextlib.suppress(OSError):
                self._overflow.close()
        self._in_memory, self._overflow = [], None
        self.size = self._overflow_size = 0
