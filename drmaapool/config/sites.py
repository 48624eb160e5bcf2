"""The option ``sites``: reading the list, and deciding whether it applies."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from drmaapool.config.settings import Setting, with_underscores
from drmaapool.errors import ConfigError
from drmaapool.limits import MOST_SITES
from drmaapool.units import parse_text

_ONE_SITE = ("backend", "ssh", "cluster")
_NAME = re.compile(r"\w[\w.@-]{0,63}")


class SiteEntry(NamedTuple):
    """One of the ``sites``.

    Attributes:
        name: The one that the user gave it; empty if none.
        given: A profile's or a backend's name, or options that have not been parsed.
    """

    name: str
    given: str | Mapping[str, Any]


def parse_sites(value: object, option: str) -> tuple[SiteEntry, ...]:
    """Names with commas between them, a list of names and mappings, or a mapping by name."""
    entries = []
    if isinstance(value, Mapping):
        entries = [SiteEntry(_name(name, option), _site(v, option)) for name, v in value.items()]
    else:
        for each in value if isinstance(value, list | tuple) else [value]:
            parts = filter(str.strip, each.split(",")) if isinstance(each, str) else [each]
            entries += [SiteEntry("", _site(part, option)) for part in parts]
    if not 0 < len(entries) <= MOST_SITES:
        raise ConfigError(f"{option} must list from 1 to {MOST_SITES} sites, not {len(entries)}.")
    words = [with_underscores(g) for name, g in entries if isinstance(g, str) and not name]
    if twice := [word for word in words if words.count(word) > 1]:
        raise ConfigError(f"{option} lists {twice[0]!r} twice. Leave one out.")
    return tuple(entries)


def as_name(text: str) -> str:
    """The text, in a form that can stand before a job's id and be a part of a path."""
    return re.sub(r"[^\w.@-]+", "-", text).strip(".@-")[:60] or "site"


def sites_apply(layers: Sequence[Mapping[str, Setting]]) -> bool:
    """True if ``sites`` is set, and no source that beats it chooses one site."""
    for layer in layers:
        given = {name for name, setting in layer.items() if setting.value is not None}
        if {"sites", "cluster"} <= given:
            raise ConfigError(
                f"Both `sites` and `cluster` are set ({layer['cluster'].source}). Make the dask "
                'cluster one of the sites: sites=[{"cluster": ...}, ...].'
            )
        if "sites" in layer or given.intersection(_ONE_SITE):
            return "sites" in given
    return False


def _site(value: object, option: str) -> str | Mapping[str, Any]:
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return value
    if isinstance(value, str | int) and not isinstance(value, bool):
        return parse_text(value, option)
    raise ConfigError(
        f"Each of the {option} must be a profile's name or a mapping of options, not {value!r}. "
        'For example: sites=["uni", {"backend": "local", "processes": 4}].'
    )


def _name(name: object, option: str) -> str:
    if name in (*_ONE_SITE, "profile"):
        raise ConfigError(
            f"{option} is given the options of one site. Put them in a list: [{{{name!r}: ...}}]."
        )
    if not _NAME.fullmatch(str(name)):
        raise ConfigError(
            f"{option}: {name!r} cannot name a site. Use up to 64 letters, digits and `_.@-`."
        )
    return str(name)
