"""Reading a list of items from a text file or from standard input."""

from __future__ import annotations

import codecs
import os
import re
import sys
from typing import BinaryIO

from drmaapool.errors import ConfigError

# The encoding that each byte-order mark declares. UTF-32's little-endian one starts with UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_MOST_BYTES = 512 * 1024**2
_MOST_ITEMS = 20_000_000
# Linux passes no longer argument to a program.
_LONGEST_ITEM = 128 * 1024 - 1
_BLOCK = 1024**2
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_items(path: str, *, null: bool) -> list[str]:
    """The items of a file, or of standard input if ``path`` is ``-``."""
    if path == "-":
        return _read(sys.stdin.buffer, "Standard input", null)
    try:
        with open(path, "rb") as file:
            return _read(file, path, null)
    except OSError as error:
        raise ConfigError(f"Cannot read the items in {path}: {error.strerror}.") from None


def _read(file: BinaryIO, source: str, null: bool) -> list[str]:
    blocks, size, count = [], 0, 0
    while block := file.read(_BLOCK):
        blocks.append(block)
        ends = block.count(0) if null else max(block.count(b"\n"), block.count(b"\r"))
        size, count = size + len(block), count + ends
        if size > _MOST_BYTES or count > _MOST_ITEMS:
            raise ConfigError(
                f"{source} holds more than {_MOST_ITEMS:,} items or {_MOST_BYTES // 1024**2} MB, "
                "which is the limit. Split the list, or use `Pool.imap`, which has none."
            )
        if not ends and len(block) == _BLOCK:
            break  # The rest would make no difference: this is already too long for an item.
    items = parse_items(b"".join(blocks), source, null=null)
    for number, item in enumerate(items, 1):
        if len(item) > _LONGEST_ITEM // 4 and len(os.fsencode(item)) > _LONGEST_ITEM:
            raise _too_long(source, number)
    if block:
        raise _too_long(source, len(items) + 1)
    return items


def _too_long(source: str, number: int) -> ConfigError:
    return ConfigError(
        f"{source}: item {number:,} is longer than {_LONGEST_ITEM:,} bytes, which is the limit for "
        "a command's argument. Is this a list of items? Put large data in files, and list those."
    )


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
            item = line  # A file has exactly this name.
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
    """The string that reaches the command as UTF-8, even if the locale has another encoding."""
    return os.fsdecode(_utf8(item))


def _decode(data: bytes, source: str) -> str:
    """Decode as UTF-8, unless a byte-order mark declares otherwise. Nothing is guessed."""
    encoding = next((name for marks, name in _MARKS.items() if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    except UnicodeDecodeError:
        raise ConfigError(f"{source} is damaged {encoding.upper()}. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(
            f"{source} holds zero bytes, so it is neither UTF-8 text nor UTF-16 with a byte-order "
            "mark. If they separate the items, as from `find -print0`, add --null. Otherwise save "
            "it as UTF-8, one item on each line."
        )
    return text
