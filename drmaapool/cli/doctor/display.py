"""The doctor's findings as text."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

_MARKS = {True: "ok", False: "FAILED", None: "-"}


def section(name: str, found: Any) -> str:
    """One part of the report."""
    return "\n".join(_SECTIONS[name](found)) + "\n"


def step(name: str, ok: bool | None, detail: str, fix: str) -> str:
    head = f"  {_MARKS[ok]:<7}{name:<15}"
    if ok is not False:
        return f"{head}{detail}".rstrip()
    advice = textwrap.fill(f"Fix: {fix}", 90, break_long_words=False, break_on_hyphens=False)
    return (
        f"{head.rstrip()}\n{textwrap.indent(detail, ' ' * 9)}\n{textwrap.indent(advice, ' ' * 9)}"
    )


def _driver(found: Mapping[str, str]) -> list[str]:
    return ["drmaapool {drmaapool} on {host}, with Python {python} ({executable})".format(**found)]


def _batch_systems(systems: Mapping[str, Any]) -> list[str]:
    lines = ["Batch systems"]
    for name, system in systems.items():
        verdict = "found" if system["found"] else "no"
        lines.append(f"  {name:<8}{verdict:<7}{'; '.join(system['facts'])}")
    return lines


def _settings(settings: Mapping[str, Any]) -> list[str]:
    lines = ["Settings"]
    for name, setting in settings.items():
        if setting["source"] != "default" or name == "shared_dir":
            lines.append(f"  {name} = {setting['value']}  ({setting['source']})")
    return [*lines, "  The others have their defaults."]


def _backend(backend: Mapping[str, Any]) -> list[str]:
    lines = [f"Backend: {backend['name']} ({backend['why']})"]
    return lines + ([f"  queues: {', '.join(backend['queues'])}"] if backend["queues"] else [])


def _route(route: Mapping[str, Any] | None) -> list[str]:
    if route is None:
        return ["Route: unknown, since the batch system does not answer"]
    if route["via"] == "spawn":
        return ["Route: jobs are started as processes, with no queue and no libdrmaa"]
    lines = [f"Route: {route['via']}", f"  request: {route['request'] or '(no options)'}"]
    for library in route["libraries"]:
        verdict = "usable" if library["usable"] else "of no use"
        lines.append(f"  {library['path']} is {verdict}: {library['verdict']}")
    if route["note"]:
        # The note goes on to list the libraries, which stand above.
        why = route["note"].splitlines()[0].removesuffix(" Tried:")
        lines.append(f"  not through DRMAA: {why}")
    return lines


_SECTIONS: dict[str, Callable[[Any], list[str]]] = {
    "driver": _driver,
    "batch_systems": _batch_systems,
    "settings": _settings,
    "backend": _backend,
    "route": _route,
}
