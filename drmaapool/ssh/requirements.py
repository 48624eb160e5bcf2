"""What `drmaapool sync` asks a site to install, from what the driver has."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any
from urllib.parse import unquote, urlsplit

from drmaapool.errors import ConfigError
from drmaapool.ssh.packages import DEPENDENCIES, installed, normalized

# The beginnings of names. Any other such package is left out once it has failed to install.
_MAC_ONLY = ("appnope", "appscript", "pyobjc", "tensorflow-macos", "tensorflow-metal")
NAME = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?")
_VERSION = re.compile(r"[\w.!+-]+")


@dataclass(frozen=True)
class Requirements:
    """The driver's packages, by normalized name.

    Attributes:
        wanted: The requirements to try for each, the best first.
        left_out: Why each of the others cannot be installed at a site.
    """

    wanted: dict[str, list[str]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)


def of_driver(without: Iterable[str] = ()) -> Requirements:
    """This interpreter's packages, less those named in ``without``."""
    found, distributions, unwanted = Requirements(), installed(), set(map(normalized, without))
    for name in unwanted:
        if name in DEPENDENCIES:
            raise ConfigError(f"{name} cannot be left out: drmaapool needs it.")
        if name not in distributions:
            raise ConfigError(f"{name} cannot be left out: this Python has no such package.")
    for name, distribution in sorted(distributions.items()):
        version, origin = distribution.version, _origin(distribution)
        url = str(origin.get("url", ""))
        if name in unwanted:
            found.left_out[name] = "you asked for that"
        elif not (NAME.fullmatch(name) and _VERSION.fullmatch(version)):
            found.left_out[name] = "its name or version is malformed"
        elif name.startswith(_MAC_ONLY):
            found.left_out[name] = "it is only for macOS"
        elif origin.get("dir_info", {}).get("editable") or _is_in_project(distribution):
            found.left_out[name] = "it is an editable install, whose modules travel with each map"
        elif url.startswith("file:"):
            # The package of that name on an index may be a stranger's.
            found.left_out[name] = f"it was installed from {unquote(urlsplit(url).path)}"
        elif url:
            found.wanted[name] = [f"{name} @ {_address(url, origin)}"]
        else:
            # A build such as 2.5.0+cpu comes from an index of its own.
            versions = dict.fromkeys([version, version.partition("+")[0]])
            found.wanted[name] = [f"{name}=={each}" for each in versions]
    return found


def conda_only() -> list[str]:
    """What the user asked conda for that is no Python package, such as programs."""
    names = []
    for path in glob.glob(os.path.join(glob.escape(sys.prefix), "conda-meta", "*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError), open(path, "rb") as file:
            record = json.load(file)
            asked = record.get("requested_spec") not in (None, "", "None")
            files = record["files"]
            if (asked or record.get("requested_specs")) and files and record["name"] != "python":
                in_python = any(re.search(r"\.(dist|egg)-info", each) for each in files)
                names += [] if in_python else [record["name"]]
    return sorted(names)


def _origin(distribution: metadata.Distribution) -> dict[str, Any]:
    """Its ``direct_url.json``. That of a conda package names the machine that built it."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if (distribution.read_text("INSTALLER") or "").strip() != "conda":
            return dict(json.loads(distribution.read_text("direct_url.json") or "{}"))
    return {}


def _is_in_project(distribution: metadata.Distribution) -> bool:
    """Whether its metadata lies in its source folder, as after ``setup.py develop``."""
    folder = str(distribution.locate_file(""))
    return distribution.read_text("METADATA") is None and not re.search(
        r"/(site|dist)-packages(/|$)", folder
    )


def _address(url: str, origin: dict[str, Any]) -> str:
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if folder := origin.get("subdirectory"):
        url += f"#subdirectory={folder}"
    return re.sub(r"\s", "%20", url)
