"""Our part of dask's configuration, as it was typed.

dask's own reading of a file will not do: YAML turns ``12:00:00`` into 43200 and ``0123`` into 83,
and importing dask is slow. So the files are read here, and dask is asked only for what else it has.
"""

from __future__ import annotations

import functools
import math
import os
import re
import site
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from drmaapool.config.settings import KEY, Setting, overlay, section, with_underscores
from drmaapool.errors import ConfigError
from drmaapool.limits import MOST_TEXT, check_extent, past_limit
from drmaapool.system.ownership import exposure

_IN_PROCESS = "dask.config (after editing a file, call dask.config.refresh())"


def read_config() -> dict[str, Setting]:
    """All that dask's configuration holds under our key."""
    root = Setting({}, "")
    as_dask_reads_them = []
    # Before any is read, or a file could be there just for the reading.
    exposed = {path: _exposure(path) for path in _config_files()}
    for path in exposed:
        text = _read_if_ours(path)
        if text is not None:
            from drmaapool.config.yaml_file import parse_file

            typed, converted = parse_file(text, path)
            if typed.value is not None:
                _refuse_if_exposed(path, exposed[path])
                root = overlay(root, typed)
                as_dask_reads_them.append({KEY: converted})
    if _dask_may_know_more():
        import dask.config

        from_files = dask.config.merge(*as_dask_reads_them).get(KEY, {})
        live = dask.config.get(KEY, None) or {}
        check_extent(live, f"`{KEY}` in dask.config", most_text=math.inf)
        if changes := _changes(live, from_files):
            # They may come from any file, as dask read it earlier.
            for path in filter(os.path.exists, exposed):
                _refuse_if_exposed(path, exposed[path])
            root = overlay(root, changes)
    return section(root, KEY)


def _exposure(path: str) -> str | None:
    # Whoever can change the Python installation runs code as its users already.
    if path.startswith(tuple(os.path.join(p, "etc", "") for p in (sys.prefix, *site.PREFIXES))):
        return None
    try:
        return exposure(path)
    except OSError as error:
        return f"it could not be checked ({error.strerror})"


def _refuse_if_exposed(path: str, why: str | None) -> None:
    if why:
        raise ConfigError(
            f"Another user could put commands for your jobs in {path}, since {why}. "
            "Use `chmod go-w` if that is yours, or else a copy of the file in ~/.config/dask."
        )


def _config_files() -> Iterator[str]:
    """The files that dask reads, the weakest first."""
    places = [
        os.environ.get("DASK_ROOT_CONFIG", "/etc/dask"),
        *(os.path.join(prefix, "etc", "dask") for prefix in (sys.prefix, *site.PREFIXES)),
        os.path.expanduser("~/.config/dask"),
        os.environ.get("DASK_CONFIG", ""),
    ]
    for place in reversed(dict.fromkeys(reversed(places))):
        if os.path.isfile(place):
            yield place
        elif os.path.isdir(place) and os.access(place, os.R_OK):
            for name in sorted(os.listdir(place)):
                path = os.path.join(place, name)
                if name.lower().endswith((".yaml", ".yml", ".json")) and os.path.isfile(path):
                    yield path


def _read_if_ours(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            # UTF-16 puts a zero byte beside each letter.
            lines = iter(functools.partial(file.readline, MOST_TEXT), b"")
            mentions = (KEY.encode() in line.replace(b"\0", b"") for line in lines)
            if KEY not in os.path.basename(path).lower() and not any(mentions):
                return None
            file.seek(0)
            data = file.read(MOST_TEXT + 1)
    except OSError:
        return None  # As dask does: a site's folder may hold files for other users.
    if len(data) > MOST_TEXT:
        raise past_limit(path, f"more than {MOST_TEXT:,} bytes")
    # dask stops at any other encoding, so there is no use in our reading it.
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path} looks like UTF-16. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def _dask_may_know_more() -> bool:
    return "dask.config" in sys.modules or any(
        name.upper().startswith(("DASK_DRMAAPOOL", "DASK_INTERNAL_INHERIT_CONFIG"))
        for name in os.environ
    )


def _changes(live: Any, from_files: Any) -> Setting | None:
    """What dask holds that the files do not explain: `dask.config.set`, or a DASK_ variable."""
    if not isinstance(live, Mapping):
        return None if live == from_files else Setting(live, _IN_PROCESS)
    known = from_files if isinstance(from_files, Mapping) else {}
    known = {with_underscores(str(name)): value for name, value in known.items()}
    changed = {
        str(name): change
        for name, value in live.items()
        if (change := _changes(value, known.get(with_underscores(str(name)))))
    }
    return Setting(changed, _IN_PROCESS) if changed else None
