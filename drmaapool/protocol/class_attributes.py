"""Each function's own view of the classes that travel by value.

A runner has one object for such a class, and every pickle that holds the class sets its attributes.
A function is unpickled only once, so it would otherwise run with those of a later pickle.
"""

from __future__ import annotations

from collections.abc import Collection, Container


class ClassAttributes:
    """Keeps the attributes that another pickle replaces, until their function runs again.

    Attributes:
        replaced: By function id, the attributes that each class had while it was that function's.
    """

    def __init__(self) -> None:
        self.replaced: dict[int, dict[type, dict[str, object]]] = {}
        self._owners: dict[type, tuple[int, Collection[str]]] = {}

    def hand_over(self, cls: type, names: Collection[str], function_id: int | None) -> None:
        """These attributes are about to become a function's, or an item's or a shared value's."""
        if cls in self._owners:
            owner, owned = self._owners.pop(cls)
            attributes = {name: value for name, value in vars(cls).items() if name in owned}
            self.replaced.setdefault(owner, {})[cls] = attributes
        if function_id is not None:
            self._owners[cls] = function_id, set(names)

    def restore(self, function_id: int, kept: Container[tuple[object, str]]) -> None:
        """Give a function its attributes back, but for the ``kept`` classes and names."""
        for cls, attributes in self.replaced.pop(function_id).items():
            self.hand_over(cls, attributes, function_id)
            for name, value in attributes.items():
                if vars(cls).get(name, self) is not value and (cls, name) not in kept:
                    setattr(cls, name, value)

    def forget(self, function_id: int) -> None:
        self.replaced.pop(function_id, None)
        self._owners = {cls: each for cls, each in self._owners.items() if each[0] != function_id}
