"""The parent of one rank's program, on that rank's node."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time

from drmaapool.backends.environment import NODE_VARIABLE
from drmaapool.backends.variables import RANK_VARIABLES, gpu_variables
from drmaapool.ranks.network import call_coordinator
from drmaapool.ranks.spec import (
    GO,
    INPUT_FILE,
    RESOURCES_VARIABLE,
    STATUS,
    STDERR,
    STDOUT,
    STOP,
    LaunchSpec,
)
from drmaapool.system import processes
from drmaapool.system.framing import frame

_GRACE = 2.0


def _environment(spec: LaunchSpec, rank: int) -> dict[str, str]:
    resources = spec.resources
    host, index = spec.placements()[rank]
    unset = {RESOURCES_VARIABLE, *spec.unset}
    environ = {name: value for name, value in os.environ.items() if name not in unset}
    environ |= spec.variables
    environ |= {"RANK": str(rank), "WORLD_SIZE": str(resources.ranks), "LOCAL_RANK": str(index)}
    environ |= {"LOCAL_WORLD_SIZE": str(spec.layout[host]), "PWD": spec.cwd, NODE_VARIABLE: host}
    devices = resources.gpu_ids
    if host != spec.host:
        job = resources.backend().job_info(os.environ) if resources.gpus else None
        numbered = map(str, range(spec.layout[host] * resources.gpus))
        devices = list((job and job.gpu_ids) or numbered) or None
    if devices is not None:
        own = devices[index * resources.gpus : (index + 1) * resources.gpus]
        environ |= gpu_variables(own or (devices if resources.gpus else ()), environ)
    return environ


class RankSupervisor:
    """Runs one rank's program, forwards its output, and stops it when the coordinator says so."""

    def __init__(self, connection: socket.socket, parent: int) -> None:
        self._connection = connection
        self._parent = parent
        self._pipes: dict[int, int] = {}

    def run(self, spec: LaunchSpec, rank: int, stdin: str) -> int | None:
        """Run until all the program's processes are gone. Return its status, or None if killed."""
        try:
            with open(stdin, "rb") as file:
                program = subprocess.Popen(
                    spec.args,
                    cwd=spec.cwd,
                    env=_environment(spec, rank),
                    stdin=file,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    close_fds=False,  # mpiexec talks to the program over one of them.
                    preexec_fn=processes.die_with_parent,
                )
        except OSError as error:
            self._send(STDERR, os.fsencode(f"{error}\n"))
            return 127
        assert program.stdout and program.stderr
        self._pipes = {program.stdout.fileno(): STDOUT, program.stderr.fileno(): STDERR}
        for number in processes.END_SIGNALS:
            signal.signal(number, lambda received, _: program.send_signal(received))
        try:
            self._watch(program)
        finally:
            processes.kill_children(spare={program.pid})
            if (status := program.poll()) is None:
                processes.kill_tree(program.pid)
                program.wait()
                processes.kill_children()
        while self._pipes and (ready := select.select(self._pipes, [], [], 1)[0]):
            self._forward(ready)
        return status

    def _watch(self, program: subprocess.Popen[bytes]) -> None:
        deadline = float("inf")
        while program.poll() is None and time.monotonic() < deadline:
            ready = select.select([self._connection.fileno(), *self._pipes], [], [], 0.05)[0]
            self._forward(ready)
            if os.getppid() != self._parent:
                return
            if self._connection.fileno() in ready:
                if self._connection.recv(1) != STOP:
                    return
                program.terminate()
                deadline = time.monotonic() + _GRACE

    def _forward(self, ready: list[int]) -> None:
        for pipe in self._pipes.keys() & ready:
            if data := os.read(pipe, 1 << 16):
                self._send(self._pipes[pipe], data)
            else:
                del self._pipes[pipe]

    def _send(self, kind: int, data: bytes) -> None:
        self._connection.sendall(frame(bytes([kind]) + data))


def _fork_into_own_group() -> int:
    """Continue in a child with its own process group, and return the pid of its parent.

    mpiexec ends a rank by killing its group. The supervisor must survive that, to kill any
    processes that the program started in other groups.
    """
    parent = os.getpid()
    if child := os.fork():
        os._exit(1 if os.waitpid(child, 0)[1] else 0)
    os.setpgid(0, 0)
    return parent


def main(spec_path: str, given_rank: str = "") -> None:
    """Run one rank: the one given, or else the one that mpiexec started."""
    spec = LaunchSpec.read(spec_path)
    ranks = [given_rank, *(os.environ.get(name, "") for name in RANK_VARIABLES)]
    if not any(ranks):
        sys.exit(f"{spec.mpiexec[0]} set none of {', '.join(RANK_VARIABLES)}.")
    rank = int(next(filter(None, ranks)))
    parent = os.getppid() if given_rank else _fork_into_own_group()
    processes.adopt_orphans()
    try:
        connection = call_coordinator(spec)
    except OSError as error:
        sys.exit(f"Rank {rank} cannot connect to the main node, {spec.host}: {error}")
    with contextlib.suppress(OSError):
        connection.sendall(f"{spec.token} {rank}\n".encode())
        if connection.recv(1) == GO:
            stdin = os.path.join(os.path.dirname(spec_path), INPUT_FILE)
            status = RankSupervisor(connection, parent).run(
                spec, rank, os.devnull if rank else stdin
            )
            if status is None:
                return
            connection.sendall(frame(b"%c%d" % (STATUS, status)))
            # mpiexec would take this exit for a crash, and kill the others before they clean up.
            while connection.recv(1):
                pass
