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
from drmaapool.jobs.addresses import LOOPBACK, node_addresses
from drmaapool.jobs.spec import (
    BACKEND_FILE,
    CONTAINER_VARIABLE,
    PYTHON_VERSION,
    START_FILE,
    Contact,
    import_path,
)
from drmaapool.ranks.layout import lay_out
from drmaapool.ranks.modules import module_variables
from drmaapool.ranks.mpi import find_mpiexec, mpiexec_command
from drmaapool.ranks.network import listen
from drmaapool.ranks.spec import RESOURCES_VARIABLE, SPEC_FILE, LaunchSpec, RankResources
from drmaapool.system.files import unnamed_file, write_atomically
from drmaapool.system.polling import wait_until
from drmaapool.units import parse_timeout

# How many seconds the driver gets to write a removed private folder again.
_REPAIR_SECONDS = 30.0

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
    if RESOURCES_VARIABLE not in os.environ:
        raise ConfigError(
            "launch() needs ranks to run on. Give the function @resources(ranks=N), and call it "
            'through a Pool or an Executor; with backend="local" the ranks are local processes.'
        )
    resources = RankResources(**json.loads(os.environ[RESOURCES_VARIABLE]))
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
        contact = _wait_for_folder(resources.folder)
        folder = tempfile.mkdtemp(prefix="launch-", dir=resources.folder)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        cwd = os.path.abspath(cwd or ".")
        spec, listeners = _make_spec(resources, contact, folder, args, cwd, env, mpi)
        for listener in listeners:
            stack.enter_context(listener)
        # Not a file in the folder, which may be removed, or its disk full, when the ranks end.
        outcome = stack.enter_context(unnamed_file())
        descriptors = [outcome.fileno(), *(listener.fileno() for listener in listeners)]
        spec_path = os.path.join(folder, SPEC_FILE)
        try:
            write_atomically(spec_path, spec.text())
        except OSError as error:
            raise WorkerStartError(f"Cannot write in {folder}: {error.strerror}.") from None
        start = [sys.executable, os.path.join(resources.folder, START_FILE), spec_path]
        coordinator = subprocess.Popen(
            [*start, "drmaapool.ranks.coordinator", *map(str, descriptors)],
            stdin=subprocess.DEVNULL if stdin is None else stdin,
            stdout=stdout,
            stderr=stderr,
            text=text,
            encoding=encoding,
            errors=errors,
            pass_fds=descriptors,
        )
        for listener in listeners:
            listener.close()
        output = _wait(coordinator, args, input, seconds)
        result = subprocess.CompletedProcess(args, _exit_status(coordinator, outcome), *output)
    if check:
        result.check_returncode()
    return result


def _wait_for_folder(folder: str) -> Contact:
    """Return the pool's contact, once its private folder has all that the ranks need."""

    def read() -> Contact | None:
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(folder).st_uid == os.geteuid() and (contact := Contact.read(folder)):
                keys = [key for key in contact.security.values() if str(key).startswith(folder)]
                needed = [os.path.join(folder, name) for name in (START_FILE, BACKEND_FILE)]
                return contact if all(map(os.path.exists, [*keys, *needed])) else None
        return None

    if contact := wait_until(read, _REPAIR_SECONDS):
        return contact
    raise WorkerStartError(
        f"The pool's private folder, {folder}, was removed and has not been written again. "
        "See the driver's warnings."
    )


def _wait(
    coordinator: subprocess.Popen[Any], args: Any, given: str | bytes | None, seconds: float
) -> tuple[Any, Any]:
    try:
        return coordinator.communicate(given, None if seconds == float("inf") else seconds)
    except BaseException as error:
        coordinator.terminate()
        try:
            output = coordinator.communicate(timeout=60)
        finally:
            coordinator.kill()
        if isinstance(error, subprocess.TimeoutExpired):
            raise subprocess.TimeoutExpired(args, seconds, *output) from None
        raise


def _exit_status(coordinator: subprocess.Popen[Any], file: IO[bytes]) -> int:
    if coordinator.returncode:
        return coordinator.returncode
    file.seek(0)
    outcome: int | str = json.load(file)
    if isinstance(outcome, str):
        raise WorkerStartError(outcome)
    return outcome


def _make_spec(
    resources: RankResources,
    contact: Contact,
    folder: str,
    args: Sequence[_Path],
    cwd: str,
    env: Mapping[str, str] | None,
    mpi: bool | Sequence[str] | None,
) -> tuple[LaunchSpec, list[socket.socket]]:
    """A launch's spec, and the sockets that listen for its ranks."""
    environ = dict(os.environ if env is None else env)
    words = _checked(args, cwd, environ)
    backend = resources.backend()
    job = backend.job_info(os.environ)
    host = (job and (job.host or (job.hosts and job.hosts[0]))) or socket.gethostname()
    layout = lay_out(resources, backend, host, os.environ)
    alone = list(layout) == [host]
    if not alone and CONTAINER_VARIABLE in os.environ:
        raise ConfigError(
            "launch() cannot start ranks on other nodes from inside a `container`. Give nodes=1, "
            'or leave `container` out and launch ["apptainer", "exec", IMAGE, PROGRAM].'
        )
    # If the driver listens on loopback only, no node can be another machine.
    here = alone or all(f"//{LOOPBACK}:" in each for each in contact.addresses)
    address = LOOPBACK if here else socket.gethostname()
    variables = _variables(resources, backend, environ) | module_variables(folder, environ)
    first = next(iter(layout))
    variables.setdefault("MASTER_ADDR", address if here or first == host else first)
    if here or first == host:
        with socket.socket() as probe:
            probe.bind((LOOPBACK if here else "", 0))
            variables.setdefault("MASTER_PORT", str(probe.getsockname()[1]))
    elif job:
        variables.setdefault("MASTER_PORT", str(job.main_port))
    granted = dict(zip(job.hosts or (), job.cpus_per_host or (), strict=False)) if job else {}
    gpus = backend.gpus_per_host(os.environ, run_command) if resources.gpus else {}
    others = [Node(n, granted.get(n, 1), gpus=gpus.get(n)) for n in layout if n != host]
    launchers = {node.host: backend.node_command(node, os.environ, run_command) for node in others}
    mpiexec = _mpiexec(mpi, layout, host, address, folder)
    addresses = [LOOPBACK] if here else node_addresses(resources.interface, contact.addresses)
    # On one node no firewall is in the way, and the driver may hold the only port of the range.
    ports = range(*resources.ports) if resources.ports and not alone else None
    listeners = listen(addresses, ports)
    spec = LaunchSpec(
        python_version=PYTHON_VERSION,
        path=import_path(),
        resources=resources,
        args=words,
        cwd=cwd,
        host=host,
        layout=layout,
        launchers={host: [], **launchers},
        mpiexec=mpiexec,
        variables=variables,
        unset=[name for name in portable_environment(os.environ, backend) if name not in environ],
        addresses=addresses,
        port=listeners[0].getsockname()[1],
        security=contact.security,
        token=secrets.token_hex(16),
    )
    return spec, listeners


def _checked(args: Sequence[_Path], cwd: str, environ: Mapping[str, str]) -> list[str]:
    """The command as strings. Raises as `subprocess.run` would, before any rank starts."""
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


def _variables(
    resources: RankResources, backend: Backend, environ: Mapping[str, str]
) -> dict[str, str]:
    variables = portable_environment(environ, backend)
    # What the caller changed is meant for the ranks, even if it is a host's or a job's variable.
    changed = {name: value for name, value in environ.items() if os.environ.get(name) != value}
    ours = [name for name, value in resources.threads.items() if environ.get(name, value) == value]
    return variables | changed | dict.fromkeys(ours, str(resources.cpus))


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
