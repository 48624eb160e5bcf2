"""The scripts that start a launch's supervisors. Only a path passes through a node's launcher."""

from __future__ import annotations

import os
import re
import sys
from shlex import join, quote

from drmaapool.jobs.spec import START_FILE
from drmaapool.ranks.mpi import REMOTE_SHELL
from drmaapool.ranks.spec import SPEC_FILE, LaunchSpec
from drmaapool.system.files import write_atomically

# What an interpreter or MPI's own daemon may need to start, and some launchers do not pass on.
_NEEDED = re.compile(r"PATH|LD_LIBRARY_PATH|PYTHON(HOME|USERBASE)|(I_MPI|HYDRA)_\w+", re.ASCII)


def write_start_scripts(spec: LaunchSpec, folder: str) -> list[list[str]]:
    """Write the scripts, and return the commands that together start every rank."""
    supervisor = [
        *(sys.executable, os.path.join(spec.resources.folder, START_FILE)),
        *(os.path.join(folder, SPEC_FILE), "drmaapool.ranks.supervisor"),
    ]
    exports = [f"export {k}={quote(v)}" for k, v in os.environ.items() if _NEEDED.fullmatch(k)]
    commands, cases, first = [], [], 0
    for number, (host, count) in enumerate(spec.layout.items()):
        script = os.path.join(folder, f"node-{number}.sh")
        ranks = [f"{join(supervisor)} {rank} &" for rank in range(first, first + count)]
        _write(script, exports if spec.mpiexec else [*exports, *ranks, "wait"])
        first += count
        commands.append([*spec.launchers[host], "/bin/bash", script])
        cases.append(
            f'{quote(host)}) echo "exec $*" >> {quote(script)}; exec {join(commands[-1])};;'
        )
    if not spec.mpiexec:
        return commands
    lines = ["#!/bin/bash", "host=$1; shift", 'case "$host" in', *cases, "esac", 'eval "exec $*"']
    _write(os.path.join(folder, REMOTE_SHELL), lines)
    return [[*spec.mpiexec, "-n", str(spec.resources.ranks), *supervisor]]


def _write(path: str, lines: list[str]) -> None:
    write_atomically(path, "\n".join([*lines, ""]), mode=0o700)
