"""Functions, items, results and exceptions as opaque frames."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Sequence
from typing import Any

import cloudpickle

from drmaapool.worker.messages import Failure, Frame

# A smaller buffer costs less to copy than to send as a frame of its own.
LARGE_FRAME = 64 * 1024


def pack(value: object) -> list[Frame]:
    """Pickle ``value``. Large buffers, such as arrays', follow as frames, uncopied."""
    buffers: list[Frame] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < LARGE_FRAME:
            return True
        buffers.append(raw)
        return False

    return [cloudpickle.dumps(value, protocol=5, buffer_callback=keep_in_band), *buffers]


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
    return Failure(pickled, describe(error), text, isinstance(error, MemoryError), in_initializer)


def _pickle_exception(error: BaseException) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(error)
        if pickle.loads(pickled).args == error.args:
            return pickled
    except Exception:
        pass
    # Pickle calls the class with `args`, which fails or garbles the message whenever
    # `__init__` takes other arguments than it passes on.
    state = {name: value for name, value in vars(error).items() if _can_pickle(value)}
    args = tuple(arg if _can_pickle(arg) else repr(arg) for arg in error.args)
    pickled = cloudpickle.dumps(_Rebuilt(type(error), args, state))
    return pickled


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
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
