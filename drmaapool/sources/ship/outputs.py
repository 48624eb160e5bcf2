"""Saving what calls have written among the shipped copies, before those are removed."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import PurePath

from drmaapool.sources.importer import is_library
from drmaapool.sources.ship.contents import FORMAT, is_within

COPIES = "shipped"
"""The folder, in a private one, that stands for the driver's ``/``."""

_LISTING = ".drmaapool-listing.json"


def write_listing(root: str, workdir: str, made: list[str], links: list[str], stamp: int) -> None:
    """Note what was unpacked, which has the time ``stamp``, and this job's working directory.

    Args:
        links: Those that lead to what that directory holds.
    """
    listing = {
        "format": FORMAT,
        "workdir": workdir,
        "job_workdir": os.getcwd(),
        "made": [*made, *links],
        "links": links,
        "stamp": stamp,
    }
    with open(os.path.join(root, _LISTING), "w", encoding="utf-8") as file:
        json.dump(listing, file)


def save_outputs(folder: str) -> None:
    """Move each new or changed file to where its relative path leads in the jobs' directory.

    A file there is replaced only if a call has replaced the link to it. What has no free place
    there goes to a folder named after ``folder``.
    """
    root = os.path.join(folder, COPIES)
    try:
        with open(os.path.join(root, _LISTING), encoding="utf-8") as file:
            listing = json.load(file)
    except (OSError, ValueError):
        return
    if listing["format"] != FORMAT:
        return
    workdir, own = listing["workdir"], listing["job_workdir"]
    aside = f"drmaapool-outputs-{os.path.basename(folder).removeprefix('drmaapool-')}"
    made = {*listing["made"], f"/{_LISTING}"}
    written = list(_written(root, "", made, listing["stamp"]))
    links = {link: os.path.join(own, os.path.relpath(link, workdir)) for link in listing["links"]}
    # A call that has renamed a link means to keep its file.
    kept = {os.readlink(root + each) for each in (*written, *links) if os.path.islink(root + each)}
    replaced = {link for link, target in links.items() if target not in kept}
    for path in written:
        inside = is_within(path, workdir)
        relative = os.path.relpath(path, workdir if inside else "/")
        places = [own] if inside else []
        places += os.path.join(own, aside), os.path.join(os.path.dirname(folder), aside)
        replaces = not replaced.isdisjoint(map(str, (path, *PurePath(path).parents)))
        for place in places:
            with contextlib.suppress(OSError):
                if _move(root + path, os.path.join(place, relative), replaces and place == own):
                    break


def _written(root: str, folder: str, made: set[str], stamp: int) -> Iterator[str]:
    try:
        entries = list(os.scandir(root + folder))
    except OSError:
        return
    if not entries and folder not in made:
        yield folder
    for entry in entries:
        path = f"{folder}/{entry.name}"
        if entry.name in ("__pycache__", _LISTING) or is_library(f"{path}/"):
            continue
        with contextlib.suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                yield from _written(root, path, made, stamp)
            elif path not in made or not (entry.is_symlink() or entry.stat().st_mtime == stamp):
                yield path


def _move(source: str, target: str, replaces: bool) -> bool:
    if os.path.lexists(target) and not (replaces and _is_file(source) and _is_file(target)):
        return os.path.isdir(source) and os.path.isdir(target)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    shutil.move(source, target)
    return True


def _is_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)
