"""Keeping failed items and their errors for the report, in bounded memory."""

from __future__ import annotations

import contextlib
import copy
import sys
import types
from typing import Any

from drmaapool.dispatch.retries import cause_to_keep
from drmaapool.dispatch.spans import Span
from drmaapool.dispatch.work import Work
from drmaapool.errors import Error
from drmaapool.protocol.handles import References
from drmaapool.protocol.packing import TooLarge, describe, pack, size_of
from drmaapool.protocol.snapshots import original, parts_of
from drmaapool.worker.in_driver import FailedCall, Setup

_KEPT_BYTES = 32 * 1024**2
# An item or an error of up to so many bytes is always kept.
_SMALL = 2048


class FailureBudget:
    """Lets a report have large items and errors up to a total, and from then on a description."""

    def __init__(self, setup: Setup) -> None:
        self._fits, self._function_fits = _KeptBytes().take, _KeptBytes().take
        self._setup = setup
        self._latest: object = None
        # The calls that hold the latest function that was too large. Earlier ones are dropped.
        self._large: list[FailedCall] = []

    def call(self, work: Work, span: Span, kept_item: Any) -> FailedCall:
        """What a rerun needs, given what `item` has returned."""
        function, item = work.call_of(span, 0)
        keywords = original(item)[1] if work.style == "call" else None
        lost = type(kept_item) is str and kept_item is not work.item(span, 0)
        if lost or (keywords and not self._fits(keywords)):
            return FailedCall()
        call = FailedCall(function, work.style, item, self._setup)
        if self._large and self._large[0].function is function:
            self._large.append(call)
        elif function is self._latest or _is_global(function) or self._function_fits(function):
            self._latest = function
        else:
            for earlier in self._large:
                earlier.function = None
            self._large = [call]
        return call

    def item(self, item: Any) -> Any:
        if self._fits(item):
            return item
        return f"<{type(item).__name__}, too large to keep>"

    def error(self, error: BaseException) -> BaseException:
        """A copy, since the error itself gets a traceback, which holds its callers' variables."""
        cause = cause_to_keep(error)
        if not self._fits((*error.args, *vars(error).values(), str(cause))):
            return Error(describe(error)[:_SMALL])
        twin = copy_error(error)
        for name, value in ("__cause__", cause), ("__traceback__", None):
            BaseException.__setattr__(twin, name, value)  # A frozen dataclass refuses assignment.
        return twin


class _KeptBytes:
    """Counts the bytes of large values against a total, and refuses those beyond it."""

    def __init__(self) -> None:
        self._room = _KEPT_BYTES
        self._shared: set[int] = set()

    def take(self, value: object) -> bool:
        limit = max(_SMALL, self._room)
        shared = References()
        try:
            with shared:
                size = size_of(pack(value, limit))
        except TooLarge:
            return False
        except BaseException:
            size = sum(sys.getsizeof(each, 0) for each in (value, *parts_of(value)))
        # A handle keeps its value alive, but many items with the same one keep no more.
        size += sum(each.size for each in shared if each.id not in self._shared)
        if _SMALL < size <= limit:
            self._room -= size
            self._shared.update(each.id for each in shared)
        return size <= limit


def _is_global(function: object) -> bool:
    """True for a function that holds no data of its own, however large its globals are."""
    return type(function) is types.FunctionType and "<" not in function.__qualname__


def copy_error(error: BaseException) -> BaseException:
    """A shallow copy with no cause or traceback; the error itself if none can be made."""
    with contextlib.suppress(Exception):
        if (twin := copy.copy(error)).args == error.args:
            return twin
    try:
        twin = type(error).__new__(type(error), *error.args)
    except Exception:
        return error
    BaseException.__setattr__(twin, "args", error.args)
    vars(twin).update(vars(error))
    return twin


def set_fields(error: BaseException, fields: dict[str, Any]) -> None:
    """Set attributes of this error alone. Under dask's tblib, its copies share its ``__dict__``."""
    BaseException.__setattr__(error, "__dict__", vars(error) | fields)
