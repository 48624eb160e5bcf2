"""A starting profile: the settings in force, and the usual others as comments."""

from __future__ import annotations

import shlex
import textwrap

import yaml

from drmaapool.cli.doctor.survey import spelt
from drmaapool.options import SPECS, Options

_USUAL = {
    "account": "my-project",
    "walltime": "2h",
    "memory": "2GB",
    "processes": "32",
    "prologue": "[module load python]",
    "port": "9000-9100",
}


def starting_profile(options: Options, backend: str, queues: list[str]) -> str:
    """The text of a ``drmaapool.yaml`` with one profile, which it makes the default."""
    given = {"backend": backend} | {
        name: spelt(getattr(options, name))
        for name in SPECS
        if options.sources[name] != "default" and name != "profile"
    }
    if "native" in given:
        given["native"] = shlex.join(options.native)
    lines = yaml.safe_dump(given, sort_keys=False, allow_unicode=True).splitlines()
    usual = ({"queue": queues[0]} if queues else {}) | _USUAL
    for name, example in usual.items():
        if name not in given:
            note = f"On offer: {', '.join(queues)}." if name == "queue" else SPECS[name].help
            lines.append(f"# {name}: {example}  # {note}")
    return (
        "# Save this as ~/.config/dask/drmaapool.yaml, and check it with `drmaapool doctor`.\n"
        "drmaapool:\n  profile: site\n  profiles:\n    site:\n"
        + textwrap.indent("\n".join(lines), " " * 6)
    )
