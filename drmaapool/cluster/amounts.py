"""A cluster's size, given in workers, jobs, cores or memory, as a number of workers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from drmaapool.errors import ConfigError
from drmaapool.options import Options
from drmaapool.parsers import parse_count_or_zero
from drmaapool.spelling import suggest
from drmaapool.units import parse_size

_UNITS = ("jobs", "cores", "memory")
_BOUNDS = [f"{side}_{unit}" for side in ("minimum", "maximum") for unit in _UNITS]


def _workers(options: Options, name: str, value: object) -> Fraction:
    if name.endswith("memory"):
        if options.memory is None:
            raise ConfigError(
                f"{name}={value!r} needs to know what one worker has. Give the Cluster `memory`."
            )
        return Fraction(0 if value == 0 else parse_size(value, name), options.memory)
    count = Fraction(parse_count_or_zero(value, name))
    if name.endswith("jobs"):
        return count * options.workers_per_job
    return count / (options.cpus or 1) if name.endswith("cores") else count


def at_least(options: Options, **given: object) -> int | None:
    """The fewest workers that give all of the amounts; ``None`` if none is given."""
    needs = [_workers(options, name, value) for name, value in given.items() if value is not None]
    return math.ceil(max(needs)) if needs else None


def between(
    options: Options, minimum: object, maximum: object, bounds: Mapping[str, Any]
) -> tuple[int | None, float | None]:
    """Read the bounds of `Cluster.adapt`. One that is not given is ``None``."""
    for name in bounds:
        if name == "worker_key":
            raise ConfigError("Leave `worker_key` out: the workers of a job always go together.")
        if name not in _BOUNDS:
            known = ["minimum", "maximum", *_BOUNDS, "target_duration", "interval", "wait_count"]
            raise ConfigError(f"adapt has no `{name}`. {suggest(name, known, 'keywords')}")
    lower = {name: value for name, value in bounds.items() if name.startswith("minimum")}
    fewest = at_least(options, minimum=minimum, **lower)
    limits: list[float] = []
    for name, value in {"maximum": maximum, **bounds}.items():
        if name.startswith("maximum") and value is not None:
            workers = None if value == math.inf else _workers(options, name, value)
            limits.append(math.inf if workers is None else int(workers) or math.ceil(workers))
    most = min(limits, default=None)
    if fewest is not None and most is not None and fewest > most:
        raise ConfigError(f"The minimum of {fewest} workers is more than the maximum of {most}.")
    return fewest, most
