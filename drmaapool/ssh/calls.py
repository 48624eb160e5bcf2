"""The site's end of `Login.call`. It needs nothing but the standard library."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Iterator
from typing import IO

from drmaapool.errors import Error
from drmaapool.ssh.bootstrap import INCOMING, OUTGOING
from drmaapool.system.files import write_all
from drmaapool.system.framing import frame, wait_readable


def serve(incoming: IO[bytes]) -> None:
    """Call each function that the driver names, and answer with its value or its error."""
    for descriptor in (INCOMING, OUTGOING):
        os.set_inheritable(descriptor, False)
    while True:
        try:
            name, arguments = pickle.load(incoming)
        except EOFError:
            return
        try:
            module, _, function = name.partition(":")
            answer(getattr(importlib.import_module(module), function)(*arguments))
        except Exception as error:
            answer(None, portable(error))


def answer(value: object, error: BaseException | None = None) -> None:
    """Answer the present call. A function that takes the connection over does that itself."""
    write_all(lambda data: os.write(OUTGOING, data), frame(pickle.dumps((value, error))))


def portable(error: BaseException) -> BaseException:
    """The error as one that the driver can unpickle, and that makes sense there."""
    if isinstance(error, Error):
        return error
    trace = "".join(traceback.format_exception(error))
    return Error(f"drmaapool failed on {socket.gethostname()}:\n{trace}")


@contextlib.contextmanager
def interrupted_by_hang_up() -> Iterator[None]:
    """Without a terminal, sshd sends no signal when the driver goes."""

    def watch() -> None:
        # The driver sends nothing during a call, so what can be read is the end.
        while not over.is_set():
            if wait_readable(INCOMING, 1) and not over.is_set():
                os.kill(os.getpid(), signal.SIGINT)
                return

    over = threading.Event()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=watch, name="drmaapool-ssh", daemon=True).start()
    try:
        yield
    finally:
        over.set()
