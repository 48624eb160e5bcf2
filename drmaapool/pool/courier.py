"""Sending a batch: a dask task, with its functions and any large input over the job's channel."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from distributed import Client

from drmaapool.cluster.hub import Hub
from drmaapool.errors import Error
from drmaapool.pool.seats import Flight, Post
from drmaapool.pool.work import PackedFunction, Work
from drmaapool.worker.crew import run_batch
from drmaapool.worker.messages import Abort, Batch, Blob, Forget, Frame
from drmaapool.worker.packing import LARGE_FRAME

_SPARE_FUNCTIONS = 16
_SPARE_BYTES = 64 * 1024**2
# How fast a function gets into a runner, the seconds for which that is not worth a thought, and
# for how many such transfers the first job has a map to itself.
_BYTES_PER_SECOND = 200e6
_NEGLIGIBLE = 0.02
_HEAD_START = 3


class Courier:
    """Keeps track of which job holds which function, so that each travels once."""

    def __init__(
        self, client: Client, hub: Hub, initializer: PackedFunction | None, max_items: int | None
    ) -> None:
        self.client = client
        self.hub = hub
        self._initializer = initializer
        self._max_items = max_items
        self._ids = itertools.count(1)
        self._blobs: dict[PackedFunction, int] = {}
        self._ending: deque[Any] = deque()

    def send(
        self, flight: Flight, functions: list[PackedFunction], items: list[Frame], budget: float
    ) -> None:
        post, work = flight.seat.post, flight.work
        flight.blobs = [self._share(function, post) for function in functions]
        cargo: int | list[bytes]
        if len(items) == 1 and len(items[0]) < LARGE_FRAME:
            cargo = [bytes(items[0])]
        else:
            cargo = next(self._ids)
            self.hub.send(post.id, Blob(cargo), items)
        batch = Batch(
            id=flight.id,
            slot=flight.seat.index,
            size=len(flight.span),
            functions=flight.blobs,
            initializer=self._share(self._initializer, post) if self._initializer else None,
            items=cargo,
            style=work.style,
            budget=budget,
            timeout=work.settings.timeout,
            singly=flight.span.history.singly,
            max_items=self._max_items,
        )
        key = f"{work.tally.label.strip('<>')}-{flight.id}"
        flight.task = self.client.submit(run_batch, batch.pack(), key=key, workers=[post.id])

    def better_left(self, work: Work, post: Post, posts: Iterable[Post], now: float) -> bool:
        """Whether the jobs that hold a large function may be done before this one could have it."""
        function = work.function
        if function is None or (blob := self._blobs.get(function)) is None or blob in post.blobs:
            return False
        transfer = len(function[1]) / _BYTES_PER_SECOND
        if transfer < _NEGLIGIBLE or now - work.tally.began > _HEAD_START * transfer:
            return False
        if (work.sizer.seconds or 0) * len(work.backlogs[post.shape]) > transfer:
            return False
        return any(blob in other.blobs and other.shape == post.shape for other in posts)

    def abort(self, flight: Flight) -> None:
        flight.aborted = True
        self.hub.send(flight.seat.post.id, Abort(flight.id))

    def landed(self, flight: Flight) -> None:
        # Dropping the future now would cancel a task that is about to end by itself.
        self._ending.append(flight.task)

    def check(self, flights: Iterable[Flight]) -> None:
        """Give up any job whose dask task was lost, since no word of that batch will come."""
        if self.client.status != "running":
            raise Error("The pool's dask client or cluster was closed.")
        for flight in flights:
            if flight.task.status in ("error", "cancelled"):
                self.hub.hang_up(flight.seat.post.id, "lost a batch's dask task")

    def tidy(self, posts: Collection[Post], flights: Iterable[Flight], works: int) -> None:
        """Drop the tasks that have ended, and functions that have not been used for long."""
        while self._ending and (self._ending[0].done() or len(self._ending) > 1000):
            self._ending.popleft()
        needed = {blob for flight in flights for blob in flight.blobs}
        held = 0
        # An initializer is used with every batch, and so is among the latest.
        latest = works + 1
        for age, (function, blob) in enumerate(reversed(list(self._blobs.items()))):
            held += len(function[1]) if age >= latest else 0
            spare = age < latest + _SPARE_FUNCTIONS and held <= _SPARE_BYTES
            if not spare and blob not in needed and function is not self._initializer:
                del self._blobs[function]
                for post in posts:
                    if blob in post.blobs:
                        post.blobs.remove(blob)
                        self.hub.send(post.id, Forget(blob))

    def _share(self, function: PackedFunction, post: Post) -> int:
        blob = self._blobs[function] = self._blobs.pop(function, 0) or next(self._ids)
        if blob not in post.blobs:
            post.blobs.add(blob)
            self.hub.send(post.id, Blob(blob), function)
        return blob
