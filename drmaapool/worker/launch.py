"""`launch`: run a program on every rank of a call."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import IO, Any

from drmaapool.backends import Node, portable_environment
from drmaapool.backends.base import Backend
from drmaapool.backends.shell import run_command
from drmaapool.errors import ConfigError, WorkerStartError
from drmaapool.units import parse_timeout
from drmaapool.worker.ranks.layout import lay_out
from drmaapool.worker.ranks.mpi import find_mpiexec, mpiexec_command
from drmaapool.worker.ranks.plan import OUTCOME_FILE, PLAN_FILE, TEAM_VARIABLE, Plan, Team
from drmaapool.worker.spec import PYTHON_VERSION, START_FILE, Contact

_LOOPBACK = "127.0.0.1"

_Path = str | os.PathLike[str]
_File = int | IO[Any] | None


def launch(
    args: Sequence[_Path],
    *,
    check: bool = False,
    timeout: float | str | timedelta | None = None,
    capture_output: bool = False,
    input: str | bytes | None = None,
    stdin: _File = None,
    stdout: _File = None,
    stderr: _File = None,
    text: bool | None = None,
    encoding: str | None = None,
    errors: str | None = None,
    cwd: _Path | None = None,
    env: Mapping[str, str] | None = None,
    mpi: bool | Sequence[str] | None = None,
) -> subprocess.CompletedProcess[Any]:
    """Run a program on every rank of this call, and return as `subprocess.run` does.

    Call it from a function that has ``@resources(ranks=...)`` and runs in a pool. The ranks'
    output is merged line by line, and rank 0 gets the input. When one rank fails the others are
    stopped, and its exit status is the result's.

    Args:
        args: The program and its arguments. The keywords but ``mpi`` are `subprocess.run`'s.
        mpi: Whether to start the ranks through ``mpiexec``; by default, if that of MPICH, Open
            MPI or Intel MPI is there. Or the words of another MPI launcher, which is given
            ``-n`` and the number of ranks.

    Raises:
        ConfigError: The call has no ranks.
        WorkerStartError: The ranks could not be started.
        subprocess.CalledProcessError: A rank failed, and ``check`` is set.
        subprocess.TimeoutExpired: ``timeout`` has passed, and the ranks were stopped.
    """
    if TEAM_VARIABLE not in os.environ:
        raise ConfigError(
            "launch() needs ranks to run on. Give the function @resources(ranks=N), and call it "
            'through a Pool or an Executor; with backend="local" the ranks are local processes.'
        )
    team = Team(**json.loads(os.environ[TEAM_VARIABLE]))
    seconds = float("inf") if timeout is None else parse_timeout(timeout, "timeout")
    if capture_output:
        if stdout is not None or stderr is not None:
            raise ValueError("stdout and stderr arguments may not be used with capture_output.")
        stdout = stderr = subprocess.PIPE
    if input is not None:
        if stdin is not None:
            raise ValueError("stdin and input arguments may not both be used.")
        stdin = subprocess.PIPE
    with contextlib.ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="launch-", dir=team.folder)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        listener = stack.enter_context(socket.socket())
        plan = _plan(team, folder, listener, args, os.path.abspath(cwd or "."), env, mpi)
        plan_path = os.path.join(folder, PLAN_FILE)
        with open(plan_path, "w", encoding="utf-8") as file:
            file.write(plan.text())
        start = [sys.executable, os.path.join(team.folder, START_FILE), plan_path]
        conductor = subprocess.Popen(
            [*start, "drmaapool.worker.ranks.conductor", str(listener.fileno())],
            stdin=subprocess.DEVNULL if stdin is None else stdin,
            stdout=stdout,
            stderr=stderr,
            text=text,
            encoding=encoding,
            errors=errors,
            pass_fds=[listener.fileno()],
        )
        listener.close()
        output = _wait(conductor, args, input, seconds)
        result = subprocess.CompletedProcess(args, _exit_status(conductor, folder), *output)
    if check:
        result.check_returncode()
    return result


def _wait(
    conductor: subprocess.Popen[Any], args: Any, given: str | bytes | None, seconds: float
) -> tuple[Any, Any]:
    try:
        return conductor.communicate(given, None if seconds == float("inf") else seconds)
    except BaseException as error:
        conductor.terminate()
        try:
            output = conductor.communicate(timeout=60)
        finally:
            conductor.kill()
        if isinstance(error, subprocess.TimeoutExpired):
            raise subprocess.TimeoutExpired(args, seconds, *output) from None
        raise


def _exit_status(conductor: subprocess.Popen[Any], folder: str) -> int:
    if conductor.returncode:
        return conductor.returncode
    with open(os.path.join(folder, OUTCOME_FILE), encoding="utf-8") as file:
        outcome: int | str = json.load(file)
    if isinstance(outcome, str):
        raise WorkerStartError(outcome)
    return outcome


def _plan(
    team: Team,
    folder: str,
    listener: socket.socket,
    args: Sequence[_Path],
    cwd: str,
    env: Mapping[str, str] | None,
    mpi: bool | Sequence[str] | None,
) -> Plan:
    """Decide all about a launch, and start to listen for its ranks."""
    environ = dict(os.environ if env is None else env)
    words = _checked(args, cwd, environ)
    backend = team.backend()
    job = backend.job_info(os.environ)
    host = (job and (job.host or (job.hosts and job.hosts[0]))) or socket.gethostname()
    layout = lay_out(team, backend, host, os.environ)
    here = list(layout) == [host] or _all_on_this_machine(team)
    address = _LOOPBACK if here else socket.gethostname()
    listener.bind((_LOOPBACK if here else "", 0))
    listener.listen()
    variables = _variables(team, backend, environ)
    first = next(iter(layout))
    variables.setdefault("MASTER_ADDR", address if here or first == host else first)
    if here or first == host:
        with socket.create_server((listener.getsockname()[0], 0)) as probe:
            variables.setdefault("MASTER_PORT", str(probe.getsockname()[1]))
    elif job:
        variables.setdefault("MASTER_PORT", str(job.main_port))
    granted = dict(zip(job.hosts or (), job.cpus_per_host or (), strict=False)) if job else {}
    others = [Node(name, granted.get(name, 1)) for name in layout if name != host]
    launchers = {node.host: backend.node_command(node, os.environ, run_command) for node in others}
    return Plan(
        python_version=PYTHON_VERSION,
        path=[os.path.abspath(entry) for entry in sys.path],
        team=team,
        args=words,
        cwd=cwd,
        host=host,
        layout=layout,
        launchers={host: [], **launchers},
        mpiexec=_mpiexec(mpi, layout, host, address, folder),
        variables=variables,
        unset=[name for name in portable_environment(os.environ, backend) if name not in environ],
        address=address,
        port=listener.getsockname()[1],
        token=secrets.token_hex(16),
    )


def _checked(args: Sequence[_Path], cwd: str, environ: Mapping[str, str]) -> list[str]:
    """The command's words. What `subprocess.run` would raise, this raises before any rank."""
    if isinstance(args, str | bytes | os.PathLike) or not args:
        raise ConfigError(f'launch() takes a list of words, like ["solver", "-v"], not {args!r}.')
    words = [os.fsdecode(word) for word in args]
    if any("\0" in word for word in words):
        raise ValueError("embedded null byte")
    program = os.path.join(cwd, words[0]) if os.sep in words[0] else words[0]
    if not os.path.isdir(cwd):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), cwd)
    if not shutil.which(program, path=os.pathsep.join(os.get_exec_path(environ))):
        number = errno.EACCES if os.sep in program and os.path.exists(program) else errno.ENOENT
        raise OSError(number, os.strerror(number), words[0])
    return words


def _variables(team: Team, backend: Backend, environ: Mapping[str, str]) -> dict[str, str]:
    variables = portable_environment(environ, backend)
    # What the caller changed is meant for the ranks, even if it is a host's or a job's variable.
    changed = {name: value for name, value in environ.items() if os.environ.get(name) != value}
    ours = [name for name, value in team.threads.items() if environ.get(name, value) == value]
    return variables | changed | dict.fromkeys(ours, str(team.cpus))


def _all_on_this_machine(team: Team) -> bool:
    """Whether the driver listens on loopback only, so that no node can be another machine."""
    contact = Contact.read(team.folder)
    return contact is not None and all(f"//{_LOOPBACK}:" in one for one in contact.addresses)


def _mpiexec(
    mpi: bool | Sequence[str] | None, layout: dict[str, int], host: str, address: str, folder: str
) -> list[str]:
    if isinstance(mpi, str):
        raise ConfigError(
            f'mpi={mpi!r} must be True, False or a list, like ["srun", "--mpi=pmix"].'
        )
    if isinstance(mpi, Sequence):
        return [os.fsdecode(word) for word in mpi]
    found = find_mpiexec(any_kind=bool(mpi)) if mpi or mpi is None else None
    if mpi and not found:
        raise ConfigError("mpi=True needs `mpiexec` on PATH. Load the MPI's module in `prologue`.")
    return mpiexec_command(found, layout, host, address, folder) if found else []
