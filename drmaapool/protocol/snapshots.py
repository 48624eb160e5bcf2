"""Items as they were when they were handed over, however long they then wait for a worker."""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import types
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from drmaapool.protocol import unsendable
from drmaapool.protocol.handles import References, reduce_to, refer_to
from drmaapool.protocol.messages import Frame
from drmaapool.protocol.packing import Pickler

IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, type(None)})

# Of a tuple, list or dict, so many parts are looked at.
_PARTS = 16


def parts_of(item: Any) -> Iterable[object]:
    """The first parts of a tuple or list, or the first values of a dict."""
    if type(item) is dict:
        item = item.values()
    elif type(item) not in (tuple, list):
        return ()
    return itertools.islice(item, _PARTS)


class OwnCopy:
    """Is unpickled as a copy of ``copy`` that shares nothing with the rest of the pickle.

    Attributes:
        copy: What `Snapshots.take` gave. That may be the value itself, which other calls hold too.
    """

    __slots__ = ("copy",)
    copy: Any

    def __init__(self, copy: Any) -> None:
        self.copy = copy

    def __reduce__(self) -> tuple[Any, ...]:
        if type(self.copy) is ItemSnapshot:
            return self.copy.__reduce__()
        if type(self.copy) not in IMMUTABLE:
            with contextlib.suppress(Exception):  # It fails again below, and is explained.
                return ItemSnapshot(self.copy, None).__reduce__()
        return reduce_to(self.copy)


class FutureValue(OwnCopy):
    """Stands for a future in a snapshot. It has a ``copy`` once that has a result."""

    __slots__ = ()

    def __init__(self) -> None:
        pass


FoundFutures = list[tuple[Future[Any], FutureValue]]


class ItemSnapshot:
    """A pickle of an item. Pickled in its turn and unpickled, it is a copy of that item.

    Attributes:
        item: The object itself, which may have changed since.
        size: The bytes that it does not share with the snapshot before it.
        futures: Those in the item, each with what stands for it; ``None`` if it may hold none.
    """

    __slots__ = (
        "__weakref__",
        "_buffers",
        "_code",
        "_pieces",
        "_shared",
        "futures",
        "item",
        "size",
    )
    _pieces: list[bytes]
    _buffers: list[bytearray]

    def __init__(self, item: Any, before: ItemSnapshot | None, with_futures: bool = False) -> None:
        self.item = item
        self.size = 0
        pieces: list[Any] = []
        buffers: list[pickle.PickleBuffer] = []
        file = types.SimpleNamespace(write=pieces.append)
        pickler = SnapshotPickler(file, protocol=5, buffer_callback=buffers.append)
        self._code = pickler.code = []
        self.futures = pickler.futures = [] if with_futures else None
        # What recurs goes first, so that its pieces are the same each time and are held only once.
        with References() as shared:
            pickler.dump((list(_recurring(item, before.item)) if before else (), item))
        self._shared = tuple(shared)
        self._pieces = self._keep(bytes, pieces, before._pieces if before else [])
        raw = [buffer.raw() for buffer in buffers]
        self._buffers = self._keep(bytearray, raw, before._buffers if before else [])

    def __sizeof__(self) -> int:
        return 2 * self.size  # With the item, which is taken to be as large.

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shared and not refer_to(self._shared):
            return reduce_to(self.load())
        buffers = map(pickle.PickleBuffer, self._buffers)
        return load_snapshot, (b"".join(self._pieces), self._code, *buffers)

    def load(self) -> Any:
        """A new copy of the item, as it was."""
        code = [copy_of(each.copy) if type(each) is FutureValue else each for each in self._code]
        return load_snapshot(b"".join(self._pieces), code, *map(bytearray, self._buffers))

    def _keep(self, copy: type[Any], new: list[Any], old: list[Any]) -> list[Any]:
        kept = []
        for at, data in enumerate(new):
            if at < len(old) and old[at] == data:
                kept.append(old[at])
            else:
                kept.append(copy(data))
                self.size += len(kept[-1])
        return kept


def _recurring(item: object, before: object, depth: int = 2) -> Iterator[object]:
    for part, earlier in zip(parts_of(item), parts_of(before), strict=False):
        if type(part) in IMMUTABLE:
            continue
        if part is earlier:
            yield part
        elif depth > 1:
            yield from _recurring(part, earlier, depth - 1)


class Snapshots:
    """Takes one snapshot after another. Any thread may use it.

    Args:
        most_bytes: While the snapshots that still exist come to this, no more are taken.
        with_futures: Whether an item may hold futures. One that does always gets a snapshot.

    Attributes:
        ran_out: Whether an item has had to go without a snapshot, for lack of room.
    """

    ran_out = False

    def __init__(self, most_bytes: float, *, with_futures: bool = False) -> None:
        self._with_futures = with_futures
        self._room = most_bytes
        self._sizes: dict[weakref.ref[ItemSnapshot], int] = {}
        self._last: weakref.ref[ItemSnapshot] | None = None

    def take(self, item: Any) -> Any:
        """What to send in the item's place: a copy, an `ItemSnapshot`, or if need be the item."""
        kind = type(item)
        if kind in IMMUTABLE:
            return item
        if kind in (tuple, list, dict) and len(item) <= _PARTS:
            values = item.values() if kind is dict else ()
            if IMMUTABLE.issuperset(map(type, (*item, *values))):
                return kind(item)
        if self._room <= 0 and not (self._with_futures and holds_futures(item)):
            self.ran_out = True
            return item
        try:
            snapshot = ItemSnapshot(item, self._last() if self._last else None, self._with_futures)
        except Exception as error:
            if self._with_futures and holds_futures(item):
                # Its batch would stop at the future, and blame that.
                unsendable.explain_item(error, [(0, *item)], _FutureFinder)
                raise
            return item  # It fails again with its batch, and the error is then this item's.
        self._last = reference = weakref.ref(snapshot, self._freed)
        self._sizes[reference] = snapshot.size
        self._room -= snapshot.size
        return snapshot

    def _freed(self, reference: weakref.ref[ItemSnapshot]) -> None:
        size = self._sizes.pop(reference)
        self._room += size


def original(item: Any) -> Any:
    """The item that this stands for, if it is a snapshot."""
    return item.item if type(item) is ItemSnapshot else item


def copy_of(value: Any) -> Any:
    """A value, or a snapshot's item, as another process gets it, but with this one's classes."""
    if type(value) in IMMUTABLE:
        return value
    return (value if type(value) is ItemSnapshot else ItemSnapshot(value, None)).load()


def _code_at(position: int) -> Any:
    """Stands in a snapshot's pickle for a look-up in its list of classes and functions."""
    raise NotImplementedError


class SnapshotPickler(Pickler):
    """Leaves classes and functions to the batch's pickle, which holds each only once."""

    code: list[object]
    futures: FoundFutures | None = None

    def is_code(self, obj: Any) -> bool:
        kind = type(obj)
        return issubclass(kind, type) or (kind is types.FunctionType and not obj.__closure__)

    def keep(self, obj: object) -> Any:
        """Reduce an object to its position in `code`."""
        self.code.append(obj)
        return _code_at, (len(self.code) - 1,)

    def reducer_override(self, obj: Any) -> Any:
        if obj is _code_at:
            return NotImplemented
        if callable(obj) and self.is_code(obj):
            return self.keep(obj)
        if self.futures is not None and issubclass(type(obj), Future):
            self.futures.append((obj, value := FutureValue()))
            return self.keep(value)
        return super().reducer_override(obj)


class _FutureFinder(SnapshotPickler):
    futures: FoundFutures

    def __init__(self, file: object, protocol: int = 5) -> None:
        super().__init__(file, protocol=protocol, buffer_callback=lambda _: False)
        self.code, self.futures = [], []


def holds_futures(item: object) -> bool:
    """True if pickling the item meets a future. The pickle is not kept, and no array is copied."""
    finder = _FutureFinder(types.SimpleNamespace(write=id))
    with contextlib.suppress(Exception), References():
        finder.dump(item)
    return bool(finder.futures)


class _SnapshotUnpickler(pickle.Unpickler):
    code: list[object]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _code_at.__name__):
            return self.code.__getitem__
        return super().find_class(module, name)


def load_snapshot(pickled: Frame, code: list[object], *buffers: Any) -> Any:
    """Read a pair that a `SnapshotPickler` has pickled, and return its second part."""
    unpickler = _SnapshotUnpickler(io.BytesIO(pickled), buffers=buffers)
    unpickler.code = code
    return unpickler.load()[1]
