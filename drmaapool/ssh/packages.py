"""What an interpreter has installed, and how a site's differs from the driver's.

A site runs this before it is known to have anything but the standard library.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import NamedTuple

from drmaapool.errors import ConfigError

DEPENDENCIES: Mapping[str, str] = {
    "cloudpickle": "3.0",
    "cryptography": "41",
    "dask": "2024.8.0",
    "distributed": "2024.8.0",
    "drmaa": "0.7.9",
    "psutil": "5.9",
    "pyyaml": "6",
    "tblib": "0",
    "tqdm": "4.64",
    "typing-extensions": "4.6",
}
"""drmaapool's own, each with its oldest version."""

# How many parts of the version must agree for one side to read the other's pickles.
_MUST_AGREE = {
    **dict.fromkeys(("astropy", "cloudpickle", "numpy", "pandas", "pydantic", "torch"), 1),
    **dict.fromkeys(("polars", "scikit-learn"), 2),
    **dict.fromkeys(("dask", "distributed"), 3),
}
_MODULES = {"pyyaml": "yaml", "scikit-learn": "sklearn", "typing-extensions": "typing_extensions"}
_UNKNOWN = "unknown"


@dataclass(frozen=True)
class Interpreter:
    """A Python, and the version of each of its packages by the package's normalized name."""

    python: str
    executable: str
    packages: Mapping[str, str]
    pythonpath: str = ""

    @property
    def caveat(self) -> str:
        """Why another environment may not mend a difference, on a line of its own."""
        return self.pythonpath and (
            f"\nThe login scripts there set PYTHONPATH={self.pythonpath}, whose packages hide "
            "those of any environment."
        )


class Difference(NamedTuple):
    """A package, or ``Python``, with its version on each side. ``None`` means that it is missing.

    Attributes:
        problem: Why a pool cannot run so. Empty if it can.
    """

    name: str
    here: str | None
    there: str | None
    problem: str = ""

    def __str__(self) -> str:
        text = f"{self.name}: {self.there or 'missing'} there, {self.here or 'missing'} here"
        return f"{text}; {self.problem}" if self.problem else text


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed(path: list[str] | None = None) -> dict[str, metadata.Distribution]:
    """The distributions on ``path``, or that can be imported, by normalized name."""
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=sys.path if path is None else path):
        # An install that was cut short leaves a folder with no metadata.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, ImportError):
            fields = distribution.metadata
            if "Version" in fields and "Name" in fields:
                found.setdefault(normalized(fields["Name"]), distribution)
    found.pop("drmaapool", None)  # A site runs the driver's.
    return found


def describe(everything: bool = False) -> Interpreter:
    """This interpreter. Unless ``everything``, only the packages that `check` looks at."""
    packages = {name: each.version for name, each in installed().items()} if everything else {}
    for name in DEPENDENCIES.keys() | _MUST_AGREE.keys():
        try:
            packages[name] = metadata.version(name) or _UNKNOWN
        except (ImportError, OSError, ValueError, KeyError):
            # Some system packages and environment modules come without metadata.
            with contextlib.suppress(ValueError):
                if name in DEPENDENCIES and importlib.util.find_spec(_MODULES.get(name, name)):
                    packages[name] = _UNKNOWN
    pythonpath = os.environ.get("PYTHONPATH", "")
    return Interpreter(platform.python_version(), sys.executable, packages, pythonpath)


def must_agree(container: str | None) -> set[str]:
    """The packages whose versions can break pickles. In a container, calls use the image's."""
    return {name for name in _MUST_AGREE if name in DEPENDENCIES or not container}


def in_use(container: str | None) -> set[str]:
    """Those of `must_agree` that this process has imported."""
    loaded = {name for name in must_agree(container) if _MODULES.get(name, name) in sys.modules}
    return loaded | {"cloudpickle"}


def differences(
    here: Interpreter, there: Interpreter, used: Iterable[str] = _MUST_AGREE
) -> list[Difference]:
    """What the site has otherwise than the driver, or lacks. Problems come first.

    Args:
        used: The packages whose objects may pass between the two.
    """
    found, used = [], set(used)
    if here.python != there.python:
        alike = _numbers(here.python, 2) == _numbers(there.python, 2)
        problem = "" if alike else "functions cannot pass between the two"
        found.append(Difference("Python", here.python, there.python, problem))
    for name in sorted(here.packages.keys() | DEPENDENCIES.keys()):
        ours, theirs = here.packages.get(name), there.packages.get(name)
        problem = _problem(name, ours if name in used else None, theirs)
        if problem or ours not in (theirs, None):
            found.append(Difference(name, ours, theirs, problem))
    return sorted(found, key=lambda difference: not difference.problem)


def check(site: str, there: Interpreter, used: Iterable[str]) -> None:
    """Raise `ConfigError` if a pool cannot run on this interpreter of a site."""
    if problems := [each for each in differences(describe(), there, used) if each.problem]:
        raise ConfigError(
            f"The Python of {site} ({there.executable}) does not match this one:"
            + "".join(f"\n    {each}" for each in problems)
            + there.caveat
            + "\nRun `drmaapool sync` to build one that does, which pools use unless `python` is "
            "set. Or set `python` to a matching interpreter there."
        )


def _problem(name: str, ours: str | None, theirs: str | None) -> str:
    if theirs is None:
        return "drmaapool needs it" if name in DEPENDENCIES else ""
    if theirs == _UNKNOWN:
        return ""
    if _numbers(theirs, 3) < _numbers(DEPENDENCIES.get(name, "0"), 3):
        return f"drmaapool needs {DEPENDENCIES[name]} or newer"
    parts = _MUST_AGREE.get(name, 0)
    if ours and ours != _UNKNOWN and _numbers(ours, parts) != _numbers(theirs, parts):
        return "pickles do not pass between these versions"
    return ""


def _numbers(version: str, count: int) -> list[int]:
    """The first ``count`` numbers of a version, with zeros for those that it leaves out."""
    release = re.match(r"[\d.]*", version)
    numbers = re.findall(r"\d+", release[0] if release else "")
    return [*map(int, numbers), *[0] * count][:count]
