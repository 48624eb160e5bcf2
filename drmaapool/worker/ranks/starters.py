"""The scripts that start a launch's attendants. Only a path passes through a node's launcher."""

from __future__ import annotations

import os
import re
import sys
from shlex import join, quote

from drmaapool.worker.ranks.mpi import REMOTE_SHELL
from drmaapool.worker.ranks.plan import PLAN_FILE, Plan
from drmaapool.worker.spec import START_FILE

# What an interpreter or MPI's own daemon may need to start, and some launchers do not pass on.
_NEEDED = re.compile(r"PATH|LD_LIBRARY_PATH|PYTHON(HOME|USERBASE)|(I_MPI|HYDRA)_\w+", re.ASCII)


def write_starters(plan: Plan, folder: str) -> list[list[str]]:
    """Write the scripts, and return the commands that together start every rank."""
    attendant = [
        *(sys.executable, os.path.join(plan.team.folder, START_FILE)),
        *(os.path.join(folder, PLAN_FILE), "drmaapool.worker.ranks.attendant"),
    ]
    exports = [f"export {k}={quote(v)}" for k, v in os.environ.items() if _NEEDED.fullmatch(k)]
    commands, cases, first = [], [], 0
    for number, (host, count) in enumerate(plan.layout.items()):
        script = os.path.join(folder, f"node-{number}.sh")
        ranks = [f"{join(attendant)} {rank} &" for rank in range(first, first + count)]
        _write(script, exports if plan.mpiexec else [*exports, *ranks, "wait"])
        first += count
        commands.append([*plan.launchers[host], "/bin/bash", script])
        cases.append(
            f'{quote(host)}) echo "exec $*" >> {quote(script)}; exec {join(commands[-1])};;'
        )
    if not plan.mpiexec:
        return commands
    lines = ["#!/bin/bash", "host=$1; shift", 'case "$host" in', *cases, "esac", 'eval "exec $*"']
    _write(os.path.join(folder, REMOTE_SHELL), lines)
    return [[*plan.mpiexec, "-n", str(plan.team.ranks), *attendant]]


def _write(path: str, lines: list[str]) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o700)) as file:
        file.write(os.fsencode("\n".join([*lines, ""])))
