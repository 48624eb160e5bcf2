"""Writing to the user's terminal: other programs' output as plain text, and above progress bars."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator

# Colours and moves, titles and links, and character sets.
ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-B])"
)
_CONTROLS = re.compile(ESCAPE_SEQUENCE.pattern + r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    return _CONTROLS.sub("", text)


def can_prompt() -> bool:
    """True if a program such as ssh could ask for a password, whatever standard input is."""
    try:
        os.close(os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY))
    except OSError:
        return False
    return True


@contextlib.contextmanager
def above_bars() -> Iterator[None]:
    """Take tqdm's bars away meanwhile. Their terminal may be gone, as under nohup."""
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
        if "tqdm" in sys.modules:
            with contextlib.suppress(Exception):
                from tqdm import tqdm

                stack.enter_context(tqdm.external_write_mode())
        yield
