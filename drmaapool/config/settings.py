"""Values from the configuration, before they are parsed, each with where it came from."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from drmaapool.errors import ConfigError

KEY = "drmaapool"


@dataclass(frozen=True)
class Setting:
    """A value that has not been parsed, and where it came from.

    The value of a section is a dict of further settings.
    """

    value: Any
    source: str


def section(setting: Setting, name: str) -> dict[str, Setting]:
    """The settings inside one that must be a mapping, or empty."""
    if setting.value is None:
        return {}
    if not isinstance(setting.value, dict):
        raise ConfigError(
            f"{setting.source}: `{name}` must hold lines of the form `name: value`, "
            f"not {reprlib.repr(plain(setting))}."
        )
    return setting.value


def plain(setting: Setting) -> Any:
    """A setting's value without the sources inside it."""
    if isinstance(setting.value, dict):
        return {
            name: plain(inner) if isinstance(inner, Setting) else inner
            for name, inner in setting.value.items()
        }
    if isinstance(setting.value, list):
        return [plain(Setting(item, setting.source)) for item in setting.value]
    return setting.value


def with_underscores(name: str) -> str:
    """What is the same for names that differ only in hyphens."""
    return name.replace("-", "_")


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Each name, by its form with underscores."""
    return {with_underscores(name): name for name in names}


def overlay(old: Setting | None, new: Setting) -> Setting:
    """``new`` on top of ``old``, section by section."""
    if old is None or not (isinstance(old.value, dict) and isinstance(new.value, dict)):
        return new
    merged, spelt = dict(old.value), spellings(old.value)
    for name, setting in new.value.items():
        name = spelt.get(with_underscores(name), name)
        merged[name] = overlay(merged.get(name), setting)
    return Setting(merged, new.source)
