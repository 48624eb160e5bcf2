"""A driver whose files its workers cannot read."""

import re
import subprocess
import sys
import textwrap

import pytest

from tests.sources.projects import run_project, write
from tests.systems import command

_HIDING_PYTHON = """#!/bin/sh
cd {home}
exec unshare --user --map-root-user --mount sh -c \\
    'mount -t tmpfs none {laptop} && exec "$0" "$@"' {python} "$@"
"""


class Laptop:
    """Runs a script in `project`. Its workers start in a home that has none of that folder."""

    def __init__(self, folder, options, shell):
        self.project, self.options, self.shell = folder / "laptop/project", options, shell
        self.project.mkdir(parents=True)

    def run(self, files, script, *arguments, **variables):
        """The script has `OPTIONS`, for its pool."""
        script = f"OPTIONS = {self.options!r}\n{textwrap.dedent(script)}"
        return run_project(self.project, files, script, *arguments, **variables)

    def write_at_site(self, files):
        steps = [f"mkdir -p $(dirname {n}) && printf '{text}' > {n}" for n, text in files.items()]
        self.shell(" && ".join(steps))

    def files_at_site(self):
        """The texts of the files in the home, but hidden ones and logs."""
        found = self.shell(
            r"find . \( -name '.?*' -o -name drmaapool-logs \) -prune -o ! -type d "
            r"-printf '%P=' -exec cat {} \; -printf '\n'"
        )
        found = re.sub(r"drmaapool-outputs-[\w-]+", "aside", found)
        return dict(line.split("=", 1) for line in found.splitlines())


def _with_missing_paths(folder):
    """Local jobs, in which the driver's folders do not exist."""
    if command("unshare", "--user", "--map-root-user", "--mount", "true").returncode:
        pytest.skip("user namespaces are not allowed here")
    home, python = folder / "home", folder / "python"
    home.mkdir()
    text = _HIDING_PYTHON.format(home=home, laptop=folder / "laptop", python=sys.executable)
    write(folder, {"python": text})
    python.chmod(0o700)
    options = {"backend": "local", "python": str(python), "log_dir": str(folder / "logs")}
    return Laptop(
        folder, options, lambda text: subprocess.check_output(text, shell=True, cwd=home, text=True)
    )


@pytest.fixture
def laptop(here):
    return _with_missing_paths(here)
