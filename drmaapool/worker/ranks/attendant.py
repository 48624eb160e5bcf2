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
from drmaapool.backends.variables import RANK_VARIABLES
from drmaapool.worker import processes
from drmaapool.worker.ranks.plan import (
    GO,
    HEADER,
    INPUT_FILE,
    STATUS,
    STDERR,
    STDOUT,
    STOP,
    TEAM_VARIABLE,
    Plan,
)

_CONNECT_SECONDS = 30.0
_GRACE = 2.0


def keep_alive(link: socket.socket) -> None:
    """Have the kernel break the connection about a minute after the other node has died."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _environment(plan: Plan, rank: int) -> dict[str, str]:
    team = plan.team
    host, index = plan.seats()[rank]
    unset = {TEAM_VARIABLE, *plan.unset}
    environ = {name: value for name, value in os.environ.items() if name not in unset}
    environ |= plan.variables
    environ |= {"RANK": str(rank), "WORLD_SIZE": str(team.ranks), "LOCAL_RANK": str(index)}
    environ |= {"LOCAL_WORLD_SIZE": str(plan.layout[host]), "PWD": plan.cwd, NODE_VARIABLE: host}
    devices = team.gpu_ids
    if host != plan.host:
        job = team.backend().job_info(os.environ) if team.gpus else None
        devices = list(job.gpu_ids) if job and job.gpu_ids else None
    if devices is not None:
        own = devices[index * team.gpus : (index + 1) * team.gpus]
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(own or (devices if team.gpus else ()))
    return environ


class Attendant:
    """Runs the program for as long as the conductor wants it."""

    def __init__(self, link: socket.socket, parent: int) -> None:
        self._link = link
        self._parent = parent
        self._pipes: dict[int, int] = {}

    def run(self, plan: Plan, rank: int, stdin: str) -> int | None:
        """Return, once nothing of the program is left, its exit status if it ended by itself."""
        try:
            with open(stdin, "rb") as file:
                program = subprocess.Popen(
                    plan.args,
                    cwd=plan.cwd,
                    env=_environment(plan, rank),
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
            ready = select.select([self._link.fileno(), *self._pipes], [], [], 0.05)[0]
            self._forward(ready)
            if os.getppid() != self._parent:
                return
            if self._link.fileno() in ready:
                if self._link.recv(1) != STOP:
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
        self._link.sendall(HEADER.pack(kind, len(data)) + data)


def _step_aside() -> int:
    """Go on in a child with a process group of its own, and return the pid of its parent.

    mpiexec ends a rank by killing its group. What the program started elsewhere would stay.
    """
    parent = os.getpid()
    if child := os.fork():
        os._exit(1 if os.waitpid(child, 0)[1] else 0)
    os.setpgid(0, 0)
    return parent


def main(plan_path: str, given_rank: str = "") -> None:
    """Run one rank: the one given, or else the one that mpiexec started."""
    plan = Plan.read(plan_path)
    ranks = [given_rank, *(os.environ.get(name, "") for name in RANK_VARIABLES)]
    if not any(ranks):
        sys.exit(f"{plan.mpiexec[0]} set none of {', '.join(RANK_VARIABLES)}.")
    rank = int(next(filter(None, ranks)))
    parent = os.getppid() if given_rank else _step_aside()
    processes.adopt_orphans()
    try:
        link = socket.create_connection((plan.address, plan.port), _CONNECT_SECONDS)
    except OSError as error:
        sys.exit(f"Rank {rank} cannot connect to the main node, {plan.address}: {error}")
    link.settimeout(None)
    keep_alive(link)
    with contextlib.suppress(OSError):
        link.sendall(f"{plan.token} {rank}\n".encode())
        if link.recv(1) == GO:
            stdin = os.path.join(os.path.dirname(plan_path), INPUT_FILE)
            status = Attendant(link, parent).run(plan, rank, os.devnull if rank else stdin)
            if status is None:
                return
            link.sendall(HEADER.pack(STATUS, status))
            # mpiexec would take this exit for a crash, and kill the others before they tidy up.
            while link.recv(1):
                pass
