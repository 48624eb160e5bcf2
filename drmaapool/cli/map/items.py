"""Reading a list of items, however an editor or a spreadsheet has saved it."""

from __future__ import annotations

import codecs
import os
import re
import sys

from drmaapool.errors import ConfigError

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_items(path: str, *, null: bool) -> list[str]:
    """The items of a file, or of standard input if ``path`` is ``-``."""
    if path == "-":
        return parse_items(sys.stdin.buffer.read(), "Standard input", null=null)
    try:
        with open(path, "rb") as file:
            return parse_items(file.read(), path, null=null)
    except OSError as error:
        raise ConfigError(f"Cannot read the items in {path}: {error.strerror}.") from None


def parse_items(data: bytes, source: str, *, null: bool) -> list[str]:
    """One item for each line that is not blank; with ``null``, what lies between zero bytes."""
    if null:
        return [os.fsdecode(item) for item in data.split(b"\0") if item]
    items = []
    # DOS ends a file with Ctrl-Z, and files that were joined have a mark each.
    lines = re.split(r"\r\n|\r|\n", _decode(data, source).removesuffix("\x1a"))
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff")
        item = line.rstrip()
        if (
            item
            and (item != line or _UNDECODED.search(item))
            and os.path.lexists(_as_argument(line))
        ):
            item = line  # Odd, but a file has this very name.
        elif _UNDECODED.search(item):
            raise ConfigError(
                f"{source}, line {number}: {_utf8(item)!r} is not UTF-8. Save the list as UTF-8."
            )
        if item:
            items.append(_as_argument(item))
    return items


def _utf8(item: str) -> bytes:
    return item.encode("utf-8", "surrogateescape")


def _as_argument(item: str) -> str:
    """What reaches the command as UTF-8, even where the locale has another encoding."""
    return os.fsdecode(_utf8(item))


def _decode(data: bytes, source: str) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    encoding = encoding or _unmarked_utf16(data) or "utf-8"
    try:
        text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    except UnicodeDecodeError:
        raise ConfigError(f"{source} is damaged {encoding.upper()}. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(
            f"{source} holds zero bytes, so it is not plain text. If they separate the items, as "
            "from `find -print0`, add --null. Otherwise save it as text, one item on each line."
        )
    return text


def _unmarked_utf16(data: bytes) -> str | None:
    """UTF-16 without a mark shows in its zero bytes: many, and nearly all on one side."""
    even, odd = data[::2].count(0), data[1::2].count(0)
    if len(data) % 2 or max(even, odd) <= len(data) / 4 or min(even, odd) > len(data) / 20:
        return None
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    # Without a line end, these could be items of one letter, with a zero byte after each.
    return encoding if "\n".encode(encoding) in data else None
