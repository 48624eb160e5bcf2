"""A value's content as bytes that are the same in every process and Python version.

A pickle will not do: it depends on the order of sets, on which equal objects are the same object,
and on the modules that a version keeps its classes in. Stored keys rest on this encoding, so any
change to it is a change of the file format.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import numbers
import os
import pathlib
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, MappingView
from hashlib import blake2b
from typing import Any

from drmaapool.checkpoint.arrays import array_content
from drmaapool.needs import WithNeeds
from drmaapool.protocol.handles import SharedValue, load_value

DIGEST_SIZE = 16


class Unrecognisable(Exception):
    """A value's content cannot be read, so it cannot be encoded."""


def digest(data: bytes | memoryview) -> bytes:
    """A short, collision-resistant hash."""
    return blake2b(data, digest_size=DIGEST_SIZE).digest()


def name_of(value: Any) -> str:
    """A class's or function's package and name. The submodule is left out: it may move."""
    package = (getattr(value, "__module__", None) or "").partition(".")[0].lstrip("_")
    return f"{package}.{value.__qualname__}"


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return b"s%d:%b" % (len(data), data)


ATOMS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda value: b"n",
    bool: lambda value: b"t" if value else b"f",
    int: lambda value: b"i%x;" % value,
    float: lambda value: b"d%b;" % value.hex().encode(),
    complex: lambda value: b"c%b,%b;" % (value.real.hex().encode(), value.imag.hex().encode()),
    str: _text,
    bytes: lambda value: b"b" + digest(value),
    bytearray: lambda value: b"b" + digest(value),
    memoryview: lambda value: b"b" + digest(value if value.c_contiguous else value.tobytes()),
}


class Encoder:
    """Encodes one value. A subclass decides how functions and classes are represented."""

    def __init__(self) -> None:
        # Each value is kept alive, so that its id is not reused.
        self._seen: dict[int, tuple[bytes, object]] = {}
        self._depth = 0

    def function(self, value: types.FunctionType) -> object:
        """The value to encode in place of a function."""
        return name_of(value)

    def cls(self, value: type) -> object:
        """The value to encode in place of a class."""
        return name_of(value)

    def opaque(self, value: object) -> object:
        """The value to encode in place of one whose content cannot be read."""
        raise Unrecognisable(f"a {type(value).__qualname__} does not show its content")

    def shared(self, handle: SharedValue) -> bytes:
        """A handle is encoded as its value is."""
        return self.encode(load_value(handle))

    def encode(self, value: Any) -> bytes:
        """Bytes that are unique to this content, and are not a prefix of any other's."""
        if atom := ATOMS.get(type(value)):
            return atom(value)
        if seen := self._seen.get(id(value)):
            return seen[0]
        self._seen[id(value)] = b"^%d;" % self._depth, value  # Encodes a cycle back to here.
        self._depth += 1
        encoded = self._compound(value)
        self._depth -= 1
        self._seen[id(value)] = encoded, value
        return encoded

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is tuple:
            return _joined(b"(", map(self.encode, value))
        if kind is list:
            return _joined(b"[", map(self.encode, value))
        if kind is dict:
            pairs = [self.encode(name) + self.encode(item) for name, item in value.items()]
            return _joined(b"{", sorted(pairs))
        if kind is set or kind is frozenset:
            return _joined(b"<", sorted(map(self.encode, value)))
        if kind is SharedValue:
            return self.shared(value)
        if kind is WithNeeds:
            return self.encode(value.__wrapped__)
        return _joined(b"o", map(self.encode, self._content(value)))

    def _content(self, value: Any) -> tuple[object, ...]:
        kind = type(value)
        if isinstance(value, type):
            return "class", self.cls(value)
        if isinstance(value, pathlib.PurePath):
            return "path", str(value)
        if isinstance(value, types.FunctionType):
            return "function", self.function(value)
        if isinstance(value, types.MethodType):
            return "method", value.__func__, value.__self__
        if isinstance(value, functools.partial | functools.partialmethod):
            return "partial", value.func, value.args, value.keywords
        if isinstance(value, types.ModuleType):
            return "module", value.__name__
        if isinstance(value, enum.Enum):
            return "enum", kind, value.value
        if isinstance(value, set | frozenset):
            return "set", kind, frozenset(value), _state(getattr(value, "__dict__", None), kind)
        if isinstance(value, types.MappingProxyType):
            return "mapping", dict(value)
        if isinstance(value, MappingView) and isinstance(value, Iterable):
            return "view", list(value)
        if _belongs_to_the_process(value):
            return "process", kind
        if (content := array_content(value)) is not None:
            return content
        if isinstance(value, numbers.Rational) and kind.__module__ == "fractions":
            return "fraction", value.numerator, value.denominator
        try:
            return self._reduced(value)
        except (RecursionError, MemoryError):
            raise
        except Exception:
            return "opaque", self.opaque(value)

    def _reduced(self, value: Any) -> tuple[object, ...]:
        """What pickle would rebuild the value from."""
        kind = type(value)
        if isinstance(value, BaseException):
            from tblib import pickling_support

            # Importing dask does this too, and a key must not depend on whether that has happened.
            pickling_support.install(value)
        reducer = copyreg.dispatch_table.get(kind)
        recipe: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(recipe, str):
            # lru_cache is pickled by name, though the user's function is inside it.
            module = getattr(value, "__module__", None) or ""
            wrapped = getattr(value, "__wrapped__", None)
            return ("wrapper", wrapped) if wrapped else ("global", module.partition(".")[0], recipe)
        build, arguments, state, elements, pairs = (*recipe, None, None, None)[:5]
        return (
            "object",
            build,
            arguments,
            _state(state, kind),
            list(elements or ()),
            list(pairs or ()) if isinstance(value, OrderedDict) else dict(pairs or ()),
        )


def _belongs_to_the_process(value: object) -> bool:
    """Whether it is the environment or a global generator, of which each worker has its own."""
    return value is os.environ or any(
        value is sys.modules[name].random.__self__
        for name in ("random", "numpy.random")
        if name in sys.modules
    )


def _state(state: object, kind: type) -> object:
    """An object's state, without its cached properties."""
    if type(state) is not dict:
        return state
    cached = _cached_properties(kind)
    return {name: value for name, value in state.items() if name not in cached} or None


@functools.lru_cache(maxsize=256)
def _cached_properties(kind: type) -> frozenset[str]:
    return frozenset(
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, functools.cached_property)
    )


def _joined(tag: bytes, parts: Iterable[bytes]) -> bytes:
    return tag + digest(b"".join(parts))
