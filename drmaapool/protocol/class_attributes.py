"""Each function's own view of the classes that travel by value.

A runner has one object for such a class, and every pickle that holds the class sets its attributes.
A function is unpickled only once, so it would otherwise run with those of a later pickle.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Container


class ClassAttributes:
    """Keeps the attributes that another pickle replaces, until their function runs again.

    Attributes:
        replaced: By function id, the attributes that each class had while it was that function's.
        names: For each class that has arrived, the attributes that its latest pickle has set.
    """

    def __init__(self) -> None:
        self.replaced: dict[int, dict[type, dict[str, object]]] = {}
        self.names: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()
        self._owners: dict[type, int] = {}

    def hand_over(self, cls: type, names: Collection[str], function_id: int | None) -> None:
        """These attributes are about to become a function's, or an item's or a shared value's."""
        owned = self.names.get(cls, set())
        if (owner := self._owners.pop(cls, None)) is not None:
            attributes = {name: value for name, value in vars(cls).items() if name in owned}
            self.replaced.setdefault(owner, {})[cls] = attributes
        for name in owned.difference(names):
            with contextlib.suppress(AttributeError, TypeError):
                type.__delattr__(cls, name)
        self.names[cls] = set(names)
        if function_id is not None:
            self._owners[cls] = function_id

    def restore(self, function_id: int, kept: Container[tuple[object, str]]) -> None:
        """Give a function its attributes back, but for the ``kept`` classes and names."""
        for cls, attributes in self.replaced.pop(function_id).items():
            names = {*attributes, *self.names[cls]} & vars(cls).keys()
            attributes |= {name: vars(cls)[name] for name in names if (cls, name) in kept}
            self.hand_over(cls, attributes, function_id)
            for name, value in attributes.items():
                if vars(cls).get(name, self) is not value:
                    setattr(cls, name, value)

    def forget(self, function_id: int) -> None:
        self.replaced.pop(function_id, None)
        self._owners = {cls: owner for cls, owner in self._owners.items() if owner != function_id}
