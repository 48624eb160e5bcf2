"""The errors that drmaapool raises. A function's own exceptions come back as themselves."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any


class Error(Exception):
    """The base of every drmaapool error.

    Attributes:
        results: When the error ends a ``map``, the results that had arrived, by item index.
    """

    results: Mapping[int, Any] = MappingProxyType({})


class ConfigError(Error, ValueError):
    """An option is misspelt or malformed, or the batch system has no way to honour it."""


class SubmitError(Error):
    """The batch system refused a job, or says that it can never run."""


class WorkerStartError(Error):
    """Jobs keep ending before their worker connects."""


class ItemCrashed(Error):
    """The process that ran an item died.

    Attributes:
        index: The item's position in the input.
        signal: The number of the signal that killed the process, if one did.
        exit_code: The status that the process exited with, if it exited.
    """

    def __init__(
        self,
        message: str,
        index: int | None = None,
        signal: int | None = None,
        exit_code: int | None = None,
    ) -> None:
        super().__init__(message)
        self.index = index
        self.signal = signal
        self.exit_code = exit_code


class ItemTimeout(Error, TimeoutError):
    """An item ran past ``item_timeout``, or cannot fit in a job's walltime.

    Attributes:
        index: The item's position in the input.
    """

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index
