"""How a function from the user's script keeps its globals on the way to a runner.

cloudpickle gives each pickle of ``__main__``'s functions a namespace of its own. Programs written
for multiprocessing expect one: an initializer sets a global that the mapped function reads, and
a function hands another to a process pool of its own, by name.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import io
import itertools
import logging
import os
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from drmaapool.protocol import interpreter, unsendable, warning_filters
from drmaapool.protocol.class_attributes import ClassAttributes
from drmaapool.protocol.handles import References, SharedValue
from drmaapool.protocol.messages import Frame
from drmaapool.protocol.packing import (
    Pickler,
    class_watchers,
    driver_classes,
    dumps,
    namespace_watchers,
    reduce_generator,
    unpack,
    with_reducers,
)
from drmaapool.protocol.snapshots import IMMUTABLE, SnapshotPickler
from drmaapool.sources.importer import Importer, shipped_place
from drmaapool.sources.tracebacks import script_text, use_script_text

_DEFINITIONS = (types.FunctionType, types.ModuleType, type)


def _anchor() -> None:
    """Travels beside a function, to show the runner the namespace that they share."""


def _reduce_environment(mapping: Any) -> Any:
    return (getattr, (os, "environ")) if mapping is os.environ else mapping.__reduce_ex__(5)


def _set_missing_level(logger: logging.Logger, level: int) -> None:
    if not logger.level:
        logger.setLevel(level)


def _hidden_bar(kind: Any, base: Any, total: float | None, count: float) -> Any:
    bar = kind.__new__(kind)
    base.__init__(bar, total=total, initial=count, disable=True)
    return bar


class FunctionPickler(Pickler):
    """Keeps a function's `environ` that of the process it runs in, and its loggers' levels.

    A tqdm bar becomes one that draws nothing.
    """

    for_function = True
    dispatch_table = with_reducers(Pickler.dispatch_table, {type(os.environ): _reduce_environment})

    def __init__(self, file: io.BytesIO, protocol: int = 5) -> None:
        super().__init__(file, protocol=protocol)
        self.code: list[types.CodeType] = []

    def note_code(self, code: types.CodeType) -> None:
        self.code.append(code)

    def reduce_array(self, array: Any) -> Any:
        unsendable.warn_if_shared(array)
        return NotImplemented

    def reducer_override(self, obj: Any) -> Any:
        if base := unsendable.bar_class(obj):
            unsendable.warn_of_bar(obj)
            return _hidden_bar, (type(obj), base, obj.total, obj.n), {"desc": obj.desc}
        recipe = super().reducer_override(obj)
        if issubclass(type(obj), logging.Logger):
            return *recipe, obj.level, None, None, _set_missing_level
        return recipe


def _take_on(argv: list[str], log_level: int, recursion_limit: int) -> None:
    """Set what a forked worker would have inherited from the script."""
    sys.argv = list(argv)
    sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
    logging.root.setLevel(log_level)
    # A handler of ours would make the user's own `basicConfig` do nothing.
    if logging.lastResort is not None:
        logging.lastResort.setLevel(logging.NOTSET)


class PackedFunction:
    """A pickled callable. Two with the same content are equal, and need travel only once.

    A snapshot of the user's modules travels as one too, and so does a value of ``put``.

    Attributes:
        code: That of the functions which the pickle holds by value.
        shared: The values of ``put`` that the pickle refers to.
        handle: If it is such a value, what the user holds of it.
    """

    _ids = itertools.count(1)
    handle: weakref.ref[Any]

    def __init__(
        self,
        context: bytes,
        body: bytes,
        code: Sequence[types.CodeType] = (),
        shared: Sequence[PackedFunction] = (),
    ) -> None:
        self.id = next(self._ids)
        self.frames: tuple[Frame, ...] = context, body
        self.shared = shared
        self.size = len(body)
        self.code = code

    def __hash__(self) -> int:
        # Not of the whole, which may be gigabytes.
        body = self.frames[1]
        return hash((self.size, body[:: 1 + self.size // 4096]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackedFunction) and self.frames == other.frames


class PackedModules(PackedFunction):
    """A snapshot of the user's modules, after the text of the script.

    Attributes:
        shipped: What `ship` names. It travels apart, and not again with each new snapshot.
    """

    def __init__(self, snapshot: bytes, shipped: PackedFunction | None) -> None:
        super().__init__(script_text(), snapshot)
        self.shipped = shipped


def inode_of(path: str) -> int:
    """What tells a folder from another machine's of the same name; 0 if it cannot be read."""
    with contextlib.suppress(OSError):
        return os.stat(path).st_ino if os.access(path, os.R_OK) else 0
    return 0


def pack_function(
    function: object, path: Sequence[tuple[str, int | None]], state: bytes
) -> PackedFunction:
    """Pack a callable with the import path entries and the interpreter's state that it needs.

    An entry that has an inode is only for the workers that see that very folder.
    """
    script = vars(sys.modules["__main__"])
    classes = [
        name
        for name, value in script.copy().items()
        if issubclass(type(value), type) and value.__module__ == "__main__"
    ]
    anchor = types.FunctionType(_anchor.__code__, script)
    if generator := getattr(sys.modules.get("numpy.random"), "RandomState", None):
        for pickler in (Pickler, FunctionPickler):
            pickler.dispatch_table[generator] = reduce_generator
    settings = sys.argv, logging.root.level, sys.getrecursionlimit()
    context = dumps((path, classes, settings, state))
    body = io.BytesIO()
    function_pickler = FunctionPickler(body)
    with References() as shared:
        function_pickler.dump((anchor, function))
    return PackedFunction(context, body.getvalue(), function_pickler.code, list(shared))


def bind_initializer(function: Callable[..., object], arguments: Iterable[Any]) -> Any:
    """The initializer's call, which knows the script's globals among the objects that it gets."""
    call = functools.partial(function, *arguments)
    given = call.func, getattr(call.func, "__self__", None), *call.args, *call.keywords.values()
    fixed: tuple[Any, ...] = (*_DEFINITIONS, *IMMUTABLE, SharedValue)
    ids = {id(each) for each in given if not isinstance(each, fixed)}
    script = vars(sys.modules["__main__"]).copy()
    vars(call)["globals"] = {name: value for name, value in script.items() if id(value) in ids}
    return call


def _attributes(
    namespace: dict[str, Any], classes: Iterable[type]
) -> dict[tuple[str, Any, str], object]:
    """The attributes of these classes, and of the script's functions, which go by their names."""
    functions = [
        (name, value)
        for name, value in namespace.items()
        if type(value) is types.FunctionType and value.__module__ == "__main__"
    ]
    return {
        (name, owner, attribute): value
        for name, owner in (*functions, *(("", cls) for cls in classes))
        for attribute, value in vars(owner).items()
        if not (attribute.startswith("_") and attribute.endswith("_"))
    }


def _digest(value: object) -> bytes | None:
    """Shows whether a value is changed in place; ``None`` if it cannot be pickled."""
    if hasattr(type(value), "__get__"):
        return None  # A method's pickle may hold globals, which are kept apart.
    digest = hashlib.sha256()
    pickler = SnapshotPickler(types.SimpleNamespace(write=digest.update), protocol=5)
    pickler.code = []
    try:
        with References():
            pickler.dump(value)
    except Exception:
        return None
    return digest.digest()


def _unpack_keeping_filters(frames: Sequence[Frame]) -> Any:
    before = list(warnings.filters)
    try:
        return unpack(frames)
    finally:
        if warnings.filters != before:
            warning_filters.restore_order(before)


class Functions:
    """A runner's functions, and its stand-in for the driver's ``__main__``."""

    def __init__(self) -> None:
        self._packed: dict[int, Sequence[Frame]] = {}
        self._loaded: dict[int, tuple[dict[str, Any], Any]] = {}
        self._namespace: dict[str, Any] = {}
        self._initialized: list[str] | None = None
        self._attributes: list[tuple[str, Any, str]] = []
        self._settings: object = None
        self._importer = Importer(for_calls=True)
        self._arrived: dict[int, dict[str, Any]] = {}
        self._classes = ClassAttributes()
        self._loading: int | None = None
        class_watchers.append(self._hand_over)
        # Python clears the globals of a module that nothing refers to.
        self._real_main = sys.modules["__main__"]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main)["__getattr__"] = self._find

    def _find(self, name: str) -> Any:
        if name.startswith("__") or name not in self._namespace:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self._namespace[name]

    def _hand_over(self, cls: type, names: Collection[str], for_function: bool) -> None:
        self._classes.hand_over(cls, names, self._loading if for_function else None)

    def use_modules(self, frames: Sequence[Frame]) -> bool:
        """Import the user's modules from this snapshot. Return false if it is too late for that."""
        use_script_text(bytes(frames[0]))
        return self._importer.use(bytes(frames[1]))

    def add(self, function_id: int, frames: Sequence[Frame]) -> None:
        self._packed[function_id] = frames

    def forget(self, function_id: int) -> None:
        self._packed.pop(function_id, None)
        self._loaded.pop(function_id, None)
        self._classes.forget(function_id)

    def drop_unused_globals(self) -> None:
        """If the latest function is forgotten, keep only the initializer's part of its globals."""
        latest = self._namespace
        if all(latest is not namespace for namespace, _ in self._loaded.values()):
            kept = self._initialized or ()
            self._namespace = {name: latest[name] for name in kept if name in latest}

    def initialize(self, function_id: int | None) -> None:
        """Run the pool's initializer, unless it has run."""
        if function_id is None or self._initialized is not None:
            return
        initializer = self.get(function_id)
        before = dict(self._namespace)
        attributes = {
            key: (value, _digest(value))
            for key, value in _attributes(before, self._classes.names).items()
        }
        given = vars(initializer)["globals"]
        digests = {name: _digest(value) for name, value in given.items()}
        initializer()
        for name, value in given.items():
            if digests[name] != _digest(value):  # As in a forked worker, the global has changed.
                self._namespace.setdefault(name, value)
        self._attributes = [
            key
            for key, value in _attributes(self._namespace, self._classes.names).items()
            if key not in attributes
            or attributes[key][0] is not value
            or attributes[key][1] != _digest(value)
        ]
        namespace_watchers.append(
            lambda namespace: self._arrived.update({id(namespace): namespace})
        )
        self._initialized = [
            name
            for name, value in self._namespace.items()
            if not name.startswith("__")
            and not (isinstance(value, _DEFINITIONS) and before.get(name) is value)
        ]

    def unpack(self, frames: Sequence[Frame]) -> Any:
        """Unpickle, and keep what the initializer did from being undone.

        The script's functions and classes come with the driver's values for globals and attributes.
        """
        if self._initialized is None:
            return _unpack_keeping_filters(frames)
        kept = [
            (name, owner, attribute, vars(owner)[attribute])
            for name, owner, attribute in self._attributes
            if attribute in vars(owner)
        ]
        known = {
            name: self._namespace[name] for name in self._initialized if name in self._namespace
        }
        try:
            return _unpack_keeping_filters(frames)
        finally:
            namespaces, self._arrived = self._arrived.values(), {}
            for name, owner, attribute, value in kept:
                setattr(owner, attribute, value)
                for namespace in namespaces:
                    # A class stays the same object, but each pickle has its own copy of a function.
                    if isinstance(namespace.get(name), types.FunctionType):
                        setattr(namespace[name], attribute, value)
            for namespace in namespaces:
                if namespace.get("__name__") == "__main__":
                    namespace.update(known)

    def get(self, function_id: int) -> Callable[..., Any]:
        """The function, with its own class attributes and the globals that the initializer set."""
        if function_id not in self._loaded:
            context, body = self._packed[function_id]
            path, classes, settings, state = unpack([context])
            if settings != self._settings:  # Or it would undo what the initializer has set.
                self._settings = settings
                _take_on(*settings)
            driver_classes.update(classes)
            for entry, inode in path:
                if entry not in sys.path and (inode is None or 0 != inode == inode_of(entry)):
                    sys.path.append(entry)
            importlib.invalidate_caches()
            interpreter.take_on(state)
            self._loading = function_id
            anchor, loaded = self.unpack([body])
            if copy := shipped_place(str(anchor.__globals__.get("__file__"))):
                anchor.__globals__["__file__"] = copy
            if getattr(loaded, "__module__", None) == "__main__":
                anchor.__globals__.setdefault(getattr(loaded, "__qualname__", "_"), loaded)
            self._loaded[function_id] = anchor.__globals__, loaded
            del self._packed[function_id]
        namespace, function = self._loaded[function_id]
        for name in self._initialized or ():
            if name in self._namespace:
                namespace[name] = self._namespace[name]
        self._namespace = namespace
        if function_id in self._classes.replaced:
            self._classes.restore(function_id, {entry[1:] for entry in self._attributes})
        return function  # type: ignore[no-any-return]
