"""Which item of which map an exception belongs to. The exception itself carries this."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from drmaapool.errors import Error
from drmaapool.pool.failures import copy_error, set_fields
from drmaapool.pool.record.failures import item_fields

# Not `index` or `item`, which the user's own exception may have.
_ATTRIBUTE = "_drmaapool_failure"


@dataclasses.dataclass(frozen=True, eq=False)
class Failure:
    """What `failure_of` tells of an exception.

    Attributes:
        function: The name of the map's function.
        index: The item's position in the map's input. If no item is at fault, as when the map was
            cancelled, this and the other two are ``None``.
        item: The item. After the exception is pickled, one that is not plain data is its ``repr``.
        results: If the exception ended the map, the results that had arrived and that no iterator
            yields, by index. They are not pickled with it.
    """

    function: str | None = None
    index: int | None = None
    item: Any = None
    results: Mapping[int, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # The exception's pickle must stay small, and load where drmaapool is not installed.
        fields = item_fields(self.item)
        item = self.item if fields["literal"] else str(fields["item"])
        return tuple, ((self.function, self.index, item),)


def failure_of(error: object) -> Failure | None:
    """The item that an exception from a map belongs to, and the results so far if it ended the map.

    It is ``None`` for any other value, also for an exception that a function returned.
    """
    found = vars(error).get(_ATTRIBUTE) if issubclass(type(error), BaseException) else None
    return Failure(*found) if isinstance(found, tuple | list) else found


def with_item(error: BaseException, function: str, index: int, item: Any) -> BaseException:
    """The error as that of this item; a copy, if it is already another's."""
    if _ATTRIBUTE in vars(error):
        twin = copy_error(error)
        for name in ("__cause__", "__traceback__"):
            BaseException.__setattr__(twin, name, getattr(error, name))
        error = twin
    set_fields(error, {_ATTRIBUTE: Failure(function, index, item)})
    return error


def caused_by(error: BaseException, cause: BaseException) -> BaseException:
    """Make an error that is raised in another's place belong to the same item."""
    error.__cause__ = cause
    if failure := failure_of(cause):
        set_fields(error, {_ATTRIBUTE: failure})
    return error


def keep_results(error: BaseException, results: Mapping[int, Any]) -> None:
    """Give the error that ends a map the results so far."""
    failure = dataclasses.replace(failure_of(error) or Failure(), results=results)
    set_fields(error, {_ATTRIBUTE: failure})
    if isinstance(error, Error):
        error.results = results


def earlier_failure(item: Any, star: bool) -> BaseException | None:
    """The item if it is an earlier map's failure; with ``star``, also such an argument in it."""
    for value in item if star and isinstance(item, tuple | list) else (item,):
        if issubclass(type(value), BaseException) and _ATTRIBUTE in vars(value):
            return value  # type: ignore[no-any-return]
    return None


def may_hold_failures(items: Any, star: bool) -> bool:
    """False if the input is sure to have no `earlier_failure`. This is quick for a long list."""
    if type(items) not in (tuple, list):
        return type(items) is not range
    kinds = set(map(type, items))
    if star and kinds <= {tuple, list}:
        kinds, star = set(map(type, itertools.chain.from_iterable(items))), False
    suspects = (BaseException, tuple, list) if star else BaseException
    return any(issubclass(kind, suspects) for kind in kinds)
