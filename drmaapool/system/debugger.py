"""Telling the user's wish to stop from a failure of the user's code."""

from __future__ import annotations

import sys
import traceback


def is_interruption(error: BaseException) -> bool:
    """True for Ctrl-C, and for ``quit`` in a debugger."""
    if isinstance(error, SystemExit):  # How pdb quits from Python 3.14 on.
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_globals.get("__name__") == "pdb" for frame, _ in frames)
    return isinstance(error, (KeyboardInterrupt, getattr(sys.modules.get("bdb"), "BdbQuit", ())))
