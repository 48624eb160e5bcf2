"""A user's folder of modules, and a script that edits them as it runs."""

import os
import textwrap

from tests.scripts import run_script

MODULE = (
    "VERSION = 'old'\n\ndef version(_=None):\n    return 'old' if VERSION == 'old' else VERSION\n"
)
# Each edit keeps the file's size, and some keep its time too.
EDIT = """
import os, pathlib, sys, time

def edit(*names, old="old", new="new", keep_time=False):
    for path in map(pathlib.Path, names):
        before = path.stat()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 2 * 10**9 * (not keep_time)))

def wait_for(name):
    deadline = time.monotonic() + 100
    while not os.path.exists(name):
        assert time.monotonic() < deadline, name
        time.sleep(0.01)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def run_project(folder, files, script, *arguments, **variables):
    """Run a script that has `edit` and `wait_for`, beside ``files``."""
    write(folder, files)
    environ = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **variables}
    return run_script(folder, EDIT + textwrap.dedent(script), *arguments, env=environ)
