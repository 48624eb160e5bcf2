"""What the dispatcher asks of a site, and what every real site does alike."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from drmaapool.config.options import Options
from drmaapool.display import StatusSource
from drmaapool.errors import Error
from drmaapool.jobs.events import JobJoined
from drmaapool.jobs.hosts import HostPolicy
from drmaapool.jobs.job import Job
from drmaapool.jobs.logs import Log
from drmaapool.jobs.requests import Request
from drmaapool.jobs.scaling import JobLoad, Need, Reason
from drmaapool.needs import Resources
from drmaapool.protocol.functions import PackedFunction
from drmaapool.protocol.messages import Forget, Frame, Function
from drmaapool.sites.events import Listener
from drmaapool.sites.shapes import ShapeFinder, Shapes
from drmaapool.status import Status

if TYPE_CHECKING:
    from drmaapool.sites.shift_tasks import ShiftTasks

Outgoing = list[tuple[str | None, object, Sequence[Frame]]]


class SiteOwner(Protocol):
    """What a pool's ``cluster`` needs of the pool's engine."""

    ceiling: int

    def set_bounds(self, floor: int, ceiling: int) -> None: ...

    def status(self) -> Status: ...

    def status_source(self, kind: str) -> StatusSource: ...


class PrivateFolder(Protocol):
    """Through this, `drmaapool jobs`, ``resize`` and ``stop`` reach a pool."""

    def write(self, name: str, content: str) -> object: ...

    def take_requests(self) -> list[Request]: ...


class Placement(Protocol):
    """What only a site that stands for several knows of where a shift can start."""

    def free(self, shape: Resources, without: int | None = None) -> int:
        """How many more shifts can start, if the one with the id ``without`` has ended."""

    def waits_its_turn(self, shift: int) -> bool:
        """True if a pending shift is on a shared cluster, and no other site has room for it."""


class BaseSite(Protocol):
    """One place where workers come from. No method waits for a file or the network.

    Attributes:
        shared: Whether its workers also run other people's tasks.
        shape: What the pool's options alone ask for.
        capacity: The CPUs and memory of the machine, if all jobs run on this one.
    """

    shared: bool
    shape: Resources
    capacity: tuple[int, int] | None
    placement: Placement | None = None
    hosts: HostPolicy
    log: Log

    def room(self, job: JobJoined, shape: Resources) -> int:
        """How many shifts of this shape dask can run in the job at once."""

    def send(
        self,
        job_id: str,
        message: object,
        frames: Sequence[Frame] = (),
        functions: Sequence[PackedFunction] = (),
    ) -> None:
        """Send a message to a job, after the functions that it refers to."""

    def submit_shifts(self, ids: list[int], label: str, shape: Resources, urgent: bool) -> None:
        """Give dask shifts to place. Each is answered by a `ShiftOver`, unless it is withdrawn."""

    def withdraw_shift(self, shift_id: int) -> None: ...

    def scale(
        self, needs: Mapping[Resources, Need], ceiling: int, loads: Mapping[str, JobLoad]
    ) -> dict[str, Reason]:
        """Ask for workers. Return the jobs that should go."""

    def dismiss(self, job_id: str, reason: str) -> None: ...

    def errors(self) -> dict[Resources, Error]:
        """The shapes of which no worker can be had."""

    def start_over(self, shape: Resources) -> None:
        """Forget the error of this shape."""


class DaskSite(BaseSite):
    """A site with a real scheduler. What it is asked waits for `flush`, and goes to dask's loop.

    Attributes:
        name: The pool's name, which its folders and its record have.
        listener: Set it before asking for anything.
        needs: What a call needs here, unless its function or its map says otherwise.
        threads: How many calls a shared cluster has room for.
        usual_size: The pool's ceiling, if the user gives none.
        fills_node: Whether a job of its own shape is a whole node, whose size is not known yet.
        folder: The private folder if there is one.
        shares_files: Whether the driver is taken to see the workers' files.
        workdir: Where the driver finds the workers' relative paths, if that is known.
        unrounded: Gives the least that will do for a shape that was refused, if that is less.
            `shape_finder` sets it, and any thread may call it.
    """

    name: str
    listener: Listener
    needs: Resources
    usual_size: int
    threads = 0
    fills_node = False
    folder: PrivateFolder | None = None
    shares_files = False
    workdir: str | None = None
    _tasks: ShiftTasks | None = None

    def __init__(self) -> None:
        self.unrounded: Callable[[Resources], Resources | None] = lambda shape: None
        self._outgoing: Outgoing = []
        self._actions: list[Callable[[ShiftTasks], object]] = []
        self._stored: set[int] = set()
        self._unused: deque[int] = deque()

    def send(
        self,
        job_id: str,
        message: object,
        frames: Sequence[Frame] = (),
        functions: Sequence[PackedFunction] = (),
    ) -> None:
        for function in functions:
            if function.id not in self._stored:
                self._stored.add(function.id)
                self._outgoing.append((None, Function(function.id), function.frames))
                weakref.finalize(function, self._unused.append, function.id).atexit = False
        self._outgoing.append((job_id, message, frames))

    def submit_shifts(self, ids: list[int], label: str, shape: Resources, urgent: bool) -> None:
        resources = self._dask_resources(shape)
        self._actions.append(lambda tasks: tasks.submit(ids, label, shape, resources, urgent))

    def withdraw_shift(self, shift_id: int) -> None:
        self._actions.append(lambda tasks: tasks.withdraw(shift_id))

    def flush(self) -> None:
        """Carry out what was asked since the last time, once the scheduler runs."""
        while self._unused:
            self._stored.remove(function := self._unused.popleft())
            self._outgoing.append((None, Forget(function), ()))
        if self._tasks is not None and (self._outgoing or self._actions):
            outgoing, actions, self._outgoing, self._actions = self._outgoing, self._actions, [], []
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._tasks.loop.call_soon_threadsafe(
                    self._carry_out, self._tasks, outgoing, actions
                )

    def _carry_out(
        self, tasks: ShiftTasks, outgoing: Outgoing, actions: list[Callable[[ShiftTasks], object]]
    ) -> None:
        for job_id, message, frames in outgoing:
            self._pass_on(job_id, message, frames)
        for action in actions:
            action(tasks)

    def _dask_resources(self, shape: Resources) -> dict[str, float]:
        raise NotImplementedError

    def _pass_on(self, job_id: str | None, message: object, frames: Sequence[Frame]) -> None:
        """Give a message to the relay. Called on dask's loop."""
        raise NotImplementedError

    def start(self, owner: SiteOwner | None = None) -> None:
        """Get ready for jobs to connect. Called once, in the user's thread, and may wait.

        A pool calls it at its first work, or at once if the site is `shared`.
        """

    def dask_cluster(self) -> Any:
        """What the pool's ``cluster`` is, once the site has started. ``None`` if there is none."""
        return None

    def status(self, *, brief: bool = False) -> Status:
        """The site's part of the pool's status. With ``brief``, single jobs are left out."""
        raise NotImplementedError

    def shape_finder(self, options: Options) -> ShapeFinder:
        """Called once. Any thread may call the result, which raises `ConfigError`."""
        shapes = Shapes(self.shape)
        self.unrounded = shapes.unrounded

        def find(declared: Resources | None, asked: Resources | None, exact: bool) -> Resources:
            shape = shapes.for_call(self.needs, options.walltime, declared, asked, exact)
            self.check_shape(shape)
            return shape

        return find

    def check_shape(self, shape: Resources) -> None:
        """Raise `ConfigError` if no worker here could have this shape."""

    def describe(self) -> str:
        """Where the workers run, in a word or two."""
        raise NotImplementedError

    def summary(self) -> str:
        """How many jobs or workers there are, and why work waits."""
        raise NotImplementedError

    def jobs(self) -> list[Job]:
        return []

    def keep_logs(self) -> None:
        """Something has failed, so the logs should outlast the pool."""

    def quote_log(self, job_id: str) -> str:
        """A sentence that quotes the end of a job's log. It may wait for the file."""
        raise NotImplementedError

    def locate_log(self, job_id: str) -> str:
        """Where all of a job's output is."""
        raise NotImplementedError

    def close(self) -> None:
        """End all that the site has started, and wait for that."""
        raise NotImplementedError
