"""Readers for the values of options, other than sizes and times.

Each takes a Python value, or the text that a variable, a file or a flag holds.
"""

from __future__ import annotations

import numbers
import os
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from drmaapool.errors import ConfigError
from drmaapool.units import parse_timeout

_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def parse_count(value: object, option: str, minimum: int = 1) -> int:
    """A whole number of at least ``minimum``."""
    if isinstance(value, str | numbers.Real):
        match = re.fullmatch(r"\+?(\d{1,18})(?:\.0)?", str(value).strip())
        if match and int(match[1]) >= minimum:
            return int(match[1])
    raise ConfigError(f"{option}={value!r} must be a whole number, at least {minimum}.")


def parse_count_or_zero(value: object, option: str) -> int:
    """A whole number that may be zero."""
    return parse_count(value, option, minimum=0)


def parse_time_limit(value: object, option: str) -> float | None:
    """A timeout that leaves time to do something; ``None`` if it is endless."""
    seconds = parse_timeout(value, option)
    if seconds == 0:
        raise ConfigError(f"{option}={value!r} must be more than zero. Leave it out for no limit.")
    return None if seconds == float("inf") else seconds


def parse_switch(value: object, option: str) -> bool:
    """True or false."""
    try:
        return _SWITCHES[str(value).strip().lower()]
    except KeyError:
        raise ConfigError(f"{option}={value!r} must be true or false.") from None


def parse_text(value: object, option: str) -> str:
    """One line of text. A whole number is taken as its digits, since accounts often are."""
    if isinstance(value, str | int) and not isinstance(value, bool):
        text = str(value).strip()
        if text.startswith(("\u2018", "\u201c", "\u201e")):
            raise ConfigError(f"{option}={value!r} is in curly quotes. Use straight ones.")
        if text and text.isprintable():
            return text
    raise ConfigError(f"{option}={value!r} must be one line of text, and not empty.")


def parse_folder(value: object, option: str) -> str:
    """An absolute path, with ``~`` and ``$VARIABLE`` expanded."""
    return os.path.abspath(_expanded(value, option))


def parse_program(value: object, option: str) -> str:
    """A program's path or name. Its variables are left alone: they may be the node's."""
    return os.path.expanduser(_path_text(value, option))


def parse_via(value: object, option: str) -> str:
    """The route to the batch system."""
    route = str(value).strip().lower()
    if route not in ("drmaa", "commands"):
        raise ConfigError(f'{option}={value!r} must be "drmaa" or "commands".')
    return route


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


def parse_words(value: object, option: str) -> tuple[str, ...]:
    """Submit options, split as a shell would split them.

    In a list, a string that is not an option and follows a lone long option is that
    option's value, and stays whole: ``["--comment", "two words"]``.
    """
    words: list[str] = []
    for text in _strings(value, option):
        awaits_value = bool(words) and re.fullmatch(r"--[\w-]+", words[-1])
        if awaits_value and not text.lstrip().startswith(("-", "'", '"')):
            words.append(text)
        else:
            words += _split(text, option)
    if words and not words[0].startswith("-"):
        raise ConfigError(
            f"{option}={value!r} must start with an option of the submit command, like "
            '"--exclusive". Leave out the command itself, and any prefix that starts with "#".'
        )
    return tuple(words)


def parse_lines(value: object, option: str) -> tuple[str, ...]:
    """Lines of shell code."""
    return tuple(
        line for text in _strings(value, option) for line in re.split(r"\r?\n", text.rstrip("\r\n"))
    )


def parse_pairs(value: object, option: str) -> dict[str, str]:
    """A mapping to text, also written as ``"A=1 B=2"`` or ``["A=1", "B=2"]``."""
    if not isinstance(value, Mapping):
        words = _split(value, option) if isinstance(value, str) else _strings(value, option)
        if not all("=" in word for word in words):
            raise ConfigError(f"{option} must be a mapping, or words of the form NAME=value.")
        value = dict(word.split("=", 1) for word in words)
    pairs = {}
    for name, item in value.items():
        if isinstance(item, os.PathLike):
            item = os.fsdecode(item)
        if not isinstance(item, str | numbers.Real) or "\0" in str(item):
            raise ConfigError(f"{option}[{name!r}] must be text or a number, not {item!r}.")
        pairs[str(name)] = str(item)
    return pairs


def parse_variables(value: object, option: str) -> dict[str, str]:
    """Environment variables, by names that a shell can export."""
    variables = parse_pairs(value, option)
    for name in variables:
        if not (name.isascii() and name.isidentifier()):
            raise ConfigError(
                f"{option}: {name!r} is not a variable's name. "
                "Use letters, digits and underscores, and no digit first."
            )
    return variables


def _is_instance(value: object, module: str, name: str) -> bool:
    # There can be no instance unless the module is loaded, so it need not be imported.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _path_text(value: object, option: str) -> str:
    return parse_text(os.fsdecode(value) if isinstance(value, os.PathLike) else value, option)


def _expanded(value: object, option: str) -> str:
    text = _path_text(value, option)
    if isinstance(value, str):
        for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text):
            if not os.environ.get(name):
                raise ConfigError(f"{option}={value!r} uses ${name}, which is not set.")
        text = os.path.expandvars(text)
    return os.path.expanduser(text)


def _strings(value: object, option: str) -> list[str]:
    parts = value if isinstance(value, list | tuple) else [value]
    for part in parts:
        if not isinstance(part, str | int) or isinstance(part, bool) or "\0" in str(part):
            in_list = isinstance(part, Mapping) and parts is value
            raise ConfigError(
                f"{option} must be a string or a list of strings, not {part!r}."
                + (' In YAML, put quotes around a line that holds ": ".' if in_list else "")
            )
    return [str(part) for part in parts]


def _split(text: str, option: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"{option}={text!r} cannot be split into words: {error}.") from None
