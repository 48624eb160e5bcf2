"""A pool's side of ``drmaapool jobs``, ``resize`` and ``stop``: a thread at its private folder."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from drmaapool.errors import RunStopped
from drmaapool.jobs import requests
from drmaapool.jobs.folder import FolderError
from drmaapool.jobs.logs import Log
from drmaapool.sites.base import PrivateFolder
from drmaapool.status import Status
from drmaapool.system.polling import wait_until

PROGRESS_FILE = "progress.json"

HEARTBEAT_SECONDS = 30.0
"""The file is written at least this often, so that other hosts can tell that the driver lives."""

# It is written at most this often, in seconds.
_FILE_EVERY = 2.0
# And not again for so many times the CPU time that it took, since an item's `repr` may be slow.
_REST = 100
_MAP_FIELDS = ("function", "done", "failed", "total", "rate", "seconds_left")

_script_stopped = threading.Event()
# The pools in which items may be running. `RunStopped` waits for all of them, since it ends the
# script's `with` blocks, which terminate their pools.
_at_work: set[Steering] = set()
os.register_at_fork(after_in_child=_at_work.clear)


def stopped_error() -> RunStopped:
    return RunStopped(
        "The run was stopped by `drmaapool stop`. The items that were running have ended, and no "
        "other is started. If the map has a checkpoint, run it again to do the rest."
    )


def refuse_pool_if_stopped() -> None:
    if _script_is_stopped():
        wait_until(lambda: not _at_work)
        raise stopped_error()


def _script_is_stopped() -> bool:
    """Whether a stop has reached another pool of this script, or its ``drmaapool run``."""
    run_folder = os.environ.get(requests.RUN_FOLDER_VARIABLE)
    return _script_stopped.is_set() or bool(run_folder and requests.is_stopped(run_folder))


class Steering:
    """Writes the pool's progress, and carries out the requests that it finds.

    Args:
        status: The pool's brief status.
        items: Its recent failures and longest-running items, as fields of the file.
    """

    def __init__(
        self,
        folder: PrivateFolder,
        log: Log,
        status: Callable[[], Status],
        items: Callable[[], dict[str, Any]],
        resize: Callable[[int], None],
        stop: Callable[[], None],
    ) -> None:
        self._folder, self._log = folder, log
        self._status, self._items, self._resize, self._stop = status, items, resize, stop
        self._stopping = False
        self._written: dict[str, Any] = {}
        self._due = self._written_at = 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="drmaapool-steering", daemon=True)
        _at_work.add(self)
        self._thread.start()

    def finish_stop(self) -> bool:
        """The stopped pool's last item has ended. Return whether it may raise `RunStopped` now."""
        _at_work.discard(self)
        return not (_at_work and _script_is_stopped())

    def close(self) -> None:
        _at_work.discard(self)
        self._closing.set()
        self._thread.join(1)  # It may be in a file system that hangs, or in an item's `repr`.

    def _run(self) -> None:
        while not self._closing.wait(requests.POLL_SECONDS):
            for request in self._folder.take_requests():
                if request.action == "stop":
                    self._stop_script()
                else:
                    self._log.info(f"`drmaapool resize` set the ceiling to {request.workers:,}.")
                    self._resize(request.workers)
                self._due = 0.0
            if _script_is_stopped():
                self._stop_pool()
            if time.monotonic() >= self._due:
                began = time.thread_time()
                self._write()
                rest = min(_REST * (time.thread_time() - began), HEARTBEAT_SECONDS)
                self._due = time.monotonic() + max(_FILE_EVERY, rest)

    def _stop_script(self) -> None:
        if run_folder := os.environ.get(requests.RUN_FOLDER_VARIABLE):
            try:
                requests.mark_stopped(run_folder)
            except OSError as error:
                self._log.warning(f"The run may be resubmitted, although it was stopped: {error}")
        if not hasattr(sys, "ps1"):  # At a prompt or in a notebook, a new pool is a new run.
            _script_stopped.set()
        self._stop_pool()

    def _stop_pool(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._log.warning("`drmaapool stop`: the pool ends when its running items are done.")
            self._stop()

    def _write(self) -> None:
        now, status = time.monotonic(), self._status()
        active = [each for each in status.maps if each.active]
        progress = {
            "format": 1,
            "maps": [{name: getattr(each, name) for name in _MAP_FIELDS} for each in active],
            "workers": status.workers,
            "max_workers": status.max_workers,
            "stopping": self._stopping,
            "sites": [vars(site) for site in status.sites],
            **self._items(),
        }
        if progress != self._written or now - self._written_at >= HEARTBEAT_SECONDS:
            with contextlib.suppress(FolderError):
                self._folder.write(PROGRESS_FILE, json.dumps({**progress, "updated": time.time()}))
                self._written, self._written_at = progress, now
