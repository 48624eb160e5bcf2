"""The driver's warnings filters, with the same effect in a runner.

A forked worker has its imports behind it. A runner has them ahead, and they warn and add filters.
"""

from __future__ import annotations

import builtins
import copyreg
import inspect
import sys
import warnings
from typing import Any

Filter = tuple[Any, ...]
"""An entry of `warnings.filters`, with the category's module and name in place of the class."""


class _ByName(type):
    """The class of stand-ins for categories, whose own modules may be slow to import."""

    def __subclasscheck__(cls, category: type) -> bool:
        return _name(cls) in map(_name, category.__mro__)


class _WhileImporting(type):
    """The class of a category that matches any warning while one of ``packages`` is imported."""

    packages: frozenset[str]

    def __subclasscheck__(cls, category: type) -> bool:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if frame.f_code.co_name == "<module>" and package in cls.packages:
                return True
        return False


def _name(category: Any) -> Any:
    if isinstance(category, tuple):
        return tuple(map(_name, category))
    return f"{category.__module__}:{category.__qualname__}"


def _category(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_category, name))
    module, _, qualname = name.partition(":")
    known = getattr(builtins, qualname, None) if module == "builtins" else None
    return known or _ByName(qualname, (Warning,), {"__module__": module})


def _while_importing(packages: frozenset[str]) -> Any:
    return _WhileImporting("WhileImporting", (Warning,), {"packages": packages})


# scikit-learn pickles the filters for its own workers.
copyreg.pickle(_ByName, lambda category: (_category, (_name(category),)))
copyreg.pickle(_WhileImporting, lambda category: (_while_importing, (category.packages,)))


def _portable(entry: Filter) -> Filter:
    return (*entry[:2], _name(entry[2]), *entry[3:])


def capture() -> tuple[list[Filter], frozenset[str]]:
    """The filters; and if one of them raises, the packages that have been imported."""
    filters = list(map(_portable, warnings.filters))
    modules = list(sys.modules) if any(entry[0] == "error" for entry in filters) else []
    return filters, frozenset(name.partition(".")[0] for name in modules) - {"__main__"}


def take_on(filters: list[Filter], packages: frozenset[str]) -> None:
    """Replace this process's filters with what `capture` gave."""
    entries = [(*entry[:2], _category(entry[2]), *entry[3:]) for entry in filters]
    if packages:
        entries.insert(0, ("ignore", None, _while_importing(packages), None, 0))
    _replace(entries)


def restore_order(before: list[Filter]) -> None:
    """Put back in its place each filter that an import has moved to the front."""
    known = list(map(_portable, before))
    _replace([each for each in warnings.filters if _portable(each) not in known] + before)


def _replace(entries: list[Filter]) -> None:
    warnings.resetwarnings()  # Unlike an assignment, this drops what was decided by the old ones.
    warnings.filters.extend(entries)  # type: ignore[attr-defined]
