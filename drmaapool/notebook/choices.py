"""What the form needs besides widgets: the backends, the queues, and the previews."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from drmaapool.backends import Backend, Unavailable, choose_backend, detect
from drmaapool.backends.shell import run_command
from drmaapool.config.options import load_options
from drmaapool.errors import ConfigError
from drmaapool.jobs.manager import JobManager

_COMMAND_TIMEOUT = 10.0
_LINE = 88


def backends(preferred: str | Backend | None) -> list[str | Backend]:
    """The backends to offer, with the one that a cluster would use first."""
    # Where several are set up there is no first, and the form is the place to choose.
    with contextlib.suppress(ConfigError):
        preferred = preferred or choose_backend(None, os.environ).name
    found = [name for name, evidence in detect(os.environ).items() if evidence.found]
    return list(dict.fromkeys([*([preferred] if preferred else []), *found, "local"]))


def queues(backend: str | Backend) -> list[str]:
    """The site's queues; none if it will not say."""
    try:
        run = functools.partial(run_command, timeout=_COMMAND_TIMEOUT)
        return choose_backend(backend, os.environ).queues(run)
    except (Unavailable, ConfigError):
        return []


def job_script(options: Mapping[str, Any]) -> str:
    """What a cluster with these options would submit. Nothing is submitted, and nothing listens."""
    loaded = load_options(options, for_pool=False)
    if loaded.ssh:
        raise ConfigError(
            f"The job script is written on {loaded.ssh}. Start the cluster, with 0 workers if you "
            "like, and call its `job_script()`."
        )
    manager = JobManager(loaded, "cluster")
    try:
        return manager.job_script()
    finally:
        manager.close()


def python(n_workers: int, options: Mapping[str, Any]) -> str:
    """The code that starts the same cluster."""
    words = [str(n_workers), *(f"{name}={_literal(value)}" for name, value in options.items())]
    arguments = ", ".join(words)
    if len(arguments) > _LINE - len("    "):
        arguments = "\n" + "".join(f"    {word},\n" for word in words)
    elif len(arguments) > _LINE - len("cluster = Cluster()"):
        arguments = f"\n    {arguments}\n"
    return f"from drmaapool import Cluster\n\ncluster = Cluster({arguments})"


def _literal(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Backend):
        return f"{type(value).__name__}()"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
