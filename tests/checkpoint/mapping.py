"""A map through a store, as a pool does it, and a way to run one in another process."""

import contextlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

from drmaapool.checkpoint import open_store

ROOT = Path(__file__).parents[2]


def square(x):
    return x * x


def opened(checkpoint, function=square, star=False):
    return contextlib.closing(open_store(checkpoint, function, star=star))


def run(checkpoint, items, function=square):
    """Return the results, and the items that had to be computed."""
    results, computed = [], []
    with opened(checkpoint, function) as store:
        for item in items:
            key = store.key(item)
            try:
                results.append(store.load(key))
            except KeyError:
                computed.append(item)
                results.append(function(item))
                store.add([key], results[-1:])
    return results, computed


def first_release_copy(name, path):
    path.write_bytes((ROOT / f"tests/formats/release_1/{name}.checkpoint").read_bytes())
    path.chmod(0o644)


@contextlib.contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def start(script, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.Popen(
        # From Python 3.12 on, a fork beside the claim's thread warns.
        [sys.executable, "-Wignore:This process:DeprecationWarning", script.name],
        cwd=script.parent,
        env=environment | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(script, **variables):
    return start(script, **variables).communicate()[0].strip()
