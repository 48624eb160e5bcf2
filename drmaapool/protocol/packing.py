"""Functions, items, results and exceptions as opaque frames."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import importlib
import io
import logging
import marshal
import math
import pickle
import random
import re
import resource
import sys
import traceback
import types
import weakref
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import cloudpickle

from drmaapool.errors import Requeue
from drmaapool.protocol import missing, unsendable
from drmaapool.protocol.messages import Failure, Frame, Part, Results

# A smaller buffer costs less to copy than to send as a frame of its own.
LARGE_FRAME = 64 * 1024

SMALL_MESSAGE = 256 * 1024
"""From this size on, results are sent only when the other end has room for them."""

# Version 2 gives the same bytes for the same code each time. It lacks slices, which 3.14 needs.
_MARSHAL_VERSION = 2 if marshal.version < 5 else marshal.version
_LARGEST_PART = 8 * 1024**2
# What malloc gives, and so what an array's compiled code may count on.
_ALIGNMENT = 16

_KNOWN_BY_NAME = frozenset({"ndarray", "memmap", *unsendable.CHECKED})

_MAY_BE_MEMORY = re.compile(
    "memory|CalledProcessError|allocat|reserve|start new thread|map segment", re.IGNORECASE
)


driver_classes: set[str] = set()
"""In a runner: the names of the classes at the top level of the driver's script."""

namespace_watchers: list[Callable[[dict[str, Any]], object]] = []
"""Each is shown the globals of every function of the script that is unpickled."""

class_watchers: list[Callable[[type, Collection[str], bool], object]] = []
"""Each is told of a class, the names that a pickle will set, and whether that is a function's."""

# For each class that has travelled by value: whether it was defined in this process.
_defined_here: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
# The same classes, by the id that cloudpickle gives each, and the ids of those that arrived.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_class_ids: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def _reduce_cached(wrapper: Any) -> Any:
    name = getattr(wrapper, "__qualname__", "<unnamed>")
    if wrapper.__module__ != "__main__" and "<" not in name:
        return name
    # Pickle would look for it by name, in a script that the runner has not run.
    return _cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached_property(attribute: functools.cached_property[Any]) -> Any:
    # Before Python 3.12 it holds a lock.
    state = {name: value for name, value in vars(attribute).items() if name != "lock"}
    return functools.cached_property, (attribute.func,), state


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

    for_function = False
    dispatch_table = with_reducers(
        cloudpickle.Pickler.dispatch_table,
        {
            random.Random: reduce_generator,
            functools.cached_property: _reduce_cached_property,
            type(functools.cache(len)): _reduce_cached,
            weakref.WeakKeyDictionary: _reduce_weak_keys,  # `singledispatch` has one.
        },
    )

    def note_code(self, code: types.CodeType) -> None:
        """Called with the code of each function that is pickled by value."""

    def reduce_array(self, array: Any) -> Any:
        """Protocol 5 keeps an array read-only, where multiprocessing gives a writable copy."""
        return (array if array.flags.writeable else array.copy("K")).__reduce_ex__(5)

    def reducer_override(self, obj: Any) -> Any:
        # By name, since the modules of these classes may never be imported.
        if type(obj).__name__ in _KNOWN_BY_NAME:
            if type(obj).__module__ == "numpy":
                return self.reduce_array(obj)
            unsendable.check(obj)
        if type(obj) is types.CodeType:
            self.note_code(obj)
            # cloudpickle drops the file name, which a traceback needs.
            return marshal.loads, (marshal.dumps(obj, _MARSHAL_VERSION),)
        if not issubclass(type(obj), (type, types.FunctionType, logging.Logger)):
            return NotImplemented
        if isinstance(obj, logging.Logger):
            return _logger, (type(obj), *obj.__reduce__()[1])
        # The driver has this class, and here it may have attributes that cannot be pickled.
        if obj.__module__ == "__main__" and obj.__qualname__ in driver_classes:
            return _script_class, (obj.__qualname__, _class_ids.get(obj, ""))
        recipe = super().reducer_override(obj)
        if recipe is NotImplemented or (isinstance(obj, type) and len(recipe) < 6):
            return recipe
        if isinstance(obj, type):
            _defined_here.setdefault(obj, True)
            make, arguments, state, _, _, set_state = recipe
            state[0].update(_repeated_attributes(obj))
            _classes[class_id := arguments[-2]] = obj
            parts = set_state, state, self.for_function
            return _find_or_make_class, (class_id, make, arguments), parts, None, None, fill_class
        if submodules := _submodules_of_inner_code(obj):
            recipe = _after_importing, (submodules, *recipe[:2]), *recipe[2:]
        if obj.__module__ != "__main__":
            return recipe
        return _script_function, recipe[:2], *recipe[2:]


def _repeated_attributes(cls: type) -> dict[str, object]:
    """Those that a base has too. cloudpickle drops them, though the class may inherit others."""
    return {
        name: value
        for base in cls.__bases__
        for name, value in vars(cls).items()
        if name in vars(base)
        and vars(base)[name] is value
        and not (name.startswith("_") and name.endswith("_"))
    }


def _submodules_of_inner_code(function: types.FunctionType) -> list[types.ModuleType]:
    """The imported submodules that a function's lambdas, comprehensions and the like may name.

    After ``import scipy.signal``, cloudpickle has a worker import that only if the function's own
    code names it.
    """
    names = sorted(unsendable.names_used(function.__code__))
    if len(names) == len(function.__code__.co_names):
        return []
    values = list(map(function.__globals__.get, names))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            values.append(cell.cell_contents)
    modules = [value.__name__ for value in values if type(value) is types.ModuleType]
    named = len(modules)
    for parent in modules:
        modules += [child for name in names if sys.modules.get(child := f"{parent}.{name}")]
    return [sys.modules[name] for name in modules[named:]]


def _after_importing(_modules: object, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return make(*arguments)


def _script_function(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    function = make(*arguments)
    for watcher in namespace_watchers:
        watcher(function.__globals__)
    return function


def _find_or_make_class(class_id: str, make: Callable[..., type], arguments: Any) -> type:
    # cloudpickle makes an empty class before it looks, which `__init_subclass__` may register.
    if (cls := _classes.get(class_id)) is None:
        cls = _classes[class_id] = make(*arguments)
        _class_ids[cls] = class_id
    return cls


def fill_class(cls: type, parts: tuple[Callable[[type, Any], object], Any, bool]) -> None:
    """Set the attributes of a class that has come by value, unless it is this process's own."""
    if _defined_here.setdefault(cls, False):
        return  # Copies of its methods would have their own globals and closures.
    set_state, state, for_function = parts
    for watcher in class_watchers:
        watcher(cls, state[0], for_function)
    set_state(cls, state)


def _logger(_kind: type, name: str | None = None) -> logging.Logger:
    """Unpickling the logger's class has imported any library that must make the logger itself."""
    return logging.getLogger(name)


def _script_class(name: str, class_id: str) -> Any:
    cls = _classes.get(class_id)  # The name may be another class's by now.
    return getattr(sys.modules["__main__"], name) if cls is None else cls


def dumps(value: object, pickler: type[Pickler] = Pickler) -> bytes:
    file = io.BytesIO()
    pickler(file, protocol=5).dump(value)
    return file.getvalue()


class TooLarge(Exception):
    """A pickle has passed its limit."""


class _PickleFile:
    """Where a pickler writes. Large buffers, such as arrays', are kept apart and uncopied."""

    def __init__(self, limit: float = math.inf) -> None:
        self.pieces: list[Frame] = []
        self.buffers: list[Frame] = []
        self.size = self.buffer_size = 0
        self.limit = limit

    def write(self, piece: bytes | pickle.PickleBuffer) -> None:
        data = piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece
        self.pieces.append(data)
        self.size += len(data)
        if self.size + self.buffer_size > self.limit:
            raise TooLarge

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < LARGE_FRAME:
            return True
        self.buffers.append(raw)
        self.buffer_size += raw.nbytes
        return False

    def pickler(self) -> Pickler:
        return Pickler(self, protocol=5, buffer_callback=self.keep_in_band)

    def frames(self) -> list[Frame]:
        return [b"".join(self.pieces), *self.buffers] if self.pieces else []


def pack(value: object, limit: float = math.inf) -> list[Frame]:
    """Pickle ``value`` into frames. Raises `TooLarge` as soon as they pass ``limit`` bytes."""
    output = _PickleFile(limit)
    try:
        output.pickler().dump(value)
    except Exception as error:
        if limit == math.inf:  # Otherwise there are several items, which are tried again apart.
            unsendable.explain_item(error, value, Pickler)
        raise
    return output.frames()


class ResultPacker:
    """Pickles lists of results one after another, for the `Results` messages of one batch."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._output = _PickleFile()
        self._pickler = self._output.pickler()

    @property
    def size(self) -> int:
        return self._output.size + self._output.buffer_size

    def add(self, values: list[Any]) -> BaseException | None:
        """Add the values as one part, or return why not. Several together may be `TooLarge`."""
        output = self._output
        output.limit = self.size + _LARGEST_PART if len(values) > 1 else math.inf
        pieces, buffers, size = len(output.pieces), len(output.buffers), output.size
        try:
            self._pickler.dump(values)
        except BaseException as error:
            del output.pieces[pieces:], output.buffers[buffers:]
            output.size, output.buffer_size = size, size_of(output.buffers)
            self._pickler = output.pickler()
            if len(values) == 1:
                unsendable.explain_result(error, values[0], Pickler)
            return error
        self._pickler.clear_memo()
        self._parts.append((len(values), output.size - size, len(output.buffers) - buffers))
        return None

    def take(self) -> tuple[list[Part], list[Frame]]:
        output = self._output
        parts, frames = self._parts, output.frames()
        self._parts, output.pieces, output.buffers = [], [], []
        output.size = output.buffer_size = 0
        return parts, frames


def join_results(messages: list[tuple[Results, list[Frame]]]) -> tuple[Results, list[Frame]]:
    """One message in place of several in a row from one batch."""
    if len(messages) == 1:
        return messages[0]
    parts = [part for message, _ in messages for part in message.parts]
    failures = {at: each for message, _ in messages for at, each in message.failures.items()}
    pickles = b"".join(frames[0] for _, frames in messages if frames)
    buffers = [buffer for _, frames in messages for buffer in frames[1:]]
    return messages[-1][0]._replace(parts=parts, failures=failures), [pickles, *buffers]


def unpack_results(
    parts: list[Part], frames: Sequence[Frame]
) -> list[tuple[int, list[Any] | BaseException]]:
    """Runs of results, each with its length. A part that cannot be read gives its error."""
    runs: list[tuple[int, list[Any] | BaseException]] = []
    pickles = memoryview(frames[0] if frames else b"")
    values: list[Any] = []
    start, first = 0, 1
    for count, size, buffers in parts:
        try:
            own = map(_usable, frames[first : first + buffers]) if buffers else None
            values += pickle.loads(pickles[start : start + size], buffers=own)
        except BaseException as error:
            runs += [(len(values), values), (count, error)]
            values = []
        start, first = start + size, first + buffers
    return [run for run in (*runs, (len(values), values)) if run[0]]


def unpack(frames: Sequence[Frame]) -> Any:
    """Undo `pack`."""
    return pickle.loads(frames[0], buffers=map(_usable, frames[1:]))


def _usable(frame: Frame) -> Frame:
    """The frame as an array's memory: itself, or a copy if it is read-only or not aligned."""
    view = memoryview(frame)
    if view.readonly or ctypes.addressof(ctypes.c_char.from_buffer(view)) % _ALIGNMENT:
        return bytearray(view)
    return frame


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
    text += _address_space_note(error) + unsendable.manager_note(error) + missing.note(error)
    out_of_memory, requeue = isinstance(error, MemoryError), isinstance(error, Requeue)
    return Failure(pickled, describe(error), text, out_of_memory, in_initializer, requeue=requeue)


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
    """Unpickles as an exception, without a call to its ``__init__``."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
