"""Keeping the code of the user's modules as this process loads them. Python itself drops it."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from drmaapool.sources.source import Source, is_own

_AUTORELOAD = "IPython.extensions.autoreload"
_PATCHING_RELOADER = "IPython.extensions.deduperreload.deduperreload"

_Key = tuple[str, str]
"""A module's name and file."""


def namespace_of(module: object) -> dict[str, Any]:
    """A module's globals. Plain attribute access would make a lazy module load."""
    try:
        return dict(object.__getattribute__(module, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _loader_of(name: str) -> object:
    return namespace_of(sys.modules.get(name)).get("__loader__")


def _own_file(name: str, module: object) -> str | None:
    try:
        namespace = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return None
    path = namespace.get("__file__")
    # The script's own functions travel by value.
    if not isinstance(path, str) or name in ("__main__", "__mp_main__") or not is_own(path):
        return None
    return os.path.abspath(path) if namespace.get("__name__") == name else None


class LoadedModules:
    """The user's modules that this process has loaded.

    Attributes:
        loads: How many times one was loaded.
        reloaded: The names of those that were loaded again, with other code.
    """

    def __init__(self) -> None:
        self.loads = 0
        self.reloaded: set[str] = set()
        self._sources: dict[_Key, Source | None] = {}
        # Loaded by hand. Such a module may be put in `sys.modules` later, or never.
        self._unlisted: dict[_Key, tuple[object, Source | None]] = {}

    def watch(self) -> None:
        """Keep the code of the modules that are imported already, and of each later one."""
        usual = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            code, path = usual(loader, fullname), os.fspath(loader.path)
            if is_own(path):
                self._note_load(loader, (fullname, os.path.abspath(path)), code)
            elif fullname == _AUTORELOAD:
                self._watch_autoreload()
            return code

        self.imported()
        # Every import and reload of a source file comes by here, whichever finder it used, or none.
        SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]
        if _AUTORELOAD in sys.modules:
            self._watch_autoreload()

    def state(self) -> tuple[int, int]:
        """What differs after any import or reload."""
        return self.loads, len(sys.modules)

    def imported(self) -> dict[str, Source]:
        """Those in `sys.modules`, by name."""
        sources = {}
        for name, module in sys.modules.copy().items():
            if path := _own_file(name, module):
                loader, unlisted = self._unlisted.get((name, path), (self, None))
                if loader is _loader_of(name):
                    self._keep((name, path), unlisted)
                if (name, path) not in self._sources and path.endswith(".py"):
                    from drmaapool.sources.recovery import recover

                    self._sources.setdefault((name, path), recover(path, namespace_of(module)))
                if source := self._sources.get((name, path)):
                    sources[name] = source
        return sources

    def compiled(self) -> dict[str, str]:
        """The files of the extension modules in `sys.modules`, by name."""
        files = {name: _own_file(name, module) for name, module in sys.modules.copy().items()}
        return {name: path for name, path in files.items() if path and path.endswith(".so")}

    def unlisted_paths(self) -> set[str]:
        """The files of those that were loaded without being put in `sys.modules`."""
        return {path for _, path in self._unlisted.copy()}

    def _note_load(self, loader: object, key: _Key, code: CodeType | None) -> None:
        if source := Source.read(key[1]):
            source.loaded = code
        if _loader_of(key[0]) is loader:
            self._keep(key, source)
        else:
            self._unlisted[key] = loader, source
        self.loads += 1

    def _keep(self, key: _Key, new: Source | None) -> None:
        old = self._sources.get(key)
        if old and new and old.code != new.code:
            self.reloaded.add(key[0])
        self._sources[key] = new
        self._unlisted.pop(key, None)

    def _watch_autoreload(self) -> None:
        """Where it can, IPython 9 patches an edited module's functions and imports nothing."""
        with contextlib.suppress(ImportError, AttributeError):
            reloader = importlib.import_module(_PATCHING_RELOADER).DeduperReloader
            usual = reloader.maybe_reload_module

            def maybe_reload_module(reloader: object, module: ModuleType) -> Any:
                patched = usual(reloader, module)
                if patched and (path := _own_file(module.__name__, module)):
                    self._keep((module.__name__, path), Source.read(path))
                    self.loads += 1
                return patched

            reloader.maybe_reload_module = maybe_reload_module


LOADED = LoadedModules()
