"""Where a libdrmaa may be."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Mapping

from drmaapool.backends.base import Backend
from drmaapool.backends.shell import run_command

VARIABLE = "DRMAA_LIBRARY_PATH"
_PATTERNS = ("libdrmaa.so*", "libdrmaa*.dylib")
_USUAL_FOLDERS = ("/usr/local/lib", "/usr/local/lib64", "/usr/lib64", "/usr/lib")


def candidates(backend: Backend, environ: Mapping[str, str]) -> Iterator[str]:
    """The libraries to try, best first, each file once."""
    seen = set()
    for path in _all_candidates(backend, environ):
        if (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            yield path


def _all_candidates(backend: Backend, environ: Mapping[str, str]) -> Iterator[str]:
    if named := environ.get(VARIABLE):
        yield named
    for pattern in backend.library_paths(environ):
        yield from sorted(glob.glob(pattern))
    for folder in filter(None, environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        yield from _in_folder(folder)
    # ctypes.util.find_library gives one name only, and runs a compiler when it finds none.
    for line in run_command(["/sbin/ldconfig", "-p"], environ).stdout.splitlines():
        if line.strip().startswith("libdrmaa.so"):
            yield line.rpartition(" => ")[2]
    for folder in _USUAL_FOLDERS:
        yield from _in_folder(folder)


def _in_folder(folder: str) -> Iterator[str]:
    for pattern in _PATTERNS:
        yield from sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))
