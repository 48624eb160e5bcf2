"""Sizes and times, from the user's spelling to bytes and seconds and back."""

from __future__ import annotations

import math
import numbers
import re
from datetime import timedelta
from fractions import Fraction

from drmaapool.errors import ConfigError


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
    text = _tidy(value)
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
    return size


def parse_duration(value: object, option: str) -> Duration:
    """Read a time such as ``"90min"``, ``"1:30:00"`` or a timedelta, rounding up to seconds."""
    text = _tidy(value)
    if not isinstance(value, Duration) and re.fullmatch(_NUMBER, text):
        raise ConfigError(
            f"{option}={value!r} has no unit, and tools disagree on what that means. "
            f'Write "{text}s", "{text}min" or "{text}h".'
        )
    seconds = _seconds(value, option)
    if seconds <= 0:
        raise ConfigError(f"{option}={value!r} must be more than zero.")
    return Duration(math.ceil(seconds))


def parse_timeout(value: object, option: str) -> float:
    """Read a time, or a plain number of seconds. Zero and infinity are allowed."""
    text = _tidy(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    elif re.fullmatch(rf"-?{_NUMBER}|inf", text):
        seconds = float(text)
    else:
        seconds = float(_seconds(value, option))
    if not seconds >= 0:
        raise ConfigError(f"{option}={value!r} must be zero or more seconds.")
    return seconds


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


def _tidy(value: object) -> str:
    if isinstance(value, str | numbers.Real):
        return " ".join(str(value).lower().split())
    return ""


def _seconds(value: object, option: str) -> Fraction:
    if isinstance(value, Duration):
        return Fraction(int(value))
    if isinstance(value, timedelta):
        return Fraction(value // timedelta(microseconds=1), 10**6)
    text = _tidy(value)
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
