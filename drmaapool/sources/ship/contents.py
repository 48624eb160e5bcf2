"""What travels for `ship`: a list of contents, and then the bytes of the files one after another.

Each thing is named by its absolute path in the driver, and a job lays all out below one folder in
the same way. So relative paths lead where they do in the driver.
"""

from __future__ import annotations

import json
from typing import NamedTuple

FORMAT = 1

STORED_FILES = "ship.json", "ship.data"
"""The two parts in a `Cluster`'s private folder. A pool sends them as it does a function."""


class Contents(NamedTuple):
    """The same for the same files, so that a site can keep them by their digest.

    Attributes:
        workdir: The driver's working directory.
        paths: The files and folders that `ship` names.
        modules: The file or folder of each module that it names, by the name of the module.
        inodes: Of the folders that hold those, which shows whether a worker has the same ones.
        import_path: The folders from which what is shipped can be imported.
        folders: All that are to be made.
        files: Each one's path and size, and whether it is executable.
        links: What each leads to.
    """

    workdir: str
    paths: list[str]
    modules: list[tuple[str, str]]
    inodes: dict[str, int]
    import_path: list[str]
    folders: list[str]
    files: list[tuple[str, int, bool]]
    links: dict[str, str]

    def encode(self) -> bytes:
        return json.dumps([FORMAT, *self], sort_keys=True).encode()

    @classmethod
    def decode(cls, data: bytes) -> Contents:
        version, *fields = json.loads(data)
        if version != FORMAT:
            raise OSError("another version of drmaapool packed them")
        return cls(*fields)


def is_within(path: str, folder: str) -> bool:
    """Whether an absolute path is the folder or below it."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
