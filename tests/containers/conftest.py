"""A real image: a sandbox folder with this machine's Python and bash, and no package of ours."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.systems import command, require

_LEFT_OUT = ("site-packages", "test", "idlelib", "ensurepip", "config-*", "lib2to3", "pydoc_data")

# What the image's PYTHONPATH holds. The driver has a `yaml` too, which its dask needs.
_PACKAGES = {
    "only_in_image.py": "def triple(x):\n    return 3 * x\n",
    "in_both.py": "PLACE = 'image'\n",
    "yaml.py": "PLACE = 'image'\n",
}


def _copy(path, root):
    target = root / os.path.normpath(path).lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(path, target)


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def build_image(root):
    python, library = os.path.realpath(sys.executable), Path(sysconfig.get_path("stdlib"))
    shutil.copytree(library, f"{root}{library}", ignore=shutil.ignore_patterns(*_LEFT_OUT))
    linked = command("ldd", python, "/bin/bash", *library.glob("lib-dynload/*.so")).stdout
    for path in {python, "/bin/bash", *re.findall(r"(/\S+) \(0x", linked)}:
        _copy(path, root)
    # glibc loads this one when a thread ends.
    for path in re.findall(r"(/\S+)/libc\.so\.6 \(0x", linked)[:1]:
        _copy(f"{path}/libgcc_s.so.1", root)
    for folder in ("tmp", "var/tmp", "proc", "sys", "dev", "tools/bin"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "tools/bin/python3").symlink_to(python)
    for name in ("passwd", "group"):
        _write(root / "etc" / name, "")
    for name, text in _PACKAGES.items():
        _write(root / "tools/packages" / name, text)
    variables = "export PATH=/tools/bin PYTHONPATH=/tools/packages SET_BY_IMAGE=image\n"
    _write(root / ".singularity.d/env/90-environment.sh", variables)
    return root


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    require("apptainer")
    return build_image(tmp_path_factory.mktemp("image"))
