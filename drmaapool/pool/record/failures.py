"""A failed item as plain data, and back. Reading it imports and runs nothing of the user's."""

from __future__ import annotations

import ast
import builtins
import contextlib
import reprlib
from pathlib import Path, PosixPath
from typing import Any

from drmaapool import errors
from drmaapool.dispatch.retries import add_cause, traceback_of
from drmaapool.pool.report import ItemFailure
from drmaapool.worker.in_driver import FailedCall

# Lengths in characters.
_ITEM_LENGTH = 2000
_TEXT_LENGTH = 16_000
_MOST_PARTS = 200

_KNOWN_ERRORS: dict[str, type[BaseException]] = {
    name: kind
    for name, kind in (vars(builtins) | vars(errors)).items()
    if isinstance(kind, type) and issubclass(kind, BaseException) and "Group" not in name
}


class ItemText(str):
    """Stands for an item that is not plain data. It is the item's ``repr``, and its own too."""

    __repr__ = str.__str__


class _Abridger(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxstring = self.maxother = _ITEM_LENGTH

    # reprlib would spell all of these before it cuts the text.
    def repr_bytes(self, item: bytes, level: int) -> str:
        return repr(item[:_ITEM_LENGTH])

    repr_bytearray = repr_bytes


def item_fields(item: Any) -> dict[str, Any]:
    """An item's ``repr``, cut if it is long, and whether the item can be made again from that."""
    if type(item) is ItemText:
        return {"item": item, "literal": False}
    try:
        literal = _is_plain(item)
        text = repr(item) if literal else _Abridger().repr(item)
    except BaseException:
        literal, text = False, f"<{type(item).__name__}>"
    return {"item": clip(text, _ITEM_LENGTH), "literal": literal and len(text) <= _ITEM_LENGTH}


def short_item(item: Any) -> str:
    """An item's ``repr``, cut to fit in a line."""
    return clip(item_fields(item)["item"], 120)


def item_from(fields: dict[str, Any]) -> Any:
    if fields["literal"]:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(_Paths().visit(ast.parse(fields["item"], mode="eval")))
    return ItemText(fields["item"])


def failure_fields(failure: ItemFailure) -> dict[str, Any]:
    error = failure.error
    base = next(kind for kind in type(error).__mro__ if _KNOWN_ERRORS.get(kind.__name__) is kind)
    own = vars(error).items() if base.__module__ == errors.__name__ else ()
    return {
        "index": failure.index,
        **item_fields(failure.item),
        "job": failure.job,
        "host": failure.host,
        "type": type_name(error),
        "base": base.__name__,
        "message": clip(message_of(error), _TEXT_LENGTH),
        "attributes": {name: int(value) for name, value in own if isinstance(value, int)},
        "traceback": clip(traceback_of(error), _TEXT_LENGTH),
        "output": clip(failure.output, _TEXT_LENGTH),
    }


def failure_from(fields: dict[str, Any]) -> ItemFailure:
    error = _error(fields["type"], fields["base"], str(fields["message"]))
    vars(error).update(fields["attributes"])
    item, style, output = item_from(fields), fields["style"], str(fields["output"])
    if fields["traceback"]:
        add_cause(error, str(fields["traceback"]), output)
    call = FailedCall()
    if type(item) is not ItemText:
        call = FailedCall(None, style, (item, {}) if style == "call" else item)
    job, host = fields["job"], fields["host"]
    return ItemFailure(int(fields["index"]), item, job, host, error, output, _call=call)


def type_name(error: BaseException) -> str:
    """The name of an error's class, with its module unless that goes without saying."""
    kind = type(error)
    plain = kind.__module__ in ("builtins", "__main__", errors.__name__)
    return kind.__qualname__ if plain else f"{kind.__module__}.{kind.__qualname__}"


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "<exception str() failed>"


def clip(text: str, length: int) -> str:
    """The text, less its middle if it is too long."""
    half = (length - 3) // 2
    return text if len(text) <= length else f"{text[:half]}...{text[-half:]}"


def _error(name: str, base_name: str, message: str) -> BaseException:
    """An error of the same class if that is Python's or ours, or else of one with the same name."""
    base = _KNOWN_ERRORS.get(base_name, Exception)
    if name == base_name:
        with contextlib.suppress(Exception):
            # A KeyError's message is the repr of its argument.
            error = base(ast.literal_eval(message) if base is KeyError else message)
            if str(error) == message:
                return error
    module, _, short_name = name.rpartition(".")
    members = {
        "__module__": module or "builtins",
        "__init__": BaseException.__init__,
        "__str__": BaseException.__str__,
    }
    stand_in: type[BaseException] = type(short_name, (base,), members)
    error = stand_in()
    error.args = (message,)
    return error


def _is_plain(item: Any) -> bool:
    """True if the item is small, and made of Python's literals and paths alone."""
    parts = [item]
    for part in parts:
        kind = type(part)
        if kind in (tuple, list, set, dict):
            if len(parts) + len(part) > _MOST_PARTS:
                return False
            parts += [*part, *part.values()] if kind is dict else part
        elif kind in (str, bytes):
            if len(part) > _ITEM_LENGTH:
                return False
        elif kind not in (int, float, complex, bool, type(None), PosixPath):
            return False
    return True


class _Paths(ast.NodeTransformer):
    """Lets `ast.literal_eval` read the ``repr`` of a path."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name(id="PosixPath"), args=[ast.Constant(value=str(text))]):
                path: Any = Path(text)
                return ast.Constant(path)
        return node
