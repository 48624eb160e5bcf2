"""Digests of code that ignore its comments, docstrings and layout."""

from __future__ import annotations

import ast
import bisect
import dis
import functools
import importlib.util
import linecache
import os
import sys
import warnings
from types import CodeType
from typing import Any

from drmaapool.checkpoint.content import Encoder, digest
from drmaapool.sources.source import Source, nested

_PADDING = ("NOP", "EXTENDED_ARG")
_NOT_BEHAVIOUR = ("ctx", "kind", "type_comment", "type_ignores", "annotation", "returns")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_THIS_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_standard(filename: str) -> bool:
    """Whether a file is part of Python itself, or of drmaapool."""
    ours = filename.startswith((_STANDARD_LIBRARY, _THIS_PACKAGE, "<frozen "))
    return ours and (filename.startswith(_THIS_PACKAGE) or not _is_installed(filename))


def is_users(filename: str) -> bool:
    """Whether a file is the user's own, rather than a library's."""
    return not is_standard(filename) and not _is_installed(filename)


def instructions(code: CodeType) -> list[dis.Instruction]:
    """The instructions that do something."""
    return [each for each in dis.get_instructions(code) if each.opname not in _PADDING]


def bytecode_digest(code: CodeType) -> bytes:
    """A digest of the bytecode. It is comparable only within a Python version."""
    steps = instructions(code)
    position = functools.partial(bisect.bisect_left, [step.offset for step in steps])
    described = []
    for step in steps:
        argument = step.argval
        if step.opcode in dis.hasconst and step.arg is not None:
            argument = code.co_consts[step.arg]  # dis leaves some of these unresolved.
            if isinstance(argument, CodeType):
                argument = bytecode_digest(argument)
        elif step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            argument = position(argument)
        elif not isinstance(argument, str | tuple):
            argument = step.arg
        described.append((step.opname, argument))
    handlers = [
        (position(entry.start), position(entry.end), position(entry.target))
        for entry in getattr(dis.Bytecode(code), "exception_entries", ())
    ]
    named = code.co_argcount + code.co_kwonlyargcount
    signature = code.co_varnames[:named], code.co_argcount, code.co_flags & 0x0C  # *args, **kwargs
    return digest(Encoder().encode((sys.implementation.cache_tag, signature, described, handlers)))


def source_digest(code: CodeType, namespace: dict[str, Any]) -> bytes | None:
    """A digest that is the same in any Python version; ``None`` if the source is not found."""
    linecache.checkcache(code.co_filename)
    tree = _parse("".join(linecache.getlines(code.co_filename, namespace)))
    if tree is None:
        return None
    found = [
        (statement, node)
        for statement in tree.body
        if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0)
        for node in ast.walk(statement)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        and _first_line(node) == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) != 1:
        return None
    statement, node = found[0]
    # The file may have been edited since it was loaded. A notebook compiles each statement alone.
    running = bytecode_digest(code)
    if not any(
        (each.co_firstlineno, each.co_name) == (code.co_firstlineno, code.co_name)
        and bytecode_digest(each) == running
        for unit in (tree, ast.Module([statement], []))
        for each in _compile(unit)
    ):
        return None
    # Decorators and defaults are left out: their effects are seen on the function itself.
    arguments = _syntax(node.args, "defaults", "kw_defaults")
    return digest(Encoder().encode((arguments, _syntax(node, "args", "decorator_list"))))


def module_digests(source: Source | None) -> tuple[bytes | None, bytes | None]:
    """Digests of a module's text, if that is what runs, and of its bytecode."""
    if source is None or source.code is None:
        return None, None
    return _module_digests(source.code, source.compiled, source.text or b"")


# One late import may reach every module of a large package, in each map.
@functools.lru_cache(maxsize=1024)
def _module_digests(
    code: CodeType, compiled: CodeType | None, text: bytes
) -> tuple[bytes | None, bytes]:
    running = bytecode_digest(code)
    if compiled is None or (compiled is not code and bytecode_digest(compiled) != running):
        return None, running
    tree = _parse(importlib.util.decode_source(text))
    return digest(Encoder().encode(_syntax(tree))), running


def _is_installed(filename: str) -> bool:
    return "/site-packages/" in filename or "/dist-packages/" in filename


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(maxsize=16)
def _parse(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user saw them when the file was loaded.
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=16)
def _compile(tree: ast.Module) -> list[CodeType]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(nested(compile(tree, "<checkpoint>", "exec", dont_inherit=True)))
    except SyntaxError:
        return []


def _syntax(node: object, *left_out: str) -> object:
    """A syntax tree as plain values, without the empty fields that vary by Python version."""
    if isinstance(node, list):
        return [_syntax(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return "Constant", node.value
    if isinstance(node, ast.JoinedStr):  # Python 3.12 pads these with empty strings.
        return "JoinedStr", [_syntax(v) for v in node.values if getattr(v, "value", None) != ""]
    if not isinstance(node, ast.AST):
        return node
    return type(node).__name__, {
        name: _syntax(value)
        for name, value in ast.iter_fields(node)
        if value is not None and value != [] and name not in _NOT_BEHAVIOUR + left_out
    }


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
