"""What code imports and sets, and whether two pieces of code do the same."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import itertools
import os
from collections import Counter
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from drmaapool.sources.source import nested

_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
_LOADS_OF_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_SETTING_FUNCTIONS = frozenset(("globals", "locals", "vars", "exec", "setattr"))
_IMPORTING_FUNCTIONS = frozenset(
    ("import_module", "__import__", "spec_from_file_location", "SourceFileLoader", "run_module")
) | {"iter_modules", "walk_packages"}
# These depend on the layout, or on what else was compiled with a function.
_INCIDENTAL = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")
_LONGEST_PATH = 1024


class Imports(NamedTuple):
    """What some code may import when it runs.

    Attributes:
        names: Those in its import statements. ``from a import b`` gives ``a`` and ``a.b``.
        computed: Whether it also imports through a function, and so could import anything.
        folders: Guesses at what it adds to the import path. Most of them do not exist.
        paths: Guesses at the files and folders that it gives to such a function.
        words: Guesses at the names that it gives to one.
    """

    names: frozenset[str] = frozenset()
    computed: bool = False
    folders: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()
    words: frozenset[str] = frozenset()

    def including(self, other: Imports) -> Imports:
        return Imports(
            self.names | other.names,
            self.computed or other.computed,
            self.folders | other.folders,
            self.paths | other.paths,
            self.words | other.words,
        )


@functools.lru_cache(maxsize=4096)
def imports_of(code: CodeType, package: str | None, path: str) -> Imports:
    """What the code of the file ``path``, in ``package``, may import."""
    imports, folder = Imports(), os.path.dirname(path)
    for each in nested(code):
        if _IMPORT_NAME in each.co_code[::2]:
            imports = imports.including(Imports(frozenset(_statement_names(each, package))))
        used = set(each.co_names)
        if not used.isdisjoint(_IMPORTING_FUNCTIONS):
            words = frozenset(w for w in _words(each) if w.replace(".", "_").isidentifier())
            paths = _joined(each, ".", folder)
            imports = imports.including(Imports(computed=True, paths=paths, words=words))
        if {"sys", "path"} <= used and not used.isdisjoint(("insert", "append", "extend")):
            folders = _joined(each, ".", folder, os.path.dirname(folder))
            imports = imports.including(Imports(folders=folders))
    return imports


def _words(code: CodeType) -> list[str]:
    return [word for word in code.co_consts if isinstance(word, str) and _is_path(word)]


def _joined(code: CodeType, *bases: str) -> frozenset[str]:
    return frozenset(os.path.join(base, word) for base in bases for word in ("", *_words(code)))


def _is_path(word: str) -> bool:
    return len(word) < _LONGEST_PATH and word.isprintable() and bool(word.strip("/"))


def _statement_names(code: CodeType, package: str | None) -> set[str]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names = set()
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opcode == _IMPORT_NAME:
            with contextlib.suppress(ImportError, TypeError):
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                names |= {module, *(f"{module}.{member}" for member in members.argval or ())}
    return names


def reassigned(code: CodeType, namespace: dict[str, object]) -> list[str]:
    """The globals that a module's code sets once, to a literal, and that hold something else."""
    return [
        name
        for name, literal in _constants(code).items()
        if type(value := namespace.get(name, literal)) is not ModuleType
        and (type(value) is not type(literal) or repr(value) != repr(literal))
    ]


@functools.lru_cache(maxsize=4096)
def _constants(code: CodeType) -> dict[str, object]:
    if not _SETTING_FUNCTIONS.isdisjoint(code.co_names):
        return {}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    stores = Counter(step.argval for step in steps if step.opname == "STORE_NAME")
    for each in nested(code):
        if _STORE_GLOBAL in each.co_code[::2]:
            stores.update(s.argval for s in dis.get_instructions(each) if s.opcode == _STORE_GLOBAL)
    constants: dict[str, object] = {}
    for load, store in itertools.pairwise(steps):
        if load.opname not in _LOADS_OF_LITERALS or store.is_jump_target:
            continue
        if store.opcode == _IMPORT_NAME and load.argval == ("*",):
            constants.clear()
        elif store.opname == "STORE_NAME" and stores[store.argval] == 1:
            constants[store.argval] = load.argval
    return {name: value for name, value in constants.items() if not name.startswith("__")}


def outline(code: CodeType) -> list[object]:
    """What is equal for two compilations of one function, wherever each stood in its file."""
    steps: list[object] = [code.co_name]
    for step in dis.get_instructions(code):
        argument = step.argval
        if isinstance(argument, CodeType):
            argument = outline(argument)
        elif step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            argument = None
        if step.opname not in _INCIDENTAL:
            steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), repr(argument)))
    return steps


def codes_in(value: object, depth: int = 4) -> list[CodeType]:
    """The code of a function and of what it wraps, or of a class's methods."""
    kind = type(value)
    if not depth:
        return []
    if issubclass(kind, type):
        inner = list(vars(value).values())
    elif kind is property:
        inner = [getattr(value, name) for name in ("fget", "fset")]
    elif kind in (staticmethod, classmethod, FunctionType, type(functools.cache(len))):
        inner = [getattr(value, "__wrapped__", None)]
    else:
        return []
    own = [value.__code__] if type(value) is FunctionType else []
    return own + [code for each in inner for code in codes_in(each, depth - 1)]
