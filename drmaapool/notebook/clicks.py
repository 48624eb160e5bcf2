"""Answering the browser while a cell runs.

A kernel handles widgets' messages in the thread that runs cells, so they wait for the cell's end.
From version 7, ipykernel receives them in another thread. There those for our widgets are taken
aside, and so is a reloaded page's request for the widgets' state. ipykernel's subshells would do
the same, but only the front end can ask for one, and JupyterLab does not by default.
"""

from __future__ import annotations

import functools
import time
from typing import Any

from drmaapool.display import in_notebook
from drmaapool.notebook.cells import cells
from drmaapool.system.internals import deliver_to_comm, intercept_shell_messages
from drmaapool.system.threads import SerialThread

_STATE_TARGET = "jupyter.widget.control"
# Clicks that waited for a cell are handled within this many seconds of its end.
_BACKLOG = 0.5


class Clicks:
    """Handles the messages for some widgets in a thread of its own, if the kernel allows that."""

    def __init__(self) -> None:
        kernel: Any = cells().kernel if in_notebook() else None
        self._kernel = kernel
        self._comms: set[str] = set()
        self._thread = SerialThread("clicks")
        self._at_once = intercept_shell_messages(kernel, self._take)

    @property
    def delayed(self) -> bool:
        """Whether a click would wait for a cell now, or one that arrives now may have."""
        if self._at_once or self._kernel is None:
            return False
        return cells().running is not None or time.monotonic() - cells().ended < _BACKLOG

    def answer(self, widget: Any) -> None:
        """Take the messages for this widget and those inside it."""
        self._comms.add(widget.model_id)
        for child in getattr(widget, "children", ()):
            self.answer(child)

    def _take(self, frames: list[Any]) -> bool:
        session = self._kernel.session
        _, parts = session.feed_identities(frames, copy=False)
        if taken := self._claim(session.deserialize(parts, content=False, copy=False)):
            message = session.deserialize(parts, copy=False)
            self._thread.run(functools.partial(self._handle, message))
        return taken

    def _claim(self, message: dict[str, Any]) -> bool:
        if message["msg_type"] not in ("comm_open", "comm_msg", "comm_close"):
            return False
        content = self._kernel.session.unpack(message["content"])
        if content.get("target_name") == _STATE_TARGET:
            self._comms.add(content["comm_id"])
        return content["comm_id"] in self._comms

    def _handle(self, message: dict[str, Any]) -> None:
        manager = self._kernel.comm_manager
        try:
            if message["msg_type"] != "comm_msg":
                getattr(manager, message["msg_type"])(None, None, message)
            elif comm := manager.get_comm(message["content"]["comm_id"]):
                deliver_to_comm(comm, message)
        finally:
            # A widget sends no new value until the kernel is idle after its last.
            self._announce("idle", message["header"])
            with cells().lock:
                if running := cells().running:
                    self._announce("busy", running)

    def _announce(self, state: str, request: dict[str, Any]) -> None:
        kernel = self._kernel
        kernel.session.send(kernel.iopub_socket, "status", {"execution_state": state}, request)


@functools.cache
def clicks() -> Clicks:
    return Clicks()
