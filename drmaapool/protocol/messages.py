"""What the driver, the relay, a job and its runners say to each other.

A message is small. The user's data goes beside it as frames, which only the driver and a runner
look into.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

Frame = bytes | bytearray | memoryview

Style = Literal["item", "star", "call"]
"""Whether an item is the argument, the arguments, or a call that names its function."""

HANDLER = "drmaapool_channel"
"""The scheduler operation that turns a connection into a channel."""

# Driver to job.


class Function(NamedTuple):
    """A pickled function or value, in the frames. The relay keeps it for the jobs."""

    id: int


class Forget(NamedTuple):
    """No batch will use this function again."""

    function: int


class Batch(NamedTuple):
    """Items for a worker, in the frames.

    Attributes:
        functions: Only the style ``call``, whose items each name one, has more than one.
        modules: The snapshot of the user's modules, which travels as a function does.
        shipped: What the option `ship` names, which does so too.
        budget: The seconds after which the items not yet started are handed back.
        most_bytes: The size of the results after which they are handed back too.
        timeout: The time limit of each item.
        chunksize: After so many items at the latest, their results leave the runner.
        singly: Whether each item notes its position and has its result pickled alone.
        max_items: How many items a runner runs before it is replaced.
        confirm: Whether the job answers with `Received`.
        series: The same for all batches of one map, or of single calls that overlap in time.
        show_output: Whether the driver wants all that is printed, or only warnings and errors.
        output_bytes: The size of the worker's allowance for that.
        driver_streams: What the driver's own output goes to, if a worker's may go there too.
        shared: The values of ``put`` that it refers to, which travel as functions do.
    """

    id: int
    worker: int
    size: int
    functions: list[int]
    initializer: int | None
    modules: int | None
    style: Style
    budget: float
    most_bytes: int
    timeout: float | None
    chunksize: int | None
    singly: bool
    max_items: int | None
    confirm: bool
    series: float
    show_output: bool
    output_bytes: int
    driver_streams: tuple[str, ...]
    shared: tuple[int, ...] = ()
    shipped: int | None = None

    @property
    def code(self) -> list[int]:
        """All that a job must have been sent for it."""
        single = filter(None, (self.initializer, self.modules, self.shipped))
        return [*self.functions, *single, *self.shared]


class Abort(NamedTuple):
    """Stop this batch, even in the middle of a call."""

    batch: int
    worker: int


class EndShift(NamedTuple):
    """Let this shift's dask task return."""

    shift: int


class Walltime(NamedTuple):
    """The job's time limit, if it has one. It counts from the job's start, so needs no clock."""

    seconds: float | None


class Dismiss(NamedTuple):
    """The channel is no longer needed. A job that gets this ends."""


# Job to runner.


class RunBatch(NamedTuple):
    """Run the first ``limit`` items of a batch. Its frames follow those of ``new``.

    Attributes:
        new: The id and frame count of each function that is new to the runner.
    """

    batch: Batch
    limit: int
    new: list[tuple[int, int]]
    forget: list[int]


class UseShipped(NamedTuple):
    """Where to find what `ship` names: the fields of a `Placement`. It has no answer."""

    placement: tuple[Any, ...]


class UseModules(NamedTuple):
    """Import from the snapshot in the frames. The answer is false if other code is loaded."""


class AddValue(NamedTuple):
    """Keep the value of ``put`` that is in the frames.

    With ``in_file`` they lack its block. The runner then answers, and is passed a descriptor.
    """

    id: int
    in_file: bool


class DropValues(NamedTuple):
    """Free these values of ``put``, and these functions, which may hold them."""

    values: list[int]
    functions: list[int]


# Job to driver.


class Ready(NamedTuple):
    """The job's dask workers have registered. It is said once on each connection."""


class Leaving(NamedTuple):
    """The job was told to end."""

    signal: str


class ShiftStarted(NamedTuple):
    """dask has started a shift, whose worker now asks for a batch.

    It asks for the next with the message that ends each batch.
    """

    shift: int
    worker: int


class TasksWaiting(NamedTuple):
    """So many dask tasks wait for a thread of this dask worker."""

    tasks: int


class DriverSilent(NamedTuple):
    """The driver is stopped or stuck, so it will not end the shifts that others wait behind."""


class Received(NamedTuple):
    """A batch's items have arrived, and take no more of the driver's memory."""

    batch: int


class Failure(NamedTuple):
    """An exception, in a form that can always be read, and the end of the call's output."""

    pickled: bytes | None
    summary: str
    traceback: str
    out_of_memory: bool = False
    in_initializer: bool = False
    output: str = ""
    requeue: bool = False


Line = tuple[int, int, str, int]
"""A number for the call that wrote it, its stream (1 or 2), its text, and a key.

Only a warning or a logged error has a key other than 0. Its text may be several lines.
"""


class Printed(NamedTuple):
    """What a batch's calls have written. It comes before their results.

    Attributes:
        cut: Whether some was left out.
        logged: Whether the job's log has it too.
    """

    batch: int
    lines: list[Line]
    cut: bool
    logged: bool


SLOWEST_KEPT = 10


class Usage(NamedTuple):
    """What a batch took.

    Attributes:
        peak_memory: The most bytes that the runner or a child has held, in earlier batches too.
        slowest: The seconds and the position of each of its slowest calls, up to `SLOWEST_KEPT`.
    """

    seconds: float
    cpu_seconds: float
    peak_memory: int
    slowest: tuple[tuple[float, int], ...] = ()


Part = tuple[int, int, int]
"""A pickled list of results: how many they are, the pickle's size, and how many frames it has."""


class Results(NamedTuple):
    """The outcomes of a batch's next items. With ``usage``, the batch is over.

    Attributes:
        parts: Their pickles, which stand one after another in the first frame.
        failures: By position in the batch.
    """

    batch: int
    parts: list[Part]
    failures: dict[int, Failure]
    usage: Usage | None


class Overdue(NamedTuple):
    """The batch is past its budget. Only its first ``keep`` items can have started.

    Attributes:
        seconds: For how long the running item has run.
        exact: Whether only the last of those can still be running.
    """

    batch: int
    keep: int
    seconds: float
    exact: bool = True


class Returned(NamedTuple):
    """The rest of the batch did not run. ``unreadable`` says why it could not be unpickled."""

    batch: int
    unreadable: Failure | None = None


class Died(NamedTuple):
    """The runner died, or was killed, in the item at ``position``, or between items.

    Attributes:
        status: As ``subprocess`` gives it: negative for a signal.
        output: The end of that item's output.
        signal: That signal's name. macOS and Linux number some signals differently.
    """

    batch: int
    position: int | None
    status: int
    timed_out: bool
    output: str = ""
    signal: str = ""


# Between the driver and a relay in another process.


class ForJob(NamedTuple):
    """A message to or from one job."""

    job: str
    message: object
