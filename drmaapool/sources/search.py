"""Finding the user's files that code may import later, without importing any."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder

from drmaapool.sources.loaded import namespace_of
from drmaapool.sources.source import Source, is_own

# A search of folders reads so many entries of each, and so many in all. They may be full of data.
_MOST_IN_FOLDER = 1_000
_MOST_ENTRIES = 10_000


def find(
    name: str, folders: list[str] | None = None
) -> Iterator[tuple[str, str | None, list[str] | None]]:
    """The name, file and folders of a module and of its packages, if they are not imported.

    A namespace package has no file, and a compiled module's holds no source.
    With ``folders``, look there and not where an import would.
    """
    as_an_import, parts = folders is None, name.split(".")
    for count, part in enumerate(parts, 1):
        prefix = ".".join(parts[:count])
        if as_an_import and prefix in sys.modules:
            folders = folders_of(sys.modules[prefix])
        else:
            spec = spec_of(part, folders)
            if spec is None or (spec.origin and not is_own(spec.origin)):
                return
            locations = spec.submodule_search_locations
            folders = None if locations is None else list(map(os.path.abspath, locations))
            if spec.has_location and spec.origin and spec.origin.endswith((".py", ".so")):
                yield prefix, os.path.abspath(spec.origin), folders
            elif spec.origin is None and folders and own_folders(folders):
                yield prefix, None, folders
        if not folders or not own_folders(folders):
            return


def spec_of(name: str, folders: list[str] | None) -> ModuleSpec | None:
    """What an import of a name without dots would find; with ``folders``, in those."""
    try:
        if folders is None:
            return importlib.util.find_spec(name)
        return PathFinder.find_spec(name, folders)
    except Exception:  # Any package may have added a finder.
        return None


def missing_for_main(name: str, folder: str) -> str | None:
    """A module that ``python -m name`` would certainly miss, if it were run in this folder."""
    prefix, *parts = name.split(".")
    spec = spec_of(prefix, [folder, *sys.path]) or spec_of(prefix, None)
    for part in [*parts, "__main__"]:
        if spec is None or not (folders := _fixed_folders(spec)):
            break
        prefix = f"{prefix}.{part}"
        try:  # An editable install may have a finder of its own.
            others = (finder.find_spec(prefix, folders) for finder in sys.meta_path)
            spec = spec_of(part, folders) or next(filter(None, others), None)
        except Exception:
            return None
    return None if spec else prefix


def _fixed_folders(spec: ModuleSpec) -> list[str]:
    """A package's folders, unless it is a library or may change them when it is imported."""
    folders = list(spec.submodule_search_locations or ())
    source = Source.read(spec.origin) if folders and spec.origin else None
    may_change = source and b"__path__" in (source.text or b"")
    return [] if may_change or own_folders(folders) != folders else folders


def folders_of(module: object) -> list[str] | None:
    """A package's folders; ``None`` for another module."""
    try:
        return [os.path.abspath(folder) for folder in namespace_of(module)["__path__"]]
    except (KeyError, TypeError):
        return None


def own_folders(folders: Iterable[str]) -> list[str]:
    return [folder for folder in folders if is_own(os.path.join(folder, ""))]


def files_under(folders: Iterable[str]) -> Iterator[str]:
    """The Python files in these folders and below, the nearest first."""
    waiting = deque(dict.fromkeys(own_folders(folders)))
    seen, left = set(waiting), _MOST_ENTRIES
    while waiting and left > 0:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as listing:
            entries = {entry.name: entry for entry in itertools.islice(listing, _MOST_IN_FOLDER)}
            left -= len(entries) + 10  # Opening a folder costs more than reading an entry.
            if "pyvenv.cfg" in entries or "conda-meta" in entries:
                continue
            for name, entry in sorted(entries.items()):
                if name.endswith(".py") and entry.is_file():
                    yield entry.path
                elif entry.path not in seen and _may_hold_modules(entry):
                    seen.add(entry.path)
                    waiting.append(entry.path)


def _may_hold_modules(entry: os.DirEntry[str]) -> bool:
    named = entry.name.isidentifier() and entry.name != "__pycache__"
    return named and entry.is_dir(follow_symlinks=False) and is_own(os.path.join(entry.path, ""))
