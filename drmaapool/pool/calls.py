"""A pool's single calls, from ``apply_async`` or ``submit``, as one unending piece of work."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from drmaapool.errors import Error
from drmaapool.needs import Resources
from drmaapool.pool.callbacks import Callbacks
from drmaapool.pool.maps import Route
from drmaapool.pool.spans import Span
from drmaapool.pool.work import PackedFunction, Settings, Tally, Work, label_of

Call = tuple[Callable[..., Any], Iterable[Any], Mapping[str, Any]]


class Handle(Protocol):
    """What the caller holds."""

    def _settle(self, value: Any, error: BaseException | None) -> None: ...

    def _abandon(self) -> None: ...


def _identity(function: object) -> object:
    """What is the same for two calls of one function, though each made its own bound method."""
    if hasattr(function, "__self__") and hasattr(function, "__func__"):
        return id(function.__self__), id(function.__func__)
    return id(function)


class CallWork(Work):
    """Calls of any functions, batched in the order that they were made."""

    style = "call"

    def __init__(
        self,
        settings: Settings,
        pack: Callable[[object], PackedFunction],
        callbacks: Callbacks | None,
        wake: Callable[[], None],
    ) -> None:
        """With ``callbacks``, handles are settled in its thread and not the engine's."""
        super().__init__("calls", settings)
        self._pack = pack
        self._callbacks = callbacks
        self._wake = wake
        self._lock = threading.Lock()
        self._count = 0
        self._fresh: list[tuple[Route, int, Call]] = []
        self._handles: dict[int, Handle] = {}
        self._sent: set[int] = set()
        self._stopped: set[int] = set()
        self._packed: dict[object, tuple[object, int, PackedFunction]] = {}

    @property
    def idle(self) -> bool:
        return not self._handles and not self._fresh

    def add(self, call: Call, route: Route, handle: Handle) -> int:
        """Queue a call, from any thread, and return its number."""
        with self._lock:
            if self.over:
                raise ValueError("Pool not running")
            index = self._count
            self._count += 1
            self._handles[index] = handle
            self._fresh.append((route, index, call))
            first = len(self._fresh) == 1
        if first:
            self._wake()
        return index

    def is_sent(self, index: int) -> bool:
        return index in self._sent

    def cancel(self, index: int, *, even_running: bool) -> bool:
        """Give up a call, from any thread. Return whether that was still possible."""
        with self._lock:
            if index not in self._handles or (index in self._sent and not even_running):
                return False
            handle = self._handles.pop(index)
            self._stopped.add(index)
        handle._abandon()
        self._wake()
        return True

    def cancel_waiting(self) -> None:
        for index in list(self._handles):
            self.cancel(index, even_running=False)

    def collect(self, workers: int, starving: bool) -> None:
        with self._lock:
            fresh, self._fresh = self._fresh, []
            first = fresh[0][1] if fresh else self._count
            if not self._sent and all(index >= first for index in self._handles):
                # All earlier calls are settled; only cancelled ones can still be queued.
                self.backlogs.clear()
                self._stopped.clear()
                self._packed.clear()
                if fresh:
                    self.tally = Tally(label_of(fresh[0][2][0]), total=0)
        self.tally.total = (self.tally.total or 0) + len(fresh)
        for (shape, history), run in itertools.groupby(fresh, operator.itemgetter(0)):
            _, indices, calls = zip(*run, strict=True)
            self.backlogs[shape].add(Span(range(indices[0], indices[-1] + 1), calls, history))

    def claim(self, span: Span) -> Span:
        with self._lock:
            wanted = [at for at, index in enumerate(span.indices) if index in self._handles]
            if len(wanted) < len(span):
                self.tally.done += len(span) - len(wanted)
                self._stopped.difference_update(span.indices)
                span = span.pick(wanted)
            self._sent.update(span.indices)
        return span

    def put_back(self, shape: Resources, span: Span) -> None:
        with self._lock:
            self._sent.difference_update(span.indices)
        super().put_back(shape, span)

    def cargo(self, span: Span) -> tuple[list[PackedFunction], Sequence[Any]]:
        numbers: dict[object, int] = {}
        packed: dict[object, tuple[object, int, PackedFunction]] = {}
        items = []
        last, number = None, 0
        for function, args, kwargs in span.items:
            if function is not last:
                last, key = function, _identity(function)
                number = numbers.setdefault(key, len(numbers))
                if key not in packed:
                    # A pickle serves only calls made before it: the function may change after.
                    known = self._packed.get(key)
                    if known is None or known[1] <= max(span.indices):
                        known = function, self._count, self._pack(function)
                    packed[key] = known
            items.append((number, args, kwargs))
        self._packed = packed
        return [entry[2] for entry in packed.values()], items

    def item(self, span: Span, position: int) -> Any:
        return span.items[position][1]

    def unwanted(self, span: Span) -> bool:
        return self.over or (bool(self._stopped) and not self._stopped.isdisjoint(span.indices))

    def deliver(self, indices: Sequence[int], values: list[Any]) -> None:
        self._resolve(indices, values, None)

    def fail(self, index: int, error: BaseException) -> None:
        self.tally.failed += 1
        self._resolve([index], [None], error)

    def stop(self, error: Error) -> None:
        with self._lock:
            self.over = True
            indices = list(self._handles)
        self._resolve(indices, [None] * len(indices), error)

    def _resolve(
        self, indices: Sequence[int], values: list[Any], error: BaseException | None
    ) -> None:
        with self._lock:
            handles = [self._handles.pop(index, None) for index in indices]
            self._sent.difference_update(indices)
        self.tally.done += len(handles)
        settle = functools.partial(_settle_all, handles, values, error)
        if self._callbacks is None:
            settle()
        else:
            self._callbacks.run(settle)


def _settle_all(
    handles: list[Handle | None], values: list[Any], error: BaseException | None
) -> None:
    for handle, value in zip(handles, values, strict=True):
        if handle is not None:
            handle._settle(value, error)
