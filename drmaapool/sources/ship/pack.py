"""In the driver: finding and reading what `ship` names."""

from __future__ import annotations

import contextlib
import glob
import importlib.metadata
import os
import shlex
import stat
import sys
from collections.abc import Iterator, Sequence

from drmaapool.errors import ConfigError
from drmaapool.limits import MOST_SHIPPED_BYTES, MOST_SHIPPED_FILES
from drmaapool.sources import search
from drmaapool.sources.importer import is_library
from drmaapool.sources.ship.contents import Contents, is_within

# These are left out of a folder, and so is a Python environment.
_LEFT_OUT = frozenset(("__pycache__", ".git", ".hg", ".svn", "drmaapool-logs"))
# Holds what has no place in the driver from which it could be imported by its name.
_EXTRA_FOLDER = "/.drmaapool-modules"
_METADATA_FILES = {"METADATA": "PKG-INFO", "entry_points.txt": "entry_points.txt"}


class Shipment:
    """The files as they are now. Raises `ConfigError` if they cannot be shipped.

    Attributes:
        frames: The encoded `Contents`, and the bytes of the files.
    """

    def __init__(self, entries: Sequence[str]) -> None:
        self._workdir = os.getcwd()
        self._paths: set[str] = set()
        self._modules: set[tuple[str, str]] = set()
        self._import_path: list[str] = []
        self._folders: set[str] = set()
        self._links: dict[str, str] = {}
        # By where each goes: where it is read, and whether it is executable.
        self._files: dict[str, tuple[str, bool]] = {}
        self._stamps: dict[str, object] = {}
        self._size = 0
        for entry in entries:
            self._add(entry)
        self._link_absolute_paths(entries)
        self.frames = self._read()

    def changed(self) -> str | None:
        """A file or folder that is no longer as it was read."""
        return next((path for path, stamp in self._stamps.items() if _stamp(path) != stamp), None)

    def _add(self, entry: str) -> None:
        self._entry = entry
        paths, modules = _paths_of(entry), _modules_of(entry)
        if paths:  # Any folder would pass for a namespace package.
            modules = [each for each in modules if _is_regular(each[1])]
        elif not modules:
            for word in _words_of(entry):
                self._add(word)
            return
        try:
            for path in paths:
                self._paths.add(path := self._absolute(path))
                self._take(path, path, {})
            for name, path in modules:
                self._add_module(name, path)
        except OSError as error:
            raise _unreadable(error) from None

    def _absolute(self, path: str) -> str:
        """The working directory is known by its real path, and may be named through a link."""
        folder, name = os.path.split(path := os.path.abspath(path))
        real = os.path.join(os.path.realpath(folder), name)
        inside = not is_within(path, self._workdir) and is_within(real, self._workdir)
        return real if inside else path

    def _add_module(self, name: str, path: str) -> None:
        *packages, last = name.split(".")
        file = os.path.basename(path)
        tail = os.path.join("/", *packages, file)
        if path.endswith(tail) and file.partition(".")[0] == last:
            folder, place = path.removesuffix(tail) or "/", path
        else:  # An editable install may give a folder any name.
            folder = _EXTRA_FOLDER
            place = os.path.join(folder, *packages, last + os.path.splitext(file)[1])
        self._modules.add((name, path))
        self._import_path.append(folder)
        self._take(path, place, {})

    def _take(self, path: str, place: str, above: dict[tuple[int, int], str]) -> None:
        """Add a file or a folder. ``above`` has the places of the folders that lead to it."""
        status = os.stat(path)
        identity = status.st_dev, status.st_ino
        if identity in above:
            self._links[place] = above[identity]
        elif stat.S_ISDIR(status.st_mode):
            self._folders.add(place)
            for name in _names_in(path):
                self._take(f"{path}/{name}", f"{place}/{name}", {**above, identity: place})
                self._check_limits()
        elif not stat.S_ISREG(status.st_mode):
            raise ConfigError(f"`ship` names {path}, which is neither a regular file nor a folder.")
        elif place not in self._files:
            self._files[place] = path, bool(status.st_mode & stat.S_IXUSR)
            self._stamps[path] = status.st_size, status.st_mtime_ns
            self._size += status.st_size
            self._check_limits()

    def _check_limits(self) -> None:
        if self._size > MOST_SHIPPED_BYTES:
            limit = f"{MOST_SHIPPED_BYTES // 1024**2} MB"
        elif len(self._files) + len(self._folders) > MOST_SHIPPED_FILES:
            limit = f"{MOST_SHIPPED_FILES:,} files and folders"
        else:
            return
        raise ConfigError(
            f"With {self._entry!r}, `ship` holds more than {limit}, which is the limit. Ship less: "
            "copy large data to the cluster once, as with rsync, and install large packages there."
        )

    def _link_absolute_paths(self, entries: Sequence[str]) -> None:
        """What is named by an absolute path elsewhere is also in the working directory."""
        for entry in filter(os.path.isabs, map(os.path.expanduser, entries)):
            for path in map(self._absolute, _paths_of(entry)):
                link = os.path.join(self._workdir, os.path.basename(path))
                taken = any(is_within(each, link) for each in (*self._files, *self._folders))
                if not (taken or is_within(path, self._workdir) or os.path.lexists(link)):
                    self._links.setdefault(link, path)

    def _read(self) -> tuple[bytes, bytes]:
        files = {}
        try:
            for place, (path, executable) in self._files.items():
                with open(path, "rb") as file:
                    files[place] = file.read(MOST_SHIPPED_BYTES), executable
        except OSError as error:
            raise _unreadable(error) from None
        for place, text in _metadata(self._modules):
            files[place] = text.encode(), False
        named = {*self._paths, *(path for _, path in self._modules)}
        holders = {self._workdir, *map(os.path.dirname, named)}
        on_path = [
            entry
            for entry in (os.path.abspath(each) for each in sys.path if isinstance(each, str))
            if any(is_within(entry, path) or entry == os.path.dirname(path) for path in self._paths)
        ]
        extra = [_EXTRA_FOLDER] if len(files) > len(self._files) else []
        order = sorted(files)
        contents = Contents(
            workdir=self._workdir,
            paths=sorted(self._paths),
            modules=sorted(self._modules),
            inodes={folder: os.stat(folder).st_ino for folder in holders},
            import_path=list(dict.fromkeys([*on_path, *self._import_path, *extra])),
            folders=sorted(self._folders),
            files=[(place, len(files[place][0]), files[place][1]) for place in order],
            links=self._links,
        )
        return contents.encode(), b"".join(files[place][0] for place in order)


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    return None


def _unreadable(error: OSError) -> ConfigError:
    dangling = isinstance(error, FileNotFoundError) and os.path.islink(error.filename)
    cause = "it is a link to nothing" if dangling else error.strerror
    return ConfigError(f"`ship` cannot read {error.filename}: {cause}.")


def _paths_of(entry: str) -> list[str]:
    for path in dict.fromkeys([entry, expanded := os.path.expanduser(os.path.expandvars(entry))]):
        if os.path.lexists(path):
            return [path]
    return sorted(glob.glob(expanded, recursive=True))


def _modules_of(entry: str) -> list[tuple[str, str]]:
    """The files or folders of the module of this name, or of the package that it is part of."""
    parts = entry.split(".")
    if not all(part.isidentifier() for part in parts):
        return []
    if parts[0] in sys.stdlib_module_names or parts[0] == "drmaapool":
        return []
    found: list[tuple[str, str]] = []
    folders = None
    for count, part in enumerate(parts, 1):
        spec = search.spec_of(part, folders) if count == 1 or folders else None
        if spec is None:
            return []
        name, folders = ".".join(parts[:count]), list(spec.submodule_search_locations or ())
        if not found and (spec.has_location or count == len(parts)):
            paths = folders or [spec.origin or ""]
            found = [(name, os.path.abspath(path)) for path in paths if path]
    return found


def _is_regular(module: str) -> bool:
    return os.path.isfile(module) or os.path.isfile(os.path.join(module, "__init__.py"))


def _words_of(entry: str) -> list[str]:
    """The names in an entry that holds several, as a variable does."""
    with contextlib.suppress(ValueError):
        for words in (shlex.split(entry), entry.split(",")):
            words = [word.strip(" ,") for word in words]
            if words and words != [entry] and all(_paths_of(w) or _modules_of(w) for w in words):
                return words
    if entry in sys.stdlib_module_names or entry == "drmaapool":
        raise ConfigError(f"`ship` names {entry!r}, which every worker has. Leave it out.")
    raise ConfigError(
        f"`ship` names {entry!r}, and there is no such module, file or folder. Paths start from "
        f"{os.getcwd()}, and a module goes by the name that `import` takes."
    )


def _names_in(folder: str) -> list[str]:
    """Without sockets, pipes, links to nothing and what is of no use elsewhere."""
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if _travels(entry))


def _travels(entry: os.DirEntry[str]) -> bool:
    if entry.name in _LEFT_OUT or (entry.is_symlink() and not os.path.exists(entry)):
        return False
    if not entry.is_dir():
        return entry.is_file()
    return not any(os.path.exists(f"{entry.path}/{n}") for n in ("pyvenv.cfg", "conda-meta"))


def _metadata(modules: set[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Files for `importlib.metadata`, from which many packages read their version on import."""
    for name, path in sorted(modules):
        top, found = name.partition(".")[0], list(importlib.metadata.distributions(name=name))[:1]
        if not found and is_library(path):  # Its distribution has another name.
            near = importlib.metadata.distributions(path=[os.path.dirname(path)])
            starts = f"\n{top}/", f"\n{top}.py,"
            found = [d for d in near if any(s in f"\n{d.read_text('RECORD')}" for s in starts)]
        for each in found:
            folder = f"{each.name.replace('-', '_')}-{each.version}.dist-info"
            for file, older in _METADATA_FILES.items():
                if text := each.read_text(file) or each.read_text(older):
                    yield f"{_EXTRA_FOLDER}/{folder}/{file}", text
