"""A starting profile: the settings in force, and the usual others as comments."""

from __future__ import annotations

import os
import shlex
import sys
import textwrap
from typing import Any

import yaml

from drmaapool.backends import choose_backend
from drmaapool.cli.doctor.survey import as_data, site
from drmaapool.cli.places import Place
from drmaapool.config.options import SPECS, Options

_EXAMPLES = {
    "account": "my-project",
    "walltime": "2h",
    "memory": "2GB",
    "processes": "32",
    "prologue": "[module load python]",
    "port": "9000-9100",
}


def _decoded(value: object) -> object:
    """Read as UTF-8 the bytes of flags and variables that the locale could not decode."""
    if isinstance(value, str):
        return value.encode(errors="surrogateescape").decode(errors="surrogateescape")
    if isinstance(value, dict):
        return {name: _decoded(item) for name, item in value.items()}
    return list(map(_decoded, value)) if isinstance(value, list) else value


def _backend(options: Options) -> dict[str, Any]:
    return site(options, choose_backend(options.backend, os.environ))


def starting_profile(place: Place) -> str:
    """The text of a ``drmaapool.yaml`` with one profile, which it makes the default."""
    options, found = place.options, place.call(_backend)
    queues = found["queues"]
    given = {"backend": found["name"]} | {
        name: as_data(getattr(options, name))
        for name in SPECS
        if options.sources[name] != "default" and name not in ("profile", "sites")
    }
    if options.ssh is not None:  # This machine's paths and addresses do not belong there.
        kept = {"backend", "ssh", "log_dir", *options.for_site()}
        given = {name: value for name, value in given.items() if name in kept}
        given |= options.at_site
    if "native" in given:
        given["native"] = shlex.join(options.native)
    # The file is read as UTF-8. Under any other encoding, YAML's escapes stand for the rest.
    utf8 = (sys.stdout.encoding or "").lower() == "utf-8"
    lines = yaml.safe_dump(_decoded(given), sort_keys=False, allow_unicode=utf8).splitlines()
    usual = ({"queue": queues[0]} if queues else {}) | _EXAMPLES
    for name, example in usual.items():
        if name not in given:
            note = f"On offer: {', '.join(queues)}." if name == "queue" else SPECS[name].help
            lines.append(f"# {name}: {example}  # {note}")
    return (
        "# Save this as ~/.config/dask/drmaapool.yaml, and check it with `drmaapool doctor`.\n"
        "drmaapool:\n  profile: site\n  profiles:\n    site:\n"
        + textwrap.indent("\n".join(lines), " " * 6)
    )
