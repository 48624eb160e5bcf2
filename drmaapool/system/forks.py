"""Refusing a forked child the objects whose threads and connections stayed with its parent."""

from __future__ import annotations

import os
from typing import NoReturn


def refuse_child(*_: object) -> NoReturn:
    raise ValueError(
        "A pool and its results cannot be used in a forked child of its process. Open a pool in "
        "the child, or get the results before the fork."
    )


def check_process(pid: int) -> None:
    """Raise unless this is the process that made the object."""
    if os.getpid() != pid:
        refuse_child()
