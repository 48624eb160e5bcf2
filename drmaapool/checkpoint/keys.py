"""The key under which an item's result is kept."""

from __future__ import annotations

import reprlib
import weakref
from collections.abc import Callable, MutableMapping
from types import FunctionType
from typing import Any

from drmaapool.checkpoint.code import is_users
from drmaapool.checkpoint.content import ATOMS, Encoder, Unrecognisable, digest, name_of
from drmaapool.checkpoint.fingerprint import fingerprint
from drmaapool.errors import ConfigError
from drmaapool.protocol.handles import SharedValue, load_value


class Keys:
    """Gives each item of one map its key: its content, and how many equal ones came before."""

    def __init__(self, identify: Callable[[Any], object] | None) -> None:
        self._identify = identify
        self._counts: dict[bytes, int] = {}
        self._functions: MutableMapping[FunctionType, object] = weakref.WeakKeyDictionary()
        self._values: MutableMapping[SharedValue, bytes] = weakref.WeakKeyDictionary()

    def identity(self, item: object) -> object:
        """What an item is recognised by."""
        return item if self._identify is None else self._identify(item)

    def next(self, identity: object) -> bytes:
        """The key of the next item of the input, from its `identity`."""
        try:
            atom = ATOMS.get(type(identity))  # Most items are, and they need no encoder.
            content = digest((atom or _ItemEncoder(self._functions, self._values).encode)(identity))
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
    def __init__(
        self,
        functions: MutableMapping[FunctionType, object],
        values: MutableMapping[SharedValue, bytes],
    ) -> None:
        super().__init__()
        self._functions = functions
        self._values = values

    def shared(self, handle: SharedValue) -> bytes:
        if handle not in self._values:  # A large value is read once, and not for each item.
            encoder = _ItemEncoder(self._functions, self._values)
            self._values[handle] = encoder.encode(load_value(handle))
        return self._values[handle]

    def function(self, value: FunctionType) -> object:
        if not value.__closure__ and not is_users(value.__code__.co_filename):
            return name_of(value)
        if value not in self._functions:  # A name is not enough: every lambda has the same one.
            parts = {name: digests[0] for name, digests in fingerprint(value).items()}
            self._functions[value] = digest(Encoder().encode(parts))
        return self._functions[value]
