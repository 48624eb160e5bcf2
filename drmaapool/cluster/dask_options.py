"""Checking ``scheduler_options`` and ``worker_options``, which go to dask's own classes."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from typing import Any

from distributed import Nanny, Scheduler, Worker
from distributed.core import Server

from drmaapool.errors import ConfigError, suggest
from drmaapool.jobs.addresses import LOOPBACK
from drmaapool.limits import check_extent

_OURS_TOO = ("host", "port", "interface", "security")
_NOT_FOR_SCHEDULER = {
    "protocol": "Use the option `security`.",
    "loop": "Pass `loop` to the Cluster.",
    "jupyter": "It would run code for any user of this host.",
}
_NOT_FOR_WORKERS = {
    "name": "Workers are named after their jobs.",
    "security": "Use the option `security`.",
    "protocol": "Use the option `security`.",
    "env": "Use the option `env`.",
    "dashboard": "Workers serve no pages.",
    "dashboard_address": "Workers serve no pages.",
    "loop": "Each worker has its own.",
    "nanny": "Each worker has one.",
    **dict.fromkeys(
        ("scheduler_ip", "scheduler_port", "scheduler_file"), "Workers find the scheduler."
    ),
}


def _checked(
    given: object, option: str, refused: Mapping[str, str], *classes: Any
) -> dict[str, Any]:
    if given is None:
        return {}
    check_extent(given, option)
    if not isinstance(given, Mapping):
        raise ConfigError(f"{option}={given!r} must be a mapping from names to values.")
    parameters = [p for each in classes for p in inspect.signature(each).parameters.values()]
    known = {p.name for p in parameters if p.kind != p.VAR_KEYWORD} - set(refused)
    checked = {str(name).replace("-", "_"): value for name, value in given.items()}
    for name in checked:
        if name not in known:
            advice = refused.get(name) or suggest(name, known, "names")
            raise ConfigError(f"{option} cannot have {name!r}. {advice}")
    return checked


def split_scheduler_options(
    given: object, options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the scheduler's arguments, and ``options`` with those that are our options too."""
    arguments = _checked(given, "scheduler_options", _NOT_FOR_SCHEDULER, Scheduler, Server)
    ours = {name: arguments.pop(name) for name in _OURS_TOO if name in arguments}
    if isinstance(ours.get("host"), str) and ours["host"].count(":") == 1:
        ours["host"], ours["port"] = ours["host"].split(":")
    # To dask, port 0 and an empty host mean any.
    ours = {name: value for name, value in ours.items() if str(value) not in ("None", "", "0")}
    for name in ours:
        if options.get(name) is not None:
            raise ConfigError(f"`{name}` is given twice. Take it out of scheduler_options.")
    if "dashboard_address" in arguments:
        address = arguments.pop("dashboard_address")
        if address is None:
            arguments.setdefault("dashboard", False)
        else:
            arguments["dashboard_address"] = _on_loopback(str(address))
    return arguments, {**options, **ours}


def _on_loopback(address: str) -> str:
    host, _, port = address.rpartition(":")
    if host not in ("", "localhost", LOOPBACK) or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(
            f'dashboard_address={address!r} must be a port, like ":8787". The dashboard has no '
            "keys, so it listens on loopback only; reach it with `ssh -L` or Jupyter's proxy."
        )
    return f"{LOOPBACK}:{port}"


def check_worker_options(given: object) -> dict[str, Any]:
    """Return the arguments for each worker's nanny."""
    arguments = _checked(given, "worker_options", _NOT_FOR_WORKERS, Nanny, Worker)
    for name, value in arguments.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError):
            raise ConfigError(
                f"worker_options[{name!r}] must be made of text, numbers, lists and mappings, not "
                f"{value!r}. Name a `worker_class` as 'module.Class', and add plugins with "
                "`client.register_plugin`."
            ) from None
    return arguments
