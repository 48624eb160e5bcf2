"""In a job: laying out what was shipped, unless the driver's own files will do."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from drmaapool.sources import search
from drmaapool.sources.importer import COPIES_VARIABLE
from drmaapool.sources.ship import outputs
from drmaapool.sources.ship.contents import STORED_FILES, Contents, is_within

_LOCK_FILE = "shipped.lock"
# The copies are given a time this many seconds ago, so that any write gives them another.
_AGE = 60


class Placement(NamedTuple):
    """Where a worker finds what was shipped. Each is empty if nothing needs to change.

    Attributes:
        copies: The folder that stands for the driver's ``/``, if its files are out of reach.
        error: Why it could not be unpacked.
    """

    workdir: str = ""
    import_path: tuple[str, ...] = ()
    copies: str = ""
    error: str = ""

    def enter(self) -> None:
        """Make it so in this process, and in those that it starts. Raises `OSError`."""
        if self.error:
            raise OSError(self.error)
        if self.workdir:
            os.chdir(self.workdir)
            os.environ["PWD"] = self.workdir
        if self.copies:
            os.environ[COPIES_VARIABLE] = self.copies
        if self.import_path:
            sys.path[:0] = self.import_path
            entries = [*self.import_path, os.environ.get("PYTHONPATH", "")]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
            importlib.invalidate_caches()


def unpack(header: bytes, data: memoryview, folder: str) -> Placement:
    """Unpack into a private folder. Of the jobs that share one, the first does so for all."""
    try:
        contents, copies = Contents.decode(header), os.path.join(folder, outputs.COPIES)
        named = [*contents.paths, *(path for _, path in contents.modules)]
        visible = all(_is_drivers(path, contents) for path in named)
        in_place = visible and os.stat(".").st_ino == contents.inodes[contents.workdir]
        own_workdir = bool(contents.paths) and not in_place
        own_path = not visible or not all(_is_found(*module) for module in contents.modules)
        if not (own_workdir or own_path):
            return Placement()
        with open(os.path.join(folder, _LOCK_FILE), "wb") as lock:
            with contextlib.suppress(OSError):  # Without locks, some jobs do needless work.
                fcntl.flock(lock, fcntl.LOCK_EX)
            # Listing the folder makes NFS drop its note that the name does not exist.
            if outputs.COPIES not in os.listdir(folder):
                _write_whole(contents, data, copies)
    except OSError as error:
        return Placement(
            error=f"What `ship` names cannot be unpacked in {folder} on {os.uname().nodename}: "
            f"{error.strerror or error}."
        )
    return Placement(
        workdir=os.path.normpath(copies + contents.workdir) if own_workdir else "",
        import_path=tuple(copies + entry for entry in contents.import_path if own_path),
        copies="" if visible else copies,
    )


def unpack_stored(folder: str) -> Placement:
    """Unpack what a `Cluster` has left in its private folder, if it has left anything."""
    header, data = (Path(folder, name) for name in STORED_FILES)
    if not header.exists():
        return Placement()
    return unpack(header.read_bytes(), memoryview(data.read_bytes()), folder)


def _is_drivers(path: str, contents: Contents) -> bool:
    """Another machine may have other files under the same path."""
    with contextlib.suppress(OSError):
        holder = os.path.dirname(path)
        return os.access(path, os.R_OK) and os.stat(holder).st_ino == contents.inodes[holder]
    return False


def _is_found(name: str, path: str) -> bool:
    """Whether an import here would reach the driver's file or folder."""
    spec = search.spec_of(name.partition(".")[0], None)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and is_within(path, os.path.abspath(place)) for place in places)


def _write_whole(contents: Contents, data: memoryview, copies: str) -> None:
    draft = tempfile.mkdtemp(prefix="draft-", dir=os.path.dirname(copies))
    try:
        _write(contents, data, draft)
        os.rename(draft, copies)
    except OSError:
        if not os.path.isdir(copies):
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(contents: Contents, data: memoryview, root: str) -> None:
    made = [*(path for path, _, _ in contents.files), *contents.links]
    folders = {contents.workdir, *contents.folders, *map(os.path.dirname, made)}
    for path in folders:
        os.makedirs(root + path, exist_ok=True)
    start, stamp = 0, int(time.time()) - _AGE
    for path, size, executable in contents.files:
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666
        with open(os.open(root + path, flags, mode), "wb") as file:
            file.write(data[start : start + size])
        os.utime(root + path, (stamp, stamp))
        start += size
    for path, target in contents.links.items():
        if not os.path.lexists(root + path):
            os.symlink(os.path.relpath(target, os.path.dirname(path)), root + path)
    links = _link_own_files(contents, root, contents.workdir, os.getcwd()) if contents.paths else []
    outputs.write_listing(root, contents.workdir, [*made, *folders], links, stamp)


def _link_own_files(contents: Contents, root: str, folder: str, own: str) -> list[str]:
    """Keep what the job's own working directory holds within reach. Return the links."""
    links = []
    for name in os.listdir(own) if os.access(own, os.R_OK | os.X_OK) else ():
        path, target = os.path.join(folder, name), os.path.join(own, name)
        if not os.path.lexists(root + path):
            os.symlink(target, root + path)
            links.append(path)
        elif path not in contents.folders and os.path.isdir(target) and _is_folder(root + path):
            links += _link_own_files(contents, root, path, target)
    return links


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
