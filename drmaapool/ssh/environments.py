"""The environments that `drmaapool sync` builds at a site, and how a pool finds its own.

Each is built in a new folder and never changed. A link, named after the driver's environment,
is then switched to it. So a build that fails changes nothing, and running pools keep theirs.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
import shutil
import sys
import sysconfig
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from drmaapool.errors import Error
from drmaapool.jobs.script import quote_program
from drmaapool.jobs.spec import PYTHON_VERSION
from drmaapool.ssh.bootstrap import cache_folder
from drmaapool.ssh.calls import interrupted_by_hang_up
from drmaapool.ssh.packages import DEPENDENCIES, Interpreter, installed
from drmaapool.ssh.requirements import NAME, Requirements
from drmaapool.ssh.uv import FIND_UV_AND_PYTHON, Uv

# The shell's word for `cache_folder`.
_CACHE = '"${XDG_CACHE_HOME:-$HOME/.cache}/drmaapool"'
_FOLDER = "environments"
# For how many seconds an environment outlasts its link, for the pools that still run in it.
_KEEP = 30 * 86400
_REASON_LENGTH = 300

ACTIVATE_IN_SHELL = (
    f'case $python in */drmaapool/{_FOLDER}/*/bin/python) PATH="${{python%/*}}:$PATH" ;; esac'
)
"""If ``python`` is that of such an environment, this puts its packages' programs on PATH."""


@dataclass(frozen=True)
class Environment:
    """What `build` made.

    Attributes:
        changed: False if the site had the same environment already.
        failed: Why a wanted package, or one that it needs, could not be installed.
    """

    interpreter: Interpreter
    changed: bool
    failed: dict[str, str]


def link_name() -> str:
    """In the driver: the name under which a site keeps the match for this environment."""
    prefix = os.fsencode(os.path.realpath(sys.prefix))
    return f"python{PYTHON_VERSION}-{hashlib.sha256(prefix).hexdigest()[:12]}"


def python_in_shell() -> str:
    """In the driver: a shell word for that match's interpreter. It is no program without one."""
    link = f"{_CACHE}/{_FOLDER}/{link_name()}"
    return f'"$(readlink -f {link} || echo {link})/bin/python"'


def prepare_in_shell(python: str | None) -> str:
    """In the driver: shell lines that get uv, and set ``python`` to an interpreter for `build`."""
    wanted = quote_program(re.sub("^~/", "$HOME/", python or PYTHON_VERSION))
    return f"cache={_CACHE}\nversion={PYTHON_VERSION}\nwanted={wanted}\n{FIND_UV_AND_PYTHON}"


def build(name: str, requirements: Requirements) -> Environment:
    """At the site: build an environment on this interpreter, and point the link ``name`` to it."""
    root = os.path.join(cache_folder(), _FOLDER)
    try:
        os.makedirs(root, 0o700, exist_ok=True)
        _remove_old(root)
        with interrupted_by_hang_up():
            return _build(os.path.join(root, name), requirements)
    except OSError as error:
        raise Error(
            f"Cannot build an environment in {root}: {error}. Make room there, or set "
            "XDG_CACHE_HOME in your login script to another folder that the nodes share."
        ) from None


def _build(link: str, requirements: Requirements) -> Environment:
    old = os.path.realpath(link)
    new = tempfile.mkdtemp(prefix="build-", dir=os.path.dirname(link))
    try:
        failed = _fill(Uv(new), requirements)
        changed = _contents(new) != _contents(old)
        if changed:
            os.symlink(os.path.basename(new), os.path.join(new, "link"))
            os.replace(os.path.join(new, "link"), link)
            with contextlib.suppress(OSError):
                os.utime(old)
    finally:
        if os.path.realpath(link) != os.path.realpath(new):
            shutil.rmtree(new, ignore_errors=True)
    folder = os.path.realpath(link)
    packages = {name: each.version for name, each in installed([_site_packages(folder)]).items()}
    python = os.path.join(folder, "bin", "python")
    return Environment(Interpreter(platform.python_version(), python, packages), changed, failed)


def _fill(uv: Uv, requirements: Requirements) -> dict[str, str]:
    """Install what can be, and return why each of the others cannot."""
    choices = {name: list(each) for name, each in requirements.wanted.items()}
    for name, oldest in DEPENDENCIES.items():
        choices.setdefault(name, []).append(f"{name}>={oldest}")

    def install(names: list[str], overrides: list[str] | None = None) -> str:
        return uv.install([choices[name][0] for name in names], overrides)

    # First without dependencies: the driver's versions may be at odds with what they declare.
    failed = {}
    for group in (list(DEPENDENCIES), sorted(choices.keys() - DEPENDENCIES.keys())):
        for name, why in _failures(install, group):
            while why and len(choices[name]) > 1:
                del choices[name][0]
                why = install([name])
            if why and name in DEPENDENCIES:
                raise Error(f"uv could not install {name}, which drmaapool needs:\n{why}")
            if why:
                failed[name] = _one_line(why)
    # Then what they need only at the site, as the packages of a Mac may on Linux.
    done = sorted(choices.keys() - failed.keys())
    never = {"drmaapool", *requirements.left_out} - choices.keys()
    overrides = [choices[name][0] for name in done]
    overrides += [f"{name}; python_version < '0'" for name in never if NAME.fullmatch(name)]
    for name, why in _failures(lambda names: install(names, overrides), done):
        failed[name] = _one_line(why)
    return failed


def _failures(install: Callable[[list[str]], str], names: list[str]) -> Iterator[tuple[str, str]]:
    """Install these together, or else by halves. Yield each that fails alone, and the reason."""
    if not names or not (why := install(names)):
        return
    if len(names) == 1:
        yield names[0], why
        return
    yield from _failures(install, names[: len(names) // 2])
    yield from _failures(install, names[len(names) // 2 :])


def _one_line(said: str) -> str:
    """uv's message without its hints and the lines of its tree."""
    text = re.sub(r"[^\x20-\x7e]|\b(error|cause): ", " ", said.partition("hint:")[0])
    text = re.sub(r"No solution found when resolving dependencies:?", "", " ".join(text.split()))
    return textwrap.shorten(text, _REASON_LENGTH, placeholder=" ...")


def _site_packages(folder: str) -> str:
    return sysconfig.get_path("purelib", "posix_prefix", {"base": folder})


def _contents(folder: str) -> object:
    """Its interpreter, its packages and their files, some of which a purge may have removed."""
    top, files = _site_packages(folder), set()
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name != "__pycache__"]
        files |= {os.path.join(parent.removeprefix(top), name) for name in names}
    origins = {name: each.read_text("direct_url.json") for name, each in installed([top]).items()}
    return os.path.realpath(os.path.join(folder, "bin", "python")), origins, files


def _remove_old(root: str) -> None:
    entries = list(os.scandir(root))
    linked = {os.readlink(entry.path) for entry in entries if entry.is_symlink()}
    for entry in entries:
        if entry.name.startswith("build-") and entry.name not in linked:
            with contextlib.suppress(OSError):
                if time.time() - entry.stat().st_mtime > _KEEP:
                    shutil.rmtree(entry.path)
