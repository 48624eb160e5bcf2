"""Make the login nodes' Python environment, in the folder given, from the one that runs this.

It gets drmaapool's dependencies and `FOR_TESTS`, but not drmaapool. Files are linked and not
installed again, which takes seconds and gives the same versions.
"""

import configparser
import os
import shutil
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

FOR_TESTS = ["bokeh", "numpy", "pytest"]


def needed(requirements):
    found, waiting = {}, list(requirements)
    while waiting:
        requirement = Requirement(waiting.pop())
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            if distribution.name not in found:
                found[distribution.name] = distribution
                waiting += distribution.requires or []
    return found.values()


def make(folder, others):
    """Return the distributions that it got, and its site-packages."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    distributions = needed([*setup["options"]["install_requires"].split(), *others])
    for distribution in distributions:
        if distribution.read_text("METADATA") is None:  # An egg-info does not list itself.
            info = packages / f"{distribution.name}-{distribution.version}.egg-info"
            info.mkdir()
            (info / "PKG-INFO").write_text(distribution.read_text("PKG-INFO"))
        for file in distribution.files:
            source, target = file.locate(), packages / file
            if ".." in file.parts or not source.exists() or target.exists():
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source, target)
            except OSError:
                shutil.copy2(source, target)
    return distributions, packages


if __name__ == "__main__":
    make(sys.argv[1], FOR_TESTS)
