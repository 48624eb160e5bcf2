"""Finding ``mpiexec`` and building its command. Only it can connect MPI ranks to each other."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from collections.abc import Mapping

from drmaapool.backends.shell import run_command

REMOTE_SHELL = "remote-shell"
"""A script, in the launch's folder, that is called as ``rsh`` is."""


_KINDS = {"Open MPI": "Open MPI", "OpenRTE": "Open MPI", "HYDRA": "Hydra", "Intel(R) MPI": "Hydra"}


def find_mpiexec(*, any_kind: bool) -> str | None:
    """The first ``mpiexec`` of a known MPI, on ``PATH`` or else beside the interpreter.

    Some batch systems bring a wrapper of that name, which is there even where no MPI is.
    """
    folders = dict.fromkeys([*os.get_exec_path(), os.path.dirname(sys.executable)])
    found = [path for folder in folders if (path := shutil.which("mpiexec", path=folder))]
    return next(filter(_kind, found), found[0] if found and any_kind else None)


def mpiexec_command(
    mpiexec: str, layout: Mapping[str, int], host: str, address: str, folder: str
) -> list[str]:
    """The words that start a command on each rank of ``layout``, without ``-n``."""
    alone = list(layout) == [host]
    places = [f"{'localhost' if alone else node}:{count}" for node, count in layout.items()]
    if _kind(mpiexec) == "Open MPI":
        # It counts cores where batch systems count threads, and binds as if it were alone.
        placing = ["--map-by", "slot", "--oversubscribe", "--bind-to", "none"]
        return [mpiexec, "--host", ",".join(places), *placing]
    if _kind(mpiexec) == "Hydra":
        machines = os.path.join(folder, "machines")
        with open(machines, "w", encoding="utf-8") as file:
            file.writelines(f"{place}\n" for place in places)
        # Many builds know no batch system and would use ssh. And by default Hydra copies this
        # node's variables, its name and GPUs among them, over those of the others.
        return [
            *(mpiexec, "-bootstrap", "rsh", "-bootstrap-exec", os.path.join(folder, REMOTE_SHELL)),
            *("-machinefile", machines, "-localhost", address, "-genvnone"),
        ]
    return [mpiexec]


@functools.cache
def _kind(mpiexec: str) -> str | None:
    version = run_command([mpiexec, "--version"]).text
    return next((kind for sign, kind in _KINDS.items() if sign in version), None)
