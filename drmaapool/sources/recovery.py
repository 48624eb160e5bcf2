"""The code of a module that was imported before drmaapool, whose file may have changed since."""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
import time
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, cache_from_source
from types import CodeType
from typing import Any

from drmaapool.sources.bytecode import codes_in, outline, reassigned
from drmaapool.sources.source import Source, nested

_PYC_HEADER = 16
_LITERALS = (int, float, str, bytes, bool, tuple)


def recover(path: str, namespace: dict[str, Any]) -> Source | None:
    """The file or its ``.pyc``, whichever fits the module. If neither does, code that says so."""
    if given := Source.given(path):
        return given
    source = Source.read(path)
    if type(namespace.get("__loader__")) is not SourceFileLoader:
        return source  # Its code cannot be compared: pytest, for one, rewrites it.
    cached = _cached_code(path)
    if source is not None and not _changed_since_start(path):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            source.loaded = SourceFileLoader("", path).get_code("")
        return source
    candidates = [source] if source else []
    if cached is not None and not (source and source.compiled == cached):
        # Had this process imported the edited file, it would have replaced the `.pyc`.
        candidates.insert(1 if sys.dont_write_bytecode else 0, Source(path, None, cached))
    for candidate in candidates:
        code = candidate.code
        if code is None or not _has_functions(code, namespace):
            continue
        # If the `.pyc` shows no edit either, other values were most likely assigned.
        unedited = cached is not None and source is not None and source.compiled == cached
        if unedited or not any(
            type(namespace[n]) in _LITERALS for n in reassigned(code, namespace)
        ):
            return candidate
    text = (
        f"{path} was edited between its import and that of drmaapool, so the workers cannot be "
        "given the code that the driver has. Reload the module, or import drmaapool before it."
    )
    return Source(path, None, compile(f"raise ImportError({text!r})", path, "exec"))


def _cached_code(path: str) -> CodeType | None:
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError, NotImplementedError):
        with open(cache_from_source(path), "rb") as file:
            data = file.read()
        if data.startswith(MAGIC_NUMBER):
            return marshal.loads(data[_PYC_HEADER:])  # type: ignore[no-any-return]
    return None


def _changed_since_start(path: str) -> bool:
    import psutil

    started = psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # Linux gives the time of the boot in whole seconds.
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    try:
        return os.stat(path).st_ctime >= started
    except OSError:
        return True


def _has_functions(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether running the code could have given a module these functions."""
    live = [
        each
        for value in namespace.values()
        for each in codes_in(value)
        if each.co_filename == namespace["__file__"]
    ]
    others = set(live).difference(nested(code))
    outlines = [outline(each) for each in nested(code)] if others else []
    return all(outline(each) in outlines for each in others)
