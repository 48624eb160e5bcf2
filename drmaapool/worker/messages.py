"""What the driver, a job and its runners say to each other.

A message is small. The user's data goes beside it as frames, which only the driver and a runner
look into.
"""

from __future__ import annotations

import pickle
from typing import Literal, NamedTuple

Frame = bytes | bytearray | memoryview

HANDLER = "drmaapool_channel"
"""The scheduler operation that turns a job's connection into its channel."""

PING_SECONDS = 2.0

# Driver to job.


class Welcome(NamedTuple):
    """The answer to a job's first call. With a ``refusal`` the job exits."""

    refusal: str | None = None


class Blob(NamedTuple):
    """A function, or a large input, that batches refer to by ``id``."""

    id: int


class Forget(NamedTuple):
    """No batch will use this blob again."""

    blob: int


class Abort(NamedTuple):
    """Stop this batch, even in the middle of a call."""

    batch: int


class Dismiss(NamedTuple):
    """The job is no longer needed."""


class Batch(NamedTuple):
    """The argument of a batch's dask task."""

    id: int
    slot: int
    size: int
    functions: list[int]
    """Blobs. Only the style ``call``, whose items each name one, has more than one."""
    initializer: int | None
    items: int | list[bytes]
    """The packed items, or the blob that holds them."""
    style: Literal["item", "star", "call"]
    budget: float
    """Seconds after which the items not yet started are handed back."""
    timeout: float | None
    singly: bool
    """Whether each result is packed alone."""
    max_items: int | None
    """How many items a runner runs before it is replaced."""

    @property
    def code(self) -> list[int]:
        """The blobs that a runner needs for it."""
        return self.functions if self.initializer is None else [*self.functions, self.initializer]

    def pack(self) -> bytes:
        """As bytes, which dask passes on without looking for keys in them."""
        return pickle.dumps(tuple(self))

    @classmethod
    def unpack(cls, packed: bytes) -> Batch:
        return cls(*pickle.loads(packed))


# Job to runner.


class Run(NamedTuple):
    """Run the first ``limit`` items of a batch. Its frames follow those of ``blobs``."""

    batch: Batch
    limit: int
    blobs: list[tuple[int, int]]
    """The id and frame count of each function that is new to the runner."""
    forget: list[int]


# Job to driver.


class Ready(NamedTuple):
    """The job's dask workers have registered."""


class Ping(NamedTuple):
    """The job is alive."""


class Leaving(NamedTuple):
    """The job was told to end."""

    signal: str


class Failure(NamedTuple):
    """An exception, in a form that can always be read."""

    pickled: bytes | None
    summary: str
    traceback: str
    out_of_memory: bool = False
    in_initializer: bool = False


class Usage(NamedTuple):
    """What a batch took."""

    seconds: float
    cpu_seconds: float
    peak_memory: int
    loaded: bool
    """Whether the runner met the function for the first time."""


class Results(NamedTuple):
    """The outcomes of a batch's next items. With ``usage``, the batch is over."""

    batch: int
    parts: list[tuple[int, int]]
    """The item count and frame count of each separately packed run of results."""
    failures: dict[int, Failure]
    """By position in this message."""
    usage: Usage | None


class Overdue(NamedTuple):
    """The batch is past its budget. Only its first ``keep`` items can have started."""

    batch: int
    keep: int
    seconds: float


class Returned(NamedTuple):
    """None of the batch ran. ``unreadable`` says why its items could not be unpacked."""

    batch: int
    unreadable: Failure | None = None


class Died(NamedTuple):
    """The runner died, or was killed, in the item at ``position``, or between items."""

    batch: int
    position: int | None
    status: int
    """As ``subprocess`` gives it: negative for a signal."""
    timed_out: bool
