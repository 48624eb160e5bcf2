"""Functions, items, results and exceptions as opaque frames."""

from __future__ import annotations

import copy
import functools
import importlib
import io
import marshal
import pickle
import random
import re
import resource
import sys
import traceback
import types
import weakref
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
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

namespace_watchers: list[Callable[[dict[str, Any]], object]] = []
"""Each is shown the globals of every function of the script that is unpickled."""


def _reduce_cached(wrapper: Any) -> Any:
    name = getattr(wrapper, "__qualname__", "<unnamed>")
    if wrapper.__module__ != "__main__" and "<" not in name:
        return name
    # Pickle would look for it by name, in a script that the runner has not run.
    return _cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_weak_keys(mapping: Mapping[Any, Any]) -> Any:
    return weakref.WeakKeyDictionary, (), None, None, iter(list(mapping.items()))


def _own_generator(module: str) -> Any:
    return importlib.import_module(module).random.__self__


def reduce_generator(generator: Any) -> Any:
    """Pickle a random generator, unless it is the one that each process has its own of."""
    # `from random import random` gives a method of the module's hidden generator. With a copy of
    # that, every worker and every map would draw the same numbers.
    for module in ("random", "numpy.random"):
        if module in sys.modules and generator is _own_generator(module):
            return _own_generator, (module,)
    return generator.__reduce_ex__(5)


def with_reducers(table: ChainMap[type, Any], reducers: Mapping[type, Any]) -> ChainMap[type, Any]:
    """A dispatch table with more in it. It gets no new link, which would cost every object."""
    return ChainMap({**table.maps[0], **reducers}, *table.maps[1:])


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, for what a script that was written for multiprocessing may hold."""

    dispatch_table = with_reducers(
        cloudpickle.Pickler.dispatch_table,
        {
            random.Random: reduce_generator,
            type(functools.cache(len)): _reduce_cached,
            weakref.WeakKeyDictionary: _reduce_weak_keys,  # `singledispatch` has one.
        },
    )

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            # cloudpickle drops the file name, which a traceback needs.
            return marshal.loads, (marshal.dumps(obj, 2),)
        if not issubclass(type(obj), (type, types.FunctionType)):
            return NotImplemented
        # Sent back by value, a class would replace the driver's own methods with copies.
        if obj.__module__ == "__main__" and obj.__qualname__ in driver_classes:
            return _script_class, (obj.__qualname__,)
        recipe = super().reducer_override(obj)
        if recipe is NotImplemented or isinstance(obj, type) or obj.__module__ != "__main__":
            return recipe
        return _script_function, recipe[:2], *recipe[2:]


def _script_function(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    function = make(*arguments)
    for watcher in namespace_watchers:
        watcher(function.__globals__)
    return function


def _script_class(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)


def dumps(value: object, pickler: type[Pickler] = Pickler, **options: Any) -> bytes:
    file = io.BytesIO()
    pickler(file, protocol=5, **options).dump(value)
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
