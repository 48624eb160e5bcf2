"""Amounts and options as batch systems write them. Rounding is always up."""

from __future__ import annotations

import os
import pwd
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from drmaapool.backends.values import JobRequest
from drmaapool.errors import ConfigError

MEBIBYTE = 1024**2

Option = tuple[str, ...]
"""A flag and the words that belong to it."""


def divide_up(amount: int, parts: int) -> int:
    return -(-amount // parts)


def mebibytes(size: int) -> int:
    return divide_up(size, MEBIBYTE)


def clock(seconds: int) -> str:
    """Spell a time as ``HH:MM:SS``, with as many hours as it takes."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def read_clock(text: str) -> int | None:
    """Read ``[[[D:]HH:]MM:]SS``, or ``D-HH:MM:SS``."""
    if not re.fullmatch(r"(\d+[-:])?(\d+:){0,2}\d+", text.strip()):
        return None
    fields = reversed(re.split("[-:]", text.strip()))
    return sum(int(n) * unit for n, unit in zip(fields, (1, 60, 3600, 86400), strict=False))


def ranks_per_node(request: JobRequest) -> int | None:
    """How many ranks each node takes: 1 for an ordinary job, ``None`` if any spread will do."""
    if request.nodes:
        return divide_up(request.ranks or request.nodes, request.nodes)
    return 1 if (request.ranks or 1) == 1 else None


def total_ranks(request: JobRequest) -> int:
    """How many ranks a job has room for, when every node is granted the same."""
    count, each = layout(request)
    return count * each


def layout(request: JobRequest) -> tuple[int, int]:
    """How many equal parts a job has, each within one node, and the ranks in each."""
    per_node = ranks_per_node(request)
    return (request.nodes or 1, per_node) if per_node else (request.ranks or 1, 1)


def with_address_space(request: JobRequest) -> JobRequest:
    """The request for a site whose limit on memory counts what is only reserved."""
    if not request.memory:
        return request
    return replace(request, memory=request.memory + request.address_space, address_space=0)


def group_options(native: Sequence[str], reserved: str, joined: str = "") -> list[Option]:
    """Group the user's words by flag, and refuse an option that ``reserved`` matches whole.

    A word that begins as ``joined`` does is a one-letter flag and its value, as in ``-lmem=1gb``.
    """
    options: list[Option] = []
    for word in native:
        if joined and re.match(joined, word):
            options.append((word[:2], word[2:]))
        elif re.match(r"-\D", word):
            options.append((word,))
        elif options:
            options[-1] += (word,)
        else:
            raise ConfigError(f"native= must start with an option such as -l, not with {word!r}.")
    for text in map(" ".join, options):
        if re.fullmatch(f"(?:{reserved})(?:[ =].*)?", text, re.DOTALL):
            raise ConfigError(
                f"native= holds {text!r}, with which drmaapool could not keep track of its "
                "jobs. Leave it out."
            )
    return options


def words(options: Iterable[Option]) -> list[str]:
    return [word for option in options for word in option]


def join_plain(parts: Sequence[str]) -> str | None:
    """Join words for a libdrmaa, or return ``None`` if one needs quoting, which none can read."""
    plain = all(re.fullmatch(r"[!#-&(-\[\]-~]+", part) for part in parts)
    return " ".join(parts) if plain else None


def is_shell_safe(path: str) -> bool:
    return re.fullmatch(r"[\w/.+@%:,=-]+", path, re.ASCII) is not None


def user_name() -> str:
    """This user as the batch system knows them, whatever ``USER`` says."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return os.environ.get("USER") or str(os.getuid())


def plain_name(name: str, limit: int) -> str:
    """A job name that starts with a letter and holds only letters, digits and ``_.-``."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    return (name if name[:1].isalpha() else f"j{name}")[:limit]


def script_tag(script: str) -> str:
    """A word that marks one submission, for systems that do not record the script's path."""
    import hashlib  # It loads OpenSSL, which a job that only wants job_info() can do without.

    return "drmaapool-" + hashlib.sha256(script.encode(errors="replace")).hexdigest()[:16]
