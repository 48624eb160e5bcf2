"""Values from the configuration, before they are parsed, each with where it came from."""

from __future__ import annotations

from collections.abc import Mapping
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
            f"not {plain(setting)!r}."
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


def spelt_in(names: Mapping[str, Any], name: str) -> str:
    """The key of ``names`` that differs from ``name`` only in hyphens, or else ``name``."""
    if name in names:
        return name
    return next((key for key in names if key.replace("-", "_") == name.replace("-", "_")), name)


def overlay(old: Setting | None, new: Setting) -> Setting:
    """``new`` on top of ``old``, section by section."""
    if old is None or not (isinstance(old.value, dict) and isinstance(new.value, dict)):
        return new
    merged = dict(old.value)
    for name, setting in new.value.items():
        name = spelt_in(merged, name)
        merged[name] = overlay(merged.get(name), setting)
    return Setting(merged, new.source)
