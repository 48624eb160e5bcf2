"""How a function from the user's script keeps its globals on the way to a runner.

cloudpickle gives each pickle of ``__main__``'s functions a namespace of its own. Programs written
for multiprocessing expect one: an initializer sets a global that the mapped function reads, and
a function hands another to a process pool of its own, by name.
"""

from __future__ import annotations

import importlib
import logging
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from drmaapool.worker.messages import Frame
from drmaapool.worker.packing import (
    Pickler,
    driver_classes,
    dumps,
    namespace_watchers,
    reduce_generator,
    unpack,
    with_reducers,
)

_DEFINITIONS = (types.FunctionType, types.ModuleType, type)


def _anchor() -> None:
    """Travels beside a function, to show the runner the namespace that they share."""


def _reduce_environment(mapping: Any) -> Any:
    return (getattr, (os, "environ")) if mapping is os.environ else mapping.__reduce_ex__(5)


def _logger(name: str, level: int) -> logging.Logger:
    logger = logging.getLogger(name)
    if not logger.level:
        logger.setLevel(level)
    return logger


class _FunctionPickler(Pickler):
    """Keeps a function's `environ` that of the process it runs in, and its loggers' levels."""

    dispatch_table = with_reducers(
        Pickler.dispatch_table,
        {
            type(os.environ): _reduce_environment,
            logging.Logger: lambda logger: (_logger, (logger.name, logger.level)),
        },
    )


def _take_on(argv: list[str], log_level: int, recursion_limit: int) -> None:
    """Set what a forked worker would have inherited from the script."""
    sys.argv = list(argv)
    sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
    logging.root.setLevel(log_level)
    # A handler of ours would make the user's own `basicConfig` do nothing.
    if logging.lastResort is not None:
        logging.lastResort.setLevel(logging.NOTSET)


def import_path() -> list[str]:
    """This process's import path, in a form that holds in any working directory."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def pack_function(function: object, path: list[str]) -> tuple[bytes, bytes]:
    """Pack a callable with the import path entries that it may need."""
    script = vars(sys.modules["__main__"])
    classes = [
        name
        for name, value in script.copy().items()
        if issubclass(type(value), type) and value.__module__ == "__main__"
    ]
    anchor = types.FunctionType(_anchor.__code__, script)
    if generator := getattr(sys.modules.get("numpy.random"), "RandomState", None):
        for pickler in (Pickler, _FunctionPickler):
            pickler.dispatch_table[generator] = reduce_generator
    settings = sys.argv, logging.root.level, sys.getrecursionlimit()
    return dumps((path, classes, settings)), dumps((anchor, function), _FunctionPickler)


def _attributes(namespace: dict[str, Any]) -> dict[tuple[str, str], object]:
    """The attributes of the script's own functions and classes, by their names."""
    return {
        (name, attribute): value
        for name, owner in namespace.items()
        if issubclass(type(owner), (types.FunctionType, type)) and owner.__module__ == "__main__"
        for attribute, value in vars(owner).items()
        if not (attribute.startswith("_") and attribute.endswith("_"))
    }


class Functions:
    """A runner's functions, and its stand-in for the driver's ``__main__``."""

    def __init__(self) -> None:
        self._packed: dict[int, Sequence[Frame]] = {}
        self._loaded: dict[int, tuple[dict[str, Any], Any]] = {}
        self._namespace: dict[str, Any] = {}
        self._initialized: list[str] | None = None
        self._attributes: list[tuple[str, Any, str]] = []
        self._settings: object = None
        self._arrived: dict[int, dict[str, Any]] = {}
        # Python clears the globals of a module that nothing refers to.
        self._real_main = sys.modules["__main__"]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main)["__getattr__"] = self._find

    def _find(self, name: str) -> Any:
        if name.startswith("__") or name not in self._namespace:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self._namespace[name]

    def add(self, blob: int, frames: Sequence[Frame]) -> None:
        self._packed[blob] = frames

    def forget(self, blob: int) -> None:
        self._packed.pop(blob, None)
        self._loaded.pop(blob, None)

    def initialize(self, blob: int | None) -> None:
        """Run the pool's initializer, unless it has run."""
        if blob is None or self._initialized is not None:
            return
        initializer = self.get(blob)
        before, attributes = dict(self._namespace), _attributes(self._namespace)
        initializer()
        self._attributes = [
            (name, self._namespace[name], attribute)
            for (name, attribute), value in _attributes(self._namespace).items()
            if isinstance(value, dict | list | set)
            or (name, attribute) not in attributes
            or attributes[name, attribute] is not value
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
            return unpack(frames)
        kept = [
            (name, owner, attribute, vars(owner)[attribute])
            for name, owner, attribute in self._attributes
            if attribute in vars(owner)
        ]
        known = {
            name: self._namespace[name] for name in self._initialized if name in self._namespace
        }
        try:
            return unpack(frames)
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

    def get(self, blob: int) -> Callable[..., Any]:
        """The function, with what the initializer left in the globals."""
        if blob not in self._loaded:
            context, body = self._packed[blob]
            path, classes, settings = unpack([context])
            if settings != self._settings:  # Or it would undo what the initializer has set.
                self._settings = settings
                _take_on(*settings)
            driver_classes.update(classes)
            sys.path.extend(entry for entry in path if entry not in sys.path)
            importlib.invalidate_caches()
            anchor, loaded = self.unpack([body])
            if getattr(loaded, "__module__", None) == "__main__":
                anchor.__globals__.setdefault(getattr(loaded, "__qualname__", "_"), loaded)
            self._loaded[blob] = anchor.__globals__, loaded
            del self._packed[blob]
        namespace, function = self._loaded[blob]
        for name in self._initialized or ():
            if name in self._namespace:
                namespace[name] = self._namespace[name]
        self._namespace = namespace
        return function  # type: ignore[no-any-return]
