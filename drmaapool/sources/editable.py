"""The metadata of editable installs, whose modules travel as the user's own."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path

from drmaapool.sources.importer import is_library


@functools.lru_cache(maxsize=1)
def editable_metadata(path: tuple[str, ...]) -> dict[str, bytes]:
    """The metadata file of each one on an import path, by its name.

    `importlib.metadata` would take longer to import than this takes to run.
    """
    found: dict[str, bytes] = {}
    for folder in path:
        with contextlib.suppress(OSError):
            for name in sorted(n for n in os.listdir(folder) if n.endswith("-info")):
                if text := _read(Path(folder, name)):
                    found.setdefault(name.rpartition(".")[0].partition("-")[0], text)
    return found


def _read(info: Path) -> bytes | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if info.suffix == ".egg-info" and not is_library(str(info)):  # From `setup.py develop`.
            return (info / "PKG-INFO").read_bytes()
        if json.loads((info / "direct_url.json").read_bytes())["dir_info"]["editable"]:
            return (info / "METADATA").read_bytes()
    return None
