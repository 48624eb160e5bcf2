"""A runner's view of the memory that holds a value of ``put``."""

from __future__ import annotations

import errno
import mmap
import os
import weakref
from typing import Any


class SharedFile:
    """A value's file in a runner, from the descriptors that came with a message."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            weakref.finalize(self, os.close, descriptor)

    def map(self, access: int = mmap.ACCESS_READ) -> _Mapping:
        if not self._descriptors:
            raise OSError(errno.EMFILE, "A worker has too many open files to take a shared value")
        block = _Mapping(self._descriptors[0], 0, access=access)
        block.file = self
        return block


class _Mapping(mmap.mmap):
    file: SharedFile


def writable_copy(array: Any) -> Any:
    """A copy of a shared array. In a runner it takes memory only where it is written to."""
    import numpy

    block = array
    while (inner := getattr(block, "base", getattr(block, "obj", None))) is not None:
        block = inner
    if type(block) is not _Mapping:
        return array.view(f"V{array.itemsize}").copy("K").view(array.dtype)  # With any padding.
    offset = array.ctypes.data - numpy.frombuffer(block, "u1").ctypes.data
    private = block.file.map(mmap.ACCESS_COPY)
    return numpy.ndarray(array.shape, array.dtype, private, offset, array.strides)
