"""Writing and reading files and streams."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any


def write_atomically(path: str, content: str | bytes, mode: int = 0o600) -> None:
    """Create or replace a file, so that no reader sees a part of it. Raises `OSError`.

    The file has ``mode``, less the umask, from the start. Text is encoded as file names are.
    """
    draft = f"{path}.{os.urandom(4).hex()}.new"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(os.fsencode(content))
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def unnamed_file() -> IO[bytes]:
    """A file with no name. Where it can be, it is in memory, so that a full disk does no harm."""
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return open(os.memfd_create("drmaapool"), "w+b")
    return tempfile.TemporaryFile()


def write_all(write: Callable[[Any], int], data: bytes | memoryview) -> None:
    """Write all of ``data`` through a function that may take only a part, as `os.write` does."""
    rest = memoryview(data)
    while rest:
        rest = rest[write(rest) :]


def read_tail(file: IO[bytes], size: int) -> str:
    """The last ``size`` bytes of an open file, as text."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read().decode(errors="replace")


def identify_streams() -> tuple[str, ...]:
    """A name each for where standard output and standard error go, the same in any process."""
    names = ["", ""]
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            names[descriptor - 1] = f"{os.uname().nodename} {status.st_dev} {status.st_ino}"
    return tuple(names)
