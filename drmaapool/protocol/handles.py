"""The handle that ``put`` returns, and how a pickle refers to its value without holding it."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from drmaapool.units import format_size

known_values: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""By key, each `StoredValue` that this process has put or has been sent."""

_references: ContextVar[References | None] = ContextVar("references", default=None)


class References(dict[Any, None]):
    """The `PackedValue`s of the handles that are pickled inside its ``with`` block.

    Such a pickle holds only their keys, and can be read only in a process that has the values.
    """

    __slots__ = ("_token",)

    def __enter__(self) -> References:
        self._token = _references.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _references.reset(self._token)


def refer_to(values: Iterable[Any]) -> bool:
    """Add to the open `References`. Return false if there is none."""
    references = _references.get()
    if references is not None:
        references.update(dict.fromkeys(values))
    return references is not None


def reduce_to(value: object) -> tuple[Any, ...]:
    """What ``__reduce__`` returns so that an object is unpickled as ``value``."""
    return operator.getitem, ([value], 0)


class SharedValue:
    """What ``put`` returns. In a call it arrives as the value, wherever it stands.

    It works with any pool of this process, also after its own has closed. The value is freed
    everywhere once the handle is dropped and the calls that use it have ended.
    """

    def __init__(self, packed: Any) -> None:
        self._packed = packed

    def __repr__(self) -> str:
        return f"<shared {self._packed.type_name} of {format_size(self._packed.size)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        packed = self._packed
        if refer_to((packed, *packed.shared)):
            return _value_of, (packed.stored.key,)
        return reduce_to(packed.stored.load())

    def __copy__(self) -> SharedValue:
        return self

    def __deepcopy__(self, memo: object) -> SharedValue:
        return self


def load_value(handle: SharedValue) -> Any:
    """A new copy of the value as it was put, whose arrays take no more memory."""
    return handle._packed.stored.load()


def _value_of(key: str) -> Any:
    return known_values[key].value
