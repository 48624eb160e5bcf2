"""The doctor's findings as text: a function for a step, and one for each section's lines."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

_MARKS = {True: "ok", False: "FAILED", None: "-"}


def step(name: str, ok: bool | None, detail: str, fix: str) -> str:
    head = f"  {_MARKS[ok]:<7}{name:<15}"
    if ok is not False:
        return f"{head}{detail}".rstrip()
    advice = textwrap.fill(f"Fix: {fix}", 90, break_long_words=False, break_on_hyphens=False)
    return (
        f"{head.rstrip()}\n{textwrap.indent(detail, ' ' * 9)}\n{textwrap.indent(advice, ' ' * 9)}"
    )


def driver(found: Mapping[str, str]) -> list[str]:
    return ["drmaapool {drmaapool} on {host}, with Python {python} ({executable})".format(**found)]


def differences(found: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = [
        f"  {each['name']}: {each['there']} there, {each['here']} here"
        for each in found
        if each["there"] and each["here"]
    ]
    if missing := ", ".join(each["name"] for each in found if not each["there"]):
        text = f"  missing there: {missing}"
        lines += textwrap.wrap(text, 100, subsequent_indent="    ", break_on_hyphens=False)
    if not lines:
        return ["The site's Python has all of this one's packages, in the same versions"]
    return ["How the site's Python differs (`drmaapool sync` builds one that matches)", *lines]


def batch_systems(systems: Mapping[str, Any]) -> list[str]:
    lines = ["Batch systems"]
    for name, system in systems.items():
        verdict = "found" if system["found"] else "no"
        lines.append(f"  {name:<8}{verdict:<7}{'; '.join(system['facts'])}")
    return lines


def settings(found: Mapping[str, Any]) -> list[str]:
    lines = ["Settings"]
    for name, setting in found.items():
        if setting["source"] != "default" or name == "shared_dir":
            lines.append(f"  {name} = {setting['value']}  ({setting['source']})")
    return [*lines, "  The others have their defaults."]


def backend(found: Mapping[str, Any]) -> list[str]:
    lines = [f"Backend: {found['name']} ({found['why']})"]
    return lines + ([f"  queues: {', '.join(found['queues'])}"] if found["queues"] else [])


def route(found: Mapping[str, Any] | None) -> list[str]:
    if found is None:
        return ["Route: unknown, since the batch system does not answer"]
    if found["via"] == "spawn":
        return ["Route: jobs are started as processes, with no queue and no libdrmaa"]
    lines = [f"Route: {found['via']}", f"  request: {found['request'] or '(no options)'}"]
    for library in found["libraries"]:
        verdict = "usable" if library["usable"] else "of no use"
        lines.append(f"  {library['path']} is {verdict}: {library['verdict']}")
    if found["note"]:
        # The note goes on to list the libraries, which stand above.
        why = found["note"].splitlines()[0].removesuffix(" Tried:")
        lines.append(f"  not through DRMAA: {why}")
    return lines
