"""What an environment says about its job, and what of it may pass to another job."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from drmaapool.backends.base import Backend
from drmaapool.backends.registry import every_backend
from drmaapool.backends.values import JobInfo, Output
from drmaapool.backends.variables import is_launcher_variable

NODE_VARIABLE = "DRMAAPOOL_JOB_NODE"
"""Names the node to a process that we launched, since some launchers leave no host file there."""

_HOST_VARIABLE = re.compile(
    r"TMPDIR|TMP|TEMP|HOST|HOSTNAME|PWD|OLDPWD|SHLVL|_|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY"
    r"|SSH_.*|XDG_(RUNTIME_DIR|SESSION_.*|SEAT|VTNR)|DBUS_SESSION_BUS_ADDRESS|KRB5CCNAME"
    r"|TMUX|TMUX_PANE|STY|WINDOWID|GPG_TTY|GPG_AGENT_INFO"
    r"|(CUDA|ROCR|HIP|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)
_CREDENTIALS = ("KRB5CCNAME", "SSH_AUTH_SOCK")


def job_info(environ: Mapping[str, str] | None = None) -> JobInfo | None:
    """Describe the batch job that this process runs in, or return ``None`` outside one.

    Args:
        environ: The variables to read, if not ``os.environ``.
    """
    own, environ = environ is None, dict(os.environ if environ is None else environ)
    if (found := current_job(environ)) is None:
        return None
    backend, job = found
    job = (own and backend.checked_job_info(environ, lambda argv: _ask_once(*argv))) or job
    return replace(job, host=job.host or environ.get(NODE_VARIABLE))


@functools.cache
def _ask_once(*argv: str) -> Output:
    from drmaapool.backends.shell import run_command

    return run_command(argv, timeout=10)


def credentials(environ: Mapping[str, str]) -> dict[str, str]:
    """The login's variables that a batch system's commands may need, though its jobs do not."""
    return {name: environ[name] for name in _CREDENTIALS if name in environ}


def current_job(environ: Mapping[str, str]) -> tuple[Backend, JobInfo] | None:
    """The job that ``environ`` belongs to, and its batch system."""
    jobs = [(b, info) for b in every_backend().values() if (info := b.job_info(environ))]
    if len(jobs) > 1:
        # A job inherits the variables of the job that submitted it.
        return max(jobs, key=lambda job: job[0].job_likelihood(environ))
    return jobs[0] if jobs else None


def portable_environment(environ: Mapping[str, str], backend: Backend) -> dict[str, str]:
    """``environ`` without its job's variables or, for remote jobs, its host's and login's."""
    foreign: set[str] = set()
    for one in (backend, *every_backend().values()):
        own = set(filter(one.is_job_variable, environ))
        foreign |= own - one.common_variables if own and not one.job_info(environ) else own
    return {
        name: value
        for name, value in environ.items()
        if name not in foreign
        and not is_launcher_variable(name)
        and (backend.on_this_machine or not _HOST_VARIABLE.fullmatch(name))
    }
