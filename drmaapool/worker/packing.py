"""Functions, items, results and exceptions as opaque frames."""

from __future__ import annotations

import copy
import io
import marshal
import pickle
import re
import resource
import sys
import traceback
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle

from drmaapool.worker.messages import Failure, Frame

# A smaller buffer costs less to copy than to send as a frame of its own.
LARGE_FRAME = 64 * 1024

_MAY_BE_MEMORY = re.compile(
    "memory|CalledProcessError|allocat|reserve|start new thread|map segment", re.IGNORECASE
)


driver_classes: set[str] = set()
"""In a runner: the names of the classes at the top level of the driver's script."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            # cloudpickle drops the file name, which a traceback needs.
            return marshal.loads, (marshal.dumps(obj, 2),)
        if not issubclass(type(obj), (type, types.FunctionType)):
            return NotImplemented
        # Sent back by value, a class would replace the driver's own methods with copies.
        if obj.__module__ == "__main__" and obj.__qualname__ in driver_classes:
            return _script_class, (obj.__qualname__,)
        return super().reducer_override(obj)


def _script_class(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)


def dumps(value: object, **options: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5, **options).dump(value)
    return file.getvalue()


def pack(value: object) -> list[Frame]:
    """Pickle ``value``. Large buffers, such as arrays', follow as frames, uncopied."""
    buffers: list[Frame] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < LARGE_FRAME:
            return True
        buffers.append(raw)
        return False

    return [dumps(value, buffer_callback=keep_in_band), *buffers]


def unpack(frames: Sequence[Frame]) -> Any:
    """Undo `pack`."""
    return pickle.loads(frames[0], buffers=frames[1:])


def size_of(frames: Sequence[Frame]) -> int:
    return sum(map(len, frames))


def describe(error: BaseException) -> str:
    """An exception's type and message, even if its ``__str__`` fails."""
    return "".join(traceback.format_exception_only(error)).strip()


def pack_failure(error: BaseException, *, in_initializer: bool = False) -> Failure:
    """Pack an exception, with a text that stands in if it cannot be rebuilt."""
    try:
        pickled = _pickle_exception(error)
    except BaseException:
        pickled = None
    below_runner = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, below_runner))
    text += _address_space_note(error)
    return Failure(pickled, describe(error), text, isinstance(error, MemoryError), in_initializer)


def _address_space_note(error: BaseException) -> str:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY or not _MAY_BE_MEMORY.search(describe(error)):
        return ""
    return (
        f"This job limits each process to {limit // 1024**2} MB of address space (ulimit -v), "
        "which counts memory that is only reserved. A JVM or a threaded library reserves gigabytes "
        "more than it uses, and fails under this limit. Raise `memory`, or make the program "
        "reserve less (for Java: -Xmx, -XX:CompressedClassSpaceSize, -XX:ReservedCodeCacheSize).\n"
    )


def _pickle_exception(error: BaseException) -> bytes:
    try:
        if copy.copy(error).args == error.args:
            return dumps(error)
    except Exception:
        pass
    # Pickle calls the class with `args`, which fails or garbles the message whenever
    # `__init__` takes other arguments than it passes on.
    state = {name: value for name, value in vars(error).items() if _can_pickle(value)}
    args = tuple(arg if _can_pickle(arg) else repr(arg) for arg in error.args)
    return dumps(_Rebuilt(type(error), args, state))


def _can_pickle(value: object) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True


class _Rebuilt:
    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
