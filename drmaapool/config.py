"""Our part of dask's configuration, as it was typed.

dask's own reading of a file will not do: YAML turns ``12:00:00`` into 43200 and ``0123`` into 83,
and importing dask is slow. So the files are read here, and dask is asked only for what else it has.
"""

from __future__ import annotations

import os
import re
import site
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from drmaapool.errors import ConfigError
from drmaapool.settings import KEY, Setting, overlay, section, spelt_in

_IN_PROCESS = "dask.config (after editing a file, call dask.config.refresh())"


def read_config() -> dict[str, Setting]:
    """All that dask's configuration holds under our key."""
    root = Setting({}, "")
    as_dask_reads_them = []
    for path in _config_files():
        text = _read_if_ours(path)
        if text is not None:
            from drmaapool.config_file import parse_file

            typed, converted = parse_file(text, path)
            if typed.value is not None:
                root = overlay(root, typed)
                as_dask_reads_them.append({KEY: converted})
    if _dask_may_know_more():
        import dask.config

        from_files = dask.config.merge(*as_dask_reads_them).get(KEY, {})
        if changes := _changes(dask.config.get(KEY, None) or {}, from_files):
            root = overlay(root, changes)
    return section(root, KEY)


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
                if name.lower().endswith((".yaml", ".yml", ".json")):
                    yield os.path.join(place, name)


def _read_if_ours(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return None  # As dask does: a site's folder may hold files for other users.
    # UTF-16 puts a zero byte beside each letter.
    if KEY not in os.path.basename(path).lower() and KEY.encode() not in data.replace(b"\0", b""):
        return None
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
    known = {str(name): value for name, value in known.items()}
    changed = {
        str(name): change
        for name, value in live.items()
        if (change := _changes(value, known.get(spelt_in(known, str(name)))))
    }
    return Setting(changed, _IN_PROCESS) if changed else None
