"""The limits on what an option may hold. docs/limits.md lists them."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping

from drmaapool.errors import ConfigError

MOST_DAYS = 20_000
"""Batch systems keep seconds in 31 bits, which end at 24,855 days."""

MOST_BYTES = 1000 * 1024**5
MOST_COUNT = sys.maxsize

MOST_AMOUNT = 10_000_000
"""Of CPUs, GPUs, ranks, nodes or workers in one job."""

MOST_KEPT = 1_000_000
"""Of the workers that are kept with or without work. A ceiling may be higher."""

MOST_SITES = 64

LONGEST_NAME = 4096
"""The characters of a name or a path."""

LONGEST_TEXT = 128_000
"""The characters of any string. Linux passes at most 128 kB in one argument or variable."""

MOST_TEXT = 1_000_000
"""The characters of all the strings in one option, and the bytes of a configuration file."""

MOST_SHIPPED_BYTES = 256 * 1024**2
MOST_SHIPPED_FILES = 20_000
"""Of all that `ship` names. The driver, the relay and each job hold it in memory."""

MOST_VALUES = 20_000
MOST_DEPTH = 32
MOST_DIGITS = 30

_LARGEST = 10**MOST_DIGITS


def check_extent(value: object, option: str, *, most_text: float = MOST_TEXT) -> None:
    """Refuse a value that is too large or too deep to be parsed, or quoted in an error.

    A part counts each time that it is referred to, so this ends for one that holds itself.
    """
    waiting, count, text = [(value, 0)], 1, 0
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, str | bytes):
            text += len(value)
            if len(value) > LONGEST_TEXT:
                raise past_limit(option, f"a string of more than {LONGEST_TEXT:,} characters")
            if text > most_text:
                raise past_limit(option, f"more than {most_text:,} characters")
        elif isinstance(value, numbers.Rational):
            if not -_LARGEST < int(value.numerator) < _LARGEST or value.denominator >= _LARGEST:
                raise past_limit(option, f"a number of more than {MOST_DIGITS} digits")
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            count += len(value)
            if count > MOST_VALUES:
                raise past_limit(option, f"more than {MOST_VALUES:,} values")
            if depth >= MOST_DEPTH:
                raise past_limit(option, f"more than {MOST_DEPTH} levels of nesting")
            parts = [*value, *value.values()] if isinstance(value, Mapping) else value
            waiting += ((part, depth + 1) for part in parts)


def check_kept(workers: int) -> int:
    """Refuse a size that can only be meant as a ceiling, and would flood the queue."""
    if workers > MOST_KEPT:
        raise ConfigError(
            f"Keeping {workers:,} workers is more than the limit, {MOST_KEPT:,}. For as many as "
            "the work can use, raise the ceiling: `pool.resize(n)` or `cluster.adapt(maximum=n)`."
        )
    return workers


def past_limit(subject: str, what: str) -> ConfigError:
    return ConfigError(f"{subject} holds {what}, which is the limit. Make it smaller.")
