"""Warnings about a checkpoint."""

from __future__ import annotations

import logging
import warnings

logger = logging.getLogger("drmaapool")


def warn(path: str, text: str) -> None:
    """Give a `RuntimeWarning`, and never raise it: not even ``-W error`` should end a long map."""
    try:
        warnings.warn(f"The checkpoint {path} {text}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        logger.warning("%s", warning)


class Notices:
    """Warns once of each kind of trouble with one checkpoint."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._given: set[str] = set()

    def warn(self, trouble: str, text: str) -> None:
        if trouble not in self._given:
            self._given.add(trouble)
            warn(self._path, text)
