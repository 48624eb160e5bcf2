"""Digests of all that decides a function's results, named so that an error can say what changed."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import sys
import weakref
from collections import Counter, deque
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from drmaapool.checkpoint import code
from drmaapool.checkpoint.content import DIGEST_SIZE, Encoder, digest, name_of
from drmaapool.checkpoint.references import (
    closure_of,
    files_imported_by,
    is_users_module,
    variables_of,
)
from drmaapool.needs import NEEDS_ATTRIBUTE, WithNeeds
from drmaapool.protocol.unsendable import bar_class
from drmaapool.sources.source import Source, is_own, nested

Fingerprint = dict[str, list[str]]
"""For each part, its digests. A part is unchanged if any one of them is."""

_BOOKKEEPING = ("_abc_impl", "_is_protocol", "_is_runtime_protocol", NEEDS_ATTRIBUTE)
_GENERATED = (
    *("__init__", "__repr__", "__eq__", "__hash__", "__lt__", "__le__", "__gt__", "__ge__"),
    *("__setattr__", "__delattr__", "__new__", "__getnewargs__", "__replace__"),
    *("_make", "_replace", "_asdict"),
)
_CACHES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
# Apart from dataclasses, objects from these packages count by their class's name alone.
_RUNTIME_PACKAGES = tuple(
    f"drmaapool.{name}" for name in ("pool", "cluster", "checkpoint", "dispatch", "jobs", "sites")
)


def fingerprint(function: object, sources: Mapping[str, Source] | None = None) -> Fingerprint:
    """Describe a callable, and the user's own code and constants that it reaches.

    ``sources`` holds, by path, what the workers will be given in place of the files.
    """
    return _walk(function, sources).parts


def fingerprints(
    function: object, sources: Mapping[str, Source] | None = None
) -> tuple[Fingerprint, Fingerprint]:
    """The `fingerprint`, on which stored files and keys rest, and the parts that it leaves out."""
    walk = _walk(function, sources)
    return walk.parts, walk.further_parts()


def _walk(function: object, sources: Mapping[str, Source] | None) -> _Walk:
    distinct: set[CodeType] = set()
    while True:
        walk = _Walk(distinct, sources or {})
        walk.add_value("the function or its bound arguments", function)
        walk.finish()
        if walk.ambiguous <= distinct:
            break
        distinct |= walk.ambiguous
    inner = _innermost(function)
    if isinstance(inner, FunctionType):
        # An installed package may be the user's own, but all that it reaches is too much to follow.
        filename = inner.__code__.co_filename
        if not code.is_users(filename) and not code.is_standard(filename):
            walk.add_code(name_of(inner), inner)
    return walk


def differences(old: Fingerprint, new: Fingerprint) -> list[str]:
    """The names of the parts that changed or, failing those, that came or went."""
    changed = [name for name in new if name in old and set(old[name]).isdisjoint(new[name])]
    return changed or sorted(old.keys() ^ new.keys())


class _Walk:
    """One walk over all that a callable reaches.

    When a result comes back from a worker, cloudpickle gives the script's class copies of its
    methods and their helpers, which must not look like a change to the script's next map. So
    functions with the same code share a label, unless that code is in ``distinct``. If they turn
    out to differ, their code is added to ``ambiguous``, and the caller walks again.
    """

    def __init__(self, distinct: set[CodeType], sources: Mapping[str, Source]) -> None:
        self.parts: Fingerprint = {}
        self.ambiguous: set[CodeType] = set()
        self._distinct = distinct
        self._sources = sources
        self._labels: dict[int, tuple[str, object]] = {}
        self._shared_labels: dict[tuple[str, CodeType], str] = {}
        self._names: Counter[str] = Counter()
        self._waiting: deque[tuple[str, FunctionType | type]] = deque()
        # What `further_parts` has yet to look at: classes by label, and modules' files by name.
        self._classes: deque[tuple[str, type]] = deque()
        self._modules: deque[tuple[str, str]] = deque()
        self._shares_labels = True

    def label(self, value: FunctionType | type) -> str:
        """The unique name of one of the user's functions or classes, which is queued to walk."""
        if id(value) not in self._labels:
            name = value.__qualname__
            if (
                self._shares_labels
                and isinstance(value, FunctionType)
                and value.__code__ not in self._distinct
            ):
                label = self._shared_labels.get((name, value.__code__)) or self._new_label(name)
                self._shared_labels[name, value.__code__] = label
            else:
                label = self._new_label(name)
            self._labels[id(value)] = label, value
            self._waiting.append((label, value))
        return self._labels[id(value)][0]

    def finish(self) -> None:
        while self._waiting:
            label, value = self._waiting.popleft()
            if isinstance(value, type):
                self.add_value(f"the class {label}", _class_content(value))
                self._classes.append((label, value))
            else:
                known, self.parts = self.parts, {}
                self._add_function(label, value)
                if f"the code of {label}" in known and any(
                    set(known.get(name, ())).isdisjoint(part) for name, part in self.parts.items()
                ):
                    self.ambiguous.add(value.__code__)
                for name, part in self.parts.items():
                    # A copy has no source, and so one digest less.
                    known[name] = max(known.get(name, []), part, key=len)
                self.parts = known

    def further_parts(self) -> Fingerprint:
        """The rest of each class, whole modules and their imports, and all that these reach."""
        self.parts, self._shares_labels = {}, False
        while self._classes:
            label, cls = self._classes.popleft()
            self.add_value(f"an attribute of the class {label}", _further_content(cls))
            self.finish()
        seen = set()
        while self._modules:
            name, path = self._modules.popleft()
            if name not in seen and is_own(path):
                seen.add(name)
                source = self._add_module(name, path)
                package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
                if source and source.code:
                    self._modules.extend(files_imported_by(source.code, package))
        return self.parts

    def count_whole(self, value: object) -> None:
        """If this is a module of the user's, any part of it may be used."""
        if isinstance(value, ModuleType) and value.__name__ != "__main__":
            path = vars(value).get("__file__") or ""
            if path.endswith(".py"):
                self._modules.append((value.__name__, path))

    def add_value(self, name: str, value: object) -> None:
        try:
            found = digest(_PartEncoder(self).encode(value))
        except RecursionError:
            found = os.urandom(DIGEST_SIZE)  # What cannot be compared counts as changed.
        self.parts[name] = [found.hex()]

    def add_code(self, label: str, function: FunctionType) -> None:
        source = code.source_digest(function.__code__, function.__globals__)
        digests = source, code.bytecode_digest(function.__code__)
        self.parts[f"the code of {label}"] = [each.hex() for each in digests if each]

    def _new_label(self, name: str) -> str:
        self._names[name] += 1
        return f"`{name}`" + (f" ({self._names[name]})" if self._names[name] > 1 else "")

    def _add_function(self, label: str, function: FunctionType) -> None:
        self.add_code(label, function)
        attributes = {
            name: value
            for name, value in vars(function).items()
            if not name.startswith("__") and name not in _BOOKKEEPING
        }
        defaults = function.__defaults__, function.__kwdefaults__, attributes
        self.add_value(f"the defaults or attributes of {label}", defaults)
        uses_getattr = any("getattr" in each.co_names for each in nested(function.__code__))
        for name, value in sorted(variables_of(function).items()):
            self.add_value(f"the value of `{name}` in {label}", value)
            if uses_getattr:
                self.count_whole(value)
        package = function.__globals__.get("__package__")
        for name, path in files_imported_by(function.__code__, package):
            self._add_module(name, path)
            self._modules.append((name, path))

    def _add_module(self, name: str, path: str) -> Source | None:
        source = self._sources.get(os.path.abspath(path)) or Source.read(path)
        by_text, by_code = code.module_digests(source)
        self.add_value(f"the module `{name}`", by_text or by_code)
        self.parts[f"the module `{name}`"] += [by_code.hex()] if by_code else []
        return source


class _PartEncoder(Encoder):
    def __init__(self, walk: _Walk) -> None:
        super().__init__()
        self._walk = walk

    def encode(self, value: Any) -> bytes:
        kind = type(value)
        if kind is ModuleType and self._depth:  # As an argument or in a table, not by its name.
            self._walk.count_whole(value)
        # A method's `self` may hold the pool, whose state is different in every run.
        is_running = str(kind.__module__).startswith(_RUNTIME_PACKAGES)
        if (
            (is_running and not dataclasses.is_dataclass(kind))
            or kind in _CACHES
            or bar_class(value)
        ):
            value = self.opaque(value)
        return super().encode(value)

    def function(self, value: FunctionType) -> object:
        if code.is_users(value.__code__.co_filename):
            return self._walk.label(value)
        # A library's decorator or factory holds the user's function and arguments in its closure.
        return name_of(value), closure_of(value)

    def cls(self, value: type) -> object:
        if _is_users_class(value):
            return self._walk.label(value)
        return name_of(value)

    def opaque(self, value: object) -> object:
        return name_of(type(value))  # A lock or a connection, which does not affect the results.


def _innermost(function: object) -> object:
    if isinstance(function, WithNeeds):
        return _innermost(function.__wrapped__)
    if isinstance(function, functools.partial):
        return _innermost(function.func)
    return function.__func__ if isinstance(function, MethodType) else function


def _class_content(cls: type) -> object:
    """What the user wrote in a class, without what Python adds to it, which varies by version."""
    members: dict[str, object] = {}
    for name, member in sorted(vars(cls).items()):
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, property):
            members[name] = member.fget, member.fset, member.fdel
        elif isinstance(member, functools.cached_property):
            members[name] = member.func
        elif isinstance(member, FunctionType):
            if _is_written_by_user(name, member, cls):
                members[name] = member
        elif not (
            (name.startswith("_") and name.endswith("_"))
            or name in _BOOKKEEPING
            or hasattr(type(member), "__set__")  # A slot, or a named tuple's field.
            or isinstance(member, cls)
        ):
            members[name] = member
    if issubclass(cls, enum.Enum):
        members |= {name: member.value for name, member in cls.__members__.items()}
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            defaults = field.default, field.default_factory
            missing = type(dataclasses.MISSING)  # cloudpickle makes more of them.
            members[field.name] = [each for each in defaults if not isinstance(each, missing)]
        members["__fields__"] = [field.name for field in dataclasses.fields(cls)]
    return cls.__bases__, members


def _further_content(cls: type) -> object:
    """What else decides how a class behaves, such as a dataclass's field that was assigned to."""
    members: dict[str, object] = {}
    fields = getattr(cls, "__dataclass_fields__", ())
    for name, member in sorted(vars(cls).items()):
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, FunctionType):
            counts = not name.startswith("_")  # It may be a library's.
        elif hasattr(type(member), "__set__"):
            counts = _is_users_class(type(member))
        else:
            counts = name in fields or (isinstance(member, cls) and not issubclass(cls, enum.Enum))
        if counts:
            members[name] = member
    order = list(cls.__members__) if issubclass(cls, enum.Enum) else []
    return members, order, type(cls) if _is_users_class(type(cls)) else None


def _is_users_class(cls: type) -> bool:
    return is_users_module(sys.modules.get(cls.__module__))


def _is_written_by_user(name: str, method: FunctionType, cls: type) -> bool:
    if name.startswith("__annotate"):  # From Python 3.14 on, a function holds the annotations.
        return False
    while isinstance(getattr(method, "__wrapped__", None), FunctionType):
        method = vars(method)["__wrapped__"]
    filename = method.__code__.co_filename
    if name in _GENERATED and (dataclasses.is_dataclass(cls) or issubclass(cls, tuple)):
        # The file name is weaker evidence: `python -c` and cloudpickle's copies lack one too.
        if qualname := getattr(method.__code__, "co_qualname", ""):
            return qualname.endswith(f"{cls.__name__}.{name}")
        if filename in ("<string>", "<dynamic-code>"):
            return False
    return code.is_users(filename)
