"""Items and failures as bytes. They are only ever shown, so each can fall back on a text."""

from __future__ import annotations

import contextlib
import os
import pickle
import reprlib
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from drmaapool.checkpoint import pickling
from drmaapool.dispatch.retries import RemoteTraceback, cause_to_keep
from drmaapool.errors import ConfigError
from drmaapool.protocol.handles import References, known_values
from drmaapool.protocol.messages import Style
from drmaapool.protocol.packing import TooLarge, describe
from drmaapool.worker.in_driver import FailedCall

ITEM_LIMIT = 4096
"""The largest pickle of an item that is stored, in bytes."""

_SURELY_SMALL = ITEM_LIMIT // 4
_ERROR_LIMIT = 1 << 16
_INDEX = struct.Struct("<Q")
_TEXT = b"T"  # No pickle of protocol 5 starts with this.

Origin = tuple[int, object, object] | bytes
"""An item's position in the input, the item and what ``key`` made of it; or those, as stored."""


@dataclass(frozen=True)
class UnknownItem:
    """Stands for an item that a checkpoint does not hold, or that cannot be loaded here.

    Attributes:
        digest: What the checkpoint recognises the item by. No other item of the file has it.
        index: Its position in the input of the map that ran it, if the file says.
        summary: A short text of the item, or of what ``key`` made of it. It may be empty.
    """

    digest: str
    index: int | None = None
    summary: str = ""


class StoredFailure(tuple[Any, BaseException]):
    """The pair ``(item, error)`` that `Checkpoint.failures` yields."""

    _style: Style = "item"

    @classmethod
    def _of(cls, pair: tuple[Any, BaseException], *, star: bool) -> StoredFailure:
        failure = cls(pair)
        failure._style = "star" if star else "item"
        return failure

    def rerun(self, function: Callable[..., Any] | None = None) -> Any:
        """As `ItemFailure.rerun`. The file holds no function, so this one must be given."""
        if isinstance(self[0], UnknownItem):
            raise ConfigError(
                f"The checkpoint does not hold this item, number {self[0].index} of the input. "
                "Give the items too, as in `checkpoint.failures(files)`."
            )
        return FailedCall(None, self._style, self[0]).run(function)


class _Summary(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 200, 200

    def repr_instance(self, x: Any, level: int) -> str:
        # The whole text of anything else may be huge, or slow to make.
        if x is None or isinstance(x, float | complex | bool | os.PathLike):
            return super().repr_instance(x, level)
        return f"<{type(x).__qualname__}>"


class _LimitedPickler:
    """Pickles one value after another, and gives up early on a large one."""

    def __init__(self, limit: int) -> None:
        def write(piece: Any) -> None:
            if written or memoryview(piece).nbytes > limit:
                raise TooLarge
            written.append(piece)

        written: list[bytes] = []
        self._written, self._file = written, SimpleNamespace(write=write)
        self._pickler = pickle.Pickler(self._file, pickling.PROTOCOL)

    def dumps(self, value: object) -> bytes | None:
        try:
            self._pickler.dump(value)
        except Exception:
            self._written.clear()
            self._pickler = pickle.Pickler(self._file, pickling.PROTOCOL)
            return None
        self._pickler.clear_memo()
        return self._written.pop()


class ItemPickler(_LimitedPickler):
    """Makes the stored form of items. Use it from one thread at a time."""

    def __init__(self) -> None:
        super().__init__(ITEM_LIMIT)

    def stored_form(self, origin: Origin) -> bytes:
        """The item's position, and then its pickle or its summary."""
        if isinstance(origin, bytes):
            return origin
        position, item, identity = origin
        if type(item) in (float, int, str) and sys.getsizeof(item) < _SURELY_SMALL:
            return _INDEX.pack(position) + pickle.dumps(item, pickling.PROTOCOL)  # This is quicker.
        fits = not (known_values and self._has_large_handle(item))
        return _INDEX.pack(position) + ((fits and self.dumps(item)) or _summary(identity))

    def _has_large_handle(self, item: object) -> bool:
        """A handle is stored as its value, which is not loaded only to find it too large."""
        with References() as shared:
            self.dumps(item)
        return sum(value.size for value in shared) > ITEM_LIMIT


def load_item(key: bytes, data: bytes) -> Any:
    """Undo `ItemPickler.stored_form`."""
    (position,), data = _INDEX.unpack_from(data), data[_INDEX.size :]
    if data.startswith(_TEXT):
        return UnknownItem(key.hex(), position, data[len(_TEXT) :].decode())
    try:
        return pickling.loads(data)
    except Exception:
        return UnknownItem(key.hex(), position)


def dump_failure(error: BaseException) -> bytes:
    """An exception, with its text and the traceback from its worker."""
    traceback = str(cause) if isinstance(cause := cause_to_keep(error), RemoteTraceback) else ""
    pickled = _LimitedPickler(_ERROR_LIMIT).dumps(error)
    parts = describe(error)[:_ERROR_LIMIT], traceback[-_ERROR_LIMIT:], pickled
    return pickle.dumps(parts, pickling.PROTOCOL)


def load_failure(data: bytes) -> BaseException:
    """Undo `dump_failure`. An exception that cannot be rebuilt becomes a `RuntimeError`."""
    text, traceback, pickled = pickle.loads(data)
    error: BaseException = RuntimeError(f"{text} (the exception itself could not be loaded)")
    with contextlib.suppress(Exception):
        # Pickle garbles the message of a class whose `__init__` does not take its own `args`.
        if describe(rebuilt := pickling.loads(pickled)) == text:
            error = rebuilt
    if traceback:
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(traceback))
    return error


def _summary(identity: object) -> bytes:
    try:
        return _TEXT + _Summary().repr(identity)[:ITEM_LIMIT].encode(errors="replace")
    except Exception:
        return _TEXT
