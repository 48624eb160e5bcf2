"""Making a worker's call in the driver, for ``backend="inline"`` and for ``rerun``."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from drmaapool.backends.registry import INLINE
from drmaapool.config.options import Options
from drmaapool.errors import ConfigError
from drmaapool.needs import Resources, merge, needs_of
from drmaapool.protocol.messages import Style
from drmaapool.protocol.snapshots import copy_of, original
from drmaapool.worker.local_values import with_values

_UNSET = object()

# The globals that initializers have set here: the namespace, and the values before and after.
_initialized: dict[tuple[int, str], tuple[dict[str, Any], object, object]] = {}


@contextlib.contextmanager
def without_initialized_globals() -> Iterator[None]:
    """Hide them while a function is pickled or fingerprinted, since they belong to a worker."""
    hidden = [
        (namespace, name, before, after)
        for (_, name), (namespace, before, after) in _initialized.copy().items()
        if namespace.get(name, _UNSET) is after
    ]
    try:
        for namespace, name, before, _ in hidden:
            namespace[name] = before
            if before is _UNSET:
                del namespace[name]
        yield
    finally:
        for namespace, name, _, after in hidden:
            namespace[name] = after


def _note_changes(namespace: dict[str, Any], old: dict[str, Any]) -> None:
    for name, after in namespace.copy().items():
        if (before := old.get(name, _UNSET)) is not after:
            earlier = _initialized.get((id(namespace), name))
            before = earlier[1] if earlier and earlier[2] is before else before
            _initialized[id(namespace), name] = namespace, before, after


class Setup:
    """What a pool's workers have before their first call: variables, and the initializer's work."""

    # Initializers set globals, so only the last one that ran can be relied on.
    _latest: weakref.ref[Setup] | None = None

    def __init__(self, options: Options, initializer: functools.partial[object] | None) -> None:
        self._env, self._needs = options.env, options.needs
        self._initializer = initializer

    @contextlib.contextmanager
    def variables(self, shape: Resources | None = None) -> Iterator[None]:
        """Set the pool's and the call's ``env``, and what `job_info` reads."""
        shape = shape or self._needs
        job = {"ID": INLINE, "CPUS": shape.cpus or 1, "MEMORY": int(shape.memory or 0)}
        new = {**self._env, **(shape.env or {})}
        new |= {f"DRMAAPOOL_JOB_{name}": str(fact) for name, fact in job.items()}
        old = {name: os.environ[name] for name in new if name in os.environ}
        try:
            os.environ.update(new)
            yield
        finally:
            for name in new.keys() - old.keys():
                os.environ.pop(name, None)
            os.environ.update(old)

    def needs(self, function: object) -> Resources:
        return merge(self._needs, needs_of(function), None)

    def initialize(self) -> None:
        """Run the initializer, unless it has run."""
        if self._initializer is None or (Setup._latest and Setup._latest() is self):
            return
        Setup._latest, handler = None, signal.getsignal(signal.SIGINT)
        homes = {"__main__", getattr(self._initializer.func, "__module__", "")}
        namespaces = [vars(sys.modules[name]) for name in homes if name in sys.modules]
        copies = [namespace.copy() for namespace in namespaces]
        try:
            with with_values(self._initializer) as initializer:
                initializer()
        finally:
            for namespace, old in zip(namespaces, copies, strict=True):
                _note_changes(namespace, old)
            # Many initializers ignore Ctrl-C, to leave it to the driver.
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, handler)
        Setup._latest = weakref.ref(self)


def call(function: Callable[..., Any], style: Style, item: Any) -> Any:
    """Call the function on a copy of the item. A single call's is its arguments and keywords."""
    # The item's own handles are replaced in its copy, but it may hold functions that use others.
    with with_values(function) as resolved, with_values(original(item)):
        item = copy_of(item)
        if style == "item":
            return resolved(item)
        args, kwargs = item if style == "call" else (item, {})
        return resolved(*args, **kwargs)


@dataclasses.dataclass(eq=False)
class FailedCall:
    """What it takes to run a failed item again. Its pickle has no function and no setup.

    Attributes:
        style: ``None`` if the item was not kept.
    """

    function: Callable[..., Any] | None = None
    style: Style | None = None
    item: Any = None
    setup: Setup | None = None

    def run(self, function: Callable[..., Any] | None, *, initialize: bool = True) -> Any:
        function = self.function if function is None else function
        if self.style is None:
            raise ConfigError(
                "This failure does not hold its item, which was too large to keep or could not be "
                "stored. Call the function yourself, on the item at its `index` in the input."
            )
        if function is None:
            raise ConfigError(
                "This failure does not hold its function: it was stored, or the function was too "
                "large to keep. Pass the function, as in `failure.rerun(analyse)`."
            )
        if not callable(function):
            raise ConfigError(f"rerun() takes a function, not {function!r}.")
        setup = self.setup
        with setup.variables(setup.needs(function)) if setup else contextlib.nullcontext():
            if setup and initialize:
                setup.initialize()
            return call(function, self.style, self.item)

    def __reduce__(self) -> tuple[Any, ...]:
        item = original(self.item)
        try:
            pickle.dumps(item)
        except Exception:
            return FailedCall, ()
        return FailedCall, (None, self.style, item)
