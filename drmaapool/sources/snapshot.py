"""Taking all of the user's code that a function or a script may run, as it is at one moment."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from drmaapool.sources import importer, search
from drmaapool.sources.bytecode import Imports, imports_of
from drmaapool.sources.editable import editable_metadata
from drmaapool.sources.loaded import LOADED, namespace_of
from drmaapool.sources.source import Source, is_own

if TYPE_CHECKING:
    from drmaapool.sources.importer import Place

# Files that no import statement names are taken up to this many bytes in all.
_MOST_GUESSED = 16 * 1024**2
# Some file systems keep times in whole seconds.
_COARSEST_FILE_TIME = 2.0


class Snapshot(NamedTuple):
    """The user's modules at one moment.

    Attributes:
        sources: By path.
        places: Where each module is, by name.
        guessed: The files that were taken only since some code computes what it imports.
        path: The import path.
    """

    sources: dict[str, Source]
    places: dict[str, Place]
    guessed: list[str]
    path: list[str]

    def not_imported(self) -> list[Source]:
        """The files that an import statement names, and that this process has not loaded."""
        paths = [path or "" for path, _, imported in self.places.values() if not imported]
        return [self.sources[path] for path in paths if path in self.sources]

    def edits(self, earlier: Snapshot) -> bool:
        """Whether a file that both have has other text now."""
        now = self.sources
        return any(now.get(path, old).text != old.text for path, old in earlier.sources.items())

    def encode(self) -> bytes:
        files = {path: source.packed for path, source in self.sources.items()}
        if files:
            metadata = editable_metadata(tuple(self.path)).items()
            files |= {importer.metadata_key(name): (text, None) for name, text in metadata}
        rewritable = {*self.guessed, *(source.path for source in self.not_imported())}
        return importer.encode(files, self.places, sorted(rewritable), self.path)


class Collector:
    """Takes snapshots. It reads a file again only if it has changed."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[object, Source | None]] = {}
        self._imported_at: object = None
        self._imported = Snapshot({}, {}, [], [])
        self._imports = Imports()

    def take(self, wanted: Imports) -> Snapshot:
        """The modules that are imported, and the files that they or ``wanted`` may import."""
        if (state := LOADED.state()) != self._imported_at:
            self._imported_at = state
            self._list_imported()
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        snapshot = Snapshot(dict(self._imported.sources), dict(self._imported.places), [], path)
        wanted = self._follow(snapshot, wanted.including(self._imports), None)
        if wanted.computed:
            self._guess(snapshot, wanted, LOADED.unlisted_paths())
        return snapshot

    def take_script(self, script: Source) -> Snapshot:
        """A script that has not run yet, and the files that it may import."""
        folder = os.path.dirname(os.path.realpath(script.path))
        return self._take_program({script.path: script}, _imports_in(script, None), folder)

    def take_module(self, name: str) -> Snapshot:
        """The files that ``python -m`` may run for this module, in the present folder."""
        return self._take_program({}, Imports(frozenset({f"{name}.__main__"})), os.getcwd())

    def any_edited(self, sources: Iterable[Source]) -> bool:
        """Whether any of these files, which `take` has read, has changed since."""
        return any(self._source(source.path) is not source for source in sources)

    def _take_program(self, sources: dict[str, Source], wanted: Imports, folder: str) -> Snapshot:
        given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        snapshot = Snapshot(sources, {}, [], [folder, *map(os.path.abspath, given)])
        self._guess(snapshot, self._follow(snapshot, wanted, folder), ())
        # A script may generate any of its modules before it imports it.
        return snapshot._replace(guessed=list(snapshot.sources))

    def _list_imported(self) -> None:
        snapshot, names, imports = Snapshot({}, {}, [], []), set[str](), Imports()
        for name, source in LOADED.imported().items():
            folders = search.folders_of(sys.modules.get(name))
            snapshot.sources[source.path] = source
            snapshot.places[name] = source.path, folders, True
            found = _imports_in(source, name if folders is not None else name.rpartition(".")[0])
            names |= found.names
            imports = imports.including(found._replace(names=frozenset()))
        for name, path in LOADED.compiled().items():
            snapshot.places[name] = path, None, True
        # Most names are those of a library's members, and need not be looked for each time.
        self._imported = snapshot
        self._imports = imports._replace(names=frozenset(filter(_may_be_missing, names)))
        for name in list(snapshot.places):
            _add_namespace_packages(snapshot, name)

    def _follow(self, snapshot: Snapshot, wanted: Imports, first: str | None) -> Imports:
        """Add what is wanted, and what that imports in turn. Return all that was wanted."""
        done: set[tuple[str, str | None]] = set()
        while True:
            folders = search.own_folders(filter(os.path.isdir, _absolute(wanted.folders)))
            places = [*filter(None, [first]), None, *folders]
            pending = [
                (n, at) for at in places for n in sorted(wanted.names) if (n, at) not in done
            ]
            if not pending:
                return wanted
            done.update(pending)
            for name, at in pending:
                if at not in (first, None) and name.partition(".")[0] in sys.modules:
                    continue
                for module, path, inner in search.find(name, None if at is None else [at]):
                    if path is not None and path.endswith(".py") and path not in snapshot.sources:
                        if (source := self._source(path)) is None:
                            break
                        snapshot.sources[path] = source
                        package = module if inner is not None else module.rpartition(".")[0]
                        wanted = wanted.including(_imports_in(source, package))
                    if at in (first, None):
                        snapshot.places.setdefault(module, (path, inner, False))
                        _add_namespace_packages(snapshot, module)

    def _guess(self, snapshot: Snapshot, wanted: Imports, loaded: Iterable[str]) -> None:
        known = set(snapshot.sources)
        self._follow(snapshot, Imports(wanted.words), None)
        snapshot.guessed.extend(path for path in snapshot.sources if path not in known)
        paths = _absolute(wanted.paths | wanted.folders)
        named = [path for path in paths if path.endswith(".py") and is_own(path)]
        packages = [
            folder for _, folders, _ in snapshot.places.values() for folder in folders or ()
        ]
        nearby = search.files_under([*snapshot.path, *packages, *filter(os.path.isdir, paths)])
        room = _MOST_GUESSED
        for path in (*named, *sorted(loaded), *nearby):
            if path not in snapshot.sources and (source := self._source(path, room)):
                snapshot.sources[path] = source
                snapshot.guessed.append(path)
                room -= len(source.text or b"")

    def _source(self, path: str, most: float = float("inf")) -> Source | None:
        try:
            status = os.stat(path)
        except OSError:
            return Source.given(path)
        if status.st_size > most:
            return None
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        known_stamp, known = self._read.get(path, (None, None))
        if stamp != known_stamp:
            source = Source.read(path)
            if not (known and source and known.packed == source.packed):
                known = source
            self._read[path] = stamp if _is_settled(status) else None, known
        return known


def _is_settled(status: os.stat_result) -> bool:
    """False while a second edit could leave the file's times as they are."""
    return time.time() - status.st_ctime > _COARSEST_FILE_TIME


def _absolute(paths: Iterable[str]) -> list[str]:
    return sorted(set(map(os.path.abspath, paths)))


def _imports_in(source: Source, package: str | None) -> Imports:
    return imports_of(source.code, package, source.path) if source.code else Imports()


def _may_be_missing(name: str) -> bool:
    """Whether the name could be that of a module of the user's that is not imported."""
    if name in sys.modules:
        return False
    parent = sys.modules.get(name.rpartition(".")[0])
    return parent is None or bool(search.own_folders(search.folders_of(parent) or ()))


def _add_namespace_packages(snapshot: Snapshot, name: str) -> None:
    while name := name.rpartition(".")[0]:
        package = sys.modules.get(name)
        if name not in snapshot.places and not namespace_of(package).get("__file__"):
            snapshot.places[name] = None, search.folders_of(package), package is not None
