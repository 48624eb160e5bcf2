"""Readers for the values of options, other than those that `drmaapool.units` reads.

Each takes a Python value, or the text that a variable, a file or a flag holds.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from types import ModuleType
from typing import Any

from drmaapool.errors import ConfigError
from drmaapool.limits import LONGEST_NAME, check_extent
from drmaapool.units import (
    parse_amount,
    parse_count,
    parse_path,
    parse_text,
    parse_timeout,
)

_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def parse_time_limit(value: object, option: str) -> float | None:
    """A timeout that leaves time to do something; ``None`` if it is endless."""
    seconds = parse_timeout(value, option)
    if seconds == 0:
        raise ConfigError(f"{option}={value!r} must be more than zero. Leave it out for no limit.")
    return None if seconds == float("inf") else seconds


def parse_count_limit(value: object, option: str) -> int | None:
    """A whole number from 1; ``None`` if it is infinite."""
    endless = isinstance(value, str | float) and str(value).strip().lower() in ("inf", ".inf")
    return None if endless else parse_count(value, option)


def parse_finite_time(value: object, option: str) -> float:
    """A timeout that is more than zero, and has an end."""
    if not 0 < (seconds := parse_timeout(value, option)) < float("inf"):
        raise ConfigError(f'{option}={value!r} must be a time of more than zero, like "8h".')
    return seconds


def parse_destination(value: object, option: str) -> str:
    """A destination as ssh takes it, and none of its options."""
    text = parse_text(value, option)
    if text.startswith("-") or len(text.split()) > 1:
        raise ConfigError(
            f'{option}={value!r} must be one destination, like "me@login.example.org", '
            '"ssh://me@login.example.org:2222" or a Host of ~/.ssh/config. Options of ssh go in '
            "that file."
        )
    return text


def parse_switch(value: object, option: str) -> bool:
    """True or false."""
    check_extent(value, option)
    try:
        return _SWITCHES[str(value).strip().lower()]
    except KeyError:
        raise ConfigError(f"{option}={value!r} must be true or false.") from None


def parse_folder(value: object, option: str) -> str:
    """An absolute path, with ``~`` and ``$VARIABLE`` expanded."""
    return os.path.abspath(_expanded(value, option))


def parse_program(value: object, option: str) -> str:
    """A program's path or name. Its variables are left alone: they may be the node's."""
    is_list = isinstance(value, list | tuple)
    if is_list or _is_command(path := os.path.expanduser(parse_path(value, option))):
        raise ConfigError(
            f"{option}={value!r} must be the path of an interpreter, not a command. To run in an "
            'Apptainer or Singularity image, give container="IMAGE". Other set-up goes in '
            "`prologue` or `env`."
        )
    return path


def parse_ship(value: object, option: str) -> tuple[str, ...]:
    """Modules, their names, and paths. Only the driver looks whether they exist."""
    names = []
    for each in value if isinstance(value, list | tuple | set | frozenset) else [value]:
        name = each.__name__ if isinstance(each, ModuleType) else each
        if isinstance(name, os.PathLike | bytes):
            name = os.fsdecode(name)
        if not isinstance(name, str) or not name or "\0" in name:
            raise ConfigError(
                f"{option} must be a module, its name or a path, or a list of those, not {each!r}."
            )
        check_extent(name, option, most_text=LONGEST_NAME)
        names.append(name)
    return tuple(names)


def parse_via(value: object, option: str) -> str:
    """The route to the batch system."""
    route = str(value).strip().lower()
    if route not in ("drmaa", "commands"):
        raise ConfigError(f'{option}={value!r} must be "drmaa" or "commands".')
    return route


def parse_output(value: object, option: str) -> str:
    """Where what a call prints is shown."""
    place = str(value).strip().lower()
    if place not in ("driver", "log"):
        raise ConfigError(
            f'{option}={value!r} must be "driver" or "log". `log_dir` sets where the logs are.'
        )
    return place


def parse_workers_per_job(value: object, option: str) -> int | str:
    """A count, or ``"node"``."""
    if isinstance(value, str) and value.strip().lower() == "node":
        return "node"
    try:
        return parse_amount(value, option)
    except ConfigError as error:
        raise ConfigError(f'{error} For whole nodes, give "node".') from None


def parse_backend(value: object, option: str) -> Any:
    """A backend's name, or a backend."""
    if isinstance(value, str):
        return parse_text(value, option)
    if _is_instance(value, "drmaapool.backends.base", "Backend"):
        return value
    advice = f" Write {value.__name__}()." if isinstance(value, type) else ""
    raise ConfigError(f"{option}={value!r} must be a name or an instance of Backend.{advice}")


def parse_security(value: object, option: str) -> Any:
    """True, false, or dask's ``Security``."""
    if _is_instance(value, "distributed.security", "Security"):
        return value
    try:
        return parse_switch(value, option)
    except ConfigError:
        raise ConfigError(
            f"{option}={value!r} must be true, false or a distributed.Security."
        ) from None


def parse_ports(value: object, option: str) -> range | None:
    """One port, or a range that includes both its ends. Port 0 is any port: ``None``."""
    ports = range(0)
    if isinstance(value, range):
        check_extent([value.start, value.stop], option)
        ports = value
    else:
        text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if match := re.fullmatch(r"\s*(\d{1,5})\s*(?:[-:\u2013]\s*(\d{1,5})\s*)?", text):
            ports = range(int(match[1]), int(match[2] or match[1]) + 1)
    if ports == range(1):
        return None
    if ports and 1 <= ports[0] <= ports[-1] <= 65535:
        return ports
    raise ConfigError(
        f'{option}={value!r} must be a port from 1 to 65535, or a rising range like "9000-9100".'
    )


def _is_instance(value: object, module: str, name: str) -> bool:
    # There can be no instance unless the module is loaded, so it need not be imported.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_command(text: str) -> bool:
    """Whether this is a program with arguments, and not a path that has spaces."""
    program, *arguments = text.split()
    if not arguments or os.path.exists(text):
        return False
    return (
        os.sep not in program
        or os.path.basename(program) in ("apptainer", "singularity")
        or bool(shutil.which(program))
        or any(re.match(r"--?\w", word) for word in arguments)
    )


def _expanded(value: object, option: str) -> str:
    text = parse_path(value, option)
    if isinstance(value, str):
        for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text):
            if not os.environ.get(name):
                raise ConfigError(f"{option}={value!r} uses ${name}, which is not set.")
        text = os.path.expandvars(text)
    return os.path.expanduser(text)


def parse_cluster(value: object, option: str) -> Any:
    """A dask client or cluster object, or a scheduler's address."""
    if isinstance(value, str) and ":" not in value:
        raise ConfigError(
            f"{option}={value!r} is not the address of a dask scheduler, like "
            "'tcp://host:8786'. If it names a batch system, that is submitit's word. Use `backend`."
        )
    if isinstance(value, str):
        return value.strip()
    if not (hasattr(type(value), "run_on_scheduler") or hasattr(value, "scheduler_address")):
        raise ConfigError(
            f"{option}={value!r} must be a dask Client, a dask cluster object, or an address."
        )
    return value
