"""Watching the futures in a call's arguments, until the call can run or never will."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from drmaapool.dispatch.sizing import HELD_BYTES
from drmaapool.pool.calls import CallWork, Skipped
from drmaapool.pool.failures import copy_error, set_fields
from drmaapool.protocol.snapshots import ItemSnapshot, Snapshots
from drmaapool.system.internals import call_before_result_is_seen

_NOTE = "This call did not run, because a future in its arguments failed."


class AwaitedFutures:
    """Releases or skips each waiting call, in the thread that ends its futures.

    A future keeps its callbacks for ever. So these hold a call's number, and none of its data.
    """

    def __init__(self, calls: CallWork, start: Callable[[CallWork], None]) -> None:
        self._calls = calls
        self._start = start
        self._snapshots = Snapshots(HELD_BYTES)
        self._arrived: weakref.WeakKeyDictionary[Future[Any], weakref.ref[ItemSnapshot]]
        self._arrived = weakref.WeakKeyDictionary()

    def watch(self, index: int) -> None:
        try:
            futures = self._calls.futures_of(index)
            left = itertools.count(len(futures) - 1, -1)
            for position, (future, _) in enumerate(futures):
                call_before_result_is_seen(future, functools.partial(self._share, index, position))
                future.add_done_callback(functools.partial(self._done, index, position, left))
        except BaseException:
            self._calls.cancel(index, even_running=True)
            raise

    def _share(self, index: int, position: int) -> None:
        """Take a result before the caller can change it, once for all the calls that waited."""
        if futures := self._calls.futures_of(index):
            future, value = futures[position]
            if (taken := self._arrived.get(future)) and (snapshot := taken()):
                value.copy = snapshot
                return
            value.copy = self._snapshots.take(future.result())
            if type(value.copy) is ItemSnapshot:
                self._arrived[future] = weakref.ref(value.copy)

    def _copy(self, index: int, position: int) -> None:
        """Take the result of a future that was done before the call was made."""
        if futures := self._calls.futures_of(index):
            future, value = futures[position]
            if not hasattr(value, "copy"):
                value.copy = self._snapshots.take(future.result())

    def _done(self, index: int, position: int, left: Iterator[int], future: Future[Any]) -> None:
        if future.cancelled():
            self._calls.release(index, Skipped(None))
        elif (error := future.exception()) is not None:
            self._calls.release(index, Skipped(error))
        else:
            self._copy(index, position)
            if next(left):
                return
            self._calls.release(index)
        try:
            self._start(self._calls)  # With backend="inline", this runs the call.
        except BaseException:
            self._calls.cancel(index, even_running=True)
            raise


def error_of_skipped(error: BaseException) -> BaseException:
    """A copy whose cause is the first failure, however many skipped calls lie between."""
    notes = vars(error).get("__notes__", [])
    cause = error.__cause__
    first = cause if _NOTE in notes and isinstance(cause, type(error)) else error
    if (twin := copy_error(first)) is not first:
        BaseException.__setattr__(twin, "__cause__", first)
        BaseException.__setattr__(twin, "__traceback__", None)
        set_fields(twin, {"__notes__": notes if _NOTE in notes else [*notes, _NOTE]})
    return twin
