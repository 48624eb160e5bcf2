"""What to tell a user whose call lacks a file or a module that the driver may have."""

from __future__ import annotations

import os

from drmaapool.sources.importer import OUTER_PATH_VARIABLE, SITE_VARIABLE, shipped_place


def note(error: BaseException) -> str:
    """In a runner: a line for the end of the traceback, or nothing."""
    if isinstance(error, FileNotFoundError | PermissionError) and isinstance(error.filename, str):
        return _of_file(error.filename)
    # Python's own wording. Any other message has its own advice.
    if isinstance(error, ModuleNotFoundError) and str(error).startswith("No module named"):
        return _of_module()
    return ""


def _of_file(path: str) -> str:
    if (copy := shipped_place(path)) and os.path.exists(copy):
        return (
            "That is the driver's path. The copy that `ship` has sent goes by the relative path "
            f"{os.path.relpath(copy)!r}.\n"
        )
    if SITE_VARIABLE in os.environ:
        return (
            "With `ssh`, paths are opened at the site. If that is a file of the driver's, such as "
            "a module's data, name it or its package in `ship`.\n"
        )
    return ""


def _of_module() -> str:
    if OUTER_PATH_VARIABLE in os.environ:
        return (
            "With `container`, calls have the image's packages and not the driver's. Install it "
            "in the image, or name it in `ship`.\n"
        )
    if SITE_VARIABLE in os.environ:
        return (
            "With `ssh`, calls have the site's packages. If the driver has this one, run "
            "`drmaapool sync`, or name it in `ship`.\n"
        )
    return ""
