"""Giving a function the values of its handles, for a call that runs in the driver.

A runner's copy of a function has them from its pickle. Here the function itself is called, so
the variables that hold a handle are given the value for the time of the call.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

from drmaapool.protocol.handles import References, known_values
from drmaapool.protocol.snapshots import IMMUTABLE, SnapshotPickler, load_snapshot
from drmaapool.protocol.unsendable import names_used, travels_by_name

_Variable = tuple[Callable[[], Any], Callable[[Any], object]]
"""What reads a variable, and what sets it."""


@contextlib.contextmanager
def with_values(function: Any) -> Iterator[Any]:
    """The function, or if it is an object that holds handles, a copy that holds their values."""
    with contextlib.ExitStack() as undo:
        yield _resolve(function, undo, set()) if known_values else function


def _resolve(value: Any, undo: contextlib.ExitStack, seen: set[int]) -> Any:
    if type(value) in IMMUTABLE or id(value) in seen:
        return value
    pieces: list[Any] = []
    buffers: list[pickle.PickleBuffer] = []
    file = types.SimpleNamespace(write=pieces.append)
    pickler = _CodeKeepingPickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.code = []
    try:
        with References() as handles:
            pickler.dump(((), value))
    except Exception:
        return value  # Calls in the driver may use what no worker could be sent.
    for code in pickler.code:
        if id(code) not in seen and not travels_by_name(code):
            seen.add(id(code))
            for read, write in _variables(code):
                with contextlib.suppress(KeyError, ValueError):  # It has no value.
                    old = read()
                    if (new := _resolve(old, undo, seen)) is not old:
                        write(new)
                        seen.add(id(new))
                        undo.callback(_restore, (read, write), old, new)
    return load_snapshot(b"".join(pieces), pickler.code, *buffers) if handles else value


def _restore(variable: _Variable, old: object, new: object) -> None:
    read, write = variable
    with contextlib.suppress(KeyError, ValueError, AttributeError):  # The call has deleted it.
        if read() is new:
            write(old)


def _variables(code: Any) -> Iterator[_Variable]:
    """Those that would travel with a function or a class."""
    partial = functools.partial
    if isinstance(code, type):
        for name in ("__bases__", *vars(code)):
            own = vars(code).__getitem__ if name in vars(code) else partial(getattr, code)
            yield partial(own, name), partial(setattr, code, name)
        return
    for names, namespace in (names_used(code.__code__), code.__globals__), (vars(code), vars(code)):
        for name in list(names):
            yield partial(namespace.__getitem__, name), partial(namespace.__setitem__, name)
    cells = [(cell, "cell_contents") for cell in code.__closure__ or ()]
    for owner, name in [*cells, (code, "__defaults__"), (code, "__kwdefaults__")]:
        yield partial(getattr, owner, name), partial(setattr, owner, name)


class _CodeKeepingPickler(SnapshotPickler):
    def is_code(self, obj: object) -> bool:
        return issubclass(type(obj), type | types.FunctionType)
