"""Choosing a backend from what each one finds."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from drmaapool.backends.base import Backend
from drmaapool.backends.environment import job_info
from drmaapool.backends.registry import every_backend, named
from drmaapool.backends.values import Evidence, Output, Run
from drmaapool.errors import ConfigError

_PROBE_TIMEOUT = 20.0


def detect(environ: Mapping[str, str]) -> dict[str, Evidence]:
    """What this machine shows of each batch system, by backend name."""
    return _gather(every_backend(), environ, _prober(environ))


def choose_backend(backend: str | Backend | None, environ: Mapping[str, str]) -> Backend:
    """The backend given or named, else the batch system that is set up here, else ``local``."""
    if isinstance(backend, Backend):
        return backend
    if isinstance(backend, str):
        return named(backend)
    if backend is not None:
        raise ConfigError(f"backend= takes a name or a Backend instance, not {backend!r}.")

    backends, run = every_backend(), _prober(environ)
    evidence = _gather(backends, environ, run)
    found = {name: backends[name] for name in backends if evidence[name].found}
    # A site's subclass inherits its parent's evidence, and is there to be used in its place.
    parents = {parent for one in found.values() for parent in type(one).__mro__[1:]}
    names = [name for name in found if type(found[name]) not in parents]
    if not names:
        return backends["local"]
    if len(names) > 1:
        names = [name for name in names if found[name].answers(run)] or names
    if len(names) > 1 and (job := job_info(environ)) and job.backend in names:
        names = [job.backend]
    if len(names) > 1:
        lines = "".join(f"\n  {name}: {'; '.join(evidence[name].facts)}" for name in names)
        choices = " or ".join(f"backend={name!r}" for name in names)
        raise ConfigError(
            f"More than one batch system is set up here:{lines}\n"
            f"Choose with {choices}, or set DRMAAPOOL_BACKEND."
        )
    return found[names[0]]


def _gather(
    backends: Mapping[str, Backend], environ: Mapping[str, str], run: Run
) -> dict[str, Evidence]:
    return {name: backend.detect(environ, run) for name, backend in backends.items()}


def _prober(environ: Mapping[str, str]) -> Run:
    """A ``run`` that caches, since several backends run the same command."""
    from drmaapool.backends.shell import run_command

    @functools.cache
    def probe(*argv: str) -> Output:
        return run_command(argv, environ, _PROBE_TIMEOUT)

    return lambda argv: probe(*argv)
