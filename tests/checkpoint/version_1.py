"""The map that made version-1.checkpoint, under Python 3.10. Neither file may ever change."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import uuid

LABELS = {"alpha", "beta", "gamma"}


class Colour(enum.Enum):
    RED = 1


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str
    tags: frozenset = frozenset()


class Plain:
    def __init__(self, size):
        self.size = size

    @property
    def double(self):
        return self.size * 2


def helper(width):
    try:
        return [f"{label!s:>{width}}" for label in sorted(LABELS) if label in {"alpha", "beta"}]
    except ValueError:
        return None


def describe(item, width, known=(Colour, Pair, Sample, Plain)):
    return type(item).__name__, isinstance(item, known), helper(width)


FUNCTION = functools.partial(describe, width=6)
ITEMS = [
    *(None, True, 1, 1, -(10**30), 1.5, 2j, "text \xe9", b"bytes", range(3), slice(1, 2)),
    *((1, [2]), {"b": 1, "a": 2}, {"x", "y", "z"}, collections.OrderedDict(b=1, a=2)),
    *(collections.Counter("abb"), collections.deque([1]), collections.defaultdict(list, a=[1])),
    *(
        pathlib.Path("data/a.csv"),
        uuid.UUID(int=7),
        decimal.Decimal("1.5"),
        fractions.Fraction(1, 3),
    ),
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1)),
    *(Colour.RED, Pair(1, 2), Sample("s", frozenset("abc")), Plain(3), helper, len),
]
