"""What stands for the item, or for a part of its path, in a command or in a file's name."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

SLOT = "\0"
"""With a digit after it, marks the place of that one of `PARTS`. No argument can hold it."""


def _without_extension(path: str) -> str:
    return re.sub(r"\.[^/.]*\Z", "", path)


def _folder(path: str) -> str:
    return os.path.dirname(path.rstrip("/") or path) or "."


PARTS: dict[str, Callable[[str], str]] = {
    "{}": str,
    "{.}": _without_extension,
    "{/}": os.path.basename,
    "{//}": _folder,
    "{/.}": lambda path: _without_extension(os.path.basename(path)),
}
"""The item, and then the parts of it that GNU parallel has names for."""

SLOTS = [f"{SLOT}{number}" for number in range(len(PARTS))]
WHOLE = SLOTS[0]

_PART_OF = dict(zip(SLOTS, PARTS.values(), strict=True))
_ANY_SLOT = re.compile(f"{SLOT}.")


def mark(text: str, placeholder: str, *, parts: bool) -> str:
    """Put slots in place of the item's placeholder, and with ``parts`` in place of the others."""
    slots = dict(zip([*PARTS][1:], SLOTS[1:], strict=True)) if parts else {}
    slots[placeholder] = WHOLE
    pattern = "|".join(map(re.escape, sorted(slots, key=len, reverse=True)))
    return re.sub(pattern, lambda found: slots[found[0]], text)


def slots_in(marked: str) -> frozenset[str]:
    return frozenset(_ANY_SLOT.findall(marked))


def fill(marked: str, item: str) -> str:
    if SLOT not in marked:
        return marked
    return _ANY_SLOT.sub(lambda found: _PART_OF[found[0]](item), marked)


def variable_of(slot: str) -> str:
    """The variable through which shell code gets what stands in this slot."""
    return "drmaapool_item" + ("" if slot == WHOLE else slot[1:])
