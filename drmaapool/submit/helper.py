"""The helper process: answer the driver's calls, and clean up when it closes or dies."""

from __future__ import annotations

import os
import pickle
import threading
import traceback
from collections.abc import Callable, Sequence

from drmaapool.backends.allocation import Allocation
from drmaapool.backends.values import ArrayTooLarge, QueueFull, Unavailable
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.submit.child import connect_to_parent, when_parent_ends
from drmaapool.submit.queued import QueueRouter
from drmaapool.submit.router import BrokenRouter, Router
from drmaapool.submit.spawn import SpawnRouter
from drmaapool.submit.steps import StepRouter
from drmaapool.submit.tracker import JobTracker
from drmaapool.submit.values import HelperSetup
from drmaapool.system.framing import MessageSocket

_EXPECTED = (ConfigError, SubmitError, QueueFull, ArrayTooLarge, Unavailable)


def main() -> None:
    """Serve one driver."""
    signals: list[int] = []
    channel = connect_to_parent(on_signal=signals.append)
    try:
        setup: HelperSetup = channel.receive()
    except EOFError:
        return
    router = _router(setup)
    tracker = JobTracker(setup, router)
    when_parent_ends(setup.driver_pid, channel.stop_receiving)
    channel.send(("ready",))

    closing = threading.Event()
    if setup.closing:
        closing.set()
    threading.Thread(target=_serve, args=(channel, tracker, router, closing), daemon=True).start()
    closing.wait()
    tracker.close(on_delay=lambda: channel.send(("lingering",)), signalled=lambda: bool(signals))
    channel.send(("finished",))
    os._exit(0)  # Threads may be stuck in calls.


def _router(setup: HelperSetup) -> Router:
    try:
        backend = pickle.loads(setup.backend)
        if isinstance(backend, Allocation):
            return StepRouter(backend, setup)
        if SpawnRouter.suits(backend):
            return SpawnRouter(backend, setup)
        return QueueRouter(backend, setup)
    except Exception:
        return BrokenRouter(
            f"The backend {setup.backend_name!r} could not be loaded in the process that submits "
            f"jobs. Define it in the script, or in a module on sys.path.\n{traceback.format_exc()}"
        )


def _serve(
    channel: MessageSocket, tracker: JobTracker, router: Router, closing: threading.Event
) -> None:
    methods: dict[str, Callable[..., object]] = {
        "plan": lambda request: router.prepare(request)[0],
        "submit": tracker.submit,
        "status": router.status,
        "time_limit": router.time_limit,
        "libraries": router.libraries,
        "cancel": tracker.cancel,
        "forget": tracker.forget,
        "disown": tracker.disown,
        "keep": tracker.keep,
        "repair_record": tracker.repair_record,
        "close": closing.set,
    }

    def answer(number: int, name: str, arguments: Sequence[object]) -> None:
        try:
            channel.send(("answer", number, name, methods[name](*arguments)))
        except BaseException as error:
            channel.send(("answer", number, name, _portable(error, name)))

    try:
        while True:
            number, name, arguments = channel.receive()
            if number is None:
                methods[name](*arguments)
            else:
                threading.Thread(target=answer, args=(number, name, arguments), daemon=True).start()
    except EOFError:
        closing.set()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # The driver replaces a dead helper, but would hang on one that stops reading.


def _portable(error: BaseException, method: str) -> Exception:
    """The error as one of ours, since a site's own class may not unpickle in the driver."""
    for kind in _EXPECTED:
        if isinstance(error, kind):
            return kind(str(error))
    fallback = Unavailable if method in ("status", "time_limit") else SubmitError
    return fallback(f"The backend failed in {method}():\n{traceback.format_exc()}")
