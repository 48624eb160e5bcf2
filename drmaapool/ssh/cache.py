"""What a site keeps from one pool to the next: drmaapool's source, and large code by its digest."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import time
from pathlib import Path

from drmaapool.protocol.messages import Frame
from drmaapool.ssh.bootstrap import cache_folder
from drmaapool.system.files import write_atomically

# Smaller code is not worth the question, and larger code would push out all else.
CACHED_SIZES = range(32 * 1024, 64 * 1024**2)

_MOST_BYTES = 256 * 1024**2
_UNUSED_SECONDS = 30 * 86400


def digest_of(content: Frame) -> str:
    return hashlib.sha256(content).hexdigest()


def load(digest: str) -> bytes | None:
    """The content with this digest, if it is there and whole."""
    path = _folder() / digest
    with contextlib.suppress(OSError):
        os.utime(path)
        content = path.read_bytes()
        if digest_of(content) == digest:
            return content
    return None


def store(digest: str, content: Frame) -> None:
    """Keep the content, if there is room on the disk."""
    with contextlib.suppress(OSError):
        _folder().mkdir(0o700, exist_ok=True)
        write_atomically(str(_folder() / digest), bytes(content))
    prune()


def prune() -> None:
    """Remove what was not used for a month, and the oldest code beyond the bound on size."""
    oldest, total = time.time() - _UNUSED_SECONDS, 0
    # Another pool may be removing the same.
    with contextlib.suppress(OSError):
        os.utime(Path(__file__).parents[2])  # The source that this site runs is in use.
    with contextlib.suppress(OSError):
        for source in Path(cache_folder(), "code").iterdir():
            if source.stat().st_mtime < oldest:
                shutil.rmtree(source)
    with contextlib.suppress(OSError):
        files = [(path.stat(), path) for path in _folder().iterdir()]
        for status, path in sorted(files, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > _MOST_BYTES or status.st_mtime < oldest:
                path.unlink()


def _folder() -> Path:
    return Path(cache_folder(), "functions")
