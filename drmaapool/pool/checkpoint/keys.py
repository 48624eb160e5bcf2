"""The key under which an item's result is kept."""

from __future__ import annotations

import reprlib
import weakref
from collections.abc import Callable, MutableMapping
from types import FunctionType
from typing import Any

from drmaapool.errors import ConfigError
from drmaapool.pool.checkpoint.code import is_users
from drmaapool.pool.checkpoint.content import Encoder, Unrecognisable, digest, name_of
from drmaapool.pool.checkpoint.fingerprint import fingerprint


class Keys:
    """Gives each item of one map its key: its content, and how many equal ones came before."""

    def __init__(self, identify: Callable[[Any], object] | None) -> None:
        self._identify = identify
        self._counts: dict[bytes, int] = {}
        self._functions: MutableMapping[FunctionType, object] = weakref.WeakKeyDictionary()

    def next(self, item: object) -> bytes:
        """The key of the next item of the input."""
        identity = item if self._identify is None else self._identify(item)
        try:
            content = digest(_ItemEncoder(self._functions).encode(identity))
        except (Unrecognisable, RecursionError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise ConfigError(
                f"The checkpoint could not recognise {reprlib.repr(identity)} in another run: "
                f"{reason}. Pass Checkpoint(path, key=...), with a function that returns a name "
                "or a number for each item."
            ) from None
        earlier = self._counts.get(content, 0)
        self._counts[content] = earlier + 1
        return digest(b"%b#%d" % (content, earlier)) if earlier else content


class _ItemEncoder(Encoder):
    def __init__(self, functions: MutableMapping[FunctionType, object]) -> None:
        super().__init__()
        self._functions = functions

    def function(self, value: FunctionType) -> object:
        if not value.__closure__ and not is_users(value.__code__.co_filename):
            return name_of(value)
        if value not in self._functions:  # A name is not enough: every lambda has the same one.
            parts = {name: digests[0] for name, digests in fingerprint(value).items()}
            self._functions[value] = digest(Encoder().encode(parts))
        return self._functions[value]
