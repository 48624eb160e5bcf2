"""Telling an MPI's own launcher where the ranks go. Only it can introduce them to each other."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from collections.abc import Mapping

from drmaapool.backends.shell import run_command

REMOTE_SHELL = "remote-shell"
"""A script, in the launch's folder, that is called as ``rsh`` is."""

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")


def find_mpiexec(environ: Mapping[str, str]) -> str | None:
    """The one on ``PATH``, else that of a Python environment which was not activated."""
    return shutil.which("mpiexec", path=environ.get("PATH")) or shutil.which(
        "mpiexec", path=os.path.dirname(sys.executable)
    )


def mpiexec_command(
    mpiexec: str, layout: Mapping[str, int], host: str, address: str, folder: str
) -> list[str]:
    """The words that start a command on each rank of ``layout``, less their number."""
    alone = list(layout) == [host]
    places = [f"{'localhost' if alone else node}:{count}" for node, count in layout.items()]
    version = _version(mpiexec)
    if "Open MPI" in version or "OpenRTE" in version:
        # It counts cores where batch systems count threads, and binds as if it were alone.
        placing = ["--map-by", "slot", "--oversubscribe", "--bind-to", "none"]
        return [mpiexec, "--host", ",".join(places), *placing]
    if "HYDRA" in version or "Intel(R) MPI" in version:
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
def _version(mpiexec: str) -> str:
    return run_command([mpiexec, "--version"]).text
