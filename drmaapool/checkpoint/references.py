"""What a function refers to outside itself, and whether that is the user's own."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, ModuleType

from drmaapool.checkpoint.code import instructions, is_users
from drmaapool.sources.source import nested


def is_users_module(module: ModuleType | None) -> bool:
    """Whether a module is the user's script, notebook or own source file."""
    if module is None or module.__name__ == "__main__":
        return True
    # A lazy module would import things to answer getattr.
    location = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return location is not None and is_users(location)


def closure_of(function: FunctionType) -> dict[str, object]:
    """The variables of enclosing functions that it uses."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def variables_of(function: FunctionType) -> dict[str, object]:
    """Its closure, the globals it reads, and what it takes from the user's modules among them."""
    steps = [step for code in nested(function.__code__) for step in instructions(code)]
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    variables = closure_of(function) | {
        name: function.__globals__[name]
        for name in names
        if name in function.__globals__ and not name.startswith("__")
    }
    if "argv" in attributes and any(value is sys for value in variables.values()):
        variables["sys.argv"] = sys.argv[1:]
    waiting, visited = sorted(variables), set()
    while waiting:
        name = waiting.pop()
        module = variables[name]
        if isinstance(module, ModuleType) and module not in visited and is_users_module(module):
            visited.add(module)
            for attribute in sorted(attributes & vars(module).keys() - {"__file__", "__path__"}):
                variables[f"{name}.{attribute}"] = vars(module)[attribute]
                waiting.append(f"{name}.{attribute}")
    return variables


def files_imported_by(outer: CodeType, package: str | None) -> Iterator[tuple[str, str]]:
    """The name and file of each of the user's modules that code of this package imports."""
    for code in nested(outer):
        steps = instructions(code)
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            try:
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
            except ImportError:
                continue
            for name in (module, *(f"{module}.{each}" for each in names.argval or ())):
                path = _source_file(name)
                if path and path.endswith(".py") and is_users(path):
                    yield name, path


def _source_file(name: str) -> str | None:
    """Find a module without importing it: it may be meant for the nodes alone."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    top, *inner = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in inner:
        if spec is None or not spec.submodule_search_locations:
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec.origin if spec else None
