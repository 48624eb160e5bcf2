"""Finding backends by name: the built-in ones, and those installed as entry points."""

from __future__ import annotations

import functools
import importlib
import warnings
from typing import TYPE_CHECKING

from drmaapool.backends.base import Backend
from drmaapool.errors import ConfigError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "drmaapool.backends"

INLINE = "inline"
"""Runs a pool's calls in the driver. It has no jobs, and so no class."""

# Each is in the module of its name.
_BUILT_IN = {
    "slurm": "Slurm",
    "sge": "GridEngine",
    "torque": "Torque",
    "pbs": "Pbs",
    "lsf": "Lsf",
    "local": "Local",
    "allocation": "Allocation",
}


def named(name: str) -> Backend:
    """Make the backend that ``backend=`` names."""
    if name in _BUILT_IN:
        module = importlib.import_module(f"drmaapool.backends.{name}")
        backend: Backend = getattr(module, _BUILT_IN[name])()
        return backend
    if name == INLINE:
        raise ConfigError(
            'backend="inline" starts no jobs, so it serves only Pool, Executor, joblib and '
            '`drmaapool map`. For jobs on this machine, use backend="local".'
        )
    if name in _entry_points():
        return _load(_entry_points()[name])
    import difflib

    names = sorted({*_BUILT_IN, INLINE, *_entry_points()})
    aliases = {"gridengine": "sge", "uge": "sge", "openpbs": "pbs", "pbspro": "pbs"}
    close = difflib.get_close_matches(name.lower(), [*names, *aliases], n=1)
    hint = f" Did you mean {aliases.get(close[0], close[0])!r}?" if close else ""
    raise ConfigError(f"There is no backend {name!r}.{hint} The backends are {', '.join(names)}.")


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN or name == INLINE


def every_backend() -> dict[str, Backend]:
    """Every backend that loads, by name. Installed ones come first, so that they win ties."""
    backends = {}
    for name in (*_entry_points(), *_BUILT_IN):
        if name == "allocation":
            continue  # It is no batch system, and is used only where it is named.
        try:
            backends[name] = named(name)
        except ConfigError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)
    return backends


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=GROUP) if point.name not in _BUILT_IN}


def _load(point: EntryPoint) -> Backend:
    try:
        backend = point.load()()
    except Exception as error:
        raise ConfigError(
            f"The backend {point.name!r} ({point.value}) could not be loaded: {error!r}"
        ) from error
    if not isinstance(backend, Backend):
        raise ConfigError(f"The backend {point.name!r} ({point.value}) is not a Backend subclass.")
    return backend
