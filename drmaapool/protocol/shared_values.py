"""A value of ``put`` as one block of bytes, which its arrays use as their memory.

The block holds two pickles, of the value's classes and functions and of the rest, and then each
array. It travels as a function does: a small header, and the block in pieces.
"""

from __future__ import annotations

import functools
import os
import pickle
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from drmaapool.protocol import unsendable
from drmaapool.protocol.functions import PackedFunction
from drmaapool.protocol.handles import References, SharedValue, known_values
from drmaapool.protocol.messages import Frame
from drmaapool.protocol.packing import Pickler, dumps
from drmaapool.protocol.snapshots import SnapshotPickler, load_snapshot

# A job frees each piece as it copies it to shared memory. Above 32 MB, free() returns it at once.
_PIECE = 40 * 1024**2
_ALIGNMENT = 64


class StoredValue:
    """A value's block in this process. While it exists, pickles that refer to it can be read.

    Args:
        get_block: Called at the first use, so that its error is that of a call.
        code: The classes and functions, if this process has its own.
    """

    def __init__(
        self, header: Frame, get_block: Callable[[], Any], code: list[object] | None = None
    ) -> None:
        self.key, self._places = pickle.loads(header)
        self._block: memoryview | Callable[[], Any] = get_block
        self._code = code
        known_values[self.key] = self

    @functools.cached_property
    def value(self) -> Any:
        """The one copy that all calls in this process get."""
        return self.load()

    def unload(self) -> bool:
        """Drop `value`. Return whether it may take the garbage collector to free it."""
        value = vars(self).pop("value", None)
        if type(value).__name__ != "ndarray":
            return value is not None
        array = weakref.ref(value)
        del value
        return array() is not None

    def load(self) -> Any:
        if callable(self._block):
            self._block = memoryview(self._block()).toreadonly()
        code, pickled, *buffers = (self._block[start:stop] for start, stop in self._places)
        own = pickle.loads(code) if self._code is None else self._code
        return load_snapshot(pickled, own, *buffers)


class PackedValue(PackedFunction):
    """A value in the driver, as it was when it was put. It is equal only to itself."""

    def __init__(self, value: object) -> None:
        pieces: list[Any] = []
        buffers: list[pickle.PickleBuffer] = []
        file = types.SimpleNamespace(write=pieces.append)
        pickler = _ValuePickler(file, protocol=5, buffer_callback=buffers.append)
        pickler.code = []
        with References() as inner:
            pickler.dump(((), value))
            parts = [[dumps(pickler.code)], pieces, *([buffer.raw()] for buffer in buffers)]
        block, places = _join(parts)
        header = pickle.dumps((os.urandom(16).hex(), places))
        super().__init__(header, b"", shared=list(inner))
        self.frames = header, *(block[at : at + _PIECE] for at in range(0, len(block), _PIECE))
        self.size = len(block)
        self.stored = StoredValue(header, lambda: block, pickler.code)
        self.type_name = type(value).__name__

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def share(value: object) -> SharedValue:
    """Pickle a value, and return its handle."""
    if type(value) is SharedValue:
        return value
    try:
        packed = PackedValue(value)
    except Exception as error:
        unsendable.explain_value(error, value, Pickler)
        raise
    handle = SharedValue(packed)
    packed.handle = weakref.ref(handle)
    return handle


class _ValuePickler(SnapshotPickler):
    def reduce_array(self, array: Any) -> Any:
        """NumPy's own way copies arrays of times, and those with gaps, into the pickle."""
        import numpy

        if array.dtype.hasobject or not array.nbytes:
            return super().reduce_array(array)
        order = "F" if array.flags.fnc else "C"
        data = pickle.PickleBuffer(array.ravel(order).view("u1"))
        return numpy.ndarray, (array.shape, array.dtype, data, 0, None, order)


def _join(parts: Sequence[Sequence[Frame]]) -> tuple[memoryview, list[tuple[int, int]]]:
    """A block with each part's pieces in a row, and where each part starts and stops."""
    places, stop = [], 0
    for pieces in parts:
        start = stop + -stop % _ALIGNMENT
        stop = start + sum(map(len, pieces))
        places.append((start, stop))
    block = memoryview(bytearray(stop))
    for pieces, (at, _) in zip(parts, places, strict=True):
        for piece in pieces:
            block[at : at + len(piece)] = piece
            at += len(piece)
    return block, places
