"""What a job is told about its container, and the checks that need no job.

Such a job runs three programs, each in place of the one before: `drmaapool.worker.container` on
the node, then ``in_image.py`` and the usual ``start.py`` in the image.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

from drmaapool.errors import ConfigError
from drmaapool.sources.importer import is_library

FIRST_PACKAGES = "/.drmaapool/first/site-packages"
"""Where an image sees the driver's packages that must be used in place of its own."""

LAST_PACKAGES = "/.drmaapool/last/site-packages"
"""Where it sees dask's other needs, which serve only if it lacks them."""

RUNTIME_ADDRESS_SPACE = 2 * 1024**3
"""What the runtime's process may reserve. Apptainer 1.4 takes 1.3 to 1.8 GB, and uses 25 MB."""

_RUNTIMES = ("apptainer", "singularity")
_URI = re.compile(r"[a-z][a-z0-9+-]*://|(docker|oci)(-archive|-daemon)?:")


@dataclass(frozen=True)
class ContainerSpec:
    """How the jobs of one shape enter their image.

    Attributes:
        python_version: The driver's, which ``start.py`` and ``in_image.py`` check.
        path: The import path outside the image, which ``start.py`` sets.
        folder: The private folder.
        python: The interpreter in the image, if the user has named one.
        variables: Set in the image, whatever it or the runtime has set.
        binds: Files and folders to pass in, beside those that only the node knows.
        gpus: Whether the job has asked for any.
        needs_dask: Whether calls run in dask's own workers.
    """

    python_version: str
    path: list[str]
    folder: str
    image: str
    python: str | None
    variables: dict[str, str]
    binds: list[str]
    gpus: bool
    needs_dask: bool

    @classmethod
    def read(cls, path: str) -> ContainerSpec:
        with open(path, encoding="utf-8") as file:
            return cls(**json.load(file))

    def text(self) -> str:
        return json.dumps(asdict(self))


class OwnFolders(NamedTuple):
    """The folders of the user's own modules, by whether they come before an image's packages."""

    before: list[str]
    after: list[str]

    @classmethod
    def among(cls, path: list[str], environ: Mapping[str, str]) -> OwnFolders:
        """Sort an import path. ``PYTHONPATH`` describes this machine, so the image beats it."""
        scripts = sysconfig.get_path("scripts")
        own = [each for each in path if each != scripts and not is_library(os.path.join(each, ""))]
        given = set(map(os.path.abspath, environ.get("PYTHONPATH", "").split(os.pathsep)))
        given -= {os.getcwd(), *path[:1]}
        return cls([p for p in own if p not in given], [p for p in own if p in given])


def locate_image(image: str, workdir: str) -> str:
    """An image as the runtime takes it, checked unless only a node can tell where it is."""
    if _URI.match(image):
        return image
    path = os.path.expanduser(image)
    if "$" in path and not os.path.exists(os.path.join(workdir, path)):
        return path
    return existing_image(os.path.join(workdir, path))


def existing_image(image: str) -> str:
    """The image's absolute path, or its URI. Raises `ConfigError` if this host lacks it."""
    if _URI.match(image):
        return image
    path = os.path.abspath(image)
    try:
        os.stat(path)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the image {path} on {os.uname().nodename}: {error.strerror}. Set "
            "`container` to a .sif file or a sandbox folder that the nodes see. "
            "`apptainer pull` makes such a file from an image in a registry."
        ) from None
    return path


def find_runtime() -> str:
    """The path of Apptainer or Singularity, on PATH or in this Python's conda environment."""
    folders = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    for name in _RUNTIMES:
        if found := shutil.which(name, path=folders):
            return found
    raise ConfigError(
        f"`container` needs apptainer or singularity, and neither is on PATH on "
        f"{os.uname().nodename}. Load the site's module in `prologue`, as in "
        '"module load apptainer", or install conda-forge\'s apptainer, which needs no root.'
    )


def is_this_interpreter(python: str) -> bool:
    """Whether ``python`` names the running interpreter, and so none in an image."""
    return shutil.which(os.path.expandvars(python)) == sys.executable
