"""Noticing a module that holds what no import gives a worker.

That is a value which was assigned to it, or which it took from a module that was then reloaded.
"""

from __future__ import annotations

import sys
from types import ModuleType

from drmaapool.sources.bytecode import codes_in, imports_of, outline, reassigned
from drmaapool.sources.loaded import LOADED, namespace_of

_PLAIN = (int, float, complex, str, bytes, bool, tuple, list, dict, type(None))


def assigned_from_outside() -> list[str]:
    """The full name of each constant that has another value than its module gave it."""
    return [
        f"{module}.{name}"
        for module, source in LOADED.imported().items()
        if source.code
        for name in reassigned(source.code, namespace_of(sys.modules.get(module)))
    ]


def partial_reloads() -> list[str]:
    """A sentence for each module that a reload has outdated, which says how to put it right."""
    found = []
    for holder, source in LOADED.imported().items() if LOADED.reloaded else ():
        held = namespace_of(sys.modules.get(holder))
        package = held.get("__package__")
        imports = (
            imports_of(source.code, package, source.path).names if source.code else frozenset()
        )
        for origin in sorted(LOADED.reloaded - {holder}):
            if origin in imports and (names := _outdated(held, origin, imports)):
                found.append(
                    f"`{holder}` still has the `{names[0]}` that it imported before `{origin}` "
                    f"was reloaded, and workers would have the new one. Reload `{holder}` too."
                )
    return found


def _outdated(held: dict[str, object], origin: str, imports: frozenset[str]) -> list[str]:
    module = sys.modules.get(origin)
    current, names = namespace_of(module), []
    for name, value in held.items():
        if type(value) is ModuleType:
            if value.__name__ == origin and module not in (None, value):
                names.append(name)
        elif codes_in(value):
            new = current.get(getattr(value, "__name__", name), value)
            if (
                getattr(value, "__module__", None) == origin
                and new is not value
                and _code(new) != _code(value)
            ):
                names.append(name)
        elif type(value) in _PLAIN and not name.startswith("__"):
            taken = f"{origin}.{name}" in imports or f"{origin}.*" in imports
            if taken and _differ(value, current.get(name, value)):
                names.append(name)
    return names


def _code(value: object) -> list[object]:
    return [outline(code) for code in codes_in(value)]


def _differ(old: object, new: object) -> bool:
    try:
        return old is not new and bool(old != new)
    except Exception:  # It holds an array.
        return False
