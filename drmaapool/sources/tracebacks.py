"""Source lines for a worker's traceback, where only the driver has them.

The functions of a script or a notebook travel without their text. A worker finds no file for them,
or one that has been edited since. Other modules travel with their text.
"""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import json
import linecache
import os
import re
import sys
import traceback
from types import CodeType

from drmaapool.sources.source import Source

# A frame's heading, and the source and markers below it. An exception group draws a margin.
_FRAME = re.compile(
    r'^(?P<margin>[ |]*)  (?P<place>File "(?P<file>.+)", line (?P<line>\d+))(?P<name>, in .+\n)'
    r"(?P<source>(?:(?P=margin)    .*\n)*)",
    re.MULTILINE,
)

_scripts: dict[str, tuple[CodeType, list[str]]] = {}


def keep_script() -> None:
    """Keep the running script's text, once for each time that it is run, as by ``%run``."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code, path = frame.f_code, frame.f_code.co_filename
        if code.co_name != "<module>" or frame.f_globals.get("__name__") != "__main__":
            continue
        known = path in _scripts and _scripts[path][0] is code
        if not known and path == frame.f_globals.get("__file__") and (source := Source.read(path)):
            with contextlib.suppress(SyntaxError, ValueError):
                _scripts[path] = code, importlib.util.decode_source(source.text or b"").split("\n")
        return


def script_text() -> bytes:
    """The running script's path and lines, for `use_script_text`."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    return json.dumps({path: _scripts[path][1]} if path in _scripts else {}).encode()


def use_script_text(text: bytes) -> None:
    """In a worker that cannot read the script, give `inspect` and `traceback` its lines."""
    for path, lines in json.loads(text).items():
        if not os.access(path, os.R_OK):
            linecache.cache[path] = 0, None, [f"{line}\n" for line in lines], path


def with_source_lines(text: str) -> str:
    """A traceback, with the script's and the cells' lines as they ran. It reads no file."""
    return _FRAME.sub(_complete, text)


def _complete(frame: re.Match[str]) -> str:
    margin, number, source = frame["margin"], int(frame["line"]), frame["source"]
    lines = _lines_of(frame["file"])
    if not 0 < number <= len(lines):
        return frame[0]
    line = lines[number - 1].strip()
    if source[len(margin) :].partition("\n")[0].strip() != line:
        source = f"{margin}    {line}\n"
    cell = _cell_name(frame["file"])
    place = f"{cell}, line {number}" if cell else frame["place"]
    return f"{margin}  {place}{frame['name']}{source}"


def _lines_of(path: str) -> list[str]:
    if path in _scripts and path == vars(sys.modules["__main__"]).get("__file__"):
        return _scripts[path][1]
    # A text that no file holds, such as a cell's, is cached without a time.
    match linecache.cache.get(path):
        case (_, None, list(lines), _) if path != "<string>":
            return lines
    return []


def _cell_name(path: str) -> str | None:
    """What IPython's own tracebacks call a cell: ``Cell In[3]``."""
    with contextlib.suppress(KeyError, AttributeError, TypeError):
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(path))
    return None
