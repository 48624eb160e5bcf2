"""Run in a job as ``python probe.py PATH... -- PATH...``: print what it has, as JSON.

The paths go before and after the interpreter's own import path.

It is copied beside the job script, and must start on any Python 3 that `python` may name.
"""

import importlib
import json
import platform
import sys

NEEDED = ("drmaapool", "dask", "distributed", "cloudpickle")
COMMON = ("numpy", "pandas")


def _version(package: str) -> "str | None":
    try:
        if package == "drmaapool":  # It may be run from a checkout, with no metadata.
            return str(importlib.import_module(package).__version__)
        return str(importlib.import_module("importlib.metadata").version(package))
    except ImportError:
        return None


def versions() -> "dict[str, str | None]":
    return {"Python": platform.python_version(), **{p: _version(p) for p in NEEDED + COMMON}}


if __name__ == "__main__":
    split = sys.argv.index("--")
    sys.path[:] = [*sys.argv[1:split], *sys.path[1:], *sys.argv[split + 1 :]]
    print(json.dumps({"executable": sys.executable, "versions": versions()}))
