"""The large arrays among tasks' arguments, which travel as values of ``put``.

Each task gets a copy-on-write view, so it may write to its array and no other task sees that.
If the array is a file that is mapped for writing, the changes go back to it.
"""

from __future__ import annotations

import pickle
import threading
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from drmaapool.dispatch.sizing import HELD_BYTES
from drmaapool.protocol.handles import SharedValue, load_value
from drmaapool.protocol.snapshots import SnapshotPickler, load_snapshot
from drmaapool.worker.shared_memory import writable_copy

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

# Jobs keep so many bytes of arrays for later tasks, beyond those of the latest and running ones.
_SPARE_BYTES = 64 * 1024**2


class Write(NamedTuple):
    """What a task has changed in a mapped file: the array's number, and its elements."""

    array: int
    positions: Any
    values: Any


class ResultsWithWrites(NamedTuple):
    results: list[Any]
    writes: list[Write]


class PackedArguments(NamedTuple):
    """One task's arguments, pickled but for their large arrays.

    Attributes:
        code: What the pickle refers to: classes, functions, handles and `_SharedArray`s.
    """

    pieces: list[bytes]
    buffers: list[bytes]
    code: list[object]

    def __repr__(self) -> str:
        return "<arguments with shared arrays>"

    def call(self, function: Callable[..., Any], writes: list[Write]) -> Any:
        """In a worker: call the function, and add its changes to mapped files to ``writes``."""
        shared = {at: each for at, each in enumerate(self.code) if type(each) is _SharedArray}
        copies = {at: writable_copy(each.array) for at, each in shared.items()}
        code = self.code.copy()
        for at, each in shared.items():
            code[at] = copies[at].view(each.kind)
        args, kwargs = load_snapshot(b"".join(self.pieces), code, *map(bytearray, self.buffers))
        result = function(*args, **kwargs)
        for at, each in shared.items():
            if each.number is not None:
                (positions,) = (_bits(copies[at]) != _bits(each.array)).ravel().nonzero()
                if len(positions):
                    writes.append(Write(each.number, positions, copies[at].flat[positions]))
        return result


class _SharedArray(NamedTuple):
    """A handle, or in a worker its array. ``number`` is set if changes are to go back."""

    array: Any
    kind: type
    number: int | None


class ArraySharer:
    """Puts the arrays of one ``Parallel`` call. Any thread may use it.

    Args:
        most_bytes: An array of up to this size travels with its task.
    """

    def __init__(self, put: Callable[[Any], SharedValue], most_bytes: float) -> None:
        self._put = put
        self._most_bytes = most_bytes
        # These three are by `_place_of` the array.
        self._handles: weakref.WeakValueDictionary[object, SharedValue]
        self._handles = weakref.WeakValueDictionary()
        self._sizes: dict[object, int] = {}
        self._recent: dict[object, SharedValue] = {}
        # A mapped array as it was put, with the tasks' changes. Those alone do not send it again.
        self._written: weakref.WeakKeyDictionary[SharedValue, Any] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def pack(self, tasks: list[Arguments]) -> tuple[Sequence[Any], list[Any]]:
        """What to send for these tasks' arguments, and the mapped arrays that they may change."""
        with self._lock:
            return self._pack(tasks)

    def apply_writes(self, outcome: Any, mapped: list[Any]) -> Any:
        """Make the tasks' changes to the mapped arrays, and return their results."""
        if type(outcome) is not ResultsWithWrites:
            return outcome
        with self._lock:
            for number, positions, values in outcome.writes:
                mapped[number].flat[positions] = values
                if handle := self._handles.get(_place_of(mapped[number])):
                    if handle not in self._written:
                        self._written[handle] = writable_copy(load_value(handle))
                    self._written[handle].flat[positions] = values
        return outcome.results

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()

    def _pack(self, tasks: list[Arguments]) -> tuple[Sequence[Any], list[Any]]:
        has_room = sum(self._sizes[place] for place in self._handles) < HELD_BYTES
        found: dict[object, _SharedArray | None] = {}
        mapped: list[Any] = []

        def share(array: Any) -> _SharedArray | None:
            writes_back = _is_mapped_for_writing(array)
            if array.dtype.hasobject or array.nbytes <= (0 if writes_back else self._most_bytes):
                return None
            if (place := _place_of(array)) not in found:
                recurs = place in self._sizes
                found[place], self._sizes[place] = None, array.nbytes
                # Arrays that only one task uses must not fill the driver's memory with copies.
                if has_room or recurs or writes_back:
                    number = len(mapped) if writes_back else None
                    if writes_back:
                        mapped.append(array)
                    found[place] = _SharedArray(self._handle(place, array), type(array), number)
            return found[place]

        try:
            _ArgumentPickler(share).dump(tasks)
            if not any(found.values()):
                return tasks, []
            held_once: dict[bytes, bytes] = {}
            return [_ArgumentPickler(share).pack(task, held_once) for task in tasks], mapped
        except Exception:
            return tasks, []  # The pool meets the same error, and explains it.
        finally:
            self._trim(found)

    def _handle(self, place: object, array: Any) -> SharedValue:
        handle = self._handles.get(place)
        # The caller may have changed the array since the task before.
        if (
            handle is None
            or (_bits(self._written.get(handle, load_value(handle))) != _bits(array)).any()
        ):
            handle = self._handles[place] = self._put(array)
        self._recent.pop(place, None)
        self._recent[place] = handle
        return handle

    def _trim(self, latest: Mapping[object, object]) -> None:
        spare = 0
        for place in reversed([place for place in self._recent if place not in latest]):
            spare += self._sizes[place]
            if latest and spare > _SPARE_BYTES:
                del self._recent[place]


class _ArgumentPickler(SnapshotPickler):
    def __init__(self, share: Callable[[Any], _SharedArray | None]) -> None:
        self._share = share
        self._pieces: list[Any] = []
        self._buffers: list[pickle.PickleBuffer] = []
        self.code = []
        file = types.SimpleNamespace(write=self._pieces.append)
        super().__init__(file, protocol=5, buffer_callback=self._buffers.append)

    def pack(self, arguments: object, held: dict[bytes, bytes]) -> PackedArguments:
        """Pieces that equal one in ``held`` are replaced by that, so a batch has each only once."""
        self.dump(((), arguments))
        pieces, buffers = (
            [held.setdefault(data, data) for data in map(bytes, part)]
            for part in (self._pieces, map(pickle.PickleBuffer.raw, self._buffers))
        )
        return PackedArguments(pieces, buffers, self.code)

    def reducer_override(self, obj: Any) -> Any:
        return self.keep(obj) if type(obj) is SharedValue else super().reducer_override(obj)

    def reduce_array(self, array: Any) -> Any:
        shared = self._share(array)
        return super().reduce_array(array) if shared is None else self.keep(shared)


def _place_of(array: Any) -> object:
    """What identifies an array. Its id would not: pandas makes new views when it is pickled."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _is_mapped_for_writing(array: Any) -> bool:
    base = array
    while base is not None and getattr(base, "mode", None) not in ("r+", "w+"):
        base = getattr(base, "base", None)
    return base is not None and bool(array.flags.writeable)


def _bits(array: Any) -> Any:
    """A view whose elements are equal only if their bytes are, unlike those of NaN and -0.0."""
    size = array.itemsize
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")
