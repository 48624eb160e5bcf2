"""Sizes, times, counts and text, from the user's spelling to plain values and back."""

from __future__ import annotations

import math
import numbers
import os
import re
import shlex
from collections.abc import Mapping
from datetime import timedelta
from fractions import Fraction

from drmaapool.errors import ConfigError
from drmaapool.limits import (
    LONGEST_NAME,
    MOST_AMOUNT,
    MOST_BYTES,
    MOST_COUNT,
    MOST_DAYS,
    check_extent,
)


class Size(int):
    """A number of bytes. Unlike a bare number it is known to be bytes, so options accept it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(format_size(self))

    def __str__(self) -> str:
        # Otherwise f"{size}" would put the repr on a command line.
        return int.__repr__(self)


class Duration(int):
    """A number of seconds. Unlike a bare number it is known to be seconds."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(format_duration(self))

    def __str__(self) -> str:
        return int.__repr__(self)


_NUMBER = r"(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,2})?"
_SIZE = rf"({_NUMBER}) ?(?:([kmgtp])i?b?|b|bytes?)"
_PREFIXES = "kmgtp"
_TERM = rf"({_NUMBER}) ?([a-z]+)"
_CLOCK = r"(?:(\d{1,9})(?:-|:| days?, ))?(\d{1,9}):([0-5]?\d):([0-5]?\d)"
_DAYS_AND_HOURS = r"(\d{1,9})-(\d\d?)(?::([0-5]?\d))?()"
_MOST_SECONDS = MOST_DAYS * 86400
_SECONDS_IN = {
    name: seconds
    for names, seconds in (
        ("ms", Fraction(1, 1000)),
        ("s sec secs second seconds", Fraction(1)),
        ("m min mins minute minutes", Fraction(60)),
        ("h hr hrs hour hours", Fraction(3600)),
        ("d day days", Fraction(86400)),
        ("w week weeks", Fraction(7 * 86400)),
    )
    for name in names.split()
}


def parse_size(value: object, option: str) -> Size:
    """Read a size such as ``"4GB"``. Every unit is binary, as on the batch systems."""
    text = _tidy(value, option)
    if isinstance(value, Size):
        size = value
    elif match := re.fullmatch(_SIZE, text):
        power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
        size = Size(math.ceil(Fraction(match[1]) * 1024**power))
    elif re.fullmatch(_NUMBER, text):
        raise ConfigError(
            f"{option}={value!r} has no unit, and tools disagree on what that means. "
            f'Write "{text}MB", "{text}GB" or, for bytes, "{text}B".'
        )
    else:
        raise ConfigError(f'{option}={value!r} is not a size. Write it like "500MB" or "1.5GB".')
    if size <= 0:
        raise ConfigError(f"{option}={value!r} must be more than zero. Leave it out to ask none.")
    if size > MOST_BYTES:
        raise ConfigError(f"{option}={value!r} is more than the limit, {format_size(MOST_BYTES)}.")
    return size


def parse_duration(value: object, option: str) -> Duration:
    """Read a time such as ``"90min"``, ``"1:30:00"`` or a timedelta, rounding up to seconds."""
    text = _tidy(value, option)
    if not isinstance(value, Duration) and re.fullmatch(_NUMBER, text):
        raise ConfigError(
            f"{option}={value!r} has no unit, and tools disagree on what that means. "
            f'Write "{text}s", "{text}min" or "{text}h".'
        )
    seconds = _seconds(value, option)
    if seconds <= 0:
        raise ConfigError(f"{option}={value!r} must be more than zero.")
    if seconds > _MOST_SECONDS:
        raise _too_long(value, option)
    return Duration(math.ceil(seconds))


def parse_timeout(value: object, option: str) -> float:
    """Read a time, or a plain number of seconds. Zero and infinity are allowed."""
    text = _tidy(value, option)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    elif re.fullmatch(rf"-?{_NUMBER}|inf", text):
        seconds = float(text)
    else:
        seconds = float(_seconds(value, option))
        if seconds > _MOST_SECONDS and not isinstance(value, timedelta):
            raise _too_long(value, option)
    if not seconds >= 0:
        raise ConfigError(f"{option}={value!r} must be zero or more seconds.")
    # `sys.maxsize` and `timedelta.max` are ways to say "never", and would overflow a wait.
    return seconds if seconds <= _MOST_SECONDS else math.inf


def _too_long(value: object, option: str) -> ConfigError:
    return ConfigError(f"{option}={value!r} is more than the limit, {MOST_DAYS:,} days.")


def format_size(size: float) -> str:
    """Spell bytes in the largest unit that fits, rounding up to two decimals."""
    size = math.ceil(size)
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{size:d}B"
    if power > 1 and size * 100 % 1024**power and size % 1024 ** (power - 1) == 0:
        power -= 1  # "1500MB" is what the user wrote; "1.47GB" is not.
    whole, hundredths = divmod(-(-size * 100 // 1024**power), 100)
    number = f"{whole}.{hundredths:02d}".rstrip("0").rstrip(".")
    return f"{number}{_PREFIXES[power - 1].upper()}B"


def format_duration(seconds: float) -> str:
    """Spell seconds like ``"1h30min"``, rounding up to whole seconds."""
    left = math.ceil(seconds)
    if left <= 0:
        return f"{left:d}s"
    text = ""
    for unit in ("d", "h", "min", "s"):
        count, left = divmod(left, int(_SECONDS_IN[unit]))
        if count:
            text += f"{count}{unit}"
    return text


def rough_time(seconds: float) -> str:
    """A time for people to read, rounded to one unit."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _tidy(value: object, option: str) -> str:
    check_extent(value, option, most_text=LONGEST_NAME)
    if isinstance(value, str | numbers.Real):
        return " ".join(str(value).lower().split())
    return ""


def _seconds(value: object, option: str) -> Fraction:
    if isinstance(value, Duration):
        return Fraction(int(value))
    if isinstance(value, timedelta):
        return Fraction(value // timedelta(microseconds=1), 10**6)
    text = _tidy(value, option)
    if match := re.fullmatch(_CLOCK, text) or re.fullmatch(_DAYS_AND_HOURS, text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return Fraction(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    if match := re.fullmatch(r"(\d{1,9}):(\d\d?)", text):
        first, second = int(match[1]), int(match[2])
        raise ConfigError(
            f"{option}={value!r} is ambiguous: some batch systems read hours and minutes, others "
            f'minutes and seconds. Write "{first}h{second}min" or "{first}min{second}s".'
        )
    terms = re.findall(_TERM, text)
    if terms and not re.sub(_TERM, "", text).strip() and all(u in _SECONDS_IN for _, u in terms):
        return sum((Fraction(number) * _SECONDS_IN[unit] for number, unit in terms), Fraction(0))
    raise ConfigError(
        f"{option}={value!r} is not a time. "
        'Write it like "90s", "90min", "2h", "1:30:00" or "2-12:00:00", or give a timedelta.'
    )


def parse_count(value: object, option: str, minimum: int = 1, maximum: int = MOST_COUNT) -> int:
    """A whole number from ``minimum`` to ``maximum``."""
    check_extent(value, option)
    if isinstance(value, str | numbers.Real):
        match = re.fullmatch(r"\+?(\d{1,30})(?:\.0)?", str(value).strip())
        if match and int(match[1]) > maximum:
            raise ConfigError(f"{option}={value!r} is more than the limit, {maximum:,}.")
        if match and int(match[1]) >= minimum:
            return int(match[1])
    raise ConfigError(f"{option}={value!r} must be a whole number, at least {minimum}.")


def parse_count_or_zero(value: object, option: str) -> int:
    """A whole number that may be zero."""
    return parse_count(value, option, minimum=0)


def parse_amount(value: object, option: str) -> int:
    """How many of something one job has."""
    return parse_count(value, option, maximum=MOST_AMOUNT)


def parse_amount_or_zero(value: object, option: str) -> int:
    """As `parse_amount`, for what a job may have none of."""
    return parse_count(value, option, minimum=0, maximum=MOST_AMOUNT)


def parse_text(value: object, option: str) -> str:
    """One line of text. A whole number is taken as its digits, since accounts often are."""
    check_extent(value, option, most_text=LONGEST_NAME)
    if isinstance(value, str | int) and not isinstance(value, bool):
        text = str(value).strip()
        if text.startswith(("\u2018", "\u201c", "\u201e")):
            raise ConfigError(f"{option}={value!r} is in curly quotes. Use straight ones.")
        if text and text.isprintable():
            return text
    raise ConfigError(f"{option}={value!r} must be one line of text, and not empty.")


def parse_path(value: object, option: str) -> str:
    """A path as it was written: it may be one on another machine."""
    return parse_text(os.fsdecode(value) if isinstance(value, os.PathLike) else value, option)


def parse_pairs(value: object, option: str) -> dict[str, str]:
    """A mapping to text, also written as ``"A=1 B=2"`` or ``["A=1", "B=2"]``."""
    if not isinstance(value, Mapping):
        words = (
            split_words(value, option) if isinstance(value, str) else parse_strings(value, option)
        )
        if not all("=" in word for word in words):
            raise ConfigError(f"{option} must be a mapping, or words of the form NAME=value.")
        value = dict(word.split("=", 1) for word in words)
    pairs = {}
    for name, item in value.items():
        if isinstance(item, os.PathLike):
            item = os.fsdecode(item)
        if not isinstance(item, str | numbers.Real) or "\0" in str(item):
            raise ConfigError(f"{option}[{name!r}] must be text or a number, not {item!r}.")
        pairs[str(name)] = str(item)
    return pairs


class Words(tuple[str, ...]):
    """Submit options that have been split, and so must not be split again."""

    __slots__ = ()


def parse_words(value: object, option: str) -> Words:
    """Submit options, split as a shell would split them.

    In a list, a string that is not an option and follows a lone long option is that
    option's value, and stays whole: ``["--comment", "two words"]``.
    """
    if isinstance(value, Words):
        return value
    words: list[str] = []
    for text in parse_strings(value, option):
        awaits_value = bool(words) and re.fullmatch(r"--[\w-]+", words[-1])
        if awaits_value and not text.lstrip().startswith(("-", "'", '"')):
            words.append(text)
        else:
            words += split_words(text, option)
    if words and not words[0].startswith("-"):
        raise ConfigError(
            f"{option}={value!r} must start with an option of the submit command, like "
            '"--exclusive". Leave out the command itself, and any prefix that starts with "#".'
        )
    return Words(words)


def parse_lines(value: object, option: str) -> tuple[str, ...]:
    """Lines of shell code."""
    return tuple(
        line
        for text in parse_strings(value, option)
        for line in re.split(r"\r?\n", text.rstrip("\r\n"))
    )


def parse_variables(value: object, option: str) -> dict[str, str]:
    """Environment variables, by names that a shell can export."""
    variables = parse_pairs(value, option)
    for name in variables:
        if not (name.isascii() and name.isidentifier()):
            raise ConfigError(
                f"{option}: {name!r} is not a variable's name. "
                "Use letters, digits and underscores, and no digit first."
            )
    return variables


def parse_strings(value: object, option: str) -> list[str]:
    """A string, or a list of them."""
    parts = value if isinstance(value, list | tuple) else [value]
    for part in parts:
        if not isinstance(part, str | int) or isinstance(part, bool) or "\0" in str(part):
            in_list = isinstance(part, Mapping) and parts is value
            raise ConfigError(
                f"{option} must be a string or a list of strings, not {part!r}."
                + (' In YAML, put quotes around a line that holds ": ".' if in_list else "")
            )
    return [str(part) for part in parts]


def split_words(text: str, option: str) -> list[str]:
    """Split text as a shell would."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"{option}={text!r} cannot be split into words: {error}.") from None
