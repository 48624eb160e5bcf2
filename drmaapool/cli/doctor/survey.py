"""What can be learnt without a job: the batch systems, libraries, queues and settings."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import Any

from drmaapool.backends import Backend, Unavailable, detect
from drmaapool.backends.shell import run_command
from drmaapool.cli.flags import flag
from drmaapool.config.options import SPECS, Options
from drmaapool.jobs.manager import JobManager
from drmaapool.units import Duration, Size, format_duration, format_size

_COMMAND_TIMEOUT = 20.0


def batch_systems() -> dict[str, dict[str, Any]]:
    return {
        name: {"found": evidence.found, "facts": list(evidence.facts)}
        for name, evidence in detect(os.environ).items()
        if evidence.found or evidence.facts
    }


def settings(options: Options) -> dict[str, dict[str, Any]]:
    found = {}
    for name in SPECS:
        value = as_data(getattr(options, name))
        if name == "env":
            value = sorted(options.env)  # People pass this report on, and values may be secret.
        source = re.sub("^argument", flag(name), options.sources[name])
        found[name] = {"value": value, "source": source}
    return found


def site(options: Options, backend: Backend) -> dict[str, Any]:
    """The backend that a pool would use, and its queues."""
    why = "it is the one that is set up here"
    if options.backend:
        why = f"named by {settings(options)['backend']['source']}"
    elif backend.on_this_machine:
        why = "no batch system was found; if this is a cluster, load its module first"
    queues = []
    with contextlib.suppress(Unavailable):
        queues = backend.queues(functools.partial(run_command, timeout=_COMMAND_TIMEOUT))
    return {"name": backend.name, "why": why, "queues": queues}


def route(manager: JobManager) -> dict[str, Any] | None:
    """How a job would be submitted; ``None`` in an outage, which the trial job reports."""
    try:
        plan = manager.plan()
        libraries = [library._asdict() for library in manager.submitter.libraries()]
    except Unavailable:
        return None
    return {"via": plan.route, "request": plan.text, "note": plan.note, "libraries": libraries}


def as_data(value: object) -> Any:
    """A parsed option as JSON or YAML data that would be read as the same."""
    if isinstance(value, Size):
        return format_size(value)
    if isinstance(value, Duration):
        return format_duration(value)
    if isinstance(value, range):
        return f"{value[0]}-{value[-1]}"
    return list(value) if isinstance(value, tuple) else value
